"""Measure peak memory and floating-point utilisation."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeAlias

import psutil
import torch
from torch.utils.flop_counter import FlopCounterMode

from botorch_opuq.benchmarks.study import measure_minimum_time

Measurements: TypeAlias = dict[str, float]
_MATRIX_SIZE = 2048
_SAMPLING_INTERVAL_SECONDS = 0.005


@contextmanager
def record_peak_memory(measurements: Measurements) -> Iterator[None]:
    """Store the peak resident memory, without mapped files, as `measurements["peak GB"]`."""
    stop_event = threading.Event()
    process = psutil.Process()
    samples = [0]

    def sample_memory() -> None:
        while not stop_event.wait(_SAMPLING_INTERVAL_SECONDS):
            memory = process.memory_info()
            samples.append(memory.rss - getattr(memory, "shared", 0))

    thread = threading.Thread(target=sample_memory)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
    measurements["peak GB"] = max(samples) / 1e9


def measure_flop_utilization(function: Callable[[], object], device: str) -> Measurements:
    """Time `function`, and compare its FLOP rate with that of a large float32 matrix product.

    Factorisations are not counted, and float64 products count as float32 ones, so the percentage
    is a lower bound.

    Args:
        function: The work to measure. It is called twice, because counting slows it.
        device: The device on which `function` computes.
    """
    seconds = measure_minimum_time(function, 1)
    with FlopCounterMode(display=False) as counter:
        function()
    matrix = torch.ones(_MATRIX_SIZE, _MATRIX_SIZE, device=device)
    peak_rate = 2 * _MATRIX_SIZE**3 / measure_minimum_time(partial(torch.mm, matrix, matrix), 3)
    utilization = counter.get_total_flops() / seconds / peak_rate
    return {"seconds": seconds, "% of the product rate": 100 * utilization}
