import pickle
from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from safetensors.numpy import load, save

import botorch_opuq as opuq
from botorch_opuq.fields.output_layout import OutputLayout
from botorch_opuq.fields.output_schema import OutputSchema
from botorch_opuq.fields.results import ArrayResults, RunResult, parse_result, parse_results
from botorch_opuq.utils.validation import as_bounds

TIMES = np.linspace(0, 2, 5)
POSITIONS = np.array([0.0, 0.25, 1.0])
TABLE = np.arange(15.0).reshape(5, 3)
DATA_ARRAY = xr.DataArray(TABLE, coords={"t": TIMES, "x": POSITIONS})
seeded = settings(derandomize=True, deadline=None, max_examples=20, database=None)


def infer_schema(values, domain=None, quantities=()):
    results = [parse_result(value) for value in values]
    return OutputSchema.infer(results, domain, quantities), results


@pytest.mark.parametrize(
    ("value", "expected_shapes"),
    [
        (TIMES, {"": (5,)}),
        (2, {"": ()}),
        ((TIMES, TIMES), {"": (2, 5)}),
        ((TIMES, 1.0), {"0": (5,), "1": ()}),
        (namedtuple("Result", "u mass")(TIMES, 1), {"mass": (), "u": (5,)}),
        ({"z": TIMES * 1j, "a/b": {"c": 1}, "status": "done"}, {"a/b.c": (), "z": (5,)}),
        (np.rec.fromarrays([TIMES, TIMES], names="t,u"), {"t": (5,), "u": (5,)}),
        (opuq.Field(TABLE, TIMES), {"": (3, 5)}),
        (opuq.Field(TABLE, (TIMES, POSITIONS)), {"": (15,)}),
        (pd.Series({"lift": 1, "drag": pd.NA}), {"": (2,)}),
        (pd.DataFrame(TABLE, TIMES, list("uvw")), dict.fromkeys("uvw", (5,))),
        (xr.Dataset({"u": DATA_ARRAY, "mass": 2.0}), {"mass": (), "u": (15,)}),
    ],
)
def test_results_are_parsed_and_survive_storage(value, expected_shapes):
    result = parse_result(value)
    assert {name: output.values.shape for name, output in result.items()} == expected_shapes
    restored = RunResult.from_arrays(load(save(result.to_arrays())))
    for copy in (restored, pickle.loads(pickle.dumps(result))):
        assert list(copy) == list(result)
        for name, output in result.items():
            for attribute in vars(output):
                assert_array_equal(getattr(copy[name], attribute), getattr(output, attribute))


@pytest.mark.parametrize("value", [None, "1.5", {}, {"status": "failed"}, object(), ["a", "b"]])
def test_non_numeric_results_are_refused(value):
    with pytest.raises(ValueError, match="Expected"):
        parse_result(value)


def test_masks_become_nan_also_inside_lists():
    rows = [np.ma.masked_equal([1.0, -9999.0], -9999), np.array([3.0, 4.0])]
    assert_array_equal(parse_results(rows).array, [[1, np.nan], [3, 4]])
    assert_array_equal(parse_result([rows])[""].values, [[[1, np.nan], [3, 4]]])


def test_results_do_not_share_the_solver_buffer():
    buffer = TIMES.copy()
    field = opuq.Field(buffer, buffer)
    result = parse_result({"bare": buffer, "series": pd.Series(buffer, copy=False)})
    buffer[:] = 0
    for values in (field.values, field.coordinates, *(x.values for x in result.values())):
        assert_array_equal(values, TIMES)


def test_field_orients_channels_and_coordinates_only_if_unambiguous():
    nodes = np.random.default_rng(0).random((5, 2))
    field = opuq.Field(TABLE, nodes.T)
    assert_array_equal(field.values, TABLE.T)
    assert_array_equal(field.coordinates, nodes)
    assert_array_equal(opuq.Field(TIMES, tuple(nodes.T)).coordinates, nodes)
    with pytest.raises(ValueError, match=r"channels first.*channels last"):
        opuq.Field(TABLE[:3], POSITIONS)
    assert_array_equal(opuq.Field(TABLE[:3], POSITIONS, channel_axis=-1).values, TABLE[:3].T)
    with pytest.raises(ValueError, match="one value per point"):
        opuq.Field(TIMES, POSITIONS)


