"""The design problems: a simulator, a box, and a quantity to minimise."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import botorch_opuq as opuq
from botorch_opuq.problems import brusselator, environmental
from botorch_opuq.problems.advection import Advection


@dataclass(frozen=True)
class Task:
    """Minimise `quantity(simulate(x))` within `bounds`.

    Attributes:
        noise: The standard deviation of the white noise on each value that a method observes.
        input_map, input_domain: The input function of a design, if the simulator has one.
    """

    simulate: Callable[[Tensor], Tensor]
    bounds: Tensor
    quantity: opuq.Quantity
    initial_run_count: int
    budget: int
    domain: opuq.Domain | None = None
    noise: float = 0.0
    input_map: Callable[[Tensor], Tensor] | None = None
    input_domain: opuq.Domain | None = None

    def evaluate_quantity(self, x: Tensor) -> float:
        """Compute the noise-free quantity at the `d` design `x`."""
        return float(self.quantity.evaluate(self.simulate(x)[None], self.domain))


def build_environmental_task(
    seed: int, device: str, size: int | None = None, noise: float = 0.0
) -> Task:
    """Match the field of random parameters. `noise` is a fraction of its RMS."""
    bounds = torch.tensor(environmental.BOUNDS, dtype=torch.float64, device=device)
    domain = environmental.build_sensor_domain(size)
    simulate = partial(environmental.compute_concentration, domain=domain)
    target = simulate(_sample_point(bounds, seed))
    noise_std = noise * float(target.square().mean().sqrt())
    return Task(simulate, bounds, opuq.Misfit(target), 10, 30, domain, noise_std)


def build_brusselator_task(seed: int, device: str) -> Task:
    """Minimise the variance of the weighted final state."""
    bounds = torch.tensor(brusselator.BOUNDS, dtype=torch.float64, device=device)
    return Task(brusselator.compute_weighted_state, bounds, opuq.Variance(), 5, 35)


def build_source_task(seed: int, device: str) -> Task:
    """Place a source and a sink, and set their width, to match the plume of a random design."""
    problem = Advection((30, 20), 8)
    bounds = problem.bounds.to(device)

    def simulate(x: Tensor) -> Tensor:
        return problem.solve(problem.inputs(x))

    misfit = opuq.Misfit(simulate(_sample_point(bounds, seed)))
    return Task(
        simulate, bounds, misfit, 10, 30, problem.domain, 0, problem.inputs, problem.input_domain
    )


def _sample_point(bounds: Tensor, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    unit = torch.rand(bounds.shape[1], generator=generator, dtype=torch.float64)
    return torch.lerp(bounds[0], bounds[1], unit.to(bounds))
