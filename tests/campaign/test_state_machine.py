"""Random sequences of operations on one directory, against a plain reference model."""

import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import botorch_opuq as opuq

BOUNDS = np.array([[0.5, 0.0], [2.0, 3.0]])
RESULT_KINDS = st.sampled_from(["complete", "complete", "short", "long", "gap", "empty"])
INDICES = st.integers(0, 1000)


@dataclass
class ExpectedRun:
    x: np.ndarray
    status: str = "pending"
    y: np.ndarray | None = None


def create_result(kind, serial_number):
    y = serial_number + np.linspace(0, 0.5, {"short": 4, "long": 9}.get(kind, 6))
    y[{"gap": -1, "empty": slice(None)}.get(kind, slice(0))] = np.nan
    return y


class CampaignMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory()
        self.campaigns = [self.open_campaign(), self.open_campaign()]
        self.runs = []
        self.result_count = 0

    def teardown(self):
        self.directory.cleanup()

    def open_campaign(self):
        goal = opuq.Maximize(opuq.Maximum(), BOUNDS)
        return opuq.Campaign(goal, n_initial=10_000, directory=self.directory.name)

    def create_unique_result(self, kind):
        self.result_count += 1
        return create_result(kind, self.result_count)

    def expect_result(self, run, x, y):
        if np.isnan(y).all():
            if run.status == "pending":
                run.x = x
                run.status = "failed"
        elif run.status == "result":
            self.runs.append(ExpectedRun(x, "result", y))
        else:
            run.x = x
            run.status = "result"
            run.y = y

    @rule()
    def switch_campaign(self):
        self.campaigns.reverse()

    @rule()
    def reopen_directory(self):
        self.campaigns[0] = self.open_campaign()

    @rule(q=st.integers(1, 3))
    def ask_inputs(self, q):
        self.runs += map(ExpectedRun, self.campaigns[0].ask(q).numpy())

    @rule(kind=RESULT_KINDS)
    def tell_external_result(self, kind):
        y = self.create_unique_result(kind)
        x = np.random.default_rng(self.result_count).uniform(*BOUNDS)
        self.campaigns[0].tell(x, y)
        self.runs.append(ExpectedRun(x))
        self.expect_result(self.runs[-1], x, y)

    @precondition(lambda self: self.runs)
    @rule(
        index=INDICES,
        kind=RESULT_KINDS,
        is_rounded=st.booleans(),
        uses_id=st.booleans(),
        is_repeated=st.booleans(),
    )
    def tell_result(self, index, kind, is_rounded, uses_id, is_repeated):
        run_id = index % len(self.runs)
        run = self.runs[run_id]
        x = np.array([float(f"{value:.4g}") for value in run.x]) if is_rounded else run.x
        y = self.create_unique_result(kind)
        for campaign in self.campaigns[: 1 + is_repeated]:
            campaign.tell(x, y, run_ids=run_id if uses_id else None)
        self.expect_result(run, x, y)

    @precondition(lambda self: self.runs)
    @rule(index=INDICES, uses_id=st.booleans())
    def fail_run(self, index, uses_id):
        run_id = index % len(self.runs)
        run = self.runs[run_id]
        self.campaigns[0].fail(run.x, run_ids=run_id if uses_id else None)
        run.status = "failed" if run.status == "pending" else run.status

    @precondition(lambda self: self.runs)
    @rule(index=INDICES)
    def cancel_run(self, index):
        run_id = index % len(self.runs)
        run = self.runs[run_id]
        assert self.campaigns[0].cancel([run_id]) == [run_id] * (run.status == "pending")
        run.status = "cancelled" if run.status == "pending" else run.status

    @rule()
    def retry_failed_runs(self):
        failed_ids = [index for index, run in enumerate(self.runs) if run.status == "failed"]
        assert self.campaigns[0].retry_failed() == failed_ids
        for run_id in failed_ids:
            self.runs[run_id].status = "pending"

    @invariant()
    def check_statuses(self):
        lengths = Counter(len(run.y) for run in self.runs if run.y is not None)
        length = max(lengths, key=lambda length: (lengths[length], length), default=0)
        statuses = []
        for run in self.runs:
            if run.y is None or len(run.y) != length:
                statuses.append(run.status if run.y is None else "set_aside")
            else:
                statuses.append("partial" if np.isnan(run.y).any() else "complete")
        campaign = self.campaigns[0]
        table = campaign.to_dataframe()
        assert table["status"].tolist() == statuses
        assert table["run_id"].tolist() == list(range(len(self.runs)))
        assert len(campaign.failures) == statuses.count("failed") + statuses.count("set_aside")
        expected_rows = [[*run.x, run.y[0]] for run in self.runs if np.shape(run.y) == (length,)]
        rows = [[*x.tolist(), float(y[0])] for x, y in zip(campaign.X, campaign.Y, strict=True)]
        assert sorted(rows) == sorted(expected_rows)

    @invariant()
    def check_files(self):
        paths = sorted(Path(self.directory.name).glob("runs/*.npz"))
        for run, path in zip(self.runs, paths, strict=True):
            if run.y is not None:
                with np.load(path) as arrays:
                    np.testing.assert_array_equal(arrays["y"], run.y)


TestCampaignMachine = CampaignMachine.TestCase
TestCampaignMachine.settings = settings(max_examples=15, stateful_step_count=30)
