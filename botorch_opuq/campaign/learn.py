"""Active learning, from a pool or a search space, as a campaign's goal."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, cast

import numpy as np
import torch
from botorch.acquisition import AcquisitionFunction
from botorch.models.model import Model
from torch import Tensor

from botorch_opuq.acquisition.failure_classifier import FailureClassifier
from botorch_opuq.campaign.goals import Goal
from botorch_opuq.campaign.round import Round
from botorch_opuq.fields.candidate_pool import CandidatePool
from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.layout import Layout
from botorch_opuq.fields.quantities import Constraint
from botorch_opuq.optim.pool_selection import (
    DEFAULT_RULE,
    RuleName,
    check_rule,
    select_pool_indices,
)
from botorch_opuq.search_space.constraints import ParameterConstraint
from botorch_opuq.search_space.feasible_set import SimulatorArgument
from botorch_opuq.search_space.parameters import Parameter
from botorch_opuq.search_space.space import (
    SearchSpace,
    SearchSpaceLike,
    as_search_space,
    infer_search_space,
)
from botorch_opuq.utils.seeding import fork_seeded_rng, sample_seed
from botorch_opuq.utils.validation import ArrayLike, as_row_array, as_tensor

# The size of the Sobol pool that a round selects from. Empirical.
_MIN_SAMPLED_POOL_SIZE = 1024
_SAMPLED_INPUTS_PER_SELECTION = 8


class Learn(Goal):
    """Learn the simulator on a pool of inputs or on a search space, from few selected runs.

    Args:
        pool: `n x *input_shape` candidates. It is read in chunks, so it may be a memmap. The
            columns of a DataFrame name the parameters, and the simulator then gets a dict.
        bounds: In place of `pool`, a search space as for `Minimize`. Each round selects from a
            fresh Sobol sample of it.
        parameter_constraints: With `bounds`, as for `Minimize`.
        rule: The selection rule; see `select_pool`.
        input_domain: The domain of the inputs, which the campaign passes to the model.
    """

    initial_design_size = 16  # Empirical.

    def __init__(
        self,
        candidates: Any = None,
        /,
        *,
        pool: ArrayLike | None = None,
        bounds: SearchSpaceLike | None = None,
        parameter_constraints: Iterable[ParameterConstraint] = (),
        rule: RuleName = DEFAULT_RULE,
        input_domain: Domain | None = None,
    ) -> None:
        check_rule(rule)
        given_count = sum(argument is not None for argument in (candidates, pool, bounds))
        if given_count != 1:
            raise TypeError(f"Expected exactly one of pool and bounds, got {given_count}.")
        if candidates is not None:
            pool, bounds = (
                (None, candidates) if _is_search_space(candidates) else (candidates, None)
            )
        self.rule = rule
        self.input_domain = input_domain
        self.pool: CandidatePool | None = None
        self._uses_numpy = False
        if bounds is not None:
            self.search_space = as_search_space(bounds, parameter_constraints)
            self.input_template = self.search_space.bounds[:0]
            return
        if parameter_constraints:
            raise TypeError(
                "Expected parameter_constraints together with bounds, got them with a pool. Remove "
                "the invalid rows from the pool."
            )
        self.pool = self._parse_pool(pool)
        self.input_template = self.pool.empty_rows.view(0, *self.pool.layout.shape)

    def describe_search_space(self) -> dict[str, object]:
        if self.search_space is None:
            return {"pool of shape": list(self.input_template.shape[1:])}
        if self.pool is None:
            return self.search_space.to_description()
        # The ranges are omitted, so that a campaign can resume with a larger pool.
        categories = [list(getattr(item, "values", ())) for item in self.search_space.parameters]
        return {"pool of columns": list(self.search_space.labels), "categories": categories}

    def sample_initial_design(
        self, count: int, seed: int, skip_count: int, excluded_X: Tensor
    ) -> Tensor:
        if self.pool is None:
            return cast(SearchSpace, self.search_space).sample(count, seed, skip_count, excluded_X)
        with fork_seeded_rng(seed, self.input_template.device):
            permutation = torch.randperm(len(self.pool), device="cpu")
        # The first `skip_count` indices were drawn earlier, but their runs may be cancelled.
        order = permutation.roll(-skip_count)
        unused_indices = self.pool.iterate_unused_indices(order, [excluded_X])
        return self._take_inputs(self.pool, list(islice(unused_indices, count)))

    def select_candidates(
        self,
        model: Model,
        round: Round,
        constraints: Sequence[Constraint],
        acq_function: AcquisitionFunction | None,
    ) -> Tensor:
        q = round.q or 1
        pool = self.pool or self._sample_pool(q, len(round.excluded_X))
        classifier = None
        if len(round.failed):
            classifier = FailureClassifier(
                round.X.flatten(1), round.failed.flatten(1), self._encode
            )
        rule = acq_function or self.rule
        excluded_X = [round.excluded_X]
        indices = select_pool_indices(model, pool, q, rule, round.pending, excluded_X, classifier)
        return self._take_inputs(pool, indices)

    def to_argument(self, x: Tensor) -> SimulatorArgument:
        return x.numpy(force=True).copy() if self._uses_numpy else super().to_argument(x)

    def resolve_batch(self, batch: ArrayLike) -> ArrayLike:
        """Convert `batch` to inputs. It may hold the pool indices that `select_pool` returns."""
        has_indices = isinstance(batch, Tensor) and batch.ndim == 1 and batch.dtype == torch.int64
        if has_indices and self.pool is not None:
            return self._take_inputs(self.pool, cast(Tensor, batch).tolist())
        return batch

    def _parse_pool(self, pool: Any) -> CandidatePool:
        """Set `search_space` if `pool` is labelled, and otherwise `_uses_numpy`."""
        self.search_space = infer_search_space(pool)
        if self.search_space is not None:
            return CandidatePool(self.search_space.parse_inputs(pool, "pool"))
        first_row = as_row_array(pool, "pool")[:1]
        self._uses_numpy = not isinstance(pool[0] if isinstance(pool, list) else pool, Tensor)
        if self.input_domain is None:
            return CandidatePool(pool)
        input_shape = tuple(as_tensor(first_row, "pool").shape[1:])
        return CandidatePool(pool, Layout.from_shape(input_shape, self.input_domain, "pool"))

    def _sample_pool(self, q: int, run_count: int) -> CandidatePool:
        # In a finite space, the sample may repeat every run.
        size = max(_MIN_SAMPLED_POOL_SIZE, _SAMPLED_INPUTS_PER_SELECTION * q + run_count)
        return CandidatePool(cast(SearchSpace, self.search_space).sample(size, sample_seed()))

    def _encode(self, rows: Tensor) -> Tensor:
        """Map `n x d` flattened inputs to the features of the failure classifier."""
        if self.search_space is not None:
            return self.search_space.encode(rows)
        return cast(CandidatePool, self.pool).layout.drop_masked_values(rows)

    @staticmethod
    def _take_inputs(pool: CandidatePool, indices: list[int]) -> Tensor:
        return pool.take_rows(indices).view(-1, *pool.layout.shape)


def _is_search_space(candidates: Any) -> bool:
    """Tell a search space from a pool, and refuse an array that could be either."""
    if isinstance(candidates, Mapping):
        return any(isinstance(value, Parameter) for value in candidates.values())
    if hasattr(candidates, "__len__") and len(candidates) == 2 and np.ndim(candidates) == 2:
        raise ValueError(
            f"Expected a keyword for an array of shape {tuple(np.shape(candidates))}, which has "
            "two readings. For lower and upper bounds, pass Learn(bounds=...). For a pool of two "
            "inputs, pass Learn(pool=...)."
        )
    return isinstance(candidates, SearchSpace)
