"""The region of a search: a search space, without the parts where the simulator fails."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby

import torch
from botorch.acquisition import AcquisitionFunction
from torch import Tensor

from botorch_opuq.acquisition.failure_classifier import FailureClassifier
from botorch_opuq.acquisition.penalty import PenalizedAcquisition, ViolationFunction
from botorch_opuq.optim.acquisition_optimizer import maximize_acquisition
from botorch_opuq.optim.refinement import DEFAULT_MAX_ITERATIONS
from botorch_opuq.search_space.space import SearchSpaceLike, as_search_space


def is_backoff_over(failure_history: Sequence[bool]) -> bool:
    """Apply exponential backoff: after `k` bursts of consecutive failures, await `2^k` successes.

    The number of probes that fail therefore grows only with the logarithm of the run count.

    Args:
        failure_history: Whether each finished run failed, in completion order.
    """
    streaks = [(is_failure, len(list(runs))) for is_failure, runs in groupby(failure_history)]
    burst_count = sum(is_failure for is_failure, _ in streaks)
    if not burst_count:
        return False
    is_failure, length = streaks[-1]
    return not is_failure and length >= 2**burst_count


class SearchRegion:
    """A search space, and the inputs that have been simulated, all in the user's units.

    Args:
        space: The search space.
        successful_X: `n x d` inputs of the complete and partial runs, in completion order.
        failed_X: `k x d` inputs of the failed runs; `k` may be 0.
        excluded_X: Further inputs that must not be selected.
        failure_history: Whether each finished run failed, in completion order.

    Attributes:
        simulated_X: The rows of `successful_X`, `failed_X` and `excluded_X`.
    """

    def __init__(
        self,
        space: SearchSpaceLike,
        successful_X: Tensor,
        failed_X: Tensor,
        excluded_X: Tensor | None = None,
        failure_history: Sequence[bool] = (),
    ) -> None:
        self.space = as_search_space(space)
        self.successful_X = successful_X
        self.failed_X = failed_X
        other_X = [] if excluded_X is None else [excluded_X]
        self.simulated_X = torch.cat([successful_X, failed_X, *other_X])
        self._is_backoff_over = is_backoff_over(failure_history)
        self._is_probing = False

    def update_probing(self, X_pending: Tensor) -> None:
        """Let the next candidate enter the failing region, if it is time to test that again.

        A batch that failed in an outage looks like a failing region, and a search that never
        enters the region cannot learn otherwise. At most one pending run is such a probe.

        Args:
            X_pending: `k x d` inputs without a result; `k` may be 0.
        """
        self._is_probing = self._is_backoff_over and not any(
            len(X_pending) and bool((compute_violation(X_pending) > 0).any())
            for compute_violation in self._classifier_violations
        )

    @property
    def _failure_violations(self) -> list[ViolationFunction]:
        return [] if self._is_probing else self._classifier_violations

    @cached_property
    def _classifier_violations(self) -> list[ViolationFunction]:
        if not len(self.failed_X):
            return []
        classifier = FailureClassifier(self.successful_X, self.failed_X, self.space.encode)
        return [classifier.compute_violation]

    def is_selectable(
        self, x: Tensor, violation_functions: Sequence[ViolationFunction] = ()
    ) -> bool:
        """Test whether the input `x`, of shape `d`, is free of the penalty.

        Args:
            x: A valid input.
            violation_functions: Further restrictions.
        """
        functions = [*self._failure_violations, *violation_functions]
        return all(compute_violation(x[None]) <= 0 for compute_violation in functions)

    def add_failure_penalty(
        self,
        acq_function: AcquisitionFunction,
        violation_functions: Sequence[ViolationFunction] = (),
    ) -> AcquisitionFunction:
        """Penalise the inputs that are likely to fail.

        Args:
            acq_function: The acquisition function, which is returned if nothing is penalised.
            violation_functions: Further restrictions.
        """
        functions = [*self._failure_violations, *violation_functions]
        return PenalizedAcquisition(acq_function, functions) if functions else acq_function

    def maximize_acquisition(
        self,
        acq_function: AcquisitionFunction,
        local_search_centers: Tensor,
        max_iterations: int = DEFAULT_MAX_ITERATIONS,
        violation_functions: Sequence[ViolationFunction] = (),
    ) -> Tensor:
        """Maximise `acq_function`, with the failure penalty, over the space.

        Args:
            acq_function: The acquisition function, without the failure penalty.
            local_search_centers: `k x d` points around which the search is refined.
            max_iterations: The maximum number of iterations per restart.
            violation_functions: Further restrictions.

        Returns:
            `n x d` valid inputs, by decreasing penalised value.
        """
        return maximize_acquisition(
            self.add_failure_penalty(acq_function, violation_functions),
            self.space,
            local_search_centers,
            max_iterations,
        )
