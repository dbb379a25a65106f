"""Every supported data format gives the reference prediction; invalid data raises an error."""

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from toy import (
    DOMAIN,
    SHORT_TRAINING,
    build_model,
    get_fitted_model,
    sample_inputs,
    simulate_fields,
)

import botorch_opuq as opuq
from botorch_opuq.utils import chunking, memory

X = sample_inputs(12).numpy()
Y = simulate_fields(sample_inputs(12)).numpy()
TEST_X = sample_inputs(20, seed=1).numpy()
TEST_Y = simulate_fields(torch.tensor(TEST_X))


def fit_and_predict(train_X, train_Y, test_X=TEST_X, **options):
    return opuq.NLLDeepONet(train_X, train_Y, **options).fit().predict(test_X)


@pytest.fixture(scope="module")
def reference():
    return fit_and_predict(X, Y)


def create_read_only_memmap(values, path):
    np.save(path.with_suffix(".npy"), values)
    return np.load(path.with_suffix(".npy"), mmap_mode="r")


def create_h5py_dataset(values, path):
    return h5py.File(path, "w").create_dataset("values", data=values)


def append_constant_column(values):
    return np.c_[values, np.full(len(values), 7.0)]


CONVERTERS = {
    "list": lambda values, _: values.tolist(),
    "list of tensors": lambda values, _: list(torch.tensor(values)),
    "requires_grad": lambda values, _: torch.tensor(values, requires_grad=True),
    "negative strides": lambda values, _: values[::-1].copy()[::-1],
    "Fortran order": lambda values, _: np.asfortranarray(values),
    "big-endian": lambda values, _: values.astype(">f8"),
    "DataFrame": lambda values, _: pd.DataFrame(values, index=np.arange(len(values))[::-1] * 2),
    "memmap": create_read_only_memmap,
    "h5py": create_h5py_dataset,
}


@pytest.mark.parametrize("container_name", CONVERTERS)
def test_container_type_does_not_change_the_prediction(container_name, reference, tmp_path):
    convert = CONVERTERS[container_name]
    arrays = [convert(values, tmp_path / str(index)) for index, values in enumerate((X, Y, TEST_X))]
    assert_close(fit_and_predict(*arrays), reference, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [bool, np.int32, np.uint8, np.float16, np.float32])
def test_input_dtype_does_not_change_the_prediction(dtype):
    inputs = np.random.default_rng(0).integers(0, 2, (12, 9)).astype(dtype)
    expected = fit_and_predict(inputs.astype(float), Y, inputs.astype(float))
    assert_close(fit_and_predict(inputs, Y, inputs), expected, rtol=0, atol=1e-6)


def test_trailing_singleton_axes_are_optional(reference):
    expected = fit_and_predict(X[:, :1], Y, TEST_X[:, :1])
    assert_close(fit_and_predict(X[:, 0], Y, TEST_X[:, 0]), expected)
    assert_close(fit_and_predict(X, Y[..., None], domain=DOMAIN).mean, reference.mean[..., None])
    assert fit_and_predict(X, Y[:, 0]).mean.shape == (20, 1)


@given(st.integers(-40, 30), st.integers(-40, 30), st.sampled_from(["deeponet", "published"]))
def test_prediction_is_equivariant_to_units(input_exponent, output_exponent, model_name):
    input_scale = np.array([2.0**input_exponent, 1])
    output_scale = 2.0**output_exponent
    expected = build_model(model_name, X, Y).fit().predict(TEST_X)
    scaled_model = build_model(model_name, X * input_scale, Y * output_scale).fit()
    actual = [moment / output_scale for moment in scaled_model.predict(TEST_X * input_scale)]
    assert_close(actual, list(expected), rtol=1e-5, atol=1e-8)


def test_large_offsets_and_unequal_channel_scales_preserve_accuracy(reference):
    fields = np.stack([1e-12 * Y, 1e9 + 1e4 * Y], 1)
    mean = fit_and_predict(X + 1e6, fields, TEST_X + 1e6, domain=DOMAIN).mean
    for channel in (mean[:, 0] * 1e12, (mean[:, 1] - 1e9) / 1e4):
        assert (channel - TEST_Y).norm() < 1.5 * (reference.mean - TEST_Y).norm()


@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=3),
    st.lists(st.integers(1, 4), min_size=1, max_size=4),
    st.integers(1, 9),
)
def test_arbitrary_shapes_and_run_counts_are_supported(input_shape, output_shape, run_count):
    train_X = torch.rand(run_count, *input_shape)
    train_Y = torch.rand(run_count, *output_shape)
    mean, std = fit_and_predict(train_X, train_Y, torch.rand(2, *input_shape))
    assert mean.shape == std.shape == (2, *output_shape)
    assert mean.isfinite().all()
    assert (std.isfinite() & (std > 0)).all()


