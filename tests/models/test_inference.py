"""Prediction between grid nodes, trunk caching, chunking and export."""

import copy
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from toy import (
    DOMAIN,
    GRID,
    MODEL_CONFIGS,
    SHORT_TRAINING,
    get_fitted_model,
    sample_inputs,
    simulate_fields,
)

import botorch_opuq as opuq
from botorch_opuq.fields.layout import Layout
from botorch_opuq.utils import chunking

AXIS = np.linspace(0, 1, 24)
DISK = opuq.Domain.grid(AXIS, AXIS, mask=np.hypot(AXIS[:, None] - 0.5, AXIS - 0.5) <= 0.5)
TEST_X = sample_inputs(4, seed=1)


def compute_exact_fields(X, points):
    """Return two channels. The Laplacian of the first is -13 times its value."""
    x, y = points.unbind(-1)
    amplitude, phase = (column.view(-1, *[1] * x.ndim) for column in X.T)
    wave = amplitude * torch.sin(2 * x + phase) * torch.cos(3 * y)
    return torch.stack([wave, 1e3 * phase * x * y], 1)


def sample_interior_points(*shape):
    return 0.2 + 0.6 * torch.rand(*shape, 2, dtype=torch.float64)


@cache
def get_disk_model(trunk_type):
    """Return a cached model on `DISK`, with a "pod" or an "mlp" trunk."""
    X = sample_inputs(40)
    options = {}
    if trunk_type == "mlp":
        options = {"network": opuq.DeepONet(activation="tanh"), "training": SHORT_TRAINING}
    return opuq.NLLDeepONet(X, compute_exact_fields(X, DISK.coords), domain=DISK, **options).fit()


def test_pod_trunk_interpolation_matches_exact_solution():
    model = get_disk_model("pod")
    points = sample_interior_points(5, 40)
    mean, std = model.predict(TEST_X, at=points)
    expected = compute_exact_fields(TEST_X, points)
    assert_close(mean[:, 0], expected[:, 0], rtol=0, atol=1e-3)
    standardized_errors = ((mean - expected) / std).abs()
    assert (standardized_errors <= 2).double().mean() > 0.9
    assert standardized_errors.square().mean().sqrt() > 0.2  # An inflated std fails this.
    laplacian = model.solution(TEST_X[0]).laplacian(points)
    assert_close(laplacian[0], -13 * expected[0, 0], rtol=0, atol=0.1)
    point_model = model.quantity(opuq.PointValue(points[0, 0], channel=1))
    assert_close(point_model.posterior(TEST_X).mean[:, 0], mean[:, 1, 0, 0])


@pytest.mark.parametrize("trunk_type", ["pod", "mlp"])
def test_solution_derivatives_match_finite_differences(trunk_type):
    solution = get_disk_model(trunk_type).solution(TEST_X[0])
    points = 0.2 + 0.6 * torch.rand(20, 2).double()
    step_size = 1e-4
    steps = step_size * torch.eye(2, dtype=torch.float64)
    forward_values = solution(points[:, None] + steps).mean
    backward_values = solution(points[:, None] - steps).mean
    center_values = solution(points).mean[..., None]
    first_differences = (forward_values - backward_values) / (2 * step_size)
    second_differences = (forward_values - 2 * center_values + backward_values) / step_size**2
    assert_close(solution.gradient(points), first_differences, rtol=1e-4, atol=1e-3)
    assert_close(solution.laplacian(points), second_differences.sum(-1), rtol=1e-2, atol=0.05)
    partial_laplacian = solution.laplacian(points, axes=(1,))
    assert_close(partial_laplacian, second_differences[..., 1], rtol=1e-2, atol=0.05)


@pytest.mark.parametrize("model_name", MODEL_CONFIGS)
def test_prediction_at_grid_nodes_matches_grid_prediction(model_name):
    model = get_fitted_model(model_name)
    assert_close(model.predict(TEST_X, at=GRID), model.predict(TEST_X))