def test_batches_of_every_type_give_the_same_runs(tmp_path):
    memmap = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", float, TABLE.shape)
    memmap[:] = TABLE
    assert parse_results(memmap).array is memmap
    assert isinstance(parse_results(TABLE.tolist()), ArrayResults)
    unlabelled = xr.DataArray(TABLE, dims=["run", "x"])
    batches = [memmap, pd.DataFrame(TABLE), opuq.Field(TABLE, POSITIONS), unlabelled, unlabelled.T]
    for batch in batches:
        results = parse_results(batch, np.zeros((5, 2)))
        assert_array_equal([result[""].values for result in results], TABLE)
    results = parse_results({"u": TABLE, "mass": TIMES})
    assert_array_equal([result["mass"].values for result in results], TIMES)
    with pytest.raises(ValueError, match="same number of runs"):
        parse_results({"u": TABLE, "mass": POSITIONS})


def test_labelled_rows_are_matched_to_the_inputs():
    X = pd.DataFrame({"a": TIMES}, index=list("vwxyz"))
    Y = pd.DataFrame(TABLE, index=X.index)
    assert_array_equal(parse_results(Y[::-1], X).array, TABLE)
    with pytest.raises(ValueError, match=r"by label.*by position"):
        parse_results(pd.DataFrame(TABLE), X.reset_index(drop=True)[::-1])


@seeded
@given(st.permutations(range(3)), st.sampled_from([dict, pd.Series]))
def test_permuted_keys_and_labels_give_the_same_vector(order, container):
    entries = [("lift", 1.0), ("drag", 2.0), ("mass", 3.0)]
    schema, results = infer_schema([container(dict(entries))])
    layout = OutputLayout.from_schema(schema)
    for other_container in (dict, pd.Series):
        results.append(parse_result(other_container(dict(entries[i] for i in order))))
    rows = layout.flatten_results([schema.align(result) for result in results])
    assert rows[0].tolist() == ([2, 1, 3] if container is dict else [1, 2, 3])
    assert (rows == rows[0]).all()


@seeded
@given(st.permutations(["species", "t", "x"]), st.permutations(["H2", "O2"]), st.booleans())
def test_transposed_dimensions_give_the_same_observation(dims, species, has_coordinates):
    array = xr.concat([DATA_ARRAY, -DATA_ARRAY], pd.Index(["H2", "O2"], name="species"))
    array = array if has_coordinates else array.drop_vars(["t", "x"])
    schema, results = infer_schema([array, array.sel(species=species).transpose(*dims)])
    first, second = (schema.align(result)[""] for result in results)
    assert_array_equal(first.values.reshape(2, 5, 3), [TABLE, -TABLE])
    assert_array_equal(second.values, first.values)
    assert_array_equal(second.coordinates, first.coordinates)


@pytest.mark.parametrize("array", [DATA_ARRAY.T, DATA_ARRAY.T.drop_vars(["t", "x"])])
def test_named_dimensions_follow_the_domain(array):
    schema, (result,) = infer_schema([array], opuq.Domain.grid(TIMES, POSITIONS))
    assert_array_equal(schema.align(result)[""].values.flatten(), TABLE.flatten())


def test_auxiliary_coordinates_and_times_locate_the_points():
    mesh = xr.DataArray(TIMES, dims="node", coords={"y": ("node", -TIMES), "x": ("node", TIMES)})
    assert_array_equal(parse_result(mesh)[""].coordinates, np.c_[TIMES, -TIMES])
    series = pd.Series(TIMES, pd.to_timedelta(TIMES, "min"))
    assert_array_equal(parse_result(series)[""].coordinates[:, 0], 60 * TIMES)


