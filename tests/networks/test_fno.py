import numpy as np
import pytest
import torch
from torch.testing import assert_close

import botorch_opuq as opuq
from botorch_opuq.fields.layout import Layout
from botorch_opuq.networks.grid import Grid
from botorch_opuq.networks.spectral import SpectralLayer, TruncatedDFT

SHORT_TRAINING = opuq.Adam(2)


def sample_heat_solutions(point_count, run_count, seed):
    """Sample periodic initial states, and the heat equation's exact solutions at t = 0.2."""
    wavenumbers = torch.arange(1, 4)[:, None]
    basis = torch.exp(1j * wavenumbers * torch.arange(point_count) * 2 * torch.pi / point_count)
    generator = torch.Generator().manual_seed(seed)
    coefficients = torch.randn(run_count, 3, dtype=torch.cfloat, generator=generator)
    decayed_basis = basis * (-0.2 * wavenumbers**2).exp()
    return (coefficients @ basis).real, (coefficients @ decayed_basis).real


def build_disk_inputs(size):
    """Build a masked `size x size` disk, and 8 linear functions that are NaN outside it."""
    x = np.linspace(-1, 1, size)
    domain = opuq.Domain.grid(x, x, mask=np.add.outer(x**2, x**2) < 0.9)
    X = torch.linspace(1, 2, 8)[:, None, None] * domain.coords[..., 0]
    return domain, X.where(domain.mask, torch.nan)


def interpolate_periodic_rows(rows, point_count):
    old_coordinates = np.arange(rows.shape[1]) / rows.shape[1]
    new_coordinates = np.arange(point_count) / point_count
    values = [np.interp(new_coordinates, old_coordinates, row, period=1) for row in rows.numpy()]
    return rows.new_tensor(np.array(values))


def compute_coverage(error, half_width):
    return (error.abs() < half_width).float().mean()


@pytest.mark.parametrize(
    ("shape", "mode_counts"), [((11,), (4,)), ((8, 7), (3, 2)), ((5, 8, 7), (2, 3, 3))]
)
@pytest.mark.parametrize("periodic", [True, False])
def test_spectral_layer_matches_an_fft_implementation(shape, mode_counts, periodic):
    domain = opuq.Domain.grid(*map(np.arange, shape), periodic=True) if periodic else None
    x = torch.randn(*shape, 2, 3).double()
    dft = TruncatedDFT(Grid(shape, 1, 1, domain), mode_counts, padding=1.0, reference=x)
    layer = SpectralLayer(dft.mode_count, 3).double()

    grid_axes = tuple(range(len(shape)))
    padded_shape = shape if periodic else tuple(2 * size for size in shape)
    wavenumbers = [
        torch.arange(1 - count if axis else 0, count) for axis, count in enumerate(mode_counts)
    ]
    indices = torch.meshgrid(*wavenumbers, indexing="ij")
    spectrum = torch.fft.fftn(x, padded_shape, grid_axes)
    weights = torch.complex(layer.real_weight, layer.imaginary_weight).view(*indices[0].shape, 3, 3)
    mixed_spectrum = torch.zeros_like(spectrum).index_put(indices, spectrum[indices] @ weights)
    mixed_spectrum[1:] *= 2
    convolution = torch.fft.ifftn(mixed_spectrum, dim=grid_axes).real[tuple(map(slice, shape))]
    assert_close(layer(x, dft), convolution + layer.pointwise_linear(x))


@pytest.mark.parametrize(
    ("input_shape", "output_shape", "expected_grid"),
    [
        ((9,), (9,), ((9,), 1, 1)),
        ((7, 5), (3, 2, 7, 5), ((7, 5), 1, 6)),
        ((1, 7, 5), (1, 7, 5), ((7, 5), 1, 1)),
        ((7, 5, 1), (7, 5, 1), ((7, 5), 1, 1)),
        ((2, 9), (9,), ((9,), 2, 1)),
        ((4, 5, 6), (4, 5, 6), ((4, 5, 6), 1, 1)),
    ],
)
@pytest.mark.parametrize("sigma", ["slice", "point"])
def test_grid_is_inferred_without_a_domain(input_shape, output_shape, expected_grid, sigma):
    grid = Grid.from_layouts(Layout(input_shape), Layout(output_shape))
    assert (grid.shape, grid.input_channel_count, grid.output_channel_count) == expected_grid
    X = torch.randn(6, *input_shape)
    Y = torch.randn(6, *output_shape)
    model = opuq.NLLFNO(X, Y, network=opuq.FNO(8, sigma=sigma), training=SHORT_TRAINING).fit()
    mean, std = model.predict(X[:2])
    assert mean.shape == std.shape == (2, *output_shape)
    assert (std > 0).all()


