"""The examples with real simulators, over several seeds, through `Campaign` and `FieldClient`.

python examples/compare/simulators.py battery --seeds 5 --driver campaign
python examples/compare/simulators.py plate --seeds 3 --driver ax
python examples/compare/simulators.py ignition --seeds 1

The first two compare with direct optimisation of the simulator, which takes three minutes for the
plate. Pass its result as `--optimum` to skip it.
"""

import argparse
import logging
import runpy
import tempfile
import time
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from ax.api.configs import StorageConfig
from ax.storage.sqa_store.db import create_all_tables, get_engine, init_engine_and_session_factory
from scipy import optimize

import botorch_opuq as opuq
from botorch_opuq.ax import FieldClient
from botorch_opuq.search_space.space import as_search_space


def load_example(name):
    return runpy.run_path(str(Path(__file__).parents[1] / f"{name}.py"))


def optimize_with_campaign(example, objective, constraints, domain, budget, seed, directory):
    """Return the best parameters of a reopened campaign, and the status of each run."""
    goal = opuq.Minimize(objective, example["space"])
    open_campaign = partial(
        opuq.Campaign, goal, constraints=constraints, domain=domain, seed=seed, directory=directory
    )
    open_campaign().run(example["simulate"], budget=budget)
    campaign = open_campaign()
    return campaign.best.parameters, list(campaign.to_dataframe()["status"])


def optimize_with_ax(example, objective, constraints, domain, budget, seed, directory):
    """Return the best parameters of a reloaded experiment, and the status of each trial."""
    limits = {f"constraint_{index}": item for index, item in enumerate(constraints)}
    quantities = {"objective": objective} | {name: item.quantity for name, item in limits.items()}
    client, storage_config = create_client(example, quantities, domain, seed, directory)
    client.configure_optimization("-objective", [f"{k} <= {v.limit}" for k, v in limits.items()])
    run_trials(client, example, budget)
    best, *others = (
        loaded.get_best_parameterization()[0]
        for loaded in (client, *reload_client(client, storage_config, directory))
    )
    assert others == [best, best]
    statuses = [
        "set aside" if item.result is None else "complete" if item.metrics else "partial"
        for item in client.trial_results.assess_trials().values()
    ]
    return best, statuses + ["failed"] * (budget - len(statuses))


def create_client(example, quantities, domain, seed, directory):
    url = f"sqlite:///{directory}/ax.db"
    init_engine_and_session_factory(url=url, force_init=True)
    create_all_tables(get_engine())
    storage_config = StorageConfig(url=url)
    client = FieldClient(quantities, domain=domain, random_seed=seed, storage_config=storage_config)
    client.configure_experiment(example["space"], name="example")
    return client, storage_config


def run_trials(client, example, budget):
    for _ in range(budget):
        ((index, point),) = client.get_next_trials(1).items()
        client.complete_trial(index, field=example["simulate"](point))


def reload_client(client, storage_config, directory):
    client.save_to_json_file(f"{directory}/ax.json")
    return (
        FieldClient.load_from_json_file(f"{directory}/ax.json"),
        FieldClient.load_from_database("example", storage_config),
    )


def iterate_seeds(options, example, objective, constraints, domain, budget):
    """Yield the best parameters of each seed, and a description of its runs."""
    driver = optimize_with_ax if options.driver == "ax" else optimize_with_campaign
    for seed in range(options.seeds):
        start_time = time.process_time()
        with tempfile.TemporaryDirectory() as directory:
            best, statuses = driver(
                example, objective, constraints, domain, budget, seed, directory
            )
        counts = pd.Series(statuses).value_counts().to_dict()
        yield best, f"seed {seed}, {counts}, {time.process_time() - start_time:.0f} s"


