"""Quadrature, interpolation and moments on a reference whose nodes move."""

import numpy as np
import pytest
import torch
from meshes import build_l_shape
from torch.testing import assert_close

from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.mesh_prediction import predict_on_mesh
from botorch_opuq.fields.moving_mesh import compute_moving_weights, interpolate_on_moving_mesh

AXIS = np.linspace(0, 1, 9) ** 1.3
DOMAINS = {
    "curve": (Domain.grid(AXIS), 1),
    "grid": (Domain.grid(AXIS, AXIS[::2]), 1),
    "mesh": (Domain.points(build_l_shape(5)), 0.75),
}


@pytest.fixture(params=DOMAINS)
def case(request):
    """Return a domain and its measure."""
    return DOMAINS[request.param]


def test_weights_and_their_gradient_follow_a_dilation(case):
    domain, measure = case
    scales = torch.tensor([[0.5], [3.0]], dtype=torch.float64, requires_grad=True)
    totals = compute_moving_weights(domain, 1 + scales[..., None, None] * domain.nodes).sum(-1)
    assert_close(totals, measure * scales**domain.dim)
    (gradient,) = torch.autograd.grad(totals.sum(), scales)
    assert_close(gradient, measure * domain.dim * scales ** (domain.dim - 1))


def test_interpolation_and_its_gradient_follow_a_translation(case):
    domain, _ = case
    shifts = torch.tensor([0.0, 0.13], dtype=torch.float64, requires_grad=True)
    points = torch.tensor([[0.31, 0.22], [0.9, 0.37]], dtype=torch.float64)[:, : domain.dim]
    values = domain.nodes.sum(1).expand(2, 1, -1)
    result = interpolate_on_moving_mesh(
        domain, domain.nodes + shifts[:, None, None], values, points
    )
    assert_close(result[:, 0], points.sum(1) - domain.dim * shifts[:, None])
    (gradient,) = torch.autograd.grad(result.sum(), shifts)
    assert_close(gradient, torch.full_like(shifts, -2 * domain.dim))


@pytest.mark.parametrize(("value_error", "expected_std"), [(0.0, 0.03), (0.03, 0.0)])
def test_std_includes_position_errors_unless_nodes_slide_along_the_field(
    case, value_error, expected_std
):
    domain, _ = case
    mean = torch.cat([3 * domain.nodes.T[:1], domain.nodes.T])
    root = torch.zeros_like(mean)[None]
    root[0, 0] = value_error
    root[0, 1] = 0.01
    points = torch.full((1, domain.dim), 0.33, dtype=torch.float64)
    point_mean, std = predict_on_mesh(domain, points, mean, root, 0 * mean, is_moving=True)
    assert float(point_mean) == pytest.approx(0.99)
    assert float(std) == pytest.approx(expected_std, abs=1e-6)


def test_extrapolation_is_covered_by_its_std_and_only_remote_points_are_refused(case):
    domain, _ = case
    mean = torch.sin(3 * domain.nodes.T[:1])

    def predict(x):
        points = torch.tensor([[x, 0.2]], dtype=torch.float64)[:, : domain.dim]
        return predict_on_mesh(domain, points, mean, mean[None][:0], 0 * mean, is_moving=False)

    for x in (1.02, 1.2, 2.0):
        point_mean, std = predict(x)
        assert abs(point_mean - np.sin(3 * x)) < 2 * std
    with pytest.raises(ValueError, match="inside the domain"):
        predict(100)
