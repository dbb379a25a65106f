"""The decision whether an input, rather than the environment, keeps killing the whole process.

A dead process leaves no cause behind: a segmentation fault, the out-of-memory killer and the end
of a batch job look alike. The other runs serve as the control group.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from botorch_opuq.campaign.run import Run

# After this many crashes, a run is deferred until all others have completed, and then runs alone.
_SUSPECT_CRASH_COUNT = 3

_SIGNIFICANCE_LEVEL = 1e-3


def is_crash_suspect(run: Run) -> bool:
    """Return whether `run` was in progress during so many crashes that it should be deferred."""
    return len(run.crashed_owners) >= _SUSPECT_CRASH_COUNT


def is_crash_cause(suspect: Run, runs: Sequence[Run]) -> bool:
    """Test whether the crashes during `suspect` are too many to be unrelated to its input.

    Under the null hypothesis, every attempt is lost with the same probability, which has a uniform
    prior and is estimated from the simulations that completed.

    Args:
        suspect: A pending run.
        runs: All runs of the campaign.
    """
    ambiguous_owners = {
        owner
        for run in runs
        if run.run_id != suspect.run_id and not run.is_completed
        for owner in run.crashed_owners
    }
    crash_count = len(set(suspect.crashed_owners) - ambiguous_owners)
    # A simulation that completed did not cause the crashes that interrupted it.
    control_runs = [run for run in runs if run.seconds is not None]
    suspect_owners = {owner for run in runs if run.seconds is None for owner in run.crashed_owners}
    lost_count = sum(len(set(run.crashed_owners) - suspect_owners) for run in control_runs)
    attempt_count = lost_count + len(control_runs)
    p_value = math.prod(
        (lost_count + 1 + index) / (attempt_count + 2 + index) for index in range(crash_count)
    )
    was_deferred = len(suspect.crashed_owners) > _SUSPECT_CRASH_COUNT
    return was_deferred and p_value < _SIGNIFICANCE_LEVEL
