"""Per-run normalisers for relative errors."""

from torch import Tensor

# Both are empirical. They keep fields that nearly vanish from dominating a sum of relative errors.
_MIN_MEDIAN_NORM = 0.01
_RELATIVE_NORM_OFFSET = 0.1


def compute_relative_norms(norms: Tensor) -> Tensor:
    """Combine the channel norms of each field into one dimensionless norm.

    Args:
        norms: `n x channel_count` norms of the fields.

    Returns:
        `n` positive float64 norms with a median of about 1.
    """
    squared_norms = norms.double().square() + 1e-300
    combined_norms = (squared_norms / squared_norms.mean(0)).mean(1).sqrt()
    median_norm = combined_norms.median().clamp_min(_MIN_MEDIAN_NORM)
    return combined_norms / median_norm + _RELATIVE_NORM_OFFSET