def test_majority_decides_the_shape_and_the_reason_names_the_remedy():
    schema, results = infer_schema([TIMES[:3], TIMES, TIMES + 1])
    reasons = [schema.explain_mismatch(result) for result in results]
    assert reasons[1:] == [None, None]
    assert [schema.may_be_truncated(result) for result in results] == [True, False, False]
    assert all(text in reasons[0] for text in ("(5,)", "(3,)", "Field(values, coordinates)", "NaN"))
    assert infer_schema([TIMES[:3], TIMES])[0] == schema
    assert OutputSchema.from_description(schema.to_description()) == schema


@pytest.mark.parametrize(
    "options", [{"domain": opuq.Domain.grid(TIMES)}, {"quantities": [2 * opuq.Misfit(TIMES)]}]
)
def test_domain_and_target_override_the_majority(options):
    for values in ([TIMES[:3]], [TIMES[:3], TIMES[:3], TIMES]):
        schema, results = infer_schema(values, **options)
        fits = [schema.explain_mismatch(result) is None for result in results]
        assert fits == [len(value) == 5 for value in values]


@pytest.mark.parametrize(
    ("value", "domain", "message"),
    [
        (TABLE, opuq.Domain.grid(TIMES), r"channels first.*channels last"),
        (opuq.Field(TIMES, TIMES + 9), opuq.Domain.grid(TIMES), "units"),
        ({"voltage": TIMES}, {"volt": opuq.Domain.grid(TIMES)}, r"'volt'.*'voltage'"),
    ],
)
def test_configuration_errors_give_a_reason(value, domain, message):
    schema, (result,) = infer_schema([value], domain)
    with pytest.raises(ValueError, match=message):
        schema.align(result)


def test_partial_runs_are_recognised():
    complete = {"u": opuq.Field(TIMES, TIMES), "mass": 1.0}
    partial_values = [
        {"mass": 1.0},
        complete | {"mass": np.inf},
        complete | {"u": opuq.Field(TIMES[:4], TIMES[:4])},
    ]
    schema, results = infer_schema([complete] * 3 + [complete | {"extra": 1}] + partial_values)
    assert [schema.is_partial(result) for result in results] == [False] * 4 + [True] * 3
    assert "'Mass'" in schema.explain_mismatch(parse_result({"u": complete["u"], "Mass": 1}))
    schema, results = infer_schema([opuq.Field(TIMES, length * TIMES) for length in (1, 2, 3)])
    assert not any(map(schema.is_partial, results))
    domain = opuq.Domain.grid(TIMES, mask=TIMES < 2)
    schema, (result,) = infer_schema([np.where(TIMES < 2, TIMES, np.nan)], domain)
    assert not schema.is_partial(result)


def test_layout_stacks_outputs_on_one_grid_and_concatenates_others():
    value = {"u": TABLE.T, "z": TIMES * (1 + 2j)}
    schema, _ = infer_schema([value], opuq.Domain.grid(TIMES))
    assert OutputLayout.from_schema(schema).layout.shape == (5, 5)
    schema, results = infer_schema([value | {"mass": 7}], opuq.Domain.grid(TIMES))
    layout = OutputLayout.from_schema(schema)
    assert layout.layout.channel_sizes == (1, 5, 5, 5, 5, 5)
    rows = layout.flatten_results(results)
    assert_array_equal(rows[0], np.r_[7, TABLE.T.flatten(), TIMES, 2 * TIMES])
    for name, values in layout.unflatten(rows).items():
        assert torch.equal(values[0], results[0][name].values)
    np.testing.assert_allclose(layout.unflatten_std(rows)["z"][0], 5**0.5 * TIMES)


@pytest.mark.parametrize("bounds", [[(0, 1), (0, 1)], [(0, 1), (2, 3)], [[0, 9], [1, 2]]])
def test_bounds_that_read_as_pairs_are_refused_with_both_readings(bounds):
    with pytest.raises(ValueError, match=r"As rows: x\[0\].*As \(lower, upper\) pairs: x\[0\]"):
        as_bounds(bounds)


@pytest.mark.parametrize("bounds", [[[0, 2], [3, 8]], ((-7, 0), (4, 6)), [[5, 0], [5, 3]]])
def test_rows_of_bounds_are_accepted(bounds):
    assert_array_equal(as_bounds(bounds), bounds)
