"""The sizes of what an experiment stores, against the types of Ax's columns in MySQL."""

import numpy as np
import pytest
import sqlalchemy
from ax.storage.sqa_store.db import Base, get_engine

import botorch_opuq as opuq
from botorch_opuq.ax import FieldClient

pytestmark = pytest.mark.filterwarnings(
    "ignore::Warning:(ax|pandas|sqlalchemy|plotly|botorch\\.).*"
)

MYSQL_TEXT_BYTES = 2**16 - 1
AXIS = np.linspace(0, 1, 80)
SPACE = {"a": opuq.Real(1 / 3, 2), "b": opuq.Real(0, 3)}


def simulate(point):
    return point["a"] * np.outer(np.sin(AXIS + point["b"]), np.cos(AXIS))


def find_overflowing_columns():
    """List the text columns that hold a value longer than MySQL would accept."""
    names = []
    with get_engine().connect() as connection:
        for table in Base.metadata.tables.values():
            for column in table.columns:
                column_type = getattr(column.type, "impl", column.type)
                if isinstance(column_type, sqlalchemy.String):
                    query = sqlalchemy.text(f'SELECT max(length("{column.name}")) FROM {table}')
                    length = connection.execute(query).scalar() or 0
                    if length > (column_type.length or MYSQL_TEXT_BYTES):
                        names.append(f"{column}: {length}")
    return names


def test_large_targets_fields_and_many_metrics_fit_their_columns(storage_config, tmp_path):
    target = simulate({"a": 1.0, "b": 1.0})
    probes = {f"probe_{i}": opuq.PointValue((AXIS[i], 0.5)) for i in range(15)}
    client = FieldClient(
        {"misfit": opuq.Misfit(target), **probes},
        domain=opuq.Domain.grid(AXIS, AXIS),
        storage_config=storage_config,
    )
    client.configure_experiment(SPACE, name="large")
    client.configure_optimization("-misfit")
    # The configuration must be in the database before any trial is.
    client = FieldClient.load_from_database("large", storage_config)
    for _ in range(6):
        ((index, point),) = client.get_next_trials(1).items()
        client.complete_trial(index, field=simulate(point))
    assert find_overflowing_columns() == []
    path = str(tmp_path / "ax.json")
    client.save_to_json_file(path)
    for loaded in (
        FieldClient.load_from_json_file(path),
        FieldClient.load_from_database("large", storage_config),
    ):
        loaded.complete_trial(loaded.attach_trial({"a": 1.0, "b": 1.0}), field=target + 0.5)
        assert loaded.summarize()["misfit"].iloc[-1] == pytest.approx(0.25 * target.size)


def test_bounds_that_mysql_rounds_are_restored(storage_config):
    client = FieldClient({"mean": opuq.Mean()}, storage_config=storage_config)
    client.configure_experiment(SPACE, name="rounded")
    with get_engine().begin() as connection:
        connection.execute(sqlalchemy.text("UPDATE parameter_v2 SET lower = round(lower, 6)"))
    loaded = FieldClient.load_from_database("rounded", storage_config)
    assert loaded.experiment.search_space["a"].lower == 1 / 3
