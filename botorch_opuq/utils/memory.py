"""Memory limits: disk-backed allocation, and early errors for oversized requests."""

import math
import tempfile

import numpy as np
import psutil
import torch
from torch import Tensor

from botorch_opuq.utils.memory_limit import get_memory_limit

_BYTES_PER_FLOAT64 = 8
# Empirical: an eighth of the memory limit leaves room for derived copies and the model.
_MAX_IN_MEMORY_BYTES = get_memory_limit() // 8
# Smaller requests are assumed to fit, which keeps the system query out of inner loops.
_MIN_CHECKED_BYTES = 1 << 30


def allocate_tensor(shape: tuple[int, ...], template: Tensor) -> Tensor:
    """Allocate an uninitialised tensor.

    A CPU tensor larger than an eighth of the memory limit is backed by a memory-mapped
    temporary file, which the operating system removes when the tensor is freed.

    Args:
        shape: The shape of the result.
        template: A tensor with the dtype and device of the result.

    Returns:
        The new tensor.

    Raises:
        MemoryError: If the temporary directory has too little free space.
    """
    byte_count = math.prod(shape) * template.itemsize
    if template.device.type != "cpu" or byte_count <= _MAX_IN_MEMORY_BYTES:
        return template.new_empty(shape)
    directory = tempfile.gettempdir()
    free_bytes = psutil.disk_usage(directory).free
    if byte_count > free_bytes:
        raise MemoryError(
            f"Expected {byte_count / 1e9:,.0f} GB of free space in {directory} for memory-mapped "
            f"data, got {free_bytes / 1e9:,.0f} GB. Set the environment variable TMPDIR to a "
            "directory on a larger disk."
        )
    with tempfile.TemporaryFile() as file:
        buffer = np.memmap(file, np.uint8, shape=byte_count)
        return torch.from_numpy(buffer).view(template.dtype).view(shape)


def check_memory_limit(element_count: int, device: torch.device, description: str) -> None:
    """Check that a float64 result fits into the memory that this process may use on `device`.

    Args:
        element_count: The number of elements of the result.
        device: The device that would hold it.
        description: The subject of the error message, such as `"The covariance"`.

    Raises:
        MemoryError: If the result is too large.
    """
    required_bytes = element_count * _BYTES_PER_FLOAT64
    if required_bytes < _MIN_CHECKED_BYTES:
        return
    if device.type == "cuda":
        total_bytes = torch.cuda.get_device_properties(device).total_memory
    else:
        total_bytes = get_memory_limit()
    if required_bytes > total_bytes:
        raise MemoryError(
            f"{description} requires about {required_bytes / 1e9:,.1f} GB, but the limit on device "
            f"{device} is {total_bytes / 1e9:,.1f} GB. Pass fewer inputs per call, reduce the "
            "field with `model.quantity(...)`, or select from a pool with `select_pool`."
        )
