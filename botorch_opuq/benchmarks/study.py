"""Seeds, trial execution and reporting, shared by all benchmarks."""

from __future__ import annotations

import gc
import json
import platform
import timeit
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from tabulate import tabulate
from tqdm.auto import tqdm

T = TypeVar("T")


@dataclass(frozen=True)
class Study:
    """One run of a benchmark.

    Attributes:
        seeds: One per trial.
        output_directory: Receives the JSON file and the plots.
        executor: Runs the trials concurrently, if given.
    """

    seeds: Sequence[int]
    output_directory: Path
    device: str = "cpu"
    executor: Executor | None = None

    def run_trials(self, trial: Callable[[int], T], label: str) -> list[T]:
        """Call `trial(seed)` for every seed, under a progress bar named `label`."""
        results = self.executor.map(trial, self.seeds) if self.executor else map(trial, self.seeds)
        return list(tqdm(results, label, len(self.seeds), leave=False, disable=None))

    def write_report(self, rows: Sequence[Mapping[str, object]], trials: object = None) -> None:
        """Print `rows` as a table, and write them and the raw `trials` to `results.json`."""
        print(tabulate(rows, "keys", "github", floatfmt=".3g", missingval="-"), flush=True)
        device = torch.device(self.device)
        environment = {
            "seeds": list(self.seeds),
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            "platform": platform.platform(),
            "threads": torch.get_num_threads(),
            "torch": torch.__version__,
        }
        text = json.dumps(
            {**environment, "table": rows, "trials": trials}, indent=1, default=asdict
        )
        self._get_output_path("results.json").write_text(text, encoding="utf-8")

    def save_figure(self, figure: Figure, name: str) -> None:
        """Write `figure` as `name`.png."""
        figure.savefig(self._get_output_path(f"{name}.png"), dpi=110)

    def _get_output_path(self, name: str) -> Path:
        self.output_directory.mkdir(parents=True, exist_ok=True)
        return self.output_directory / name


def plot_quantile_band(
    axes: Axes, x: Sequence[float], curves: Iterable[Sequence[float]], label: str
) -> None:
    """Plot the median of the trials' `curves` over `x`, and their 0.2 to 0.8 quantiles."""
    lower, center, upper = np.quantile(np.array(list(curves)), [0.2, 0.5, 0.8], axis=0)
    (line,) = axes.plot(x, center, label=label)
    axes.fill_between(x, lower, upper, color=line.get_color(), alpha=0.2, linewidth=0)
    axes.legend(fontsize="small")


def measure_minimum_time(function: Callable[[], object], repeat_count: int) -> float:
    """Return the minimum seconds of `repeat_count` calls of `function`, with its GPU work."""

    def run_and_synchronize() -> None:
        function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    return min(
        timeit.repeat(
            run_and_synchronize, "gc.enable()", number=1, repeat=repeat_count, globals={"gc": gc}
        )
    )


def compute_median(values: Iterable[float]) -> float:
    """Compute the median of `values` as a Python float."""
    return float(np.median(list(values)))
