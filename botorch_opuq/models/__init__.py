"""The BoTorch models of fields and of their quantities, with their configuration and files."""
