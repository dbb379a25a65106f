"""The stored tensors of the deep-kernel GP, which are all that prediction reads."""

from typing import ClassVar

from torch import Tensor

from botorch_opuq.data.input_encoder import PCAInputEncoder
from botorch_opuq.gp.covariance import KernelEmbedding
from botorch_opuq.gp.kernels import DeepKernel, KernelConfig
from botorch_opuq.gp.training_support import TrainingSupport
from botorch_opuq.serialization.schema import ComponentSchema, TensorSchema
from botorch_opuq.utils.modules import Float64Module


class GPState(Float64Module):
    """The buffers and child modules of a `DeepKernelGP`. Only that subclass assigns them.

    Attributes:
        inducing_points: `M x p` scaled inputs: all training inputs, or `max_inducing_points` of
            them.
        squared_norms, warped_inputs, features: Their `KernelEmbedding`.
        mean_cache, covariance_cache, jitter: See `GPSolveResult`. With a neural mean, the rows of
            `mean_cache` after the first `M` are its readout weights.
        disagreement_weights: Maps the regressors to the difference between the two mean networks.
            Empty without a neural mean.
        noise_variance: The variance of the observation noise.
        nugget: The variance that varies faster with the input than the runs resolve. Unlike noise,
            it is part of the posterior, and is fully correlated between equal inputs.
        component_weights: See `VarianceCalibration`.
        log_variance_weights, log_variance_bias, log_variance_limits: See `LogVarianceRegression`.
        max_loo_variance: The largest GP variance at which a residual was observed.
        extrapolation_variance_scale: The minimum variance scale far beyond `max_loo_variance`, so
            that small errors near the runs do not narrow σ where there are no runs.
    """

    schema: ClassVar[ComponentSchema] = ComponentSchema(
        "deep_kernel_gp",
        1,
        tensors={
            "inducing_points": TensorSchema("inducing_points", "M p"),
            "squared_norms": TensorSchema("squared_norms", "M"),
            "warped_inputs": TensorSchema("warped_inputs", "M _"),
            "features": TensorSchema("features", "M _"),
            "mean_cache": TensorSchema("mean_cache", "_ r"),
            "covariance_cache": TensorSchema("covariance_cache", "M M"),
            "disagreement_weights": TensorSchema("disagreement_weights", "_ _"),
            "noise_variance": TensorSchema("noise_variance", ""),
            "nugget": TensorSchema("nugget", ""),
            "jitter": TensorSchema("jitter", ""),
            "component_weights": TensorSchema("component_weights", "_"),
            "log_variance_weights": TensorSchema("log_variance_weights", "_"),
            "log_variance_bias": TensorSchema("log_variance_bias", ""),
            "log_variance_limits": TensorSchema("log_variance_limits", "2"),
            "max_loo_variance": TensorSchema("max_loo_variance", ""),
            "extrapolation_variance_scale": TensorSchema("extrapolation_variance_scale", ""),
        },
        children={"input_encoder": "input_encoder", "kernel": "kernel", "support": "support"},
    )

    inducing_points: Tensor
    squared_norms: Tensor
    warped_inputs: Tensor
    features: Tensor
    mean_cache: Tensor
    covariance_cache: Tensor
    disagreement_weights: Tensor
    noise_variance: Tensor
    nugget: Tensor
    jitter: Tensor
    component_weights: Tensor
    log_variance_weights: Tensor
    log_variance_bias: Tensor
    log_variance_limits: Tensor
    max_loo_variance: Tensor
    extrapolation_variance_scale: Tensor

    def __init__(self, kernel_config: KernelConfig, max_inducing_points: int) -> None:
        super().__init__(*(tensor.attribute for tensor in self.schema.tensors.values()))
        self.max_inducing_points = max_inducing_points
        self.input_encoder = PCAInputEncoder(kernel_config.parameters)
        self.support = TrainingSupport()
        self.kernel = DeepKernel(kernel_config)

    @property
    def is_fitted(self) -> bool:
        """Whether the GP has been fitted or loaded."""
        return self.inducing_points.numel() > 0

    @property
    def has_neural_mean(self) -> bool:
        """Whether the prior mean is a `NeuralMean` instead of zero."""
        return self.disagreement_weights.numel() > 0

    @property
    def mode_count(self) -> int:
        """`r`."""
        return self.mean_cache.shape[1]

    @property
    def inducing_embedding(self) -> KernelEmbedding:
        """The embedding of the inducing points."""
        return KernelEmbedding(self.squared_norms, self.warped_inputs, self.features)

    @property
    def elements_per_input(self) -> int:
        """The approximate number of temporary tensor elements needed to evaluate one input."""
        inducing_count, input_size = self.inducing_points.shape
        return 8 * inducing_count + input_size + 4 * self.features.shape[1]
