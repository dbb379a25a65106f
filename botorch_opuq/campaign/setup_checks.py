"""Checks that stop a campaign whose set-up does not match its results, once those are stored."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from scipy.stats import binom

from botorch_opuq.campaign.result_assessment import get_result
from botorch_opuq.campaign.run import Run
from botorch_opuq.campaign.run_snapshot import RunSnapshot
from botorch_opuq.fields.quantities import Quantity

# Results disagree once significantly more than this fraction of them is set aside.
_TOLERATED_SET_ASIDE_FRACTION = 0.25
_SIGNIFICANCE_LEVEL = 0.01


def check_setup(
    snapshot: RunSnapshot, new_runs: Sequence[Run], quantities: Iterable[Quantity]
) -> None:
    """Raise if no result fits the domain or a target, or if a quantity cannot be evaluated.

    Only new results can raise, so that a campaign resumes after its simulator was corrected.

    Args:
        snapshot: The runs so far.
        new_runs: Those that have received a result in the current call.
        quantities: The objective and the constraint quantities.
    """
    if not new_runs:
        return
    if snapshot.successful_runs:
        successful_runs = [run for run in new_runs if snapshot.get_reason(run) is None]
        snapshot.evaluate_quantities(list(quantities), successful_runs[:1] + successful_runs[-1:])
        return
    # A solver may end early on its first input, but hardly twice with the same length.
    shapes = {
        tuple(output.values.shape for output in get_result(run).values())
        for run in snapshot.result_runs
    }
    if len(shapes) == len(snapshot.result_runs) and all(
        snapshot.assessment.schema.may_be_truncated(get_result(run)) for run in new_runs
    ):
        return
    raise ValueError(
        f"No result fits the domain or the Misfit target. {snapshot.get_reason(new_runs[-1])} "
        "The results are stored, and will be used once they fit."
    )


def check_result_agreement(snapshot: RunSnapshot, new_runs: Sequence[Run]) -> None:
    """Raise a `ValueError` if too many of `new_runs` are set aside for that to be incidental.

    Args:
        snapshot: The runs so far.
        new_runs: Those that have received a result in the current call.
    """
    reasons = [reason for run in new_runs if (reason := snapshot.get_reason(run)) is not None]
    if not reasons:
        return
    p_value = binom.sf(len(reasons) - 1, len(new_runs), _TOLERATED_SET_ASIDE_FRACTION)
    if p_value < _SIGNIFICANCE_LEVEL:
        raise ValueError(
            f"The runs do not agree on the form of their results: {len(reasons)} of the last "
            f"{len(new_runs)} are stored but set aside. {reasons[-1]}"
        )
