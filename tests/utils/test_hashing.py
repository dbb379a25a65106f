import torch

from botorch_opuq.utils.hashing import compute_row_hashes


def test_rows_that_differ_only_in_sign_or_order_have_distinct_hashes():
    signs = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 16)
    assert len(compute_row_hashes(signs).unique()) == 2**16


def test_hashes_ignore_dtype_and_sign_of_zero():
    rows = torch.tensor([[0.0, 1.5], [-0.0, 1.5]])
    hashes = torch.cat([compute_row_hashes(rows), compute_row_hashes(rows.double())])
    assert len(hashes.unique()) == 1
