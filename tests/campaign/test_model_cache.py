"""A campaign's model: configurations, factories and warm starts."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close
from toy import BOUNDS, DOMAIN, SHORT_TRAINING, compute_forcing, sample_inputs, simulate_fields

import botorch_opuq as opuq

GOAL = opuq.Maximize(opuq.Integral(), BOUNDS)


def test_model_config_selects_same_inputs_as_equivalent_factory():
    def run_campaign(model):
        goal = opuq.Learn(sample_inputs(40))
        campaign = opuq.Campaign(goal, domain=DOMAIN, model=model, n_initial=4)
        return campaign.run(simulate_fields, 8, q=2, progress=False)

    kwargs = {"input_map": compute_forcing, "training": SHORT_TRAINING}
    from_config = run_campaign(opuq.ModelConfig(network=opuq.FNO(), **kwargs))
    from_factory = run_campaign(partial(opuq.OperatorModel, opuq.FNO(), **kwargs))
    assert torch.equal(from_config.X, from_factory.X)
    assert from_config.model.domain is DOMAIN
    X = sample_inputs(3, seed=1)
    assert torch.equal(from_config.model.predict(X).mean, from_factory.model.predict(X).mean)


def test_domain_of_model_config_applies_to_objective():
    domain = opuq.Domain.grid([0.0, 5.0, 10.0])
    campaign = opuq.Campaign(GOAL, model=opuq.ModelConfig(domain=domain))
    campaign.tell(sample_inputs(2), [[1.0, 1.0, 1.0], [2.0, 2.0, 2.0]])
    assert campaign.best.value == pytest.approx(20)


def test_conflicting_domains_are_rejected():
    config = opuq.ModelConfig(domain=opuq.Domain.grid(range(12)))
    with pytest.raises(ValueError, match="Expected one `domain`"):
        opuq.Campaign(GOAL, domain=DOMAIN, model=config)
    config = opuq.ModelConfig(input_domain=opuq.Domain.grid(range(12)))
    goal = opuq.Learn(compute_forcing(sample_inputs(4)), input_domain=DOMAIN)
    with pytest.raises(ValueError, match="Expected one `input_domain`"):
        opuq.Campaign(goal, model=config)


def test_model_instance_is_rejected():
    X = sample_inputs(4)
    with pytest.raises(TypeError, match="ModelConfig or a factory"):
        opuq.Campaign(GOAL, model=opuq.NLLDeepONet(X, simulate_fields(X)))


def test_model_is_refitted_only_after_new_result():
    campaign = opuq.Campaign(GOAL)
    X = sample_inputs(5)
    campaign.tell(X[:3], simulate_fields(X[:3]))
    model = campaign.model
    campaign.fail(X[3])
    assert campaign.model is model
    campaign.tell(X[4], simulate_fields(X[4]))
    assert torch.equal(campaign.model.data.X, X[[0, 1, 2, 4]])


def test_warm_start_preserves_learned_weights():
    X = sample_inputs(24)
    Y = simulate_fields(X)
    build_model = partial(opuq.NLLFNO, input_map=compute_forcing)
    trained_model = build_model(X[:16], Y[:16], training=opuq.Adam(60)).fit()
    model = build_model(X, Y, training=opuq.Adam(1, rate=1e-6))
    warm_started_mean = model.fit(warm_start=trained_model).predict(X).mean
    assert_close(warm_started_mean, trained_model.predict(X).mean, rtol=0, atol=0.1)
    assert (model.fit().predict(X).mean - Y).abs().max() > 0.5


@pytest.mark.parametrize("is_fitted", [False, True])
def test_factory_cannot_lose_domain_or_search_space(is_fitted):
    def build_model(X, Y):
        model = opuq.NLLDeepONet(X, Y)
        return model.fit() if is_fitted else model

    space = {"amplitude": opuq.Real(0.5, 2.0, log=True), "phase": opuq.Real(0.0, 3.0)}
    domain = opuq.Domain.grid(torch.linspace(0, 1, 12) ** 4)
    goal = opuq.Maximize(opuq.Integral(), space)
    X = sample_inputs(8)
    campaign = opuq.Campaign(goal, domain=domain, model=build_model)
    campaign.tell(X, simulate_fields(X))
    assert campaign.model.search_space.names == ("amplitude", "phase")
    optimum = campaign.recommend()
    predicted_field = campaign.model.predict(optimum.x[None]).mean[0]
    assert optimum.value == pytest.approx(float(domain.weights @ predicted_field))
    assert opuq.NLLDeepONet(X, simulate_fields(X)).config.domain is None


@pytest.mark.parametrize(
    "wrap_factory", [lambda build: build, lambda build: lambda X, Y: build(X, Y)]
)
def test_domain_of_factory_applies_to_objective(wrap_factory):
    factory = wrap_factory(partial(opuq.NLLDeepONet, domain=opuq.Domain.grid([0.0, 5.0, 10.0])))
    campaign = opuq.Campaign(GOAL, model=factory)
    campaign.tell(sample_inputs(2), [[1.0, 1.0, 1.0], [2.0, 2.0, 2.0]])
    campaign.ask()
    assert campaign.best.value == pytest.approx(20)


def test_factory_with_other_domain_than_campaign_is_rejected():
    domain = opuq.Domain.grid(range(12))
    campaign = opuq.Campaign(
        GOAL, domain=DOMAIN, model=lambda X, Y: opuq.NLLDeepONet(X, Y, domain=domain)
    )
    with pytest.raises(ValueError, match="Expected one `domain`"):
        campaign.run(simulate_fields, 7, progress=False)


def test_changed_network_trains_from_scratch(tmp_path):
    def open_campaign(network):
        config = opuq.ModelConfig(network=network, training=opuq.Adam(2))
        goal = opuq.Learn(sample_inputs(20))
        return opuq.Campaign(goal, model=config, n_initial=4, directory=tmp_path)

    open_campaign(opuq.DeepONet(branch=(8, 8), trunk=(8, 8))).run(
        simulate_fields, 5, progress=False
    )
    assert list(tmp_path.glob("warm-*"))
    campaign = open_campaign(opuq.DeepONet(branch=(4, 4), trunk=(4, 4))).run(
        simulate_fields, 6, progress=False
    )
    assert len(campaign.X) == 6
