"""Run the examples, and the snippets of each page of the manual."""

import re
import runpy
from pathlib import Path

import pytest

from botorch_opuq import Campaign
from botorch_opuq.problems.two_peak import MAXIMUM

ROOT = Path(__file__).parents[1]
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in p.read_text()
]
RESULTS = {
    "two_peak": lambda names: names["campaign"].best.value > MAXIMUM - 1e-3,
    "active_learning": lambda names: names["error"] < 0.05,
    "external_program": lambda names: names["campaign"].best.value < 1e-3,
    "ax_two_peak": lambda names: names["metrics"]["position"][0] > MAXIMUM - 0.01,
    "ax_plume": lambda names: (
        names["metrics"]["sensor"][0] > 2 and names["metrics"]["peak"][0] <= 8.01
    ),
    # The best circular hole leaves an area of 0.847.
    "skfem_plate": lambda names: (
        names["campaign"].best.value < 0.84
        and set(names["campaign"].to_dataframe()["status"]) == {"complete"}
    ),
}
# Shorter than in the script. examples/compare/simulators.py runs the whole budget.
REDUCED_BUDGETS = {"skfem_plate": 18}
# These need the extra `examples`. examples/compare/simulators.py runs them.
OPTIONAL_EXAMPLES = ["pybamm_calibration", "cantera_ignition"]

pytestmark = pytest.mark.filterwarnings("ignore::Warning:(ax|pandas|botorch\\.).*")


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example(path, tmp_path, monkeypatch):
    assert len(path.read_text().splitlines()) < 50
    if path.stem in OPTIONAL_EXAMPLES:
        pytest.skip("It needs the extra `examples`.")
    if path.stem in REDUCED_BUDGETS:
        run_campaign = Campaign.run
        monkeypatch.setattr(
            Campaign,
            "run",
            lambda self, simulate, budget: run_campaign(self, simulate, REDUCED_BUDGETS[path.stem]),
        )
    monkeypatch.chdir(tmp_path)
    assert RESULTS[path.stem](runpy.run_path(str(path), run_name="__main__"))


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_snippets_run_in_order(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    snippets, names = re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL), {}
    assert snippets
    for snippet in snippets:
        exec(compile(snippet, str(path), "exec"), names)


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
