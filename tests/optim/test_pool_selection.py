import numpy as np
import pytest
import torch
from botorch.acquisition import PosteriorStandardDeviation
from toy import PROBABILISTIC_MODEL_NAMES, get_fitted_model, sample_inputs, simulate_fields

import botorch_opuq as opuq
from botorch_opuq.optim.pool_selection import RULES

POOL = sample_inputs(60, seed=1)


def compute_total_variance(model, X):
    return model.predict(X).std.square().sum(1)


@pytest.mark.parametrize("model_name", PROBABILISTIC_MODEL_NAMES)
def test_top_k_selects_the_largest_variances(model_name):
    model = get_fitted_model(model_name)
    indices = opuq.select_pool(model, POOL, 5, rule="top-k")
    assert indices.tolist() == compute_total_variance(model, POOL).topk(5).indices.tolist()


def test_botorch_acquisition_function_is_accepted_as_rule():
    model = get_fitted_model("deeponet")
    quantity_model = model.quantity(opuq.PointValue(0.5))
    indices = opuq.select_pool(model, POOL, 5, rule=PosteriorStandardDeviation(quantity_model))
    expected = quantity_model.posterior(POOL).variance[:, 0].topk(5).indices
    assert indices.tolist() == expected.tolist()


@pytest.mark.parametrize("model_name", ["deeponet", "fno"])
def test_greedy_matches_sequential_conditioning(model_name):
    model = get_fitted_model(model_name)
    indices = opuq.select_pool(model, POOL, 4, rule="greedy")
    conditioned_model = model
    for index in indices:
        assert index == compute_total_variance(conditioned_model, POOL).argmax()
        X = POOL[index, None]
        conditioned_model = conditioned_model.condition_on_observations(X, simulate_fields(X))
    remaining = opuq.select_pool(model, POOL, 2, rule="greedy", X_pending=POOL[indices[:2]])
    assert torch.equal(remaining, indices[2:])


def test_default_rule_reduces_pool_uncertainty_more_than_top_k_and_random():
    model = get_fitted_model("deeponet")
    pool = sample_inputs(3000, seed=2)

    def compute_remaining_std(**options):
        X = pool[opuq.select_pool(model, pool, 6, **options)]
        conditioned_model = model.condition_on_observations(X, simulate_fields(X))
        return compute_total_variance(conditioned_model, pool).sqrt().mean()

    baseline = min(compute_remaining_std(rule="top-k"), compute_remaining_std(rule="random"))
    assert compute_remaining_std() < 0.8 * baseline


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("model_name", ["deeponet", "fno-ensemble"])
def test_training_pending_excluded_and_duplicate_inputs_are_not_selected(rule, model_name):
    model = get_fitted_model(model_name)
    pool = torch.cat([sample_inputs(8), POOL[:6], POOL[:6]]).float()
    indices = opuq.select_pool(model, pool, 4, rule=rule, exclude=[8], X_pending=POOL[1:2])
    assert sorted((indices - 8) % 6) == [2, 3, 4, 5]
    assert (indices >= 8).all()
    with pytest.raises(ValueError, match="only 6"):
        opuq.select_pool(model, pool, 7, rule=rule)


def test_memmap_pool_gives_the_same_indices(tmp_path):
    model = get_fitted_model("deeponet")
    np.save(tmp_path / "pool.npy", POOL)
    indices = opuq.select_pool(model, np.load(tmp_path / "pool.npy", mmap_mode="r"), 5)
    assert torch.equal(indices, opuq.select_pool(model, POOL, 5))


@pytest.mark.parametrize(
    ("model_name", "pool", "options", "message"),
    [
        ("deeponet", POOL, {"rule": "best"}, "Expected rule to be one of"),
        ("deeponet", POOL[:0], {}, "one or more inputs"),
        ("deeponet", torch.rand(9, 3), {}, r"shape \(2,\)"),
        ("deeponet", POOL / 0, {}, "finite"),
        ("deeponet", POOL, {"exclude": [60]}, "indices from 0 to 59"),
        ("plain", POOL, {}, "rule='random'"),
    ],
)
def test_invalid_arguments_raise_value_error(model_name, pool, options, message):
    with pytest.raises(ValueError, match=message):
        opuq.select_pool(get_fitted_model(model_name), pool, 2, **options)
