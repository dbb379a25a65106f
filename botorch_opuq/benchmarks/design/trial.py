"""One campaign on a design problem."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from botorch.models.model import Model
from torch import Tensor

import botorch_opuq as opuq
from botorch_opuq.benchmarks.design.tasks import Task
from botorch_opuq.benchmarks.study import compute_median
from botorch_opuq.utils.seeding import derive_seed


@dataclass
class Trial:
    """The history of one optimisation.

    Attributes:
        values: After each run, log10 of the minimum true value so far.
        seconds: The time of each step, for fitting and candidate generation.
        recommended: Under noise, log10 of the true value at the recommended design.
        noise_ratio: Under noise, its inferred standard deviation over the true one.
    """

    values: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    recommended: float | None = None
    noise_ratio: float | None = None

    def record_value(self, value: float) -> None:
        """Append the best true value, given the `value` of one more run."""
        self.values.append(min([compute_log10(value), *self.values[-1:]]))


def compute_log10(value: float) -> float:
    """Compute log10 of `value`, which is clamped to 1e-32 so that 0 stays finite."""
    return math.log10(max(value, 1e-32))


def run_campaign(
    task: Task,
    seed: int,
    model: Callable[[Tensor, Tensor], Model],
    acquisition: Callable[[Model, opuq.Round], Tensor] | None = None,
) -> tuple[Trial, opuq.Campaign[Model]]:
    """Run a campaign on `task`. The initial design and the noise depend on `seed` alone."""
    goal = opuq.Minimize(task.quantity, task.bounds)
    trial = Trial()
    campaign = opuq.Campaign(
        goal,
        domain=task.domain,
        n_initial=task.initial_run_count,
        seed=seed,
        model=model,
        acquisition=acquisition,
    )
    generator = torch.Generator().manual_seed(derive_seed(seed, 1))
    for run_index in range(task.budget):
        start_time = time.perf_counter()
        (x,) = campaign.ask(1)
        if run_index >= task.initial_run_count:
            trial.seconds.append(time.perf_counter() - start_time)
        y = task.simulate(x)
        trial.record_value(float(task.quantity.evaluate(y[None], task.domain)))
        campaign.tell(x, y + task.noise * torch.randn(y.shape, generator=generator).to(y))
    return trial, campaign


def run_trial(task_factory: Callable[[int], Task], model: str, seed: int) -> Trial:
    """Run one trial of `model`, "deeponet" or "fno", with its defaults."""
    task = task_factory(seed)

    def build_model(X: Tensor, Y: Tensor) -> opuq.OperatorModel:
        model_class = opuq.NLLFNO if model == "fno" else opuq.NLLDeepONet
        return model_class(
            X, Y, domain=task.domain, input_map=task.input_map, input_domain=task.input_domain
        )

    trial, campaign = run_campaign(task, seed, model=build_model)
    if task.noise:
        trial.recommended = compute_log10(task.evaluate_quantity(campaign.recommend().x))
        assert isinstance(campaign.model, opuq.OperatorModel)
        trial.noise_ratio = float(campaign.model.noise_std.square().mean().sqrt()) / task.noise
    return trial


def summarize_trials(trials: list[Trial]) -> dict[str, float]:
    """Medians over the trials, as columns of a table."""
    count = len(trials[0].values)
    run_counts = sorted({*range(10, count, 5), count})
    row = {
        f"{run_count} runs": compute_median(trial.values[run_count - 1] for trial in trials)
        for run_count in run_counts
    }
    for name in ("recommended", "noise_ratio"):
        if getattr(trials[0], name) is not None:
            row[name.replace("_", " ")] = compute_median(getattr(trial, name) for trial in trials)
    if trials[0].seconds:
        row["seconds per step"] = compute_median(
            sum(trial.seconds) / len(trial.seconds) for trial in trials
        )
    return row
