"""Quadrature and interpolation on a run's own points, against closed forms."""

import numpy as np
import pytest
import torch
from meshes import build_circle, build_holed_cube, build_l_shape, build_lattice, build_sphere
from numpy.testing import assert_allclose, assert_array_equal

from botorch_opuq.fields.mesh import PointSet, compute_mesh_weights, interpolate_on_mesh


def interpolate(coordinates, values, points):
    coordinates, points = (np.reshape(array, (len(array), -1)) for array in (coordinates, points))
    arrays = (np.array(array, float) for array in (coordinates, values, points))
    return interpolate_on_mesh(*map(torch.from_numpy, arrays)).numpy()


@pytest.mark.parametrize(
    ("nodes", "expected", "tolerance"),
    [
        pytest.param(np.r_[0, 0.1, 0.1, 2, 0.7][:, None], 2, 1e-12, id="repeats"),
        pytest.param(build_l_shape(8), 0.75, 1e-12, id="re-entrant corner"),
        pytest.param(build_holed_cube(20), 1 - 0.04 * np.pi, 3e-3, id="hole"),
        pytest.param(build_holed_cube(20) * [1e-6, 1e6], 1 - 0.04 * np.pi, 3e-3, id="units"),
        pytest.param(np.pad(build_l_shape(8), ((0, 0), (0, 1))), 0.75, 1e-12, id="constant z"),
        pytest.param(build_holed_cube(10, (0.5,) * 3, 0.25), 1 - np.pi / 48, 1e-2, id="cavity"),
        pytest.param(build_circle(100), 2 * np.pi, 1e-3, id="curve"),
        pytest.param(build_sphere(500), 4 * np.pi, 1e-2, id="surface"),
    ],
)
def test_weights_sum_to_the_measure(nodes, expected, tolerance):
    assert_allclose(compute_mesh_weights(torch.from_numpy(nodes)).sum(), expected, tolerance)


def test_curve_interpolation_has_high_order_on_uneven_steps():
    points = np.linspace(0, 1, 500)
    errors = []
    for count in (20, 40):
        times = np.linspace(0, 1, count) ** 1.5
        errors.append(abs(interpolate(times, np.sin(8 * times), points) - np.sin(8 * points)).max())
    assert np.log2(errors[0] / errors[1]) > 6


def test_curve_interpolation_spans_decades():
    times = np.geomspace(1e-12, 1e3, 150)
    points = np.geomspace(1e-12, 1e3, 999)
    assert_allclose(interpolate(times, np.log(times), points), np.log(points), atol=1e-3)


@pytest.mark.parametrize("dim", [2, 3])
def test_mesh_interpolation_has_third_order(dim):
    points = np.random.default_rng(0).uniform(0.02, 0.98, (300, dim))
    errors = []
    for nodes in (build_lattice(6, dim), build_lattice(12, dim)):
        estimates = interpolate(nodes, np.exp(nodes.sum(1)), points)
        errors.append(np.linalg.norm(estimates - np.exp(points.sum(1))))
    assert np.log2(errors[0] / errors[1]) > 2.5


def test_tensor_grid_with_stretched_cells_is_interpolated_by_axis():
    nodes = np.stack(np.meshgrid(np.geomspace(1e-9, 1, 60), np.linspace(0, 1, 9)), -1)
    nodes = nodes.reshape(-1, 2)
    points = np.random.default_rng(0).uniform(0.01, 1, (50, 2))
    estimates = interpolate(nodes, nodes[:, 0] ** 3 * nodes[:, 1] ** 2, points)
    assert_allclose(estimates, points[:, 0] ** 3 * points[:, 1] ** 2, atol=1e-12)


@pytest.mark.parametrize("dim", [1, 2])
def test_shock_has_little_overshoot_and_a_matching_error_estimate(dim):
    nodes = build_lattice(30, dim)
    points = np.random.default_rng(0).random((3000, dim))

    def evaluate(x):
        return (x.mean(1) > 0.51) + x[:, 0]

    result = PointSet.from_coordinates(nodes).interpolate(evaluate(nodes)[None], points)
    assert abs(result.values[0] - points[:, 0] - 0.5).max() < 0.55
    squared_error = np.mean((result.values[0] - evaluate(points)) ** 2)
    assert 0.1 < result.variances.mean() / squared_error < 10


def test_repeated_time_with_two_values_is_a_jump_in_any_order():
    times = np.r_[np.linspace(0, 1, 11), np.linspace(1, 2, 11)]
    values = times**2 - 3 * (np.arange(22) > 10)
    for order in (np.arange(22), np.arange(22)[::-1]):
        assert_allclose(interpolate(times[order], values[order], [0.99, 1.01]), [0.9801, -1.9799])


@pytest.mark.parametrize("nodes", [build_lattice(20, 1), build_holed_cube(12), build_sphere(200)])
def test_result_is_exact_at_the_nodes_and_independent_of_their_order(nodes):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(2, len(nodes)))
    order = rng.permutation(len(nodes))
    assert_allclose(interpolate(nodes, values, nodes[order]), values[:, order], atol=1e-12)
    points = 0.99 * nodes
    assert_array_equal(
        interpolate(nodes[order], values[:, order], points), interpolate(nodes, values, points)
    )


def test_points_beyond_the_end_in_a_hole_or_nearest_to_a_gap_are_nan():
    times = np.linspace(0, 1, 21) ** 1.2
    values = np.stack([times, np.where(np.arange(21) == 10, np.nan, times)])
    points = np.array([0.1, times[10] + 0.001, 1.01])
    expected = [[0.1, points[1], np.nan], [0.1, np.nan, np.nan]]
    assert_allclose(interpolate(times, values, points), expected)
    nodes = build_holed_cube(20)
    points = [[0.5, 0.5], [0.5, 0.7], [1.2, 0.5]]
    assert_allclose(interpolate(nodes, nodes[:, 1], points), [np.nan, 0.7, np.nan], 1e-6)
