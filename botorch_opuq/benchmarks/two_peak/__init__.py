"""The two-peak optimisation of the paper's section 4."""
