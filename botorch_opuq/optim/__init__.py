"""Candidate generation and acquisition optimisers."""
