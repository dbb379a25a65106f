"""Factored Gaussian distributions, and the BoTorch posteriors on them."""
