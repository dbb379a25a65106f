import json
import re

import pytest

from botorch_opuq.benchmarks.cli import main
from botorch_opuq.benchmarks.pools.protocols import PROTOCOLS
from botorch_opuq.benchmarks.two_peak.trial import LONG_SCHEDULE, SHORT_SCHEDULE


def run_benchmark_command(command, output_directory):
    main([*command.split(), "--out", str(output_directory)])
    return json.loads((output_directory / "results.json").read_text())


def test_schedules_have_the_papers_sizes():
    assert (SHORT_SCHEDULE.count_queries(20)[-1], LONG_SCHEDULE.count_queries(20)[-1]) == (147, 294)


def test_two_peak_strategies_share_the_initial_design_and_ucb_converges(tmp_path, capsys):
    results = run_benchmark_command(
        "two-peak --form parameters --strategy ucb random --rounds 6", tmp_path
    )
    ucb, random = (results["trials"][f"parameters-{name}"][0] for name in ("ucb", "random"))
    assert ucb["value_error"][0] == random["value_error"][0]
    assert ucb["value_error"][-1] < 1e-3
    assert "on the peak" in capsys.readouterr().out
    assert {path.stem for path in tmp_path.glob("*.png")} == {
        "convergence",
        "parameters-ucb",
        "parameters-random",
    }


def test_paper_preset_on_two_workers(tmp_path):
    command = "two-peak --preset paper --form function --strategy greedy --rounds 1 --steps 0.01"
    trials = run_benchmark_command(f"{command} --trials 2 --workers 2", tmp_path)["trials"][
        "function-greedy"
    ]
    assert [trial["queries"] for trial in trials] == [[10, 19]] * 2
    assert trials[0]["value_error"] != trials[1]["value_error"]


@pytest.mark.parametrize("name", PROTOCOLS)
def test_pool_studies(name, tmp_path):
    extra = "conv-deeponet-plain" if name == "wave" else "fno"
    command = f"{name} --scale smoke --model deeponet {extra} --rule bait random whole-pool"
    rows = {
        (row["model"], row["rule"]): row
        for row in run_benchmark_command(command, tmp_path)["table"]
    }
    assert rows["deeponet", "bait"]["runs"] == rows[extra, "random"]["runs"] == 16
    assert rows["deeponet", "whole-pool"]["error %"] < rows["deeponet", "random"]["error %"]


def test_published_sizes_run(tmp_path):
    command = (
        "burgers --scale smoke --preset paper --model fno-published-nll --rule top-k --rounds 1"
    )
    assert run_benchmark_command(command, tmp_path)["trials"]["fno-published-nll-top-k"][0][
        "run_counts"
    ] == [8, 16]


@pytest.mark.parametrize(
    "command", ["environmental --size 6", "brusselator", "source-design --model deeponet"]
)
def test_design_studies_improve_on_the_initial_design(command, tmp_path):
    values = run_benchmark_command(f"{command} --steps 5", tmp_path)["trials"]["deeponet"][0][
        "values"
    ]
    assert values[-1] < values[-6]


def test_calibration_and_ablation(tmp_path):
    (row,) = run_benchmark_command("calibration --form parameters --runs 30", tmp_path)["table"]
    assert row["unseen σ / seen σ"] > 2
    full, ablated = run_benchmark_command("ablation --off nothing noise", tmp_path)["table"]
    assert full["noisy error %"] < ablated["noisy error %"]


def test_bad_options_are_refused(capsys):
    with pytest.raises(SystemExit):
        main(["two-peak", "--trials", "0"])
    assert "at least 1" in capsys.readouterr().err


def test_elliptic_tables_and_sweep(tmp_path):
    small = "elliptic --problem poisson-disk --size 12 --test 10"
    rows = run_benchmark_command(f"{small} --functions 16 200", tmp_path)["table"]
    assert len(rows) == 2 * 9
    assert rows[-1]["L2"] < rows[8]["L2"] / 10
    assert (tmp_path / "poisson-disk-grid-sweep.png").exists()
    command = f"{small} --functions 16 --preset paper --data points --epochs 2"
    assert (
        len(
            run_benchmark_command(command, tmp_path)["trials"]["poisson-disk-points-16"][0][
                "metrics"
            ]
        )
        == 8
    )


def test_size_scaling_and_real_time(tmp_path, capsys):
    trials = run_benchmark_command("size-scaling --length 0.2 --first 100 --epochs 1", tmp_path)[
        "trials"
    ]
    assert [sizes["n"][-1] for sizes in trials.values()] == [10_000, 3162]
    run_benchmark_command("real-time --size 12", tmp_path)
    difference = re.search(r"differ by (\S+)", capsys.readouterr().out)[1]
    assert float(difference) < 1e-4


@pytest.mark.filterwarnings("ignore::Warning:(ax|pandas|botorch\\.).*")
def test_speed_covers_every_interface(tmp_path):
    names = {
        row["measurement"] for row in run_benchmark_command("speed --case tiny", tmp_path)["table"]
    }
    assert names >= {
        "fit",
        "predict 1",
        "qLogEI",
        "select 50",
        "load",
        "ask",
        "Ax trial",
        "peak GB",
    }


def test_the_cpu_passes_the_device_check(tmp_path):
    rows = run_benchmark_command("gpu-check --device cpu", tmp_path)["table"]
    assert [row["value"] for row in rows] == [0, 0, 1] * 2
