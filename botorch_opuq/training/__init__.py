"""Optimisers, losses and likelihoods."""
