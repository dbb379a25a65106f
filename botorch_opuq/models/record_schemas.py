"""The stored forms of the built-in configurations, domains and quantities.

A new class needs one entry in `RECORD_SCHEMAS`. A new field needs one entry in its schema, with the
value for the files that lack it: `FieldSchema("key", "attribute", default=value)`.
"""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from botorch_opuq.fields import quantities
from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.layout import Layout
from botorch_opuq.fields.observation import Observation
from botorch_opuq.fields.output_layout import OutputBlock, OutputLayout
from botorch_opuq.models.config import ModelConfig
from botorch_opuq.models.option_validation import reset_ineffective_options
from botorch_opuq.networks.conv_deeponet import ConvDeepONet
from botorch_opuq.networks.deeponet import DeepONet
from botorch_opuq.networks.fno import FNO
from botorch_opuq.networks.pod_deeponet import PODDeepONet
from botorch_opuq.search_space.space import SearchSpace, as_search_space
from botorch_opuq.serialization.container import JSON
from botorch_opuq.serialization.records import RecordCodec
from botorch_opuq.serialization.schema import FieldSchema, RecordSchema
from botorch_opuq.surrogates.uncertainty import NLL, Dropout, Ensemble, NoUncertainty
from botorch_opuq.training.adam import Adam

RECORD_SCHEMAS = (
    RecordSchema("domain", Domain, ["axes", "periodic", "scattered", "mask", "weights"]),
    RecordSchema("adam", Adam, ["epochs", "batch_size", "rate", "decay", "precondition"]),
    RecordSchema("pod_deeponet", PODDeepONet, ["features", "linear", "rbf", "matern", "warp"]),
    RecordSchema(
        "deeponet", DeepONet, ["branch", "trunk", "split", "activation", "sigma_trunk", "sigmoid"]
    ),
    RecordSchema("conv_deeponet", ConvDeepONet, ["basis", "hidden", "kernel"]),
    RecordSchema(
        "fno",
        FNO,
        ["width", "modes", "layers", "decoder", "kernel", "activation", "padding", "sigma"],
    ),
    RecordSchema(
        "nll",
        NLL,
        ["last_stage", "head", "calibrate", "modes", "noise", "detach", "floor", "likelihood"],
    ),
    RecordSchema("ensemble", Ensemble, ["members"]),
    RecordSchema("dropout", Dropout, ["rate", "samples"]),
    RecordSchema("no_uncertainty", NoUncertainty, []),
    RecordSchema("integral", quantities.Integral, ["channel"]),
    RecordSchema("mean", quantities.Mean, ["channel"]),
    RecordSchema("point_value", quantities.PointValue, ["point", "channel"]),
    RecordSchema("maximum", quantities.Maximum, ["channel"]),
    RecordSchema("variance", quantities.Variance, ["channel"]),
    RecordSchema(
        "misfit",
        quantities.Misfit,
        [
            "target",
            "channel",
            *(FieldSchema(key, key, None) for key in ("weights", "noise_std", "at")),
        ],
        quantities.Misfit.to_storable,
    ),
    RecordSchema("output", quantities.Output, ["name"]),
    RecordSchema("crossing_time", quantities.CrossingTime, ["level", "channel"]),
    RecordSchema("combined_quantity", quantities.CombinedQuantity, ["operator", "left", "right"]),
    RecordSchema(
        "observation", Observation, ["values", "coordinates", "labels", "dims", "grid_shape"]
    ),
    RecordSchema("layout", Layout, ["shape", "domain", "block_sizes"]),
    RecordSchema(
        "output_block",
        OutputBlock,
        ["name", "layout", "is_complex", "is_moving", "labels", "domain_source", "dims"],
    ),
    RecordSchema("output_layout", OutputLayout, ["blocks"]),
    RecordSchema("negated_quantity", quantities.NegatedQuantity, ["quantity"]),
)

MODEL_CONFIG_SCHEMA = RecordSchema(
    "model_config",
    ModelConfig,
    [
        "network",
        "domain",
        "input_domain",
        "input_map",
        "offset",
        "uncertainty",
        "training",
        "frozen",
        FieldSchema("search_space", "search_space", None),
        FieldSchema("input_transform", "input_transform", "auto"),
    ],
)

# The fields of `ModelConfig` that may hold user code, which the user passes again when loading.
_USER_CODE_FIELDS = ("network", "input_map", "offset")

RECORD_CODEC = RecordCodec(RECORD_SCHEMAS)


def is_builtin(value: object) -> bool:
    """Return whether `value` is a built-in configuration, domain or quantity without user code."""
    if isinstance(value, quantities.NegatedQuantity) and not is_builtin(value.quantity):
        return False
    if isinstance(value, quantities.CombinedQuantity):
        return all(map(is_builtin, value.quantities))
    return RECORD_CODEC.has_schema(value)


def encode_model_config(config: ModelConfig, tensors: dict[str, Tensor]) -> JSON:
    """Convert a model configuration to JSON data, and list the fields that hold user code.

    Args:
        config: The configuration to encode.
        tensors: Receives the arrays in `config`.
    """
    user_supplied = [
        name
        for name in _USER_CODE_FIELDS
        if (value := getattr(config, name)) is not None and not is_builtin(value)
    ]
    storable_config = SimpleNamespace(**(vars(config) | dict.fromkeys(user_supplied)))
    if config.search_space is not None:
        storable_config.search_space = as_search_space(config.search_space).to_description()
    fields = RECORD_CODEC.encode_fields(MODEL_CONFIG_SCHEMA, storable_config, tensors)
    return {"fields": fields, "user_supplied": user_supplied}


def decode_model_config(
    encoded: JSON, tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Invert `encode_model_config`.

    Args:
        encoded: The JSON data.
        tensors: The arrays that `encoded` refers to.

    Returns:
        The stored keyword arguments of `ModelConfig`, and the names of the user-supplied ones.
    """
    arguments = RECORD_CODEC.decode_fields(MODEL_CONFIG_SCHEMA, encoded["fields"], tensors)
    user_supplied = tuple(encoded["user_supplied"])
    for name in user_supplied:
        del arguments[name]
    if arguments["search_space"] is not None:
        arguments["search_space"] = SearchSpace.from_description(arguments["search_space"])
    return reset_ineffective_options(arguments), user_supplied
