"""Pool-based active learning: selection of the inputs that most reduce a model's uncertainty."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, Literal, TypeAlias, get_args

import torch
from botorch.acquisition import AcquisitionFunction
from botorch.models.model import Model
from torch import Tensor

from botorch_opuq.acquisition.evaluation import evaluate_acquisition
from botorch_opuq.acquisition.failure_classifier import FailureClassifier
from botorch_opuq.acquisition.field_variance import FieldVariance
from botorch_opuq.data.norms import compute_relative_norms
from botorch_opuq.fields.candidate_pool import CandidatePool
from botorch_opuq.models.operator_model import OperatorModel
from botorch_opuq.optim.greedy_selection import select_greedily
from botorch_opuq.search_space.labels import read_columns
from botorch_opuq.search_space.space import SearchSpace
from botorch_opuq.surrogates.uncertainty import NoUncertainty
from botorch_opuq.utils.chunking import iterate_chunks
from botorch_opuq.utils.seeding import fork_seeded_rng
from botorch_opuq.utils.validation import ArrayLike, as_tensor, check_count

RuleName: TypeAlias = Literal["bait", "greedy", "top-k", "random"]
Rule: TypeAlias = RuleName | AcquisitionFunction
RULES: tuple[RuleName, ...] = get_args(RuleName)
DEFAULT_RULE: RuleName = "bait"

# The rules that update the covariance work on a sample of the pool, since their cost is quadratic
# in its size. The size is an empirical trade-off between time and the quality of the batch.
_MIN_SAMPLE_SIZE = 1024
_MIN_SAMPLES_PER_SELECTION = 2
# Inputs are sampled in proportion to a power of their variance. "bait" estimates a sum of standard
# deviations, hence 0.5. "greedy" needs only the largest variances; its exponent is empirical.
_SAMPLING_EXPONENTS = {"bait": 0.5, "greedy": 2}
# Keeps the sampling weight of an input with zero variance positive.
_MIN_VARIANCE = 1e-300
# An estimate of the temporary tensor elements per pair of a pool input and a training run.
_ELEMENTS_PER_KERNEL_ENTRY = 8


def select_pool(
    model: OperatorModel,
    pool: ArrayLike,
    q: int,
    *,
    rule: Rule = DEFAULT_RULE,
    X_pending: ArrayLike | None = None,
    exclude: ArrayLike | None = None,
    seed: int = 0,
) -> Tensor:
    """Select the `q` inputs of `pool` to simulate next.

    No input is selected twice, and no training input is selected.

    Args:
        model: A fitted model.
        pool: `n` inputs shaped like the rows of `train_X`. It is read in chunks, so it may be a
            memmap or an h5py dataset. Labelled inputs are aligned by name.
        q: The batch size.
        rule: "bait" minimises the uncertainty over the whole pool, and "greedy" selects the largest
            variance. Both update the covariance after each selection. "top-k" selects the `q`
            largest variances, as in Winovich et al., and an acquisition function its `q` largest
            values. "random" ignores the model.
        X_pending: Inputs that are being simulated. They are treated as already selected.
        exclude: Indices into `pool` that must not be selected.
        seed: The seed of the random numbers that the rule draws.

    Returns:
        `q` indices into `pool`, in the order of selection.
    """
    check_count(q, "q")
    check_count(seed, "seed", minimum=0)
    if not isinstance(model, OperatorModel):
        raise TypeError(
            f"Expected an OperatorModel as model, got a {type(model).__name__}. To select by a "
            "quantity, pass the field model, and an acquisition function as rule=."
        )
    if model.search_space is not None:
        pool = _align_labelled_inputs(model.search_space, pool, "pool")
        X_pending = _align_labelled_inputs(model.search_space, X_pending, "X_pending")
    candidates = CandidatePool(pool, model.input_layout)
    pending_rows = candidates.empty_rows
    if X_pending is not None and len(pending_inputs := as_tensor(X_pending, "X_pending")):
        flat_inputs = model.input_layout.validate_and_flatten_rows(pending_inputs, "X_pending")
        pending_rows = flat_inputs.view(-1, pending_rows.shape[1])
    excluded_X = [model.data.X]
    if exclude is not None:
        excluded_X.append(candidates.take_rows(_parse_indices(exclude, len(candidates))))
    with fork_seeded_rng(seed, model.device):
        indices = select_pool_indices(model, candidates, q, rule, pending_rows, excluded_X)
    if len(indices) < q:
        raise ValueError(
            f"Expected at least q={q} new and distinct inputs in pool, got only {len(indices)}. "
            "Lower q, or enlarge the pool."
        )
    return torch.tensor(indices, device=candidates.empty_rows.device)


def check_rule(rule: Rule) -> None:
    """Raise a `ValueError` unless `rule` is in `RULES` or is an acquisition function."""
    if not isinstance(rule, AcquisitionFunction) and rule not in RULES:
        raise ValueError(
            f"Expected rule to be one of {RULES} or an acquisition function, got {rule!r}. "
            f"Omit it to use {DEFAULT_RULE!r}."
        )


@torch.no_grad()
def select_pool_indices(
    model: Model,
    pool: CandidatePool,
    q: int,
    rule: Rule,
    X_pending: Tensor,
    excluded_X: Sequence[Tensor],
    failure_classifier: FailureClassifier | None = None,
) -> list[int]:
    """Apply `rule` to `pool`, drawing random numbers from torch's global generator.

    Args:
        model: An `OperatorModel` with uncertainty; any model if `rule` is "random" or an
            acquisition function.
        pool: The candidate inputs.
        q: The batch size.
        rule: As for `select_pool`.
        X_pending: `k` inputs that are treated as already selected; `k` may be 0.
        excluded_X: Tensors of further inputs that must not be selected.
        failure_classifier: The inputs that it expects to fail are selected only if no others
            remain, the least likely to fail first.

    Returns:
        The indices of `q` distinct inputs, or of fewer if the pool is exhausted.
    """
    check_rule(rule)
    excluded_X = [*excluded_X, X_pending]
    if failure_classifier is None:
        is_allowed = torch.ones(len(pool), dtype=torch.bool, device="cpu")
        return _apply_rule(model, pool, is_allowed, q, rule, X_pending, excluded_X)
    chunks = iterate_chunks(len(pool), failure_classifier.elements_per_input)
    violations = torch.cat(
        [failure_classifier.compute_violation(pool.read_rows(chunk)) for chunk in chunks]
    ).cpu()
    indices = _apply_rule(model, pool, violations <= 0, q, rule, X_pending, excluded_X)
    excluded_X = [*excluded_X, pool.take_rows(indices)]
    return indices + _take_unused_indices(pool, violations.argsort(), excluded_X, q - len(indices))


def _apply_rule(
    model: Model,
    pool: CandidatePool,
    is_allowed: Tensor,
    q: int,
    rule: Rule,
    X_pending: Tensor,
    excluded_X: Sequence[Tensor],
) -> list[int]:
    """Select at most `q` of the inputs for which the `n` booleans `is_allowed` are true."""

    def take_indices(order: Tensor, count: int) -> list[int]:
        order = order.cpu()
        return _take_unused_indices(pool, order[is_allowed[order]], excluded_X, count)

    if rule == "random":
        return take_indices(torch.randperm(len(pool), device="cpu"), q)
    if isinstance(rule, AcquisitionFunction):
        elements_per_input = model.elements_per_input if isinstance(model, OperatorModel) else 0
        values = _evaluate_pool(rule, pool, elements_per_input)
    elif not isinstance(model, OperatorModel) or isinstance(model.uncertainty, NoUncertainty):
        raise ValueError(
            f"Expected an OperatorModel with uncertainty for rule={rule!r}, got a model without "
            "it. Use uncertainty=NLL(), or rule='random'."
        )
    else:
        elements_per_input = _ELEMENTS_PER_KERNEL_ENTRY * len(model.data.X)
        values = _evaluate_pool(FieldVariance(model), pool, elements_per_input)
        if rule != "top-k":
            return _select_by_conditioning(model, pool, values, q, rule, X_pending, take_indices)
    return take_indices(values.argsort(descending=True, stable=True), q)


def _select_by_conditioning(
    model: OperatorModel,
    pool: CandidatePool,
    variances: Tensor,
    q: int,
    rule: RuleName,
    X_pending: Tensor,
    take_indices: Callable[[Tensor, int], list[int]],
) -> list[int]:
    """Apply "bait" or "greedy" to a priority sample of the pool, given its `n` total variances."""
    sampling_weights = variances.clamp_min(_MIN_VARIANCE) ** _SAMPLING_EXPONENTS[rule]
    priorities = sampling_weights / (1 - torch.rand_like(sampling_weights))
    sample_size = max(_MIN_SAMPLE_SIZE, _MIN_SAMPLES_PER_SELECTION * q)
    order = priorities.argsort(descending=True)
    sample_indices = take_indices(order, sample_size)
    if not sample_indices:
        return []
    X = pool.take_rows(sample_indices).to(model.device)
    weights = None
    if rule == "bait":
        # The inverse inclusion probability is the number of pool inputs that a sample represents.
        threshold = priorities[sample_indices[-1]] if len(sample_indices) == sample_size else 0
        inverse_probabilities = (threshold / sampling_weights[sample_indices]).clamp_min(1)
        # Dividing by the norms of the predicted fields targets the relative error.
        relative_norms = compute_relative_norms(model.compute_mean_norms(X))
        weights = inverse_probabilities.to(X.device) / relative_norms
    process = model.compute_total_variance_process(torch.cat([X_pending.flatten(1).to(X), X]))
    selected = select_greedily(process, len(X_pending), min(q, len(X)), weights)
    return [sample_indices[index] for index in selected]


def _take_unused_indices(
    pool: CandidatePool, order: Tensor, excluded_X: Sequence[Tensor], count: int
) -> list[int]:
    """Return the first `count` indices in `order` whose inputs are distinct and not excluded."""
    return list(islice(pool.iterate_unused_indices(order, excluded_X), count))


def _evaluate_pool(
    acq_function: AcquisitionFunction, pool: CandidatePool, elements_per_input: int
) -> Tensor:
    """Return the `n` acquisition values. `elements_per_input` is the memory of one evaluation."""
    # Reading a row may copy it once, to convert its dtype.
    chunks = iterate_chunks(len(pool), 2 * pool.layout.size + elements_per_input)
    values = [evaluate_acquisition(acq_function, pool.read_rows(chunk)) for chunk in chunks]
    return torch.cat(values).double()


def _align_labelled_inputs(space: SearchSpace, X: Any, name: str) -> Any:
    """Convert labelled inputs to a tensor, and leave others unread."""
    return X if read_columns(X, space.labels) is None else space.parse_inputs(X, name)


def _parse_indices(exclude: ArrayLike, pool_size: int) -> list[int]:
    indices = torch.as_tensor(exclude, device="cpu").flatten()
    is_integer = not (indices.is_floating_point() or indices.dtype == torch.bool)
    if len(indices) and not (is_integer and indices.min() >= 0 and indices.max() < pool_size):
        raise ValueError(
            f"Expected integer indices from 0 to {pool_size - 1} in exclude, got values starting "
            f"with {indices[:5].tolist()}. For a boolean mask, pass its nonzero indices."
        )
    return indices.tolist()
