"""The table of a campaign's runs."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping

import pandas as pd
from torch import Tensor

from botorch_opuq.campaign.run_snapshot import RunSnapshot
from botorch_opuq.fields.quantities import Quantity

_LOGGER = logging.getLogger(__name__)


def build_run_table(
    snapshot: RunSnapshot,
    to_parameters: Callable[[Tensor], Mapping[str, object] | None],
    quantities: Mapping[str, Quantity],
) -> pd.DataFrame:
    """Tabulate all runs in creation order.

    Args:
        snapshot: The runs.
        to_parameters: Maps an input to its parameters by name, or to None if it has no names.
        quantities: The quantities by column name.
    """
    runs = snapshot.runs
    table = pd.DataFrame(
        {
            "run_id": pd.Series([run.run_id for run in runs], dtype=int),
            "status": pd.Series([snapshot.get_status(run).value for run in runs], dtype=str),
            "seconds": pd.Series([run.seconds for run in runs], dtype=float),
            "reason": pd.Series([snapshot.get_reason(run) for run in runs], dtype=object),
        }
    )
    columns = {name: _evaluate_column(snapshot, name, quantities[name]) for name in quantities}
    values = pd.DataFrame(columns, index=table["run_id"]).reset_index(drop=True)
    parameters = pd.DataFrame([to_parameters(run.x) or {} for run in runs])
    reserved_names = {*table, *values}
    parameters = parameters.rename(columns={name: f"parameter_{name}" for name in reserved_names})
    return pd.concat([table.iloc[:, :2], parameters, values, table.iloc[:, 2:]], axis=1)


def _evaluate_column(snapshot: RunSnapshot, name: str, quantity: Quantity) -> pd.Series:
    """Evaluate `quantity` by run id. The table stays available for diagnosing a faulty one."""
    runs = snapshot.successful_runs
    try:
        values = snapshot.evaluate_quantities([quantity], runs)[:, 0].tolist()
    except Exception as error:
        _LOGGER.warning("The column %r is empty, because its quantity raised %r.", name, error)
        return pd.Series(dtype=float)
    return pd.Series(values, [run.run_id for run in runs], dtype=float)
