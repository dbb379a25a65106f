"""Models of runs that each have their own grid, mesh or extent."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from toy import BOUNDS, DOMAIN, GRID, sample_inputs, simulate_fields

import botorch_opuq as opuq
from botorch_opuq.data import flat_outputs

X = sample_inputs(24)
TEST_X = sample_inputs(8, seed=1)


def evaluate_curve(x, times):
    return x[0] * torch.sin(3 * times + x[1])


def simulate_curves(X, *, is_moving):
    """Return one `Field` per input, with uneven steps up to 1, or up to `x[0]` if `is_moving`."""
    fields = []
    for index, x in enumerate(X):
        times = torch.linspace(0, 1, 40 + index, dtype=torch.float64) ** (1 + x[1] / 10)
        times = times * x[0] if is_moving else times
        fields.append(opuq.Field(evaluate_curve(x, times), times))
    return fields


def simulate_ellipses(X):
    """Return one `Field` per input, on a different mesh of an ellipse with the half-axis `x[0]`."""
    fields = []
    for index, x in enumerate(X.numpy()):
        rings = [
            radius * np.exp(2j * np.pi * np.arange(count) / count)
            for radius in np.linspace(0, 1, 7)
            for count in [1 + int((40 + index) * radius)]
        ]
        disk = np.random.default_rng(index).permutation(np.concatenate(rings))
        points = np.c_[x[0] * disk.real, disk.imag]
        fields.append(opuq.Field(x[1] + points[:, 0] + points[:, 1] ** 2, points))
    return fields


def compute_relative_error(predictions, fields):
    expected = torch.cat([torch.as_tensor(field.values) for field in fields])
    return float((torch.cat(predictions) - expected).norm() / expected.norm())


@pytest.fixture(scope="module", params=["fixed", "moving", "mesh"])
def case(request):
    """Return the fitted model and the test runs."""
    if request.param == "mesh":
        train_Y, test_Y = map(simulate_ellipses, (X, TEST_X))
    else:
        is_moving = request.param == "moving"
        train_Y, test_Y = (simulate_curves(inputs, is_moving=is_moving) for inputs in (X, TEST_X))
    return opuq.NLLDeepONet(X, train_Y).fit(), test_Y


def test_prediction_at_each_runs_own_points(case):
    model, fields = case
    mean, std = model.predict(TEST_X, at=[field.coordinates for field in fields])
    assert [len(row) for row in std] == [len(field.values) for field in fields]
    assert compute_relative_error(mean, fields) < 0.02
    assert_close(model.solution(TEST_X[0])(fields[0].coordinates), (mean[0], std[0]))


def test_predicted_coordinates_span_each_run(case):
    model, fields = case
    coordinates = model.predict_coordinates(TEST_X)
    assert coordinates.shape[:-1] == model.predict_mean(TEST_X).shape
    for nodes, field in zip(coordinates, fields, strict=True):
        expected = torch.as_tensor(field.coordinates).reshape(len(field.values), -1).amax(0)
        assert_close(nodes.amax(0), expected, rtol=0.02, atol=0)


def test_integral_matches_the_runs_own_quadrature(case):
    model, fields = case
    expected = opuq.Integral().evaluate(fields)
    actual = model.quantity(opuq.Integral()).posterior(TEST_X[:, None]).mean.flatten()
    assert (actual - expected).norm() < 0.02 * expected.norm()


def test_predictions_at_points_are_differentiable(case):
    model, fields = case
    points = torch.as_tensor(fields[0].coordinates)[5:9] * 0.9
    inputs = TEST_X[:1].clone().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda X: model.predict(X, at=points).mean, inputs, eps=1e-5, atol=0.03, rtol=0
    )


def test_spatial_gradient_matches_closed_form(case):
    model, _ = case
    x = BOUNDS.mean(0)
    if model.domain.dim == 1:
        points = torch.tensor([[0.2], [0.4]], dtype=torch.float64)
        expected = 3 * x[0] * torch.cos(3 * points + x[1])
    else:
        points = torch.tensor([[0.1, 0.3], [-0.2, -0.5]], dtype=torch.float64)
        expected = torch.stack([torch.ones(2).double(), 2 * points[:, 1]], 1)
    assert (model.solution(x).gradient(points) - expected).norm() < 0.05 * expected.norm()


def test_conditioning_on_fields_reduces_the_variance(case):
    model, fields = case
    conditioned = model.condition_on_observations(TEST_X[:2], fields[:2])
    variances = [item.posterior(TEST_X[:2]).variance.sum() for item in (model, conditioned)]
    assert variances[1] < variances[0]
    mean = conditioned.predict(TEST_X[:2], at=[field.coordinates for field in fields[:2]]).mean
    assert compute_relative_error(mean, fields[:2]) < 0.02


def test_loaded_model_keeps_its_runs_and_does_not_regrid(case, tmp_path, monkeypatch):
    model, fields = case
    points = [field.coordinates for field in fields]
    model.save(tmp_path / "model")
    monkeypatch.delattr(flat_outputs, "regrid_observations")
    loaded = opuq.load(tmp_path / "model")
    expected = model.predict(TEST_X, at=points)
    assert_close(loaded.predict(TEST_X, at=points), expected, rtol=0, atol=0)
    assert_close(loaded.fit().predict(TEST_X, at=points), expected, rtol=0, atol=0)
    original, restored = (item.dataset.get_result(3)[""] for item in (model, loaded))
    assert torch.equal(restored.values, original.values)
    assert torch.equal(restored.coordinates, original.coordinates)


def test_exported_program_returns_moving_coordinates(case):
    model, _ = case
    expected = tuple(model.predict(TEST_X))
    if model.output_layout.blocks[0].is_moving:
        expected += (model.predict_coordinates(TEST_X),)
    assert_close(model.export().module()(TEST_X), expected)


def test_fields_on_one_grid_equal_arrays_with_a_domain():
    Y = simulate_fields(X[:8])
    expected = opuq.NLLDeepONet(X[:8], Y, domain=DOMAIN).fit().predict(TEST_X)
    actual = opuq.NLLDeepONet(X[:8], [opuq.Field(y, GRID) for y in Y]).fit().predict(TEST_X)
    assert_close(actual, expected, rtol=0, atol=0)


def test_per_value_variances_follow_each_runs_points():
    fields = simulate_curves(X[:8], is_moving=False)
    variances = [1e-4 * (1 + 99 * (field.coordinates > 0.5)) for field in fields]
    noise_std = opuq.NLLDeepONet(X[:8], fields, variances, domain=DOMAIN).fit().noise_std
    assert_close(noise_std, 0.01 + 0.09 * (GRID > 0.5).double(), rtol=0.01, atol=0)
    with pytest.raises(ValueError, match="does not fit run 0"):
        opuq.NLLDeepONet(X[:8], fields, variances[::-1])


def test_noise_is_inferred_on_own_grids():
    generator = np.random.default_rng(0)
    fields = [
        opuq.Field(field.values.numpy() + generator.normal(0, 0.02, 40 + row), field.coordinates)
        for row, field in enumerate(simulate_curves(X, is_moving=False))
    ]
    assert float(opuq.NLLDeepONet(X, fields).fit().noise_std.mean()) == pytest.approx(0.02, rel=0.3)
