"""Bounds on the size of a DeepONet, after Mukherjee and Roy (arXiv 2308.06338)."""

import math
from bisect import bisect
from itertools import pairwise

import numpy as np

from botorch_opuq.networks.deeponet import DeepONet
from botorch_opuq.utils.validation import check_count


def log_basis_bound(
    samples: int,
    branch_parameters: int,
    trunk_parameters: int,
    *,
    theta: float,
    branch_norm: float = 1.0,
    trunk_norm: float = 1.0,
    label_bound: float = 1.0,
    output_bound: float = 1.0,
    delta: float = 0.05,
) -> float:
    """Compute the natural log of theorem 4.1's lower bound on `q`, the number of basis functions.

    A DeepONet needs that many to fit noisy values with an error below the noise level. At usual
    sizes the bound is far below 1, so it shows a trend but gives no usable width.

    Args:
        samples: The number of training values.
        branch_parameters: The number of parameters of the branch.
        trunk_parameters: The number of parameters of the trunk.
        theta: The resolution θ of the cover of the weight space.
        branch_norm: The bound on the Euclidean norm of the branch's weights.
        trunk_norm: The bound on the Euclidean norm of the trunk's weights.
        label_bound: B, the bound on the absolute training values.
        output_bound: C, the bound on the outputs of branch and trunk; 1 for sigmoids.
        delta: The fit exists with probability `1 - delta`.

    Returns:
        The log of the bound.
    """
    check_count(samples, "samples")
    check_count(branch_parameters, "branch_parameters")
    check_count(trunk_parameters, "trunk_parameters")
    positive_arguments = {
        "theta": theta,
        "branch_norm": branch_norm,
        "trunk_norm": trunk_norm,
        "label_bound": label_bound,
        "output_bound": output_bound,
    }
    for name, value in positive_arguments.items():
        if not 0 < value < math.inf:
            raise ValueError(f"Expected `{name}` to be positive and finite, got {value}.")
    if not 0 < delta < 1:
        raise ValueError(f"Expected `delta` to be strictly between 0 and 1, got {delta}.")
    log_covering_number = sum(
        count * math.log(4 * norm * math.sqrt(count) / theta)
        for count, norm in [(branch_parameters, branch_norm), (trunk_parameters, trunk_norm)]
    )
    entropy = float(np.logaddexp(0, log_covering_number)) + math.log(4 / (1 - delta))
    log_prefactor = math.log(theta / math.sqrt(32) / label_bound) - 2 * math.log(output_bound)
    return log_prefactor + (math.log(samples) - math.log(entropy)) / 2


def size_deeponet(
    q: int, parameters: int, *, inputs: int, dim: int, depth: int = 5, sigmoid: bool = True
) -> DeepONet:
    """Configure the widest DeepONet within a parameter budget.

    Args:
        q: The number of basis functions.
        parameters: The maximum number of parameters, for one output channel and no σ head.
        inputs: The number of input values of the branch.
        dim: The number of input coordinates of the trunk.
        depth: The number of layers of the branch, and of the trunk.
        sigmoid: Whether branch and trunk end in sigmoids.

    Returns:
        A configuration whose hidden layers all have the same width.
    """
    check_count(q, "q")
    check_count(parameters, "parameters")
    check_count(inputs, "inputs")
    check_count(dim, "dim")
    check_count(depth, "depth", minimum=2)

    def get_layer_widths(width: int) -> tuple[int, ...]:
        return (*[width] * (depth - 1), q)

    def count_parameters(width: int) -> int:
        return sum(
            (fan_in + 1) * fan_out
            for input_size in (inputs, dim)
            for fan_in, fan_out in pairwise([input_size, *get_layer_widths(width)])
        )

    max_width = bisect(range(1, parameters + 1), parameters, key=count_parameters)
    if not max_width:
        raise ValueError(
            f"Expected `parameters` to be at least {count_parameters(1)} for these sizes, got "
            f"{parameters}. Increase it, or reduce `q` or `depth`."
        )
    layer_widths = get_layer_widths(max_width)
    return DeepONet(layer_widths, layer_widths, sigmoid=sigmoid)
