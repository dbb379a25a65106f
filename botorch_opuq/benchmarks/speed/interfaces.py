"""Every interface that users call, from small problems to large ones."""

import logging
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from botorch.acquisition import qLogExpectedImprovement
from torch import Tensor

import botorch_opuq as opuq
from botorch_opuq.benchmarks.speed.profiling import Measurements, record_peak_memory
from botorch_opuq.benchmarks.study import measure_minimum_time

_LATENT_DIM = 4


@dataclass(frozen=True)
class ProblemSize:
    """The size of a problem. `includes_campaign` also times `Campaign` and Ax on it."""

    run_count: int = 200
    output_size: int = 1000
    input_size: int = 8
    pool_size: int = 10_000
    includes_campaign: bool = True


_REFERENCE_SIZE = ProblemSize()
SIZES = {
    "tiny": ProblemSize(10, 30, 2, 1000),
    "reference": _REFERENCE_SIZE,
    "2000-runs": replace(_REFERENCE_SIZE, run_count=2000, includes_campaign=False),
    "20000-runs": replace(_REFERENCE_SIZE, run_count=20_000, includes_campaign=False),
    "10000-values": replace(_REFERENCE_SIZE, output_size=10_000),
    "million-values": replace(_REFERENCE_SIZE, run_count=30, output_size=10**6),
    "80-inputs": replace(_REFERENCE_SIZE, input_size=80),
    "10000-inputs": replace(_REFERENCE_SIZE, input_size=10_000, includes_campaign=False),
    "million-pool": replace(_REFERENCE_SIZE, pool_size=10**6, includes_campaign=False),
}


def measure_interfaces(size: ProblemSize, device: str) -> Measurements:
    """Seconds for each step, on damped waves that depend on four mixtures of the inputs."""
    mixing = torch.randn(size.input_size, _LATENT_DIM, dtype=torch.float64, device=device)
    t = torch.linspace(0, 1, size.output_size, dtype=torch.float64, device=device)

    def simulate(X: Tensor) -> Tensor:
        a, b, c, d = ((X - 0.5) @ mixing / size.input_size**0.5).T[..., None]
        return (1 + a) * (-(2 + 2 * b) * t).exp() * ((9 + 6 * c) * t + d).sin()

    X, pool = (
        mixing.new_empty(n, size.input_size).uniform_() for n in (size.run_count, size.pool_size)
    )
    Y = simulate(X)
    misfit = opuq.Misfit(simulate(pool[:1])[0])
    measurements = Measurements()
    with record_peak_memory(measurements), tempfile.TemporaryDirectory() as directory:
        model = opuq.NLLDeepONet(X, Y)
        path = Path(directory, "model")
        measurements["fit"] = measure_minimum_time(model.fit, 1)
        acq_function = qLogExpectedImprovement(model.quantity(-misfit), -1.0)
        batch = pool[:32].view(8, 4, -1)
        functions: dict[str, tuple[Callable[[], object], int]] = {
            "predict 1": (partial(model.predict, pool[:1]), 5),
            "predict 100": (partial(model.predict, pool[:100]), 2),
            "qLogEI": (lambda: acq_function(batch.clone().requires_grad_()).sum().backward(), 3),
            "select 50": (partial(opuq.select_pool, model, pool, 50), 1),
            "save": (partial(model.save, path), 1),
            "load": (partial(opuq.load, path, device=device), 1),
        }
        measurements |= {
            name: measure_minimum_time(*function) for name, function in functions.items()
        }
        if size.includes_campaign:
            campaign = opuq.Campaign(opuq.Minimize(misfit, torch.stack([0 * X[0], 1 + 0 * X[0]])))
            campaign.tell(X, Y)
            measurements["ask"] = measure_minimum_time(campaign.ask, 1)
            if find_spec("ax"):
                measurements["Ax trial"] = _measure_ax_trial(misfit, X, Y)
    return measurements


def _measure_ax_trial(misfit: opuq.Misfit, X: Tensor, Y: Tensor) -> float:
    from ax.api.configs import RangeParameterConfig  # Ax is optional.

    from botorch_opuq.ax import FieldClient

    logging.getLogger("ax.api.client").setLevel(logging.WARNING)
    names = [f"x{i}" for i in range(X.shape[1])]
    client = FieldClient({"misfit": misfit})
    client.configure_experiment([RangeParameterConfig(name, (0.0, 1.0), "float") for name in names])
    client.configure_optimization("-misfit")
    client.configure_generation_strategy(
        initialization_budget=2, initialize_with_center=False, torch_device=str(X.device)
    )
    for x, y in zip(X.tolist(), Y, strict=True):
        client.complete_trial(client.attach_trial(dict(zip(names, x, strict=True))), field=y)
    return measure_minimum_time(partial(client.get_next_trials, 1), 1)


def measure_imports(device: str) -> Measurements:
    """Seconds to start Python and import the package, and BoTorch alone."""
    return {
        name: measure_minimum_time(
            partial(subprocess.run, [sys.executable, "-c", f"import {name}"], check=True), 2
        )
        for name in ("botorch_opuq", "botorch")
    }
