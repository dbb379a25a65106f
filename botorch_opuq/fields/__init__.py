"""Domains, layouts, interpolation, quadrature and scalar quantities of fields."""
