"""Acquisition functions, and the observed outcomes that set their scales."""
