"""The interface of a network combined with an uncertainty method."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeAlias

from torch import Tensor

from botorch_opuq.data.layouts import OperatorLayouts
from botorch_opuq.data.training_tensors import TrainingTensors
from botorch_opuq.posteriors.factored_gaussian import FactoredGaussian
from botorch_opuq.posteriors.latent_process import LatentProcess
from botorch_opuq.serialization.schema import TensorSchema
from botorch_opuq.surrogates.imputation_error import ImputationError
from botorch_opuq.utils.modules import ResizableModule, restrict_to_device_transfer

DistributionPredictor: TypeAlias = Callable[[Tensor], FactoredGaussian]
"""Maps `... x q` flat inputs to their predictive distribution."""


class Surrogate(ResizableModule, ABC):
    """Maps `p` flat input values to a distribution of `m` flat output values, in the user's units.

    Args:
        layouts: The layouts of the inputs and outputs.
        buffer_names: The buffers of the subclass, which are empty until fitted.

    Attributes:
        noise_variance: The `m` variances of the observation noise. Empty until fitted.
        requires_float64: Non-empty if the variances exceed the range of float32. The surrogate then
            ignores dtype conversions.
        outlier_rows: The indices of the model's runs whose values were masked as outliers.
        base_tensors: The stored form of these buffers, for the schema of a subclass.
        imputation_error: The uncertainty due to missing training values.
        state_version: Incremented whenever a state dict is loaded, to invalidate derived caches.
        supports_warm_start: Whether `fit` continues from the weights of a previous surrogate.
    """

    supports_warm_start: ClassVar[bool] = False

    base_tensors: ClassVar[dict[str, TensorSchema]] = {
        "noise_variance": TensorSchema("noise_variance", "m"),
        "requires_float64": TensorSchema("requires_float64", "1", is_optional=True),
        "outlier_rows": TensorSchema("outlier_rows", "_", is_optional=True),
    }

    noise_variance: Tensor
    requires_float64: Tensor
    outlier_rows: Tensor

    def __init__(self, layouts: OperatorLayouts, *buffer_names: str) -> None:
        super().__init__(*self.base_tensors, *buffer_names)
        self.layouts = layouts
        self.imputation_error = ImputationError()
        self.state_version = 0

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self.requires_float64.numel():
            fn = restrict_to_device_transfer(fn)
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        self.state_version += 1

    @property
    def has_fixed_modes(self) -> bool:
        """Whether the distributions have no `scale`, so conditioning and projection commute."""
        return False

    @property
    def is_fitted(self) -> bool:
        """Whether the surrogate has been fitted or loaded."""
        return self.noise_variance.numel() > 0

    @property
    @abstractmethod
    def elements_per_input(self) -> int:
        """The approximate number of temporary tensor elements needed to evaluate one input."""

    @abstractmethod
    def fit(self, runs: TrainingTensors, previous: Surrogate | None) -> None:
        """Train on `runs`, drawing from the global random number generator.

        Args:
            runs: The training runs, with distinct inputs. NaN values are unobserved.
            previous: A fitted surrogate of the same configuration to warm-start from, or None.
                Ignored unless `supports_warm_start`.
        """

    @abstractmethod
    def predict_distribution(self, inputs: Tensor) -> FactoredGaussian:
        """Return the joint distribution of the fields at `... x q x p` inputs."""

    @abstractmethod
    def compute_total_variance_process(self, inputs: Tensor) -> tuple[LatentProcess, Tensor]:
        """Represent the variance summed over the field, with each channel standardised.

        Args:
            inputs: `n x p`.

        Returns:
            A scalar process at the inputs, and the `n` factors that convert its variance to the
            total variance.
        """

    def remove_localization(self) -> Self:
        """Return a view whose variance does not follow moving features; by default, `self`."""
        return self

    def set_noise_variance(self, noise_variance: Tensor) -> None:
        """Replace the inferred noise with `m` known variances, cast to the surrogate's dtype."""
        self.noise_variance = noise_variance.to(self.noise_variance)

    def build_predictor(self, weights: Tensor) -> DistributionPredictor:
        """Return a predictor of `field @ weights`, for `m x k` weights."""
        return lambda inputs: self.predict_distribution(inputs).project(weights)

    def build_point_predictor(self, inputs: Tensor) -> Callable[[Tensor], Tensor] | None:
        """Build a function that evaluates the mean fields at arbitrary coordinates.

        Args:
            inputs: `n x p`.

        Returns:
            A map from `k x dim` points to `n x channels x k` values, or None if the network does
            not take coordinates.
        """
        return None

    def compute_mean_norms(self, inputs: Tensor) -> Tensor | None:
        """Compute the norms of the mean fields without forming the fields.

        Args:
            inputs: `n x p`.

        Returns:
            `n x channels` Euclidean norms, or None if they have no closed form.
        """
        return None

    def get_output_basis(self) -> Tensor | None:
        """Return `j x m` fields that span every mean and sample, or None if there are none."""
        return None
