"""A small closed-form simulator, and one model per network and uncertainty method."""

from dataclasses import replace
from functools import cache, partial

import torch
from torch import nn

import botorch_opuq as opuq
from botorch_opuq.utils.seeding import fork_seeded_rng

GRID = torch.linspace(0, 1, 12, dtype=torch.float64)
DOMAIN = opuq.Domain.grid(GRID)
BOUNDS = torch.tensor([[0.5, 0.0], [2.0, 3.0]], dtype=torch.float64)
SHORT_TRAINING = opuq.Adam(epochs=20)


def simulate_fields(X):
    """Map `... x 2` amplitudes and phases to `... x 12` curves."""
    return X[..., :1] * torch.sin(3 * GRID.to(X) + X[..., 1:])


def compute_forcing(X):
    """Map `... x 2` amplitudes and phases to `... x 12` input functions."""
    return X[..., :1] * torch.cos(2 * GRID.to(X) + X[..., 1:])


def sample_inputs(*shape, seed=0):
    """Sample `*shape x 2` inputs uniformly within `BOUNDS`."""
    generator = torch.Generator().manual_seed(seed)
    unit_inputs = torch.rand(*shape, 2, generator=generator, dtype=torch.float64, device="cpu")
    return BOUNDS[0].lerp(BOUNDS[1], unit_inputs)


def build_user_module():
    return nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 12)).double()


with fork_seeded_rng(0, torch.device("cpu")):
    _USER_MODULE = build_user_module()

_build_config = partial(
    opuq.ModelConfig, domain=DOMAIN, uncertainty=opuq.NLL(), training=SHORT_TRAINING
)
_build_fno_config = partial(_build_config, network=opuq.FNO(), input_map=compute_forcing)

MODEL_CONFIGS = {
    "deeponet": _build_config(training=None),
    "fno": _build_fno_config(training=None),
    "published": _build_config(network=opuq.DeepONet(), uncertainty=opuq.NLL.published()),
    "module": _build_config(network=_USER_MODULE),
    "fno-ensemble": _build_fno_config(uncertainty=opuq.Ensemble(3)),
    "fno-dropout": _build_fno_config(uncertainty=opuq.Dropout(0.2, 6)),
    "deeponet-ensemble": _build_config(uncertainty=opuq.Ensemble(3)),
    "deeponet-dropout": _build_config(uncertainty=opuq.Dropout(0.2, 6)),
    "plain": _build_config(network=opuq.DeepONet(), uncertainty=opuq.NoUncertainty()),
}
NLL_MODEL_NAMES = ["deeponet", "fno", "published", "module"]
PROBABILISTIC_MODEL_NAMES = [name for name in MODEL_CONFIGS if name != "plain"]

# ConvDeepONet needs a two-dimensional grid, so its 12 values are reshaped to 3 x 4.
CONV_MODEL_NAME = "conv-deeponet"
_PLANE = opuq.Domain.grid(torch.linspace(0, 1, 3).double(), torch.linspace(0, 1, 4).double())
_CONV_CONFIG = _build_config(
    network=opuq.ConvDeepONet(basis=8, hidden=16, kernel=1),
    domain=_PLANE,
    input_map=lambda X: compute_forcing(X).unflatten(-1, _PLANE.shape),
)


def build_model(model_name, X, Y, Yvar=None, short_training=True):
    """Build an unfitted model of `n x 12` fields. `short_training` applies to "fno" only."""
    if model_name == CONV_MODEL_NAME:
        Y = Y.unflatten(-1, _PLANE.shape)
        Yvar = None if Yvar is None else Yvar.unflatten(-1, _PLANE.shape)
        return opuq.OperatorModel.from_config(_CONV_CONFIG, X, Y, Yvar)
    config = MODEL_CONFIGS[model_name]
    if short_training and model_name == "fno":
        config = replace(config, training=SHORT_TRAINING)
    return opuq.OperatorModel.from_config(config, X, Y, Yvar)


@cache
def get_fitted_model(model_name):
    """Return a cached model, which tests must not modify. "deeponet" and "fno" use defaults."""
    X = sample_inputs(8)
    return build_model(model_name, X, simulate_fields(X), short_training=False).fit(seed=0)


def simulate_named_outputs(X):
    """Return a curve, a complex vector and a scalar of very different scales."""
    return {
        "curve": 1e6 * simulate_fields(X),
        "phasors": X[:, :1] * torch.exp(1j * (X[:, 1:] + GRID[:3].to(X))),
        "mass": 1e-3 * X.prod(1),
    }


def simulate_gaps(X):
    """Return curves of which every third has lost its last four values."""
    Y = simulate_fields(X)
    Y[::3, -4:] = torch.nan
    return Y


def simulate_own_grids(X):
    """Return one `Field` per input, each with its own number of steps and its own end."""
    grids = [x[0] * torch.linspace(0, 1, 20 + row, device="cpu").to(x) for row, x in enumerate(X)]
    return [opuq.Field(torch.sin(grid + x[1]), grid) for x, grid in zip(X, grids, strict=True)]


# From a name to the simulator, and the channel that quantities read.
STRUCTURED_SIMULATORS = {
    "named-outputs": (simulate_named_outputs, "curve"),
    "gaps": (simulate_gaps, None),
    "own-grids": (simulate_own_grids, None),
}


@cache
def get_structured_model(simulator_name):
    """Return a cached default model of one of `STRUCTURED_SIMULATORS`."""
    X = sample_inputs(10)
    return opuq.NLLDeepONet(X, STRUCTURED_SIMULATORS[simulator_name][0](X)).fit()
