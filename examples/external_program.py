"""Drive a program through files, four runs at a time. Start it again, and it resumes."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import botorch_opuq as opuq

# The stand-in solver reads the file that its argument names, and writes output.txt.
EXAMPLE_DIRECTORY = Path(__file__).resolve().parent / "oscillator"


def read_output(run_directory):
    return np.loadtxt(run_directory / "output.txt")


simulate = opuq.ExternalSimulator(
    [sys.executable, EXAMPLE_DIRECTORY / "solver.py", "case.ini"],
    read_output,
    templates=[EXAMPLE_DIRECTORY / "case.ini"],
    timeout=60,
)
measured = simulate({"damping": 1.2, "frequency": 5.0})
space = {"damping": opuq.Real(0, 3), "frequency": opuq.Real(2, 8)}
campaign = opuq.Campaign(
    opuq.Minimize(opuq.Misfit(measured), space), directory="results/oscillator"
)
with ThreadPoolExecutor(4) as executor:
    campaign.run(simulate, budget=24, executor=executor)
print(campaign.recommend())
