"""The reference that is built from per-run grids, and the runs' values on it."""

import numpy as np
import pytest
import torch
from meshes import build_circle, build_holed_cube, build_l_shape, build_lattice
from numpy.testing import assert_allclose, assert_array_equal

from botorch_opuq.data.regridding import regrid_new_observations, regrid_observations
from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.observation import Observation

X = np.random.default_rng(0).random((10, 2))


def evaluate_field(points):
    return np.sin(3 * np.asarray(points).sum(-1))


def observe(nodes, offset=0.0):
    nodes = np.array(nodes, float).reshape(len(nodes), -1)
    return Observation(torch.from_numpy(evaluate_field(nodes) + offset), torch.from_numpy(nodes))


def regrid(node_sets, domain=None):
    inputs = X[: len(node_sets)]
    observations = list(map(observe, node_sets, inputs[:, 0]))
    return regrid_observations(observations, torch.from_numpy(inputs), domain)


def compute_errors(output):
    nodes = output.domain.nodes if output.node_coordinates is None else output.node_coordinates
    return abs(output.values[:, 0].numpy() - X[: len(output.values), :1] - evaluate_field(nodes))


def build_steps(ends):
    return [end * np.linspace(0, 1, 40 + index) ** 1.2 for index, end in enumerate(ends)]


def test_interrupted_runs_have_nan_beyond_their_ends():
    ends = np.r_[0.4, 0.7, np.ones(8)]
    output = regrid(build_steps(ends))
    assert output.node_coordinates is None
    assert_array_equal(output.values[:, 0].isnan(), output.domain.axes[0].numpy() > ends[:, None])
    assert np.nanmax(compute_errors(output)) < 1e-8


def test_ends_that_follow_the_inputs_are_geometry():
    output = regrid(build_steps(1 + X[:, 1]))
    assert_allclose(output.node_coordinates[:, -1, 0], 1 + X[:, 1])
    assert compute_errors(output).max() < 1e-6


def test_random_ends_of_similar_curves_are_interruptions():
    ends = np.random.default_rng(1).uniform(2, 6, 10)
    output = regrid(build_steps(ends))
    assert output.node_coordinates is None
    assert output.domain.axes[0][-1] == pytest.approx(ends.max())


def test_last_step_beyond_a_shared_end_is_not_geometry():
    output = regrid([np.arange(0, 1 + step, step) for step in np.linspace(0.021, 0.034, 10)])
    assert output.node_coordinates is None
    assert 1 <= output.domain.axes[0][-1] < 1.021
    assert compute_errors(output).max() < 1e-8


def test_reference_axis_has_the_density_of_the_runs():
    axis = regrid([np.geomspace(1e-9, 1, 90 + index) for index in range(5)]).domain.axes[0]
    # The runs have about 10 points in each decade, and the reference oversamples them twofold.
    assert_allclose(np.histogram(axis.log10(), np.arange(-9, 0))[0], 20, atol=1)


@pytest.mark.parametrize("nodes", [build_lattice(30, 1), build_holed_cube(12), build_circle(40)])
def test_permutations_of_one_point_set_are_not_interpolated(nodes):
    rng = np.random.default_rng(0)
    output = regrid([rng.permutation(nodes) for _ in range(3)])
    assert output.node_coordinates is None
    assert_array_equal(output.domain.nodes, np.unique(nodes, axis=0))
    assert compute_errors(output).max() < 1e-15


def test_remeshed_region_is_not_morphed():
    output = regrid([build_holed_cube(15 + index) for index in range(6)])
    assert output.node_coordinates is None
    assert compute_errors(output).max() < 3e-3


@pytest.mark.parametrize("run_count", [2, 10])
def test_nodes_on_a_moving_hole_stay_on_it(run_count):
    centers = 0.35 + 0.3 * X[:run_count]
    node_sets = [build_holed_cube(16 + row, center, 0.18) for row, center in enumerate(centers)]
    output = regrid(node_sets)
    radii = np.linalg.norm(output.node_coordinates.numpy() - centers[:, None], axis=2)
    is_on_hole = (radii < 0.181).any(0)
    assert is_on_hole.sum() >= 20
    assert_allclose(radii[:, is_on_hole], 0.18, atol=3e-3)
    assert compute_errors(output).max() < 5e-3
    reversed_output = regrid([nodes[::-1] for nodes in node_sets])
    assert_array_equal(reversed_output.node_coordinates, output.node_coordinates)
    assert_array_equal(reversed_output.values, output.values)


def test_corners_correspond_and_extrema_are_kept_also_for_new_runs():
    widths = 0.35 + 0.3 * X[:, 0]
    node_sets = [build_l_shape(7 + row % 3, width) for row, width in enumerate(widths)]
    output = regrid(node_sets[:8])
    corners = np.c_[widths, np.full(10, 0.5)]
    index = (output.node_coordinates[0] - torch.from_numpy(corners[0])).norm(dim=1).argmin()
    assert_allclose(output.node_coordinates[:, index], corners[:8], atol=1e-9)
    maxima = [evaluate_field(nodes).max() for nodes in node_sets[:8]]
    assert_allclose(output.values.amax((1, 2)), maxima + X[:8, 0])

    initial = output.node_coordinates.mean(0).expand(2, -1, -1)
    new_output = regrid_new_observations(list(map(observe, node_sets[8:])), output.domain, initial)
    assert_allclose(new_output.node_coordinates[:, index], corners[8:], atol=1e-9)


def test_changing_topology_gives_fixed_nodes_with_nan_in_holes():
    output = regrid(
        [build_holed_cube(18), build_lattice(17), build_holed_cube(19), build_lattice(16)]
    )
    assert output.node_coordinates is None
    radii = (output.domain.nodes - 0.5).norm(dim=1)
    assert (radii < 0.1).any()
    assert output.values[::2, 0, radii < 0.15].isnan().all()
    assert not output.values[1::2].isnan().any()
    assert not output.values[..., radii > 0.2].isnan().any()


@pytest.mark.parametrize(("point_count", "expected"), [(12, True), (600, False)])
def test_runs_are_sparse_if_their_points_do_not_resolve_the_field(point_count, expected):
    axis = np.linspace(0, 1, 30)
    node_sets = np.random.default_rng(0).random((6, point_count, 2))
    assert regrid(node_sets, Domain.grid(axis, axis)).is_sparse == expected


@pytest.mark.parametrize("ends", [np.ones(8), 1 + X[:8, 1]])
def test_empty_and_single_point_runs_do_not_shape_the_reference(ends):
    observations = [*map(observe, build_steps(ends)), observe([0.0]), None]
    output = regrid_observations(observations, torch.from_numpy(X))
    (node_count,) = output.domain.shape
    assert (~output.values[:, 0].isnan()).sum(1).tolist() == [node_count] * 8 + [1, 0]


def test_value_with_a_huge_noise_variance_does_not_affect_its_neighbors():
    observations = list(map(observe, build_steps([1, 1, 1])))
    variances = [torch.full_like(each.channel_values, 1e-6) for each in observations]
    observations[0].values[20] = 50
    variances[0][0, 20] = 1e6
    output = regrid_observations(observations, torch.from_numpy(X[:3]), noise_variances=variances)
    assert np.nanmax(abs(output.values.numpy() - evaluate_field(output.domain.nodes))) < 1e-6


def test_domain_of_another_dimension_is_refused():
    with pytest.raises(ValueError, match="Expected points with 1 coordinates"):
        regrid([build_lattice(4)], Domain.grid([0, 1]))
