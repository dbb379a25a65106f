"""Optimisation of a nonlinear quantity of the field."""