def test_nan_outside_the_mask_is_ignored():
    mask = np.arange(12) % 5 > 0
    domain = opuq.Domain.grid(DOMAIN.axes[0], mask=mask)
    expected = fit_and_predict(X, Y, domain=domain)
    assert_close(fit_and_predict(X, np.where(mask, Y, np.nan), domain=domain), expected)


@pytest.mark.parametrize(
    ("model_name", "tolerance"), [("deeponet", 1e-9), ("fno", 0.9), ("published", 0.9)]
)
def test_constant_outputs_are_reproduced(model_name, tolerance):
    mean, std = build_model(model_name, X, np.full_like(Y, 3.0)).fit().predict(TEST_X)
    assert_close(mean, torch.full_like(mean, 3.0), rtol=0, atol=tolerance)
    assert std.isfinite().all()


def test_duplicate_runs_do_not_change_the_prediction(reference):
    prediction = fit_and_predict(np.vstack([X, X[:5]]), np.vstack([Y, Y[:5]]))
    assert_close(prediction, reference, rtol=0, atol=0)


def test_constant_input_column_preserves_accuracy(reference):
    mean = fit_and_predict(append_constant_column(X), Y, append_constant_column(TEST_X)).mean
    assert (mean - TEST_Y).norm() < 2 * (reference.mean - TEST_Y).norm()


def test_training_data_is_copied(reference):
    train_X = X.copy()
    train_Y = Y.copy()
    model = opuq.NLLDeepONet(train_X, train_Y)
    train_X[:] = 0
    train_Y[:] = 0
    assert_close(model.fit().predict(TEST_X), reference, rtol=0, atol=0)


def test_data_above_the_memory_limit_is_memory_mapped(reference, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(chunking, "_ELEMENTS_PER_CHUNK", 40)
    model = opuq.NLLDeepONet(X, create_h5py_dataset(Y, tmp_path / "Y.h5")).fit()
    assert not model.data.Y.untyped_storage().resizable()
    assert_close(model.predict(TEST_X), reference, rtol=1e-4, atol=1e-6)


def test_oversized_posterior_raises_memory_error():
    model = opuq.NLLDeepONet(X, np.tile(Y, 10_000)).fit()
    with pytest.raises(MemoryError, match="select_pool"):
        model.posterior(torch.zeros(1, 1, 2).expand(10**7, 1, 2))


@pytest.mark.parametrize(
    ("invalid_call", "error_type", "message"),
    [
        (lambda: fit_and_predict(X[:5], Y), ValueError, "5 and 12 rows.*first axis"),
        (lambda: fit_and_predict(X[:0], Y[:0]), ValueError, "at least one run"),
        (lambda: fit_and_predict([], []), ValueError, "at least one run"),
        (
            lambda: fit_and_predict(X, Y * np.nan),
            ValueError,
            "train_Y to have a finite value",
        ),
        (lambda: fit_and_predict(X, Y, TEST_X * np.inf), ValueError, "X to be finite"),
        (lambda: fit_and_predict(X, Y, np.ones((4, 3))), ValueError, r"shape \(2,\).*\(4, 3\)"),
        (lambda: fit_and_predict(X, Y[:, :9], domain=DOMAIN), ValueError, r"\(12,\).*\(9,\)"),
        (lambda: fit_and_predict(X, np.stack([Y, Y], 2), domain=DOMAIN), ValueError, "moveaxis"),
        (lambda: fit_and_predict([[1, 2], [3]], Y[:2]), ValueError, "rectangular"),
        (lambda: fit_and_predict(np.full((12, 2), "x"), Y), ValueError, "array of numbers"),
        (lambda: fit_and_predict(X * 1j, Y), ValueError, "complex"),
        (lambda: opuq.NLLDeepONet(X, Y, -(Y**2)), ValueError, "non-negative"),
        (lambda: opuq.NLLDeepONet(X, Y).predict(X), RuntimeError, r"model\.fit"),
        (lambda: opuq.NLLDeepONet(X, Y, uncertainty="nll"), TypeError, "uncertainty`? to be"),
        (lambda: opuq.NLLDeepONet(X, Y, epochs=3), TypeError, "epochs"),
        (lambda: opuq.Maximize(opuq.Mean(), [[1, 0], [0, 1]]), ValueError, "reversed"),
        (
            lambda: get_fitted_model("deeponet").posterior(torch.rand(4, 3)),
            ValueError,
            "batch x q x 2",
        ),
        (
            lambda: opuq.OperatorModel(torch.nn.Linear(2, 5), X, Y, training=SHORT_TRAINING).fit(),
            ValueError,
            "last layer",
        ),
    ],
)
def test_invalid_input_raises_a_descriptive_error(invalid_call, error_type, message):
    with pytest.raises(error_type, match=message):
        invalid_call()
