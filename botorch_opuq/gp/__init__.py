"""The deep-kernel Gaussian process (GP): one kernel over the inputs, shared by all output modes.

Shapes in this package use `n` training runs, `p` input values, `k` encoded input values, `r` output
modes, `M` inducing points, `F` ensemble members and `w` hidden units. "LOO" is leave-one-out.
Literals of 1e-28 and below only guard divisions and logarithms against zero.
"""
