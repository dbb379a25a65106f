import math

import numpy as np
import pytest
import torch

import botorch_opuq as opuq
from botorch_opuq.search_space.linear_constraints import detect_linear_constraints
from botorch_opuq.search_space.space import as_search_space

CUBE = [[0, 0, 0], [1, 1, 1]]


def test_design_continues_and_skips_excluded_inputs():
    space = as_search_space(CUBE, [lambda x: x[0] - x[1]])
    X = space.sample(8, seed=3)
    assert torch.equal(space.sample(3, seed=3, skip_count=5), X[5:])
    assert torch.equal(space.sample(4, seed=3, excluded_X=X[::2].float()), X[1::2])


def test_log_parameter_and_integer_are_sampled_uniformly():
    space = as_search_space({"a": opuq.Real(1e-15, 1e-11, log=True), "n": opuq.Integer(1, 4)})
    X = space.sample(64)
    assert (X[:, 0].log10().floor() + 15).long().bincount().tolist() == [16] * 4
    assert (X[:, 1] - 1).long().bincount().tolist() == [16] * 4


@pytest.mark.parametrize(
    ("bounds", "constraint"),
    [
        ([[0] * 10, [1] * 10], lambda x: x.sum() - 1),
        (CUBE, lambda x: 1e-20 * (math.dist(x, [0.3] * 3) - 1e-3)),
        (CUBE, lambda x: [x.sum() - 1 - 1e-9, 1 - x.sum()]),
        (CUBE, lambda x: math.sqrt(x[0] - 0.5) - x[1]),
        (torch.tensor(CUBE).float(), lambda x: x @ torch.ones(3) - 0.01),
        (dict.fromkeys("abcdefgh", opuq.Integer(0, 9)), lambda p: sum(p.values()) - 4),
    ],
)
def test_small_feasible_sets_are_sampled(bounds, constraint):
    space = as_search_space(bounds, [constraint])
    X = space.sample(12)
    assert len(X.unique(dim=0)) == 12
    assert all(np.all(np.less_equal(np.asarray(constraint(space.to_argument(x))), 0)) for x in X)


def test_finite_space_is_exhausted():
    space = as_search_space({"a": opuq.Integer(1, 3), "b": opuq.Categorical([0.5, 7])})
    X = space.sample(10, skip_count=2, excluded_X=torch.tensor([[2, 7.0]]))
    assert sorted(X.tolist()) == [[1, 0.5], [1, 7], [2, 0.5], [3, 0.5], [3, 7]]


@pytest.mark.parametrize(
    ("constraint", "message"),
    [(lambda x: x[0] + 1, r"constraints\[0\] is 1.5"), (lambda x: math.log(-1), "domain|positive")],
)
def test_empty_feasible_set_is_explained(constraint, message):
    with pytest.raises(ValueError, match=message):
        as_search_space([[0], [1]], [constraint]).sample(1)


def test_linear_constraints_are_detected():
    space = as_search_space(
        {"a": opuq.Real(1, 3), "b": opuq.Real(1, 2), "n": opuq.Integer(0, 4)},
        [lambda p: p["a"] + p["n"] - 4.2, lambda p: p["a"] * p["b"] - 9],
    )
    [(indices, coefficients, limit)], has_nonlinear_constraint = detect_linear_constraints(space)
    X = as_search_space(dict(zip(space.names, space.parameters, strict=True))).sample(64, seed=1)
    assert has_nonlinear_constraint
    assert indices.tolist() == [0, 2]
    assert torch.equal(space.to_unit(X)[:, indices] @ coefficients >= limit, space.contains(X))
