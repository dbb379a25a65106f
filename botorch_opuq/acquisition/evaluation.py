"""Evaluation of an acquisition function on a set of points."""

from __future__ import annotations

from collections.abc import Callable

import torch
from botorch.acquisition import AcquisitionFunction, qKnowledgeGradient
from torch import Tensor

# Both limit memory. The knowledge gradient solves an inner problem per point and fantasy.
DEFAULT_MAX_BATCH_SIZE = 1024
_KNOWLEDGE_GRADIENT_BATCH_SIZE = 16


def evaluate_acquisition(
    acq_function: AcquisitionFunction, X: Tensor, max_batch_size: int = DEFAULT_MAX_BATCH_SIZE
) -> Tensor:
    """Evaluate each point as a batch of `q = 1`, without gradients.

    Args:
        acq_function: Any acquisition function. The inner problem of a `qKnowledgeGradient` is
            solved within the bounding box of `X`.
        X: `n x d` points.
        max_batch_size: The maximum number of points per call of `acq_function`.

    Returns:
        `n` values, in which NaN is replaced by minus infinity.
    """
    if isinstance(acq_function, qKnowledgeGradient):
        bounds = torch.stack(X.aminmax(dim=0))
        # The annotation of BoTorch's decorator on `evaluate` hides its keyword arguments.
        evaluate: Callable[..., Tensor] = acq_function.evaluate
        values = [
            evaluate(chunk[:, None], bounds=bounds).detach()
            for chunk in X.split(_KNOWLEDGE_GRADIENT_BATCH_SIZE)
        ]
    else:
        with torch.no_grad():
            values = [
                acq_function(chunk[:, None]).reshape(len(chunk))
                for chunk in X.split(max_batch_size)
            ]
    return torch.cat(values).nan_to_num(nan=-torch.inf, posinf=torch.inf, neginf=-torch.inf)