def measure_battery(options):
    example = load_example("pybamm_calibration")
    names = list(example["space"])

    def compute_residuals(log_values):
        field = example["simulate"](dict(zip(names, np.exp(log_values), strict=True)))
        return np.interp(example["times"], field.coordinates, field.values) - example["measured"]

    def compute_rmse(parameters):
        residuals = compute_residuals(np.log([parameters[name] for name in names]))
        return 1000 * np.sqrt(np.mean(residuals**2))

    fit = optimize.least_squares(
        compute_residuals,
        np.log(list(example["true_parameters"].values())),
        bounds=np.log(as_search_space(example["space"]).bounds.numpy()),
        diff_step=1e-4,
    )
    floor = compute_rmse(example["true_parameters"])
    optimum = compute_rmse(dict(zip(names, np.exp(fit.x), strict=True)))
    print(f"RMSE: {floor:.3f} mV at the truth (the noise floor), {optimum:.3f} mV at the optimum")
    domain = opuq.Domain.grid(example["times"])
    for best, description in iterate_seeds(options, example, example["misfit"], [], domain, 50):
        rmse = compute_rmse(best)
        print(f"{rmse:.3f} mV, {rmse / floor:.3f} times the floor; {description}", flush=True)


def measure_plate(options):
    example = load_example("skfem_plate")
    limit = example["stress_limit"].limit
    feasible_areas = []

    @cache
    def evaluate_design(*radii):
        result = example["simulate"](dict(zip(example["space"], radii, strict=True)))
        stress = result["stress"].values.max()
        if stress <= limit:
            feasible_areas.append(result["area"])
        return result["area"], stress

    def compute_penalized_area(radii):
        area, stress = evaluate_design(*radii)
        return area + max(stress / limit - 1, 0)

    if options.optimum is None:
        bounds = as_search_space(example["space"]).bounds.T.tolist()
        search = optimize.differential_evolution(
            compute_penalized_area, bounds, popsize=6, maxiter=70, tol=0, polish=False, rng=0
        )
        for start in search.population[:4]:
            optimize.minimize(
                lambda radii: evaluate_design(*radii)[0],
                start,
                method="COBYQA",
                bounds=bounds,
                constraints={"type": "ineq", "fun": lambda r: 1 - evaluate_design(*r)[1] / limit},
                options={"initial_tr_radius": 0.01, "final_tr_radius": 1e-4},
            )
        print(f"{evaluate_design.cache_info().currsize} direct runs")
    optimum = options.optimum or min(feasible_areas)
    print(f"Least area: {optimum:.5f}", flush=True)
    arguments = (opuq.Output("area"), [example["stress_limit"]], None, 40)
    for best, description in iterate_seeds(options, example, *arguments):
        area, stress = evaluate_design(*(best[name] for name in example["space"]))
        print(f"{area / optimum - 1:.2%} above it, at {stress:.1f} MPa; {description}", flush=True)


def measure_ignition(options):
    example = load_example("cantera_ignition")
    space = as_search_space(example["space"])
    times = example["times"]
    domain = opuq.Domain.grid(times)
    test_points = [space.to_parameters(x) for x in space.sample(32, seed=1000)]
    fields = [example["simulate"](point)["temperature"] for point in test_points]
    truth = np.array([np.interp(times, field.coordinates, field.values) for field in fields])
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as directory:
            if options.driver == "ax":
                quantities = {"peak": opuq.Maximum(channel="temperature")}
                client, storage_config = create_client(example, quantities, domain, seed, directory)
                client.configure_optimization("peak")
                client.configure_generation_strategy("random_search")
                run_trials(client, example, 64)
                predictors = [
                    c.predict_field for c in reload_client(client, storage_config, directory)
                ]
            else:
                campaign = opuq.Campaign(opuq.Learn(bounds=space), domain=domain, seed=seed)
                campaign.run(example["simulate"], budget=64)
                campaign.model.save(f"{directory}/model.safetensors")
                predictors = [opuq.load(f"{directory}/model.safetensors").predict]
        for predict in predictors:
            mean, std = (item["temperature"].numpy() for item in predict(test_points, at=times))
            error = np.mean(np.linalg.norm(mean - truth, axis=1) / np.linalg.norm(truth, axis=1))
            coverage = np.mean(abs(mean - truth) <= 2 * std)
            print(f"Temperature: {error:.2%} error, {coverage:.1%} within 2σ; seed {seed}")


if __name__ == "__main__":
    problems = {"battery": measure_battery, "plate": measure_plate, "ignition": measure_ignition}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=problems)
    parser.add_argument("--driver", choices=["campaign", "ax"], default="campaign")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--optimum", type=float)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", module="ax|pandas|sqlalchemy")
    problems[arguments.problem](arguments)
