"""Pure functions from format version 1 to the current format.

Version 1 stored class names and attribute paths. The old names in the tables below are frozen.
It has no checksum, so the migration also checks the invariants that reveal damage.
"""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from botorch_opuq.serialization.components import join_path
from botorch_opuq.serialization.container import JSON, Document

_MODEL_TYPES = {"NLLDeepONet": "nll_deeponet", "NLLFNO": "nll_fno"}

_RECORD_TAGS = {
    "Domain": "domain",
    "Adam": "adam",
    "PODDeepONet": "pod_deeponet",
    "DeepONet": "deeponet",
    "ConvDeepONet": "conv_deeponet",
    "FNO": "fno",
    "NLL": "nll",
    "Ensemble": "ensemble",
    "Dropout": "dropout",
    "NoUncertainty": "no_uncertainty",
    "Integral": "integral",
    "Mean": "mean",
    "PointValue": "point_value",
    "Maximum": "maximum",
    "Variance": "variance",
    "Misfit": "misfit",
    "Negative": "negated_quantity",
}

_DATA_KEYS = {"X": "X", "Y": "Y", "Yvar": "Yvar", "at": "observation_points"}

_NETWORK_SURROGATE_KEYS = {
    "noise": "noise_variance",
    "raw": "uses_original_units",
    "seen": "training_run_count",
    "inward": "input_scaler",
    "outward": "output_scaler",
}

# By component tag, from old names to file keys. Other names are unchanged, and None drops a tensor.
_COMPONENT_KEYS: Mapping[str, Mapping[str, str | None]] = {
    "pod_gp": {
        "noise": "noise_variance",
        "shared": "shared_factors",
        "squares": "pointwise_variances",
        "power": "total_mode_variance",
        "stage": "gp",
    },
    "ensemble": _NETWORK_SURROGATE_KEYS,
    "dropout": _NETWORK_SURROGATE_KEYS,
    "network_nll": {
        **_NETWORK_SURROGATE_KEYS,
        "parts": "process_weights",
        "reach": "lengthscale",
        "power": "mode_variance",
        "temper": "std_exponent",
        "limits": "std_limits",
        "stage": "gp",
        "resume": "warm_start_network",
    },
    "deep_kernel_gp": {
        "points": "inducing_points",
        "square": "squared_norms",
        "place": "warped_inputs",
        "weights": "mean_cache",
        "whitener": "covariance_cache",
        "contrast": "disagreement_weights",
        "noise": "noise_variance",
        "unresolved": "nugget",
        "mixture": "component_weights",
        "head": "log_variance_weights",
        "head_bias": "log_variance_bias",
        "head_limits": "log_variance_limits",
        "tested": "max_loo_variance",
        "untested_gain": "extrapolation_variance_scale",
        "encoder": "input_encoder",
    },
    "deep_kernel": {
        "logs": "log_hyperparameters",
        "level": "log_inverse_lengthscale",
        "relevance": "log_ard_weights",
        "w1": "first_layer_weight",
        "b1": "first_layer_bias",
        "w2": "second_layer_weight",
        "b2": "second_layer_bias",
        "warp": "warp_weight",
        "gain": "outputscale",
        "has_rest": "is_pca_reduced",
    },
    "affine_scaler": {"components": None},
    "deeponet": {"coords": "unit_coordinates"},
    "multi_head_mlp": {"shared": "shared_layers"},
    "pod_deeponet": {"paths": "branch_networks"},
    "fno": {"lift": "lifting", "layers": "spectral_layers"},
    "spectral_layer": {
        "real": "real_weight",
        "imaginary": "imaginary_weight",
        "local": "pointwise_linear",
    },
    "conv_deeponet": {
        "last": "output_kernels",
        "profile": "log_std_profile",
        "factor": "log_std_factor",
        "shared": "encoder",
    },
    "convolutional_trunk": {"dense": "dense_layers"},
    "mean_log_std_network": {"mean": "mean_network", "sigma": "log_std_network"},
}

# Components whose children without a schema are user modules, of which no invariant is known.
_USER_MODULE_PARENTS = ("user_module_wrapper", "ensemble", "dropout", "network_nll")
_POSITIVE_TENSORS = ("scale", "total_mode_variance", "training_run_count")
# Randomly initialised weights, and the inverse of a Cholesky factor.
_TENSORS_WITHOUT_ZERO_ROWS = (
    "weight",
    "real_weight",
    "imaginary_weight",
    "output_kernels",
    "first_layer_weight",
    "second_layer_weight",
    "covariance_cache",
)


def migrate_model(document: Document) -> Document:
    """Migrate a model file, except for the keys that `migrate_parameters` renames.

    Args:
        document: The content of a version 1 file.
    """
    description = document.header["fields"]
    fields = {"network": description["network"], **description["options"]["fields"]}
    header = {
        "content": "model",
        "model_type": _MODEL_TYPES.get(description["kind"], "operator_model"),
        "config": _migrate_model_config(fields, description["own"]),
        "input_shape": description["input_shape"],
        "output_shape": description["output_shape"],
        "components": {"data": {}, "parameters": {}},
    }
    tensors = {_migrate_model_key(key): tensor for key, tensor in document.tensors.items()}
    return Document(header, tensors, document.version)


