"""CUDA graphs for training steps, whose kernels take longer to launch than to run."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

# Libraries and optimisers initialise their state lazily, which a graph must not capture.
_WARMUP_STEPS = 2
_graphs_allowed = ContextVar("graphs_allowed", default=True)


@contextmanager
def allow_cuda_graphs(allowed: bool) -> Iterator[None]:
    """Disable CUDA graphs within the context unless `allowed`.

    Capture is unsafe if user code may branch on tensor values or synchronise with the device, or
    if another thread draws random numbers on the device.

    Args:
        allowed: Whether graphs may be used. True does not override an enclosing False.
    """
    token = _graphs_allowed.set(allowed and _graphs_allowed.get())
    try:
        yield
    finally:
        _graphs_allowed.reset(token)


@dataclass(frozen=True)
class _CapturedStep(Generic[T]):
    """A graph, with the tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    static_inputs: list[Tensor]
    static_output: T


class CUDAGraphRunner(Generic[T]):
    """Calls `step`; on CUDA, through one graph for each combination of input shapes and options.

    Args:
        step: Takes tensors as positional arguments and hashable options as keywords. It must not
            synchronise with the device, and must update any state in place.
    """

    def __init__(self, step: Callable[..., T]) -> None:
        self.step = step
        self._call_counts = Counter[Hashable]()
        self._captured_steps: dict[Hashable, _CapturedStep[T]] = {}

    def __call__(self, *inputs: Tensor, **options: Hashable) -> T:
        """Return `step(*inputs, **options)`. The next call may overwrite the result."""
        if not (inputs[0].is_cuda and _graphs_allowed.get()):
            return self.step(*inputs, **options)
        key = (*(tensor.shape for tensor in inputs), *options.items())
        self._call_counts[key] += 1
        with torch.cuda.device(inputs[0].device):
            main_stream = torch.cuda.current_stream()
            capture_stream = _get_capture_stream(inputs[0].device)
            if self._call_counts[key] <= _WARMUP_STEPS:
                capture_stream.wait_stream(main_stream)
                with torch.cuda.stream(capture_stream):
                    output = self.step(*inputs, **options)
                main_stream.wait_stream(capture_stream)
                return output
            if key not in self._captured_steps:
                graph = torch.cuda.CUDAGraph()
                static_inputs = [tensor.clone() for tensor in inputs]
                with torch.cuda.graph(
                    graph, stream=capture_stream, capture_error_mode="thread_local"
                ):
                    static_output = self.step(*static_inputs, **options)
                self._captured_steps[key] = _CapturedStep(graph, static_inputs, static_output)
            captured = self._captured_steps[key]
            for static_input, tensor in zip(captured.static_inputs, inputs, strict=True):
                static_input.copy_(tensor)
            captured.graph.replay()
            return captured.static_output


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
