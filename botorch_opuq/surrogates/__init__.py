"""A network and an uncertainty method, combined into a predictive distribution."""
