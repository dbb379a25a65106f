"""Quantities of named, complex, incomplete and moving outputs, and their arithmetic."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load, save

import botorch_opuq as opuq
from botorch_opuq.fields.functionals import LinearFunctional, SquaredResiduals, SumOfSquares
from botorch_opuq.fields.layout import Layout
from botorch_opuq.fields.output_layout import OutputBlock, OutputLayout
from botorch_opuq.fields.output_schema import OutputSchema
from botorch_opuq.fields.quantities import as_quantity, bind_quantity
from botorch_opuq.fields.results import parse_result
from botorch_opuq.models.record_schemas import RECORD_CODEC, is_builtin
from botorch_opuq.search_space.parameters import Categorical, Integer, Real
from botorch_opuq.search_space.space import as_search_space

T = np.linspace(0, 2, 21)
DOMAIN = opuq.Domain.grid(T)
RESULT = {"u": T**2, "v": np.stack([T, 1 - T]), "z": T * (3 + 4j), "mass": 1.5}
AT = np.array([0.25, 1.05, 1.9])
INTEGRAL = opuq.Integral(channel="u")
MISFIT = opuq.Misfit(T**2 + 1, "u")
LAYOUT = Layout((21,), DOMAIN)
CURVES = torch.tensor(np.stack([np.sin(k * T) + k * T for k in (1, 3, 5)]))
seeded = settings(derandomize=True, deadline=None, max_examples=15, database=None)

CASES = [
    (opuq.Output("mass"), 1.5),
    (INTEGRAL, 8 / 3),
    (opuq.Mean(channel=("v", 1)), 0),
    (opuq.Maximum(channel="v"), 2),
    (opuq.PointValue(0.55, "u"), 0.55**2),
    (opuq.CrossingTime(0.27, ("v", 1)), 0.73),
    (opuq.CrossingTime(3, ("v", 0)), 2 + 2 / 3),
    (2 * INTEGRAL - opuq.Output("mass") / 3 + 1, 16 / 3 + 0.5),
    (1 - np.float64(3) / opuq.Maximum(channel="u") * opuq.Output("mass"), 1 - 9 / 8),
    ((INTEGRAL - 2) ** 2, 4 / 9),
    (5 - MISFIT / 7, 2),
    (opuq.Misfit(T**2 + 1, "u", weights=T, noise_std=0.5), 4 * T.sum()),
    (opuq.Misfit(np.where(T < 1, T**2 + 1, np.nan), "u"), 10),
    (opuq.Misfit(0 * T, "z"), 25 * (T**2).sum()),
    (opuq.Misfit(AT * (3 + 5j), "z", at=AT), (AT**2).sum()),
    (opuq.Misfit(opuq.Field(np.c_[AT, 3 - AT], AT), "v", noise_std=[[1], [4]]), 0.75),
    (opuq.Misfit({"mass": 1, "u": AT**2 + 1}, at=AT, noise_std={"u": 1, "mass": 0.25}), 7),
    (opuq.Misfit(pd.DataFrame({"u": AT**2 + 1}, AT), weights={"u": pd.Series(AT, AT)[::-1]}), 3.2),
    (opuq.Misfit(pd.Series({"mass": 2.5}), weights={"mass": 3}), 3),
]


def infer_schema(values, domain=None):
    return OutputSchema.infer([parse_result(value) for value in values], domain)


def flatten_result(value, domain):
    schema = infer_schema([value], domain)
    layout = OutputLayout.from_schema(schema)
    return layout, layout.flatten_results([schema.align(parse_result(value))])


@pytest.mark.parametrize(("quantity", "expected"), CASES)
def test_observed_bound_pickled_and_stored_quantities_match_closed_forms(quantity, expected):
    layout, values = flatten_result(RESULT, DOMAIN)
    functional = pickle.loads(pickle.dumps(bind_quantity(quantity, layout)))
    assert functional(values.expand(2, 3, -1)).numpy() == pytest.approx(np.full((2, 3), expected))
    tensors = {}
    encoded = RECORD_CODEC.encode_value(quantity, tensors)
    tensors = load(save({key: tensor.contiguous() for key, tensor in tensors.items()}))
    assert is_builtin(quantity)
    for copy in (quantity, RECORD_CODEC.decode_value(encoded, tensors)):
        assert copy.evaluate_result(RESULT, domain=DOMAIN) == pytest.approx(expected)


@seeded
@given(st.permutations(list(RESULT)), st.permutations(range(21)), st.sampled_from(CASES))
def test_permuted_keys_and_nodes_give_the_same_value(names, order, case):
    quantity, expected = case
    result = {
        name: opuq.Field(RESULT[name][..., order], T[order]) if name != "mass" else RESULT[name]
        for name in names
    }
    assert quantity.evaluate_result(result, domain=DOMAIN) == pytest.approx(expected)


@seeded
@given(st.permutations(["a", "b", "c"]), st.permutations(["a", "b", "c"]), st.booleans())
def test_permuted_channels_give_the_same_value(result_order, target_order, is_transposed):
    array = xr.DataArray([T, 2 * T, 3 * T], coords={"name": ["a", "b", "c"], "t": T})
    result = array.sel(name=result_order)
    result = result.T if is_transposed else result
    misfit = opuq.Misfit((array + 1).sel(name=target_order), weights={"c": 4, "a": 1, "b": 2})
    assert misfit.evaluate_result(result) == pytest.approx(21 * 7)
    assert opuq.Integral(channel="b").evaluate_result(result) == pytest.approx(4)


def test_arithmetic_keeps_the_structure_in_a_basis():
    layout, values = flatten_result(RESULT, DOMAIN)
    basis = torch.linalg.qr(torch.cat([values, values.flip(1)]).T).Q
    variance = opuq.Variance(channel=("v", 0))
    for quantity, expected_type, expected in [
        (3 - INTEGRAL / 2 + opuq.Output("mass"), LinearFunctional, 4.5 - 4 / 3),
        (MISFIT + 3 * variance - 1, SumOfSquares, 21),
        (-(MISFIT / 3) - variance, SumOfSquares, -7 - 1 / 3),
    ]:
        functional = bind_quantity(quantity, layout)
        assert type(functional) is expected_type
        assert functional.restrict_to_basis(basis)(values @ basis).item() == pytest.approx(expected)
    assert not isinstance(bind_quantity(MISFIT - variance, layout), SquaredResiduals)


def test_comparisons_give_constraints():
    for constraint, excess in [
        (opuq.Output("mass") >= INTEGRAL, 8 / 3 - 1.5),
        (opuq.Output("mass") <= INTEGRAL, 1.5 - 8 / 3),
        (np.float64(3) >= INTEGRAL, 8 / 3 - 3),
    ]:
        value = constraint.quantity.evaluate_result(RESULT, domain=DOMAIN)
        assert value - constraint.limit == pytest.approx(excess)


@pytest.mark.parametrize(
    ("create_quantity", "message"),
    [
        (opuq.Maximum, "name one of the outputs"),
        (lambda: opuq.Integral(channel="v"), r"channel=\('v', 0\)"),
        (lambda: opuq.Mean(channel="U"), r"\['mass', 'u', 'v', 'z'\], got 'U'"),
        (lambda: opuq.Maximum(channel="z"), "complex"),
        (lambda: opuq.Output("u"), "scalar"),
        (lambda: opuq.Misfit(T[1:], "u"), "at="),
        (lambda: opuq.Misfit(RESULT["v"].T, "v"), "channels first"),
        (lambda: opuq.Misfit(AT, "u", at=60 * AT), "inside the domain"),
        (lambda: opuq.Misfit(T, "u", noise_std=0), "noise_std > 0"),
        (lambda: opuq.Misfit(T, "u", weights=AT), "broadcast"),
        (lambda: opuq.Misfit({"u": T}, weights={"U": 1}), "keys of weights"),
        (lambda: opuq.Misfit(T * np.nan), "measured value"),
    ],
)
def test_invalid_arguments_are_refused(create_quantity, message):
    with pytest.raises(ValueError, match=message):
        create_quantity().evaluate_result(RESULT, domain=DOMAIN)


def test_channel_index_without_a_domain_is_refused_if_channels_may_be_last():
    with pytest.raises(ValueError, match=r"21 channels of shape \(2,\).*2 channels of shape"):
        opuq.Maximum(channel=0).evaluate(RESULT["v"].T[None])
    assert opuq.Maximum(channel=1).evaluate(RESULT["v"][None]).item() == 1


@pytest.mark.parametrize("has_own_points", [False, True])
@pytest.mark.parametrize(
    ("quantity", "expected"),
    [
        (opuq.PointValue(0.97), 2.94),
        (opuq.PointValue(1.02), math.nan),
        (opuq.CrossingTime(2.5), 0.75),
        (opuq.CrossingTime(4), math.nan),
        (opuq.Integral(), math.nan),
        (opuq.Maximum(), math.nan),
        (opuq.Misfit([0, np.nan], at=[0.25, 1.5]), 2.25),
        (opuq.Misfit([0, 0], at=[0.25, 1.5], weights=[1, 0]), 2.25),
        (opuq.Misfit([0, 0], at=[0.25, 1.5]), math.nan),
        (lambda u: u[0], 1),
        (lambda u: np.argmax(u), math.nan),
    ],
)
def test_run_that_ends_early_gives_nan_only_if_a_needed_value_is_missing(
    quantity, expected, has_own_points
):
    value = np.where(T < 1.01, 1 + 2 * T, np.nan)
    schemas = [infer_schema([value], DOMAIN)]
    if has_own_points:
        value = opuq.Field(value[:11], T[:11])
        complete = [opuq.Field(T, T), opuq.Field(T[::2], T[::2])]
        schemas = [infer_schema([value], DOMAIN), infer_schema([value, *complete])]
    for schema in schemas:
        actual = as_quantity(quantity).evaluate_result(value, domain=schema)
        assert actual == pytest.approx(expected, nan_ok=True)


def test_observed_value_uses_points_between_the_nodes_of_the_domain():
    times = np.sort(np.r_[T, 0.55, 2.5])
    result = opuq.Field(np.where(times == 0.55, 9, times), times)
    assert opuq.Maximum().evaluate_result(result, domain=DOMAIN) == 9
    assert opuq.Integral().evaluate_result(
        opuq.Field(times, times), domain=DOMAIN
    ) == pytest.approx(2)
    with pytest.raises(ValueError, match="at="):
        opuq.Misfit(T).evaluate([result, opuq.Field(T, T)])


def test_observed_integral_on_a_mesh_uses_its_area_or_the_given_weights():
    corners = [[0, 0], [0, 1], [2, 0], [2, 1]]
    grid = np.stack(np.meshgrid(np.linspace(0, 2, 9), np.linspace(0, 1, 5)), -1).reshape(-1, 2)
    nodes = np.r_[grid, [[0.6, 0.4]]]
    result = opuq.Field(nodes[:, 0], nodes)
    assert opuq.Integral().evaluate_result(result) == pytest.approx(2)
    domain = opuq.Domain.points(corners, weights=[1, 1, 3, 4])
    assert opuq.Integral().evaluate_result(result, domain=domain) == pytest.approx(14)


def test_crossing_time_is_continuous_and_differentiable_where_the_crossing_leaves_the_end():
    slopes = torch.tensor([0.25, 0.5 - 1e-9, 0.5 + 1e-9, 0.8], dtype=torch.float64)
    times = opuq.CrossingTime(1).evaluate(
        slopes.requires_grad_()[:, None] * torch.tensor(T), DOMAIN
    )
    assert times.tolist() == pytest.approx([3, 2, 2, 1.25])
    assert torch.autograd.grad(times.sum(), slopes)[0].tolist() == pytest.approx(
        [-4, -4, -4, -1 / 0.64]
    )


@pytest.mark.parametrize(
    ("quantity", "expected"),
    [
        (opuq.Integral(), [4, 9]),
        (opuq.Mean(), [2, 3]),
        (opuq.Variance(), [4 / 3, 3]),
        (opuq.PointValue(1.25), [2.5, 2.5]),
        (opuq.CrossingTime(3), [1.5, 1.5]),
        (opuq.Misfit([0, 0], at=[1, 2.5]), [4 + 16, 4 + 25]),
    ],
)
def test_quantities_follow_a_moving_mesh(quantity, expected):
    layout = OutputLayout((OutputBlock("", LAYOUT, is_moving=True, domain_source="derived"),))
    nodes = torch.tensor(np.outer([1, 1.5], T))
    values = layout.flatten(2 * nodes, {"": nodes[..., None]})
    assert pickle.loads(pickle.dumps(quantity.bind(layout)))(values).tolist() == pytest.approx(
        expected
    )


def test_target_outside_a_derived_reference_takes_the_boundary_value():
    nodes = np.random.default_rng(0).random((60, 2))
    for domain, far_point in [(DOMAIN, [7]), (opuq.Domain.points(nodes), [7, 7])]:
        layout = OutputLayout(
            (OutputBlock("", Layout(domain.shape, domain), domain_source="derived"),)
        )
        values = domain.nodes.sum(1)
        functional = opuq.Misfit([0, 0], at=[[0.5] * domain.dim, far_point]).bind(layout)
        assert type(functional) is SumOfSquares
        assert functional.project(values).tolist() == pytest.approx(
            [0.5 * domain.dim, values.max().item()]
        )


def add_in_place(u):
    u += 1
    return u.sum()


@pytest.mark.parametrize(
    ("function", "reference", "is_differentiable"),
    [
        (lambda u: u.square().sum(), lambda u: (u**2).sum(), True),
        (lambda u: u[3] if u[3] > 1 else -u[4], lambda u: u[3] if u[3] > 1 else -u[4], True),
        (add_in_place, lambda u: u.sum() + 21, True),
        (torch.max, np.max, True),
        (np.max, np.max, False),
        (lambda u: np.abs(u).sum(), lambda u: np.abs(u).sum(), False),
        (lambda u: u.numpy().sum(), np.sum, False),
        (lambda u: u.diff().argmin(), lambda u: np.diff(u).argmin(), False),
        (lambda u: u.round().sum(), lambda u: u.round().sum(), False),
        (lambda u: math.sqrt(u[5]) + u[0], lambda u: u[5] ** 0.5 + u[0], False),
    ],
)
def test_functions_are_evaluated_and_their_gradient_is_checked(
    function, reference, is_differentiable
):
    functional = bind_quantity(function, LAYOUT)
    expected = [reference(row) for row in CURVES.numpy().copy()]
    for values in (CURVES, CURVES.clone().requires_grad_()):
        assert functional(values).tolist() == pytest.approx(expected)
    for quantity in (function, opuq.Mean() + function):
        assert bind_quantity(quantity, LAYOUT).is_differentiable(CURVES) is is_differentiable


def test_function_receives_named_outputs_and_parameters():
    space = as_search_space({"a": Real(0, 9), "n": Integer(1, 3), "alloy": Categorical(["x", "y"])})
    layout, values = flatten_result(RESULT, DOMAIN)
    inputs = torch.tensor([[2, 1, 0], [3, 2, 1], [4, 1, 0]], dtype=torch.float64)

    def compute_cost(outputs, p):
        return outputs["mass"] * p["a"].square() * {"x": 1, "y": 10}[p["alloy"]] + len(
            range(p["n"])
        )

    functional = bind_quantity(-as_quantity(compute_cost), layout, space)
    costs = -functional(values.expand(2, 3, -1), inputs.requires_grad_())
    assert costs.tolist() == [[7, 137, 25]] * 2
    assert torch.autograd.grad(costs[0].sum(), inputs)[0][:, 0].tolist() == [6, 90, 12]
    assert functional.needs_inputs
    assert functional.is_differentiable(values.expand(3, -1), inputs)
    parameters = {"alloy": "y", "n": 2, "a": 3.0}
    assert as_quantity(compute_cost).evaluate_result(RESULT, parameters, DOMAIN) == 137
    detached = bind_quantity(lambda y, p: y["mass"] + math.log(p["a"]), layout, space)
    assert not detached.is_differentiable(values.expand(3, -1), inputs)
    assert as_quantity(lambda u, x: u[-1] + x[1]).evaluate([T], parameters=[[1, 5]]).item() == 7


def test_labelled_vector_is_indexed_by_label():
    table = pd.DataFrame({"lift": [6.0, 8.0], "drag": [2.0, 4.0]})
    for quantity in (opuq.Output("lift") / opuq.Output("drag"), lambda y: y["lift"] / y["drag"]):
        assert as_quantity(quantity).evaluate(table).tolist() == [3, 2]
    assert opuq.Misfit(pd.Series({"drag": 1.0})).evaluate(table).tolist() == [1, 9]
    assert opuq.Misfit(pd.DataFrame({"measured": T + 1})).evaluate_result(T) == pytest.approx(21)
    assert opuq.Output(1).evaluate_result((6.0, 2.0)) == 2


@seeded
@given(st.permutations(range(21)), st.integers(15, 21))
def test_columns_of_a_shuffled_and_filtered_table_stay_aligned(order, row_count):
    table = pd.DataFrame({"t": T, "y": 2 * T, "weight": T**3}).iloc[order[:row_count]]
    for at in (table.t.to_numpy(), table.t, table.t[::-1]):
        misfit = opuq.Misfit(table.y, at=at, weights=table.weight.sort_index())
        assert misfit.evaluate_result(T, domain=DOMAIN) == pytest.approx((table.t**5).sum())


def test_transposed_target_follows_the_domain():
    target = xr.DataArray(np.outer(T, AT), coords={"t": T, "x": AT})
    misfit = opuq.Misfit(target.T)
    domain = opuq.Domain.grid(T, AT)
    assert misfit.evaluate_result(target.values + 1, domain=domain) == pytest.approx(63)
    with pytest.raises(ValueError, match=r"shape \(21, 3\), got shape \(3, 21\)"):
        misfit.evaluate_result(target.values)


@pytest.mark.parametrize("point_count", [0, 1])
def test_run_that_stops_at_its_start_has_no_value(point_count):
    result = opuq.Field(T[:point_count], T[:point_count])
    for quantity in (opuq.Integral(), opuq.Maximum(), opuq.PointValue(1), opuq.CrossingTime(1)):
        assert math.isnan(quantity.evaluate_result(result, domain=DOMAIN))


def test_subclass_binds_to_a_plain_layout():
    class LastValue(opuq.Quantity):
        def bind(self, layout):
            return lambda values: values[..., layout.domain.shape[0] - 1]

    class ShiftedMean(opuq.Mean):
        def bind(self, layout):
            mean = super().bind(layout)
            return lambda values: mean(values) + 10

    quantity = LastValue() + ShiftedMean()
    assert not is_builtin(quantity)
    assert quantity.evaluate(T[None], DOMAIN).item() == pytest.approx(13)
    assert quantity.evaluate_result(opuq.Field(T[::2], T[::2]), domain=DOMAIN) == pytest.approx(13)
