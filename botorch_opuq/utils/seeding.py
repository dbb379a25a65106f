"""Seeded random number generation that preserves the caller's generator state."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's default generators, and restore their states on exit.

    Args:
        seed: The seed.
        device: If it is a CUDA device, its generator is forked in addition to the CPU's.
    """
    cuda_devices = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(cuda_devices, device_type="cuda"):
        torch.default_generator.manual_seed(int(seed))
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(int(seed))
        yield


def derive_seed(*keys: int) -> int:
    """Derive a seed that is statistically independent for each sequence of keys.

    Args:
        keys: Non-negative integers, such as a base seed and an iteration index.

    Returns:
        A 31-bit seed.
    """
    # `SeedSequence` ignores trailing zeros, so the length is part of the entropy.
    sequence = np.random.SeedSequence([len(keys), *keys])
    return int(sequence.generate_state(1)[0] >> 1)


def sample_seed() -> int:
    """Sample a seed from torch's default CPU generator.

    Returns:
        A 30-bit seed.
    """
    return int(torch.randint(1 << 30, (), device="cpu"))
