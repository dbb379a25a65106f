"""Monte Carlo dropout."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from botorch_opuq.data.layouts import OperatorLayouts
from botorch_opuq.data.training_tensors import TrainingTensors
from botorch_opuq.networks.base import CONVOLUTIONS, Architecture
from botorch_opuq.networks.fno import FNOModule
from botorch_opuq.serialization.schema import ComponentSchema
from botorch_opuq.surrogates.network_base import NetworkFunction
from botorch_opuq.surrogates.sample_moments import SampleMomentSurrogate
from botorch_opuq.surrogates.uncertainty import Dropout
from botorch_opuq.training.adam import Adam

_DROPOUT_LAYER_COUNT = 3
"""The number of final layers with dropout on their inputs, as `Dropout` documents."""


class DropoutSurrogate(SampleMomentSurrogate):
    """One network under a fixed set of dropout masks, so that predictions are deterministic.

    Args:
        layouts: The layouts of the inputs and outputs.
        architecture: Builds the network.
        uncertainty: The dropout rate and the number of masks.
        training_config: The optimiser settings, or None for the defaults.
    """

    schema: ClassVar[ComponentSchema] = replace(SampleMomentSurrogate.schema, tag="dropout")

    def __init__(
        self,
        layouts: OperatorLayouts,
        architecture: Architecture,
        uncertainty: Dropout,
        training_config: Adam | None,
    ) -> None:
        super().__init__(layouts, architecture, training_config)
        self.uncertainty = uncertainty
        if not self._find_dropout_layers():
            raise ValueError(
                "Expected a network with at least two Linear or Conv layers for Dropout, got one "
                "with fewer. Use uncertainty=NLL() or Ensemble()."
            )

    @property
    def elements_per_input(self) -> int:
        return super().elements_per_input + self.uncertainty.samples * self.layouts.outputs.size

    def _fit_networks(self, runs: TrainingTensors, *, is_warm_start: bool) -> None:
        with self._enable_dropout(mask_index=None):
            self._train_mean(self.networks[0], runs)
        self._finalize_fit(runs)

    def build_point_predictor(self, inputs: Tensor) -> None:
        """Return None: the network without dropout does not give the mean over the masks."""

    def _predict_members(self, inputs: Tensor) -> list[Tensor]:
        network = self._cache_deterministic_layers(inputs)
        predictions = []
        for mask_index in range(self.uncertainty.samples):
            with self._enable_dropout(mask_index):
                predictions.append(self._predict_outputs(network, inputs).mean)
        return predictions

    def _cache_deterministic_layers(self, inputs: Tensor) -> NetworkFunction:
        """Return the network for these `inputs`, with an FNO's encoder evaluated only once."""
        network = self.networks[0]
        if not isinstance(network, FNOModule):
            return network
        hidden_state = network.encode(self._scale_inputs(inputs.flatten(0, -2)))
        return lambda _: network.decode(hidden_state)

    def _find_dropout_layers(self) -> list[nn.Module]:
        """Return the last layers, excluding the input layer; in an FNO, only the decoder's."""
        network = self.networks[0]
        if isinstance(network, FNOModule):
            layers = _find_linear_layers(network.decoder)
        else:
            layers = _find_linear_layers(network)[1:]
        return layers[-_DROPOUT_LAYER_COUNT:]

    @contextmanager
    def _enable_dropout(self, mask_index: int | None) -> Iterator[None]:
        """Apply the fixed masks `mask_index` or, for None, a new random mask for every row."""
        with ExitStack() as hooks:
            for layer_index, layer in enumerate(self._find_dropout_layers()):
                seed = None
                if mask_index is not None:
                    seed = mask_index * _DROPOUT_LAYER_COUNT + layer_index
                hook = partial(self._drop_channels, seed)
                hooks.enter_context(layer.register_forward_pre_hook(hook))
            yield

    def _drop_channels(
        self, seed: int | None, layer: nn.Module, layer_inputs: tuple[Tensor, ...]
    ) -> Tensor:
        activations = layer_inputs[0]
        channel_axis = -1 if isinstance(layer, nn.Linear) else 1
        mask_shape = [1] * activations.ndim
        mask_shape[channel_axis] = activations.shape[channel_axis]
        if seed is None:
            uniforms = torch.rand(len(activations), *mask_shape[1:], device=activations.device)
        else:
            uniforms = torch.tensor(np.random.default_rng(seed).random(mask_shape), device="cpu")
        mask = (uniforms >= self.uncertainty.rate).to(activations)
        return activations * (mask / (1 - self.uncertainty.rate))


def _find_linear_layers(module: nn.Module) -> list[nn.Module]:
    """Return the dense and convolutional layers of `module`, in registration order."""
    return [layer for layer in module.modules() if isinstance(layer, (nn.Linear, *CONVOLUTIONS))]
