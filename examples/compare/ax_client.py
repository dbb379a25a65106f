"""`FieldClient` against a stock Ax `Client`, and its costs on large fields.

python examples/compare/ax_client.py regret --trials 5
python examples/compare/ax_client.py costs
"""

import logging
import tempfile
import time
import warnings
from functools import partial

import torch
from ax.api.client import Client
from ax.api.configs import RangeParameterConfig, StorageConfig
from ax.storage.sqa_store.db import create_all_tables, get_engine, init_engine_and_session_factory

import botorch_opuq as opuq
from botorch_opuq.ax import FieldClient
from botorch_opuq.benchmarks import cli
from botorch_opuq.benchmarks.design.command import report_trials
from botorch_opuq.benchmarks.design.tasks import build_environmental_task
from botorch_opuq.benchmarks.design.trial import Trial
from botorch_opuq.benchmarks.study import measure_minimum_time
from botorch_opuq.problems.advection import Advection


def configure_client(client, bounds):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    ranges = [
        RangeParameterConfig(f"x{i}", tuple(limits), "float")
        for i, limits in enumerate(bounds.T.tolist())
    ]
    client.configure_experiment(ranges, name="comparison")
    client.configure_optimization("-misfit")
    return client


def run_regret_trial(use_fields, seed):
    task = build_environmental_task(seed, "cpu")
    trial = Trial()
    client = (
        FieldClient({"misfit": task.quantity}, random_seed=seed)
        if use_fields
        else Client(random_seed=seed)
    )
    configure_client(client, task.bounds)
    for _ in range(task.budget):
        start_time = time.perf_counter()
        ((index, point),) = client.get_next_trials(1).items()
        trial.seconds.append(time.perf_counter() - start_time)
        x = task.bounds.new_tensor([point[name] for name in sorted(point)])
        trial.record_value(task.evaluate_quantity(x))
        outcome = (
            {"field": task.simulate(x)}
            if use_fields
            else {"raw_data": {"misfit": task.evaluate_quantity(x)}}
        )
        client.complete_trial(index, **outcome)
    return trial


def compare_regret(study, options):
    clients = {"FieldClient": True, "stock Client": False}
    report_trials(
        study,
        {
            name: study.run_trials(partial(run_regret_trial, use_fields), name)
            for name, use_fields in clients.items()
        },
    )


def measure_costs(study, options):
    """Seconds, for advection fields of 86,400 values."""
    problem = Advection()
    X = problem.sample(101, 0)
    *Y, target = problem.solve(problem.inputs(X))
    measurements = {}
    with tempfile.TemporaryDirectory() as directory:
        storage = StorageConfig(url=f"sqlite:///{directory}/ax.db")
        path = f"{directory}/ax.json"
        init_engine_and_session_factory(url=storage.url)
        create_all_tables(get_engine())
        client = configure_client(
            FieldClient({"misfit": opuq.Misfit(target)}, storage_config=storage), problem.bounds
        )

        def attach_trials(rows):
            for i in rows:
                index = client.attach_trial({f"x{k}": v for k, v in enumerate(X[i].tolist())})
                client.complete_trial(index, field=Y[i])

        measurements["store one trial in SQLite"] = (
            measure_minimum_time(partial(attach_trials, range(50)), 1) / 50
        )
        measurements["get_best_parameterization, 50 trials"] = measure_minimum_time(
            client.get_best_parameterization, 1
        )
        attach_trials(range(50, 100))
        measurements["save 100 trials as JSON"] = measure_minimum_time(
            partial(client.save_to_json_file, path), 1
        )
        measurements["load them from JSON"] = measure_minimum_time(
            partial(FieldClient.load_from_json_file, path), 1
        )
        measurements["load them from SQLite"] = measure_minimum_time(
            partial(FieldClient.load_from_database, "comparison", storage), 1
        )
        measurements["get_next_trials after loading"] = measure_minimum_time(
            partial(FieldClient.load_from_json_file(path).get_next_trials, 1), 1
        )
    campaign = opuq.Campaign(opuq.Minimize(opuq.Misfit(target), problem.bounds))
    campaign.tell(X[:100], torch.stack(Y))
    measurements["Campaign.ask on the same data"] = measure_minimum_time(campaign.ask, 1)
    study.write_report(
        [{"step": name, "seconds": seconds} for name, seconds in measurements.items()]
    )


if __name__ == "__main__":
    commands = {
        name: cli.Command(run.__doc__, lambda parser, name: None, run)
        for name, run in [("regret", compare_regret), ("costs", measure_costs)]
    }
    cli.run_commands(commands, "results/compare")
