"""The sizes of each active-learning study, at each scale."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from botorch_opuq.problems.advection import Advection
from botorch_opuq.problems.base import PoolProblem
from botorch_opuq.problems.burgers import Burgers
from botorch_opuq.problems.darcy import Darcy
from botorch_opuq.problems.wave import Wave


@dataclass(frozen=True)
class StudyProtocol:
    """`initial_run_count` random runs, then `rounds` equal batches up to `budget`.

    Attributes:
        test_count: The number of held-out runs, sampled independently of the pool.
        epochs: A network's epochs per round, or None for its own default.
    """

    problem: Callable[[], PoolProblem]
    pool_size: int
    initial_run_count: int = 250
    budget: int = 750
    rounds: int = 10
    test_count: int = 100
    epochs: int | None = None

    @property
    def run_counts(self) -> list[int]:
        """The number of runs at each fit. Without rounds, the whole budget is drawn at once."""
        if not self.rounds:
            return [self.budget]
        selected_count = self.budget - self.initial_run_count
        return [
            self.initial_run_count + selected_count * k // self.rounds
            for k in range(self.rounds + 1)
        ]


_build_smoke_protocol = partial(
    StudyProtocol, pool_size=40, initial_run_count=8, budget=16, rounds=2, test_count=6, epochs=2
)

_build_wide_burgers = partial(Burgers, waves=4, cosines=True)

PROTOCOLS = {
    "advection": {
        "smoke": _build_smoke_protocol(partial(Advection, (13, 9), 6)),
        "cpu": StudyProtocol(partial(Advection, (30, 20)), 1500, rounds=5),
        "paper": StudyProtocol(Advection, 5000),
    },
    "wave": {
        "smoke": _build_smoke_protocol(partial(Wave, (17, 21), 5, cells=4)),
        "cpu": StudyProtocol(partial(Wave, (64, 64), 38, cells=12), 1500, rounds=5),
        "paper": StudyProtocol(Wave, 20_000),
    },
    "burgers": {
        "smoke": _build_smoke_protocol(partial(Burgers, 32)),
        "cpu": StudyProtocol(
            Burgers, 5000, initial_run_count=32, budget=256, rounds=7, test_count=500
        ),
        "paper": StudyProtocol(Burgers, 5000, test_count=500),
    },
    "burgers-wide": {
        "smoke": _build_smoke_protocol(partial(_build_wide_burgers, 32)),
        "cpu": StudyProtocol(
            _build_wide_burgers, 5000, initial_run_count=32, budget=256, rounds=7, test_count=500
        ),
        "paper": StudyProtocol(_build_wide_burgers, 5000, test_count=500),
    },
    "darcy": {
        "smoke": _build_smoke_protocol(partial(Darcy, (9, 9))),
        "cpu": StudyProtocol(
            Darcy, 2000, initial_run_count=32, budget=256, rounds=7, test_count=200
        ),
        "paper": StudyProtocol(Darcy, 5000, test_count=200),
    },
}
