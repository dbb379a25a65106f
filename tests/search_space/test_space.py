import json
import math
from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import botorch_opuq as opuq
from botorch_opuq.search_space.space import SearchSpace, as_search_space, infer_search_space

SPACE = as_search_space(
    {
        "rate": opuq.Real(1e-15, 1e-13, log=True),
        "layers": opuq.Integer(1, 8),
        "alloy": opuq.Categorical(["steel", "brass", "tin"]),
        "order": opuq.Categorical([4, 2]),
    }
)
ROWS = [
    {"rate": 2e-15, "layers": 3, "alloy": "tin", "order": 2},
    {"rate": 1e-13, "layers": 8, "alloy": "steel", "order": 4},
]
X = torch.tensor([[2e-15, 3, 2, 2], [1e-13, 8, 0, 4]], dtype=torch.float64)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.permutations(SPACE.names))
def test_labelled_inputs_are_aligned_by_name(names):
    frame = pd.DataFrame(ROWS)[names]
    row_type = namedtuple("Row", names)
    for inputs in [
        frame,
        frame.to_dict("list"),
        frame.to_dict("records"),
        frame.to_records(index=False),
        frame.to_xarray(),
        [row for _, row in frame.iterrows()],
        [row_type(**row) for row in ROWS],
    ]:
        assert torch.equal(SPACE.parse_inputs(inputs), X)
    assert torch.equal(SPACE.parse_inputs(frame.iloc[1]), X[1:])


def test_unlabelled_rows_may_hold_category_values():
    assert torch.equal(SPACE.parse_inputs([list(row.values()) for row in ROWS]), X)


def test_parameters_have_their_python_types():
    parameters = SPACE.to_parameters(X[0])
    assert parameters == ROWS[0]
    assert list(map(type, parameters.values())) == [float, int, str, int]


def test_features_are_logarithms_and_indicators():
    expected = X.new_tensor([[math.log(2e-15), 3, 0, 0, 1, 1], [math.log(1e-13), 8, 1, 0, 0, 0]])
    assert_close(SPACE.encode(X), expected)


def test_unit_cube_maps_to_exact_bounds_with_a_gradient():
    unit_X = X.new_tensor([[0] * 4, [1] * 4]).requires_grad_()
    corners = SPACE.from_unit(unit_X)
    assert corners.tolist() == [[1e-15, 1, 0, 4], [1e-13, 8, 2, 2]]
    (gradient,) = torch.autograd.grad(corners[:, 0].log().sum(), unit_X)
    assert gradient[:, 0].tolist() == pytest.approx([math.log(100)] * 2)
    assert_close(SPACE.from_unit(SPACE.to_unit(X)), X, rtol=1e-13, atol=0)


def test_description_survives_json():
    assert SearchSpace.from_description(json.loads(json.dumps(SPACE.to_description()))) == SPACE


def test_fixed_category_keeps_its_value():
    space = SPACE.fix_parameters({2: 1.0})
    assert {space.to_parameters(x)["alloy"] for x in space.sample(4)} == {"brass"}


def test_space_is_inferred_from_labelled_data_only():
    space = infer_search_space(pd.DataFrame(ROWS))
    assert space.to_parameters(space.parse_inputs(ROWS)[0]) == ROWS[0]
    assert infer_search_space(pd.DataFrame(np.eye(2))) is None


@pytest.mark.parametrize(
    ("bounds", "expected_type"),
    [([[0, 1], [2, 3]], np.ndarray), (torch.tensor([[0.0, 1], [2, 3]]), torch.Tensor)],
)
def test_argument_is_a_tensor_only_for_tensor_bounds(bounds, expected_type):
    space = as_search_space(bounds)
    assert type(space.to_argument(space.bounds[0])) is expected_type


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: opuq.Real(2, 1), "lower <= upper"),
        (lambda: opuq.Real(-15, -13, log=True), "not their logarithms"),
        (lambda: opuq.Integer(0.5, 3), "integer bounds"),
        (lambda: opuq.Categorical("ab"), "non-empty list"),
        (lambda: opuq.Categorical(["a", "a"]), "distinct"),
        (lambda: as_search_space({"a": (0, 1)}), "Declare each as Real"),
        (lambda: as_search_space(SPACE, ["rate <= 1"]), "Expected functions"),
        (lambda: as_search_space(SPACE, [lambda p: p["layers"] <= 3]).sample(1), "a - b"),
        (lambda: SPACE.parse_inputs({"rate": 1e-14}), "missing: .'layers'"),
        (lambda: SPACE.parse_inputs({**ROWS[0], "alloy": "gold"}), "unknown category 'gold'"),
        (lambda: SPACE.parse_inputs({**ROWS[0], "order": 3}), "'order'"),
        (lambda: SPACE.parse_inputs({**ROWS[0], "rate": -14}), "no logarithm"),
        (lambda: SPACE.parse_inputs(X[:, :3]), "n x 4"),
    ],
)
def test_invalid_arguments_are_explained(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function()
