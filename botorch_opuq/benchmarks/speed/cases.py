"""Benchmarks of single features."""

import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from botorch.acquisition import qLogExpectedImprovement
from botorch.sampling import SobolQMCNormalSampler
from torch import Tensor

import botorch_opuq as opuq
from botorch_opuq.benchmarks.speed.profiling import (
    Measurements,
    measure_flop_utilization,
    record_peak_memory,
)
from botorch_opuq.benchmarks.study import measure_minimum_time
from botorch_opuq.fields.layout import Layout
from botorch_opuq.problems import two_peak
from botorch_opuq.problems.advection import Advection
from botorch_opuq.problems.burgers import Burgers
from botorch_opuq.problems.wave import Wave


def _simulate_bumps(X: Tensor, size: int) -> Tensor:
    """`n x size` Gaussian bumps with the heights and centres in `n x 2` inputs."""
    t = torch.linspace(0, 1, size, dtype=X.dtype, device=X.device)
    return X[:, :1] * (-30 * (t - X[:, 1:]).square()).exp()


def measure_large_batch(device: str) -> Measurements:
    """qLogEI on the `Maximum` of a million values, with q = 8 and 128 draws, and its gradient."""
    X = torch.rand(38, 2, dtype=torch.float64, device=device)
    measurements = Measurements()
    with record_peak_memory(measurements):
        quantity_model = (
            opuq.NLLDeepONet(X[8:], _simulate_bumps(X[8:], 10**6)).fit().quantity(opuq.Maximum())
        )
        acq_function = qLogExpectedImprovement(
            quantity_model, 0.5, SobolQMCNormalSampler(torch.Size([128]))
        )
        measurements["seconds"] = measure_minimum_time(
            lambda: acq_function(X[None, :8].requires_grad_()).backward(), 1
        )
    return measurements


def measure_many_runs(device: str) -> Measurements:
    """The default DeepONet on 20,000 runs of Burgers."""
    problem = Burgers()
    X = problem.inputs(problem.sample(20_500, 0)).float().to(device)
    Y = problem.solve(X)
    model = opuq.NLLDeepONet(X[500:], Y[500:], input_domain=problem.input_domain)
    measurements = measure_flop_utilization(model.fit, device)
    report = opuq.diagnose(model, X[:500], Y[:500])
    return measurements | {"error %": 100 * report.relative_l2, "2σ %": 100 * report.coverage[1]}


def measure_large_fno(device: str) -> Measurements:
    """Three epochs of the default FNO on 750 runs of advection, on the full grid."""
    problem = Advection()
    X = problem.inputs(problem.sample(750, 0)).float().to(device)
    model = opuq.NLLFNO(X, problem.solve(X), domain=problem.domain, training=opuq.Adam(3))
    return measure_flop_utilization(model.fit, device)


def measure_streaming(device: str) -> Measurements:
    """The default DeepONet on a memmap of 4 GB: 250 runs of 4 million values."""
    X = torch.rand(250, 2, device=device)
    measurements = Measurements()
    with tempfile.TemporaryDirectory() as directory:
        Y = np.memmap(Path(directory, "fields"), np.float32, "w+", shape=(250, 4_000_000))
        for row, x in zip(Y, X, strict=True):
            row[:] = _simulate_bumps(x[None], len(row))[0].cpu().numpy()
        with record_peak_memory(measurements):
            measurements["seconds"] = measure_minimum_time(lambda: opuq.NLLDeepONet(X, Y).fit(), 1)
    return measurements


def measure_large_pool(device: str) -> Measurements:
    """Selecting 50 of 100,000 Burgers inputs, relative to one prediction of all of them."""
    problem = Burgers()
    measurements = Measurements()
    pool = problem.inputs(problem.sample(100_000, 0)).float().to(device)
    X = pool[:250]
    Y = problem.solve(pool[:250])
    domain = problem.input_domain
    for model in (
        opuq.NLLDeepONet(X, Y, input_domain=domain),
        opuq.NLLFNO(X, Y, input_domain=domain, training=opuq.Adam(1)),
    ):
        name = type(model).__name__
        model = model.fit()
        measurements[f"{name} seconds"] = measure_minimum_time(
            partial(opuq.select_pool, model, pool, 50), 1
        )
        measurements[f"{name} ratio"] = measurements[f"{name} seconds"] / measure_minimum_time(
            partial(model.predict, pool), 1
        )
    return measurements


def measure_sigma_network(device: str) -> Measurements:
    """Forward and backward through the paper's FNO on 60 x 40, and through its σ network."""
    networks = (
        opuq.FNO.published().build(Layout((60, 40)), Layout((36, 60, 40)), sigma=True).to(device)
    )
    x = torch.randn(8, 60, 40, device=device)

    def run_forward_backward(network: torch.nn.Module) -> None:
        network(x).sum().backward()

    mean_seconds, std_seconds = (
        measure_minimum_time(partial(run_forward_backward, network), 3)
        for network in networks.children()
    )
    return {"seconds": mean_seconds, "σ adds %": 100 * std_seconds / mean_seconds}


def measure_solvers(device: str) -> Measurements:
    """Seconds for 5,000 advection solves, and for one wave solve, on the full grids."""
    advection = Advection()
    wave = Wave()
    batches = advection.inputs(advection.sample(5000, 0)).float().split(250)
    state = wave.inputs(wave.sample(1, 0))
    total_seconds = measure_minimum_time(
        lambda: [len(advection.solve(batch)) for batch in batches], 1
    )
    return {"advection": total_seconds, "wave": measure_minimum_time(lambda: wave.solve(state), 5)}


def measure_busy_workers(device: str) -> Measurements:
    """The percentage of time that 8 workers simulate, in 80 runs that sleep 10 to 20 s."""
    durations = list[float]()
    generator = random.Random(0)

    def simulate(x: Tensor) -> Tensor:
        durations.append(seconds := generator.uniform(10, 20))
        time.sleep(seconds)
        return two_peak.velocity(x)

    campaign = _create_two_peak_campaign(device, 0)
    with ThreadPoolExecutor(8) as executor:
        total_seconds = measure_minimum_time(
            lambda: campaign.run(simulate, 80, executor=executor, progress=False), 1
        )
    return {"busy %": 100 * sum(durations) / 8 / total_seconds}


def _create_two_peak_campaign(device: str, seed: int) -> opuq.Campaign:
    bounds = torch.tensor(two_peak.BOUNDS, dtype=torch.float64, device=device)
    return opuq.Campaign(opuq.Maximize(opuq.Integral(), bounds), n_initial=10, seed=seed)
