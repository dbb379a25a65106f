"""Named, complex, scalar and partly observed outputs, and their noise variances."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from toy import DOMAIN, GRID, get_fitted_model, sample_inputs, simulate_fields

import botorch_opuq as opuq
from botorch_opuq.data.dataset import FieldDataset

X = sample_inputs(24)
Y = simulate_fields(X)
TEST_X = sample_inputs(20, seed=1)
FINE_GRID = torch.linspace(0, 2, 500, dtype=torch.float64)
DOMAINS = {"stress": opuq.Domain.grid(FINE_GRID), "impedance": DOMAIN}


def simulate_outputs(X):
    return {
        "stress": 1e9 * X[:, :1] * torch.cos(FINE_GRID + X[:, 1:]),
        "impedance": X[:, :1] * torch.exp(1j * (GRID + X[:, 1:])),
        "mass": 1e-6 * X[:, 0].square() * X[:, 1],
    }


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.fixture(scope="module")
def model():
    return opuq.NLLDeepONet(X, simulate_outputs(X), domain=DOMAINS).fit()


def test_each_output_keeps_its_shape_type_and_accuracy(model):
    mean, std = model.predict(TEST_X)
    for name, expected in simulate_outputs(TEST_X).items():
        assert mean[name].shape == std[name].shape == expected.shape
        assert (mean[name].dtype, std[name].dtype) == (expected.dtype, torch.float64)
        assert compute_relative_error(mean[name], expected) < 0.005
        assert ((mean[name] - expected).abs() < 3 * std[name]).double().mean() > 0.9
    assert_close(model.predict_mean(TEST_X), mean)
    assert model.predict(TEST_X[:0]).mean["impedance"].shape == (0, 12)


def test_prediction_at_points_by_name_and_per_input(model):
    points = torch.tensor([0.15, 0.62], dtype=torch.float64)
    expected = TEST_X[:, :1] * torch.exp(1j * (points + TEST_X[:, 1:]))
    shared = model.predict(TEST_X, at=points).mean
    assert compute_relative_error(shared["impedance"], expected) < 0.005
    assert (shared["stress"].shape, shared["mass"].shape) == ((20, 2), (20,))
    by_name = model.predict(TEST_X[:2], at={"impedance": [points[:1], points]}).mean
    assert_close(by_name["impedance"], [shared["impedance"][0, :1], shared["impedance"][1]])
    assert by_name["stress"].shape == (2, 500)
    solution = model.solution(TEST_X[0])
    assert_close(solution(points).mean, {name: values[0] for name, values in shared.items()})
    gradient = solution.gradient(points)["impedance"][:, 0]
    assert compute_relative_error(gradient, 1j * expected[0]) < 0.02
    with pytest.raises(ValueError, match="each of the 20 inputs"):
        model.predict(TEST_X, at=[points, points])
    with pytest.raises(ValueError, match="among the outputs"):
        model.predict(TEST_X, at={"strain": points})


def test_quantities_by_name_and_linear_offsets(model):
    mass = model.predict(TEST_X).mean["mass"]
    quantity_model = model.quantity(opuq.Output("mass") - 1)
    assert_close(quantity_model.posterior(TEST_X).mean[:, 0], mass - 1, rtol=0, atol=1e-12)
    value = mass[:1, None] * 1.001 - 1
    conditioned = quantity_model.condition_on_observations(TEST_X[:1], value)
    assert_close(conditioned.posterior(TEST_X[:1]).mean, value, rtol=0, atol=1e-10)


def test_saved_and_exported_model_predicts_identically(model, tmp_path):
    model.save(tmp_path / "model")
    loaded = opuq.load(tmp_path / "model")
    expected = model.predict(TEST_X)
    assert_close(loaded.predict(TEST_X), expected, rtol=0, atol=0)
    assert loaded.config.domain.keys() == DOMAINS.keys()
    assert_close(loaded.export().module()(TEST_X), tuple(expected))
    copy = opuq.OperatorModel.from_dataset(loaded.config, loaded.dataset)
    assert torch.equal(copy.data.Y, model.data.Y)


def test_offset_applies_to_the_named_output():
    def compute_offset(X):
        return {"mass": 1e3 * torch.sin(40 * X[:, 0])}

    def simulate(X):
        return {"curve": simulate_fields(X), "mass": X[:, 1] + compute_offset(X)["mass"]}

    mean = opuq.NLLDeepONet(X, simulate(X), offset=compute_offset).fit().predict_mean(TEST_X)
    assert_close(mean, simulate(TEST_X), rtol=0, atol=0.05)


@given(st.lists(st.permutations(["stress", "impedance", "mass"]), min_size=4, max_size=4))
def test_order_of_outputs_does_not_matter(model, orders):
    outputs = simulate_outputs(X[:4])
    runs = [{name: outputs[name][row] for name in order} for row, order in enumerate(orders)]
    assert torch.equal(model.flatten_results(X[:4], runs), model.data.Y[:4])
    assert torch.equal(opuq.NLLDeepONet(X[:4], runs, domain=DOMAINS).data.Y, model.data.Y[:4])


@given(st.permutations(range(3)), st.permutations(range(3)))
def test_labelled_channels_and_their_variances_are_aligned(value_order, variance_order):
    values = torch.stack([Y, 2 * Y, Y**2], 1)[:4]
    coords = {"channel": ["u", "v", "w"], "t": GRID.numpy()}
    array = xr.DataArray(values.numpy(), coords, ("run", "channel", "t"))
    runs = [array[0], *array[1:].isel(channel=value_order)]
    variances = (array**2).isel(channel=variance_order).transpose("run", "t", "channel")
    data = opuq.NLLDeepONet(X[:4], runs, variances).data
    assert_close(data.Y, values.flatten(1))
    assert_close(data.Yvar, values.flatten(1) ** 2)


@pytest.mark.parametrize(
    "variances",
    [
        {"curve": 0.04, "phasor": 0.01},
        {"phasor": np.full(24, 0.01), "curve": np.full((24, 12), 0.04)},
        [{"curve": np.full(12, 0.04), "phasor": 0.01}] * 24,
        pd.DataFrame({"phasor": [0.01] * 24, "curve": [0.04] * 24}),
    ],
    ids=["numbers", "arrays", "runs", "DataFrame"],
)
def test_every_form_of_train_yvar_sets_noise_std(variances):
    model = opuq.NLLDeepONet(X, {"curve": Y, "phasor": torch.exp(1j * X[:, 1])}, variances).fit()
    assert_close(model.noise_std["curve"], torch.full((12,), 0.2).double())
    assert_close(model.noise_std["phasor"], torch.tensor(0.1).double())


def test_train_yvar_without_an_output_raises():
    with pytest.raises(ValueError, match="variances for all outputs"):
        opuq.NLLDeepONet(X, {"curve": Y, "mass": X[:, 0]}, {"curve": 0.1})


def test_table_columns_are_scaled_separately_unless_they_form_a_curve():
    columns = {"drag": 1e-6 * X[:, 0] * X[:, 1] ** 2, "lift": 1e6 * X[:, 0].sin()}
    table_mean = opuq.NLLDeepONet(X, pd.DataFrame(columns)).fit().predict_mean(TEST_X)
    named_mean = opuq.NLLDeepONet(X, columns).fit().predict_mean(TEST_X)
    assert_close(table_mean, torch.stack(list(named_mean.values()), 1), rtol=1e-9, atol=0)
    curve = pd.DataFrame(Y[:8].numpy()).add_prefix("t")
    expected = opuq.NLLDeepONet(X[:8], Y[:8]).fit().predict(TEST_X)
    assert_close(opuq.NLLDeepONet(X[:8], curve).fit().predict(TEST_X), expected, rtol=0, atol=0)


def test_failed_runs_and_omitted_outputs_are_unobserved():
    runs = [None, np.nan, {"curve": opuq.Field(Y[2], GRID)}, {"mass": 2.0}]
    runs += [{"curve": opuq.Field(y, GRID), "mass": 1.0} for y in Y[4:8]]
    values = opuq.NLLDeepONet(X[:8], runs, {"curve": 1e-4, "mass": 0}, domain=DOMAIN).data.Y
    assert values.isfinite().sum(1).tolist() == [0, 0, 12, 1, 13, 13, 13, 13]


def test_result_that_does_not_fit_names_its_run():
    with pytest.raises(ValueError, match=r"run 2 does not fit.*pad it with NaN"):
        opuq.NLLDeepONet(X[:4], [Y[0], Y[1], Y[2, :9], Y[3]])


def test_masks_nan_and_empty_runs_are_unobserved():
    is_missing = np.random.default_rng(0).random(Y.shape) < 0.1
    model = opuq.NLLDeepONet(X, np.where(is_missing, np.nan, Y)).fit()
    assert compute_relative_error(model.get_completed_values(), Y) < 0.005
    assert torch.equal(model.get_completed_values()[~is_missing], Y[~is_missing])
    runs = [*np.ma.array(np.where(is_missing, -9999, Y), mask=is_missing), np.full(12, np.nan)]
    masked_model = opuq.NLLDeepONet(torch.cat([X, TEST_X[:1]]), runs).fit()
    assert_close(masked_model.predict(TEST_X), model.predict(TEST_X), rtol=0, atol=0)


def test_conditioning_on_a_partial_run_is_accurate_and_not_overconfident():
    model = get_fitted_model("deeponet")
    x = TEST_X[:1]
    prior = model.posterior(x)
    truth = prior.rsample()[0]
    covariance = prior.distribution.covariance_matrix
    for observed_count in (1, 10):
        values = truth.where(torch.arange(12) < observed_count, torch.nan)
        posterior = model.condition_on_observations(x, values).posterior(x)
        cross_covariance = covariance[:observed_count]
        gain = torch.linalg.pinv(cross_covariance[:, :observed_count], 1e-10) @ cross_covariance
        exact_variance = (covariance - cross_covariance.T @ gain).diagonal()
        assert (posterior.variance[0] > 0.99 * exact_variance).all()
        errors = (posterior.mean - truth).abs() / prior.variance.sqrt()
        assert errors[0, :observed_count].max() < 0.02
    assert (posterior.variance < 0.1 * prior.variance).all()


def test_selected_runs_keep_their_variances():
    dataset = FieldDataset.from_runs(X, {"curve": Y}, {"curve": Y**2}).select_runs([5, 2])
    model = opuq.OperatorModel.from_dataset(opuq.ModelConfig(), dataset)
    assert_close(
        (model.data.X, model.data.Y, model.data.Yvar), (X[[5, 2]], Y[[5, 2]], Y[[5, 2]] ** 2)
    )
