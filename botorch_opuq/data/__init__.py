"""Training data, scaling, the proper orthogonal decomposition and noise estimation."""
