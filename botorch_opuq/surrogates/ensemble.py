"""A deep ensemble."""

from dataclasses import replace
from typing import ClassVar

from torch import Tensor

from botorch_opuq.data.layouts import OperatorLayouts
from botorch_opuq.data.training_tensors import TrainingTensors
from botorch_opuq.networks.base import Architecture
from botorch_opuq.serialization.schema import ComponentSchema
from botorch_opuq.surrogates.sample_moments import SampleMomentSurrogate
from botorch_opuq.training.adam import Adam


class EnsembleSurrogate(SampleMomentSurrogate):
    """Independently initialised and trained networks. A single member has zero variance.

    Args:
        layouts: The layouts of the inputs and outputs.
        architecture: Builds each member.
        member_count: The number of networks.
        training_config: The optimiser settings, or None for the defaults.
    """

    schema: ClassVar[ComponentSchema] = replace(SampleMomentSurrogate.schema, tag="ensemble")

    def __init__(
        self,
        layouts: OperatorLayouts,
        architecture: Architecture,
        member_count: int,
        training_config: Adam | None,
    ) -> None:
        super().__init__(layouts, architecture, training_config, network_count=member_count)
        if self.is_frozen and member_count > 1:
            raise ValueError(
                "Expected a trainable module for an ensemble, got frozen=True. "
                "Use uncertainty=NLL(), or set frozen=False."
            )

    def _fit_networks(self, runs: TrainingTensors, *, is_warm_start: bool) -> None:
        for network in self.networks:
            self._train_mean(network, runs)
        self._finalize_fit(runs)

    def _predict_members(self, inputs: Tensor) -> list[Tensor]:
        return [self._predict_outputs(network, inputs).mean for network in self.networks]
