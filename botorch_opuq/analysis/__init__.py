"""Metrics, conformal bands and plots."""
