"""Named search spaces and parameter constraints, through Ax's client."""

import numpy as np
import pytest
from ax.api.configs import ChoiceParameterConfig, DerivedParameterConfig, RangeParameterConfig
from ax.exceptions.core import SearchSpaceExhausted

import botorch_opuq as opuq
from botorch_opuq.ax import FieldClient

pytestmark = pytest.mark.filterwarnings(
    "ignore::Warning:(ax|pandas|sqlalchemy|plotly|botorch\\.).*"
)

TIMES = np.linspace(0, 1, 12)
SPACE = {
    "diffusivity [m2/s]": opuq.Real(1e-15, 1e-13, log=True),
    "gap": opuq.Real(1e-9, 5e-9),
    "layers": opuq.Integer(1, 8),
    "alloy": opuq.Categorical(["steel", "brass", "zinc"]),
    "scale": opuq.Real(2, 2),
}


def simulate(point):
    rate = np.log10(point["diffusivity [m2/s]"]) + 16
    offset = {"steel": 0, "brass": 1, "zinc": -1}[point["alloy"]]
    return point["scale"] * rate * TIMES + 1e8 * point["gap"] + 0.1 * point["layers"] + offset


def compute_thickness_excess(point):
    return 1e9 * point["gap"] * point["layers"] - 6


def run_trials(client, simulate_point, trial_count, batch_size=1):
    points = []
    while len(points) < trial_count:
        for index, point in client.get_next_trials(batch_size).items():
            client.complete_trial(index, field=simulate_point(point))
            points.append(point)
    return points


def test_mixed_space_in_si_units_is_optimized_within_its_constraint(storage_config, tmp_path):
    client = FieldClient({"mean": opuq.Mean()}, random_seed=0, storage_config=storage_config)
    client.configure_experiment(SPACE, [compute_thickness_excess], name="mixed")
    client.configure_optimization("mean")
    points = run_trials(client, simulate, 12)
    assert max(map(compute_thickness_excess, points)) <= 0
    assert all(1e-15 <= point["diffusivity [m2/s]"] <= 1e-13 for point in points)
    assert {type(point["layers"]) for point in points} == {int}
    best, metrics, *_ = client.get_best_parameterization()
    assert (best["alloy"], best["diffusivity [m2/s]"]) == ("brass", 1e-13)
    assert metrics["mean"][0] == pytest.approx(simulate(best).mean(), abs=1e-3)

    path = str(tmp_path / "ax.json")
    client.save_to_json_file(path)
    with pytest.raises(ValueError, match="missing: parameter_constraints"):
        FieldClient.load_from_json_file(path)
    user_code = {"parameter_constraints": [compute_thickness_excess]}
    for loaded in (
        FieldClient.load_from_json_file(path, **user_code),
        FieldClient.load_from_database("mixed", storage_config, **user_code),
    ):
        assert loaded.get_best_parameterization()[0] == best
        (point,) = run_trials(loaded, simulate, 1)
        assert compute_thickness_excess(point) <= 0


@pytest.mark.parametrize("method", ["fast", "random_search"])
def test_initial_design_finds_a_thin_ring_that_excludes_the_center(method):
    client = FieldClient({"mean": opuq.Mean()})
    parameters = [RangeParameterConfig(name, (-1.0, 1.0), "float") for name in "ab"]
    client.configure_experiment(
        parameters, ["a - b <= 0", lambda p: abs(np.hypot(p["a"], p["b"]) - 0.8) - 0.01]
    )
    client.configure_optimization("mean")
    client.configure_generation_strategy(method)
    points = client.get_next_trials(5).values()
    assert len({point["a"] for point in points}) == 5
    for point in points:
        assert point["a"] <= point["b"]
        assert np.hypot(point["a"], point["b"]) == pytest.approx(0.8, abs=0.01)


def test_attached_trial_that_violates_a_constraint_is_never_best():
    client = FieldClient({"mean": opuq.Mean()})
    client.configure_experiment({"a": opuq.Real(0, 1)}, [lambda p: p["a"] ** 2 - 0.5])
    client.configure_optimization("mean")
    for value in (0.1, 0.2, 0.4, 0.6, 0.9):
        client.complete_trial(client.attach_trial({"a": value}), field=value + TIMES)
    for use_model_predictions in (True, False):
        assert client.get_best_parameterization(use_model_predictions)[0] == {"a": 0.6}


def test_quantities_receive_derived_and_fixed_parameters():
    parameters = [
        RangeParameterConfig("a", (0.0, 1.0), "float", step_size=0.125),
        DerivedParameterConfig("double", "2 * a", "float"),
        ChoiceParameterConfig("price", [3.0], "float"),
    ]
    client = FieldClient({"gain": lambda y, p: y[-1] + p["price"] * p["double"]}, random_seed=0)
    client.configure_experiment(parameters)
    client.configure_optimization("gain")
    points = run_trials(client, lambda point: point["a"] * TIMES, 6)
    assert list(client.summarize()["gain"]) == pytest.approx([7 * point["a"] for point in points])
    assert client.get_best_parameterization()[0] == {"a": 1, "double": 2, "price": 3}


def test_trials_omit_inactive_dependent_parameters():
    parameters = [
        ChoiceParameterConfig(
            "fin", ["no", "yes"], "str", is_ordered=True, dependent_parameters={"yes": ["length"]}
        ),
        RangeParameterConfig("length", (1.0, 2.0), "float"),
        RangeParameterConfig("a", (0.0, 1.0), "float"),
    ]
    client = FieldClient({"mean": opuq.Mean()}, random_seed=0)
    client.configure_experiment(parameters)
    client.configure_optimization("mean")
    points = run_trials(client, lambda point: point["a"] + point.get("length", 0) * TIMES, 6)
    assert {("length" in point, point["fin"]) for point in points} == {(True, "yes"), (False, "no")}


def test_finite_space_is_exhausted_without_a_violation_or_a_repeat():
    client = FieldClient({"mean": opuq.Mean()}, random_seed=0)
    client.configure_experiment({"n": opuq.Integer(1, 14)}, [lambda p: p["n"] % 2])
    client.configure_optimization("mean")
    points = run_trials(client, lambda point: point["n"] * TIMES, 7)
    assert sorted(point["n"] for point in points) == list(range(2, 15, 2))
    with pytest.raises(SearchSpaceExhausted):
        client.get_next_trials(1)


def test_categories_of_several_types_are_refused():
    with pytest.raises(ValueError, match="'alloy' to be all numbers, all strings"):
        FieldClient({"mean": opuq.Mean()}).configure_experiment(
            {"alloy": opuq.Categorical(["steel", None])}
        )
