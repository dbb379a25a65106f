"""A stand-in for a solver: reads a case file, and writes a damped oscillation to output.txt."""

import configparser
import math
import sys
from pathlib import Path

case = configparser.ConfigParser()
case.read(sys.argv[1])
damping = case.getfloat("oscillator", "damping")
frequency = case.getfloat("oscillator", "frequency")
times = [step / 20 for step in range(21)]
values = [math.exp(-damping * time) * math.cos(frequency * time) for time in times]
Path("output.txt").write_text("\n".join(map(repr, values)))
