"""Simulators for the benchmarks."""
