"""Valid inputs in the neighbourhood of given ones."""

from __future__ import annotations

import torch
from torch import Tensor

from botorch_opuq.search_space.feasible_set import FeasibleSet
from botorch_opuq.search_space.parameters import Categorical

# Perturbations range from a third of the unit cube down to about the resolution of float32.
_MAX_LOG10_RADIUS = -0.5
_LOG10_RADIUS_RANGE = 6


def sample_local_points(space: FeasibleSet, centers: Tensor, count: int) -> Tensor:
    """Perturb inputs at many length scales, with torch's global generator.

    Args:
        space: The search space.
        centers: `k x d` inputs, which need not be valid.
        count: The number of perturbations.

    Returns:
        The valid ones among the centers, the perturbations and the first center's discrete
        neighbours, as `n x d` inputs.
    """
    center_indices = torch.arange(count, device=centers.device) % len(centers)
    means = space.to_unit(centers)[center_indices]
    # Squaring the uniform variate puts more samples at the large radii.
    log10_radii = _MAX_LOG10_RADIUS - _LOG10_RADIUS_RANGE * torch.rand_like(means[:, :1]) ** 2
    X = space.decode((means + 10**log10_radii * torch.randn_like(means)).clamp(0, 1))
    X = torch.cat([centers.to(X), X, list_discrete_neighbors(space, centers[0].to(X))])
    return X[space.contains(X)]


def list_discrete_neighbors(space: FeasibleSet, x: Tensor) -> Tensor:
    """Change one category of the input `x` to any other, or one integer by a power of 2.

    Args:
        space: The search space.
        x: An input of shape `d`.

    Returns:
        `n x d` inputs, which may violate the parameter constraints; `n` may be 0.
    """
    neighbors = [x[None][:0]]
    for index, levels in space.discrete_levels.items():
        parameter = space.parameters[index]
        if isinstance(parameter, Categorical):
            entries = x.new_tensor(levels)
        else:
            steps = 2 ** torch.arange(len(levels).bit_length(), device=x.device)
            entries = x[index] + torch.cat([-steps, steps])
        entries = entries[parameter.contains(entries) & (entries != x[index])]
        neighbors.append(x.repeat(len(entries), 1))
        neighbors[-1][:, index] = entries
    return torch.cat(neighbors)
