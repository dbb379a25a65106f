"""Construction of a model from its file."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from botorch_opuq.data.training_data import TrainingData
from botorch_opuq.models.config import ModelConfig
from botorch_opuq.models.deeponet import NLLDeepONet
from botorch_opuq.models.fno import NLLFNO
from botorch_opuq.models.model_file import read_model, restore_section
from botorch_opuq.models.operator_model import OperatorModel
from botorch_opuq.networks.base import Architecture
from botorch_opuq.serialization.container import report_invalid_content
from botorch_opuq.utils.autograd import disable_inference_mode
from botorch_opuq.utils.devices import check_device_is_supported

_MODEL_CLASSES: dict[str, type[OperatorModel]] = {
    model_class.model_type: model_class for model_class in (OperatorModel, NLLDeepONet, NLLFNO)
}


@disable_inference_mode()
def load(
    path: str | os.PathLike[str],
    *,
    network: nn.Module | Architecture | None = None,
    input_map: Callable[[Tensor], Tensor] | None = None,
    offset: Callable[[Tensor], Any] | None = None,
    device: str | torch.device = "cpu",
) -> OperatorModel:
    """Load a model that `OperatorModel.save` wrote, with its training data.

    A file holds no code, so user code must be passed again.

    Args:
        path: A model file of any supported format version.
        network: The user module or architecture, constructed like the saved one. The weights
            come from the file.
        input_map: The `input_map` of the saved model.
        offset: The `offset` of the saved model.
        device: The device of the loaded model.

    Returns:
        A model of the saved class.

    Raises:
        ValueError: If the file is damaged, or the arguments do not match the saved model.
    """
    check_device_is_supported(device)
    stored = read_model(path)
    with report_invalid_content(path):
        model_class = _MODEL_CLASSES[stored.model_type]
    arguments = {"network": network, "input_map": input_map, "offset": offset}
    user_arguments = {name: value for name, value in arguments.items() if value is not None}
    if user_arguments.keys() != set(stored.user_supplied):
        raise ValueError(
            f"Expected the keyword arguments {sorted(stored.user_supplied)} to load {path}, got "
            f"{sorted(user_arguments)}. Pass exactly the user code that the model was built with."
        )
    config_arguments = stored.config_arguments.copy()
    config_arguments.update(user_arguments)
    try:
        config = ModelConfig(**config_arguments)
        outputs = stored.outputs
        points = outputs.observation_points
        # `detach` gives new tensor objects, whose storage `restore_section` may replace.
        outputs = outputs._replace(
            values=outputs.values.detach().to(device),
            observation_points=None if points is None else points.detach().to(device),
        )
        data = TrainingData(
            stored.dataset, config.input_domain, config.input_map, config.offset, outputs
        )
        model = model_class.from_training_data(config, data)
        restore_section(stored.document, "data", model.data)
        restore_section(stored.document, "parameters", model.surrogate)
    except ValueError as error:
        problem = "is damaged"
        remedy = "Restore it from a backup."
        if user_arguments:
            problem += f" or does not match the arguments {sorted(user_arguments)}"
            remedy = "Pass the user code that the model was built with."
        raise ValueError(f"Cannot load {path}, which {problem}. {error} {remedy}") from error
    return model