def test_heat_equation_fit_meets_error_and_coverage_thresholds_at_any_resolution():
    domain = opuq.Domain.grid(np.arange(16) / 16, periodic=True)
    train_X, train_Y = sample_heat_solutions(16, 64, seed=0)
    model = opuq.NLLFNO(train_X, train_Y, domain=domain, training=opuq.Adam(60)).fit()
    for point_count in (16, 24, 49):
        X, Y = sample_heat_solutions(point_count, 50, seed=1)
        mean, std = model.predict(X)
        assert (mean - Y).norm() < 0.04 * Y.norm()
        assert compute_coverage(mean - Y, 2 * std) > 0.88
        if point_count == 16:
            # A Gaussian has 38% of its mass within σ / 2, and 68% if σ is twice too large.
            assert compute_coverage(mean - Y, std / 2) < 0.6
        else:
            # On another grid, σ also includes the error of interpolating from the training grid.
            _, coarse_Y = sample_heat_solutions(16, 50, seed=1)
            interpolation_error = interpolate_periodic_rows(coarse_Y, point_count) - Y
            assert std.norm() < 1.5 * (mean - Y).norm().hypot(interpolation_error.norm())


@pytest.mark.parametrize(
    "network", [opuq.FNO(8), opuq.FNO(8, kernel=3), opuq.ConvDeepONet(8, 16, 3)]
)
def test_masked_values_are_ignored_and_predicted_as_zero(network):
    domain, X = build_disk_inputs(9)
    model = opuq.OperatorModel(
        network, X, 2 * X, domain=domain, input_domain=domain, training=SHORT_TRAINING
    ).fit()
    mean, std = model.predict(X)
    assert model.num_outputs == domain.mask.sum()
    assert (std[:, domain.mask] > 0).all()
    assert not mean[:, ~domain.mask].any()
    assert torch.equal(model.predict(X.nan_to_num(7)).mean, mean)


def test_prediction_on_a_finer_masked_grid_uses_the_given_domain():
    coarse_domain, coarse_X = build_disk_inputs(11)
    fine_domain, fine_X = build_disk_inputs(21)
    model = opuq.NLLFNO(
        coarse_X,
        2 * coarse_X,
        domain=coarse_domain,
        input_domain=coarse_domain,
        training=opuq.Adam(150),
    ).fit()
    with pytest.raises(ValueError, match="domain="):
        model.predict(fine_X)
    regridded = model.predict(coarse_X, domain=coarse_domain)
    assert_close(regridded, model.predict(coarse_X), rtol=0, atol=1e-6)
    expected = 2 * fine_X.nan_to_num()
    error = model.predict(fine_X, domain=fine_domain).mean - expected
    assert error.norm() < 0.1 * expected.norm()


def test_inputs_without_a_grid_are_rejected():
    with pytest.raises(ValueError, match="input_map="):
        opuq.NLLFNO(torch.rand(5, 2), torch.rand(5, 9))
    with pytest.raises(ValueError, match="scattered"):
        opuq.NLLFNO(torch.rand(5, 9), torch.rand(5, 9), domain=opuq.Domain.points(torch.rand(9, 2)))


@pytest.mark.parametrize("run_count", [1, 2, 3])
def test_fit_to_very_few_runs_meets_coverage_thresholds(run_count):
    train_X, train_Y = sample_heat_solutions(16, run_count, seed=0)
    X, Y = sample_heat_solutions(16, 50, seed=1)
    mean, std = opuq.NLLFNO(train_X, train_Y, training=opuq.Adam(100)).fit().predict(X)
    assert compute_coverage(mean - Y, 2 * std) > 0.8
    # A Gaussian has 95% of its mass within σ / 2 if σ is four times too large.
    assert compute_coverage(mean - Y, std / 2) < 0.9
