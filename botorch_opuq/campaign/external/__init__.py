"""Simulators that run an external program."""
