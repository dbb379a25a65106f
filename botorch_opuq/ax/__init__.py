"""Ax experiments in which a trial returns a field. This package requires the `ax` extra."""

from botorch_opuq.ax.client import FieldClient
from botorch_opuq.ax.runner import FieldRunner
from botorch_opuq.ax.strategy import scalar_strategy

__all__ = ["FieldClient", "FieldRunner", "scalar_strategy"]