@pytest.mark.parametrize("model_name", MODEL_CONFIGS)
def test_exported_program_matches_predict_for_any_batch_size(model_name, tmp_path):
    model = get_fitted_model(model_name)
    torch.export.save(model.export(), tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2").module()
    for X in (TEST_X[:1], sample_inputs(7, seed=2)):
        assert_close(program(X), tuple(model.predict(X)), rtol=1e-5, atol=1e-7)


def test_export_supports_mask_channels_and_offset():
    X = sample_inputs(10)
    Y = compute_exact_fields(X, DISK.coords)
    model = opuq.NLLDeepONet(X, Y, domain=DISK, offset=lambda X: X[:, 0]).fit()
    program = model.export().module()
    assert_close(program(TEST_X), tuple(model.predict(TEST_X)), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("sigmoid", [False, True])
@pytest.mark.parametrize("sigma_trunk", ["shared", "split", "separate"])
def test_trunk_cache_is_invalidated_by_weight_and_dtype_changes(sigma_trunk, sigmoid):
    network_config = opuq.DeepONet(sigma_trunk=sigma_trunk, sigmoid=sigmoid)
    network = network_config.build(Layout((2,)), Layout((2, 24, 24), DISK), sigma=True).double()
    network.requires_grad_(False)
    assert_close(network(TEST_X), network.evaluate_at(TEST_X, DISK.nodes))
    for parameter in network.parameters():
        parameter.data += 0.1
        assert_close(network(TEST_X), network.evaluate_at(TEST_X, DISK.nodes))
    with patch.object(network.trunk, "forward") as trunk_forward:
        network(TEST_X)
    trunk_forward.assert_not_called()
    X = TEST_X.float()
    assert_close(network.float()(X), network.evaluate_at(X, DISK.nodes), rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize(
    ("sigma_trunk", "expected_count"),
    [("shared", 24 + 72), ("split", 24 + 2 * 72), ("separate", 2 * (24 + 72))],
)
def test_sigma_trunk_determines_trunk_parameter_count(sigma_trunk, expected_count):
    network_config = opuq.DeepONet((8, 8), (8, 8), sigma_trunk=sigma_trunk)
    network = network_config.build(Layout((2,)), Layout((24, 24), DISK), sigma=True)
    assert sum(parameter.numel() for parameter in network.trunk.parameters()) == expected_count


def test_refit_and_load_state_dict_invalidate_trunk_cache():
    model = copy.deepcopy(get_fitted_model("published"))
    initial_prediction = model.predict(TEST_X)
    initial_solution = model.solution(TEST_X[0])
    X = sample_inputs(8)
    new_model = opuq.NLLDeepONet(
        X,
        simulate_fields(X),
        network=opuq.DeepONet(),
        uncertainty=opuq.NLL.published(),
        training=SHORT_TRAINING,
    )
    assert_close(model.fit(1).predict(TEST_X), new_model.fit(1).predict(TEST_X))
    assert_close(initial_solution(np.linspace(0, 1, 12)).mean, initial_prediction.mean[0])
    model.load_state_dict(get_fitted_model("published").state_dict())
    assert_close(model.predict(TEST_X), initial_prediction)


def test_invalid_points_and_inputs_raise():
    with pytest.raises(ValueError, match="2 coordinates"):
        get_disk_model("pod").predict(TEST_X, at=np.zeros((2, 5)))
    with pytest.raises(ValueError, match="inside the domain"):
        get_disk_model("mlp").predict(TEST_X, at=[[0.0, 0.0]])
    with pytest.raises(ValueError, match="one input"):
        get_disk_model("pod").solution(TEST_X)


@pytest.mark.parametrize("model_name", ["deeponet", "fno"])
def test_chunked_prediction_matches_unchunked_prediction(model_name, monkeypatch):
    model = get_fitted_model(model_name)
    X = TEST_X.view(2, 2, 2)
    expected = model.predict(X)
    monkeypatch.setattr(chunking, "_ELEMENTS_PER_CHUNK", 1)
    assert_close(model.predict(X), expected, rtol=1e-5, atol=1e-9)
    assert_close(model.predict_mean(X), expected.mean)


@pytest.mark.parametrize("trunk_type", ["pod", "mlp"])
def test_mean_norms_match_predicted_fields(trunk_type):
    model = get_disk_model(trunk_type)
    expected = model.predict(TEST_X).mean.flatten(2).norm(dim=2)
    assert_close(model.compute_mean_norms(TEST_X), expected)


def test_mean_norms_include_offset_and_conditioning():
    X = sample_inputs(8)
    with_offset = opuq.NLLDeepONet(X, simulate_fields(X), domain=DOMAIN, offset=lambda X: X[:, 0])
    conditioned = get_fitted_model("deeponet").condition_on_observations(
        TEST_X[:1], simulate_fields(TEST_X[:1]) + 1
    )
    for model in (with_offset.fit(), conditioned):
        expected = model.predict(TEST_X).mean.norm(dim=1, keepdim=True)
        assert_close(model.compute_mean_norms(TEST_X), expected)