def migrate_warm_start(document: Document) -> Document:
    """Migrate a warm-start file, except for the keys that `migrate_parameters` renames.

    Args:
        document: The content of a version 1 file.
    """
    header = {"content": "warm_start", "components": {"parameters": {}}}
    tensors = {
        "parameters/" + key.removeprefix("state/"): tensor
        for key, tensor in document.tensors.items()
    }
    return Document(header, tensors, document.version)


def migrate_parameters(
    tensors: Mapping[str, Tensor], manifest: Mapping[str, JSON]
) -> dict[str, Tensor]:
    """Rename the tensors of a surrogate, and check their invariants.

    Args:
        tensors: The `parameters` section of a migrated model or warm-start file.
        manifest: The components of the surrogate that will receive the tensors. Version 1 keys
            alone do not distinguish a built-in module from a user module with the same names.

    Raises:
        ValueError: If a tensor has values that no fit produces.
    """
    migrated = {}
    for old_key, tensor in tensors.items():
        key = _migrate_parameter_key(old_key, manifest)
        if key is None:
            continue
        if not _is_user_tensor(key, manifest):
            _check_invariants(key, tensor)
        migrated[key] = tensor
    return migrated


def migrate_experiment_config(document: Document) -> Document:
    """Migrate the configuration payload of an Ax experiment.

    Args:
        document: The content of a version 1 payload.
    """
    description = document.header["fields"]
    header = {
        "content": "experiment_config",
        "quantities": _migrate_value(description["quantities"]),
        "config": _migrate_model_config(description["options"]["fields"], description["own"]),
    }
    return Document(header, document.tensors, document.version)


def migrate_array(document: Document) -> Document:
    """Migrate the field payload of an Ax trial.

    Args:
        document: The content of a version 1 payload.
    """
    tensors = {"array": document.tensors[document.header["tensor"]]}
    return Document({"content": "array"}, tensors, document.version)


def migrate_campaign_header(header: JSON) -> JSON:
    """Migrate `campaign.json`. Version 1 has no target shapes.

    Args:
        header: The parsed file.
    """
    return header | {"version": 2, "target_shapes": {}}


def migrate_campaign_run(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Migrate a run file. Version 1 has no duration, cancellation, owner or attempt counts.

    Args:
        arrays: The arrays of the file by key.
    """
    return {**arrays, "version": np.asarray(2), "state": np.asarray("{}")}


def _migrate_model_key(key: str) -> str:
    if key.startswith("state/data."):
        return "data/" + _DATA_KEYS[key.removeprefix("state/data.")]
    if key.startswith("state/surrogate."):
        return "parameters/" + key.removeprefix("state/surrogate.")
    return key


def _migrate_parameter_key(old_key: str, manifest: Mapping[str, JSON]) -> str | None:
    """Return the current key of a tensor, or None if it is no longer stored."""
    key = ""
    for old_name in old_key.split("."):
        renames = _COMPONENT_KEYS.get(manifest[key]["type"], {}) if key in manifest else {}
        name = renames.get(old_name, old_name)
        if name is None:
            return None
        key = join_path(key, name)
    return key


def _is_user_tensor(key: str, manifest: Mapping[str, JSON]) -> bool:
    path = key.rpartition(".")[0]
    if path in manifest:
        return False
    while path and path not in manifest:
        path = path.rpartition(".")[0]
    return manifest[path]["type"] in _USER_MODULE_PARENTS


def _migrate_model_config(fields: Mapping[str, JSON], user_supplied: list[str]) -> JSON:
    omitted_fields = {"network": None, "input_map": None, "offset": None, "frozen": False}
    migrated_fields = {key: _migrate_value(value) for key, value in fields.items()}
    return {"fields": omitted_fields | migrated_fields, "user_supplied": user_supplied}


def _migrate_value(value: JSON) -> JSON:
    if isinstance(value, list):
        return [_migrate_value(item) for item in value]
    if not isinstance(value, dict) or "tensor" in value:
        return value
    fields = {key: _migrate_value(item) for key, item in value["fields"].items()}
    if "setting" in value:
        return {"type": _RECORD_TAGS[value["setting"]], "fields": fields}
    return {"mapping": fields}


def _check_invariants(key: str, tensor: Tensor) -> None:
    name = key.rpartition(".")[2]
    if not bool(tensor.isfinite().all()):
        raise ValueError(f"Expected finite values in {key!r}, got NaN or infinity.")
    if name in _POSITIVE_TENSORS and not bool((tensor > 0).all()):
        raise ValueError(f"Expected positive values in {key!r}, got {float(tensor.min()):g}.")
    if name in _TENSORS_WITHOUT_ZERO_ROWS and tensor.numel():
        rows = tensor.reshape(len(tensor), -1)
        if not bool(rows.any(1).all()):
            raise ValueError(f"Expected a non-zero value in each row of {key!r}, got a zero row.")
