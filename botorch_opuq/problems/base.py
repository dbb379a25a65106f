"""The interface of a simulator that maps an input function to a field."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from botorch_opuq.fields.domain import Domain
from botorch_opuq.utils.devices import get_device_copy
from botorch_opuq.utils.validation import ArrayLike, as_tensor, check_count, check_finite


class PoolProblem(ABC):
    """A PDE together with a distribution of inputs, from which pools and test sets are sampled.

    `problem.solve(problem.inputs(problem.sample(n, seed)))` is a set of `n` solutions. A subclass
    sets the attributes and implements `_sample`, `_inputs` and `_solve`; the public methods add
    validation, seeding, masking, chunking and dtype conversion.

    Attributes:
        domain: The grid of a solution. Time, if there is any, is its first axis.
        input_domain: The grid of an input function.
        n_parameters: The number `p` of parameters that describe an input function.
        input_channels: The size of the inputs' channel axis, or None if they have none.
        chunk_size: The maximum number of inputs per call of `_solve`.
    """

    domain: Domain
    input_domain: Domain
    n_parameters: int
    input_channels: int | None = None
    chunk_size: int = 32

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one input function, `[channels] x *input grid`."""
        channel_shape = () if self.input_channels is None else (self.input_channels,)
        return (*channel_shape, *self.input_domain.shape)

    def sample(self, n: int, seed: int) -> Tensor:
        """Sample random parameters.

        Args:
            n: The number of samples.
            seed: The non-negative seed of the random number generator.

        Returns:
            `n x p` parameters, in float64 on the CPU.
        """
        check_count(n, "n", minimum=0)
        check_count(seed, "seed", minimum=0)
        return torch.from_numpy(self._sample(n, np.random.default_rng(seed)))

    def inputs(self, parameters: ArrayLike) -> Tensor:
        """Compute input functions, differentiably.

        Args:
            parameters: `*batch x p` parameters.

        Returns:
            `*batch x [channels] x *input grid` functions, 0 where masked, with the dtype and device
            of `parameters`.
        """
        parameters = as_tensor(parameters, "parameters")
        if parameters.shape[-1:] != (self.n_parameters,):
            raise ValueError(
                f"Expected `parameters` of shape n x {self.n_parameters}, got shape "
                f"{tuple(parameters.shape)}. Pass rows like those of sample(n, seed)."
            )
        return self._apply_input_mask(self._inputs(parameters))

    def solve(self, inputs: ArrayLike) -> Tensor:
        """Solve the PDE, in float64 on the CPU and `chunk_size` inputs at a time.

        Args:
            inputs: `*batch x [channels] x *input grid` functions. Masked values are ignored.

        Returns:
            `*batch x *grid` solutions, with the dtype and device of `inputs` and no gradient.
        """
        inputs = as_tensor(inputs, "inputs").detach()
        input_shape = self.input_shape
        if inputs.shape[-len(input_shape) :] != input_shape:
            raise ValueError(
                f"Expected `inputs` of shape n x {' x '.join(map(str, input_shape))}, got shape "
                f"{tuple(inputs.shape)}. Pass functions on input_domain, such as "
                "inputs(parameters)."
            )
        rows = self._apply_input_mask(inputs).reshape(-1, *input_shape)
        check_finite(rows, "inputs")
        fields = rows.new_empty(len(rows), *self.domain.shape)
        for start in range(0, len(rows), self.chunk_size):
            chunk = slice(start, start + self.chunk_size)
            fields[chunk] = torch.from_numpy(self._solve(rows[chunk].cpu().double().numpy()))
        batch_shape = inputs.shape[: -len(input_shape)]
        return fields.reshape(*batch_shape, *self.domain.shape)

    @abstractmethod
    def _sample(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """Sample `n x p` parameters from `rng`."""

    @abstractmethod
    def _inputs(self, parameters: Tensor) -> Tensor:
        """Map `*batch x p` parameters to `*batch x [channels] x *input grid` functions."""

    @abstractmethod
    def _solve(self, inputs: np.ndarray) -> np.ndarray:
        """Return `n x *grid` solutions, 0 where masked, without modifying the float64 `inputs`."""

    def _apply_input_mask(self, functions: Tensor) -> Tensor:
        mask = self.input_domain.mask
        if mask is None:
            return functions
        return functions.where(get_device_copy(mask, functions.device), 0)


def check_grid_shape(grid: Sequence[int], minimum: int) -> None:
    """Validate the `grid` argument of a 2-D problem.

    Args:
        grid: The number of points along each of two axes.
        minimum: The smallest valid number of points.
    """
    if np.shape(grid) != (2,):
        raise ValueError(f"Expected `grid` to be a pair of sizes, such as (32, 32), got {grid!r}.")
    for axis, size in enumerate(grid):
        check_count(size, f"grid[{axis}]", minimum)


def check_duration(duration: float) -> None:
    """Raise a `ValueError` unless the final time `duration` is positive and finite."""
    if not 0 < duration < np.inf:
        raise ValueError(f"Expected `duration` to be positive and finite, got {duration!r}.")


def compute_squared_distances(domain: Domain, centers: Tensor) -> Tensor:
    """Compute the squared distances from points to the nodes of a 2-D grid.

    Args:
        domain: An `nx x ny` grid.
        centers: `*batch x 2` coordinates.

    Returns:
        `*batch x nx x ny` squared distances, with the dtype and device of `centers`.
    """
    x, y = (get_device_copy(axis, centers.device).to(centers) for axis in domain.axes)
    return (x - centers[..., :1]).square()[..., None] + (y - centers[..., None, 1:]).square()
