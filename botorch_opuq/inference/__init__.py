"""Prediction with a fitted surrogate: on its grid, at points, on other grids, and exported."""
