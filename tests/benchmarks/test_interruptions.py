"""One signal of each kind to the process group, on each executor."""

import json

from botorch_opuq.benchmarks.cli import main


def test_signals_cause_no_fault(tmp_path):
    main(["interruptions", "--signals", "3", "--out", str(tmp_path)])
    rows = json.loads((tmp_path / "results.json").read_text())["table"]
    assert [row["executor"] for row in rows] == ["threads", "processes", "dask"]
    faults = ["false failures", "repeated runs", "missing or wrong results", "surviving processes"]
    for row in rows:
        assert row["solver starts"] >= row["runs"] > 0
        assert [row[name] for name in faults] == [0] * 4
