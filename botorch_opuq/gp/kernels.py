"""An ensemble of deep kernels, each with its own feature network, pooled into one kernel."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from botorch_opuq.data.parameter_transforms import ParameterSpec
from botorch_opuq.gp.covariance import KernelEmbedding, KernelHyperparameters
from botorch_opuq.serialization.schema import ComponentSchema, TensorSchema
from botorch_opuq.utils.modules import Float64Module

# The columns of `DeepKernel.log_hyperparameters`.
_FEATURE_VARIANCE = 0
_LINEAR_VARIANCE = 1
_RBF_VARIANCE = 2
_MATERN_VARIANCE = 3
_NUGGET_STD = 4
_MATERN_INVERSE_LENGTHSCALE = 5
_ISOTROPIC_INVERSE_LENGTHSCALE = 6

_EXTRA_WARP_DIMENSIONS = 2
"""Coordinates that only the warp fills, so that it can separate inputs that are close."""


@dataclass(frozen=True)
class KernelConfig:
    """Selects the terms of a `DeepKernel`.

    Attributes:
        use_features: The inner product of the feature network's last hidden layer.
        use_linear: The inner product of the inputs.
        use_rbf: The squared-exponential term.
        use_matern: The Matérn 3/2 term.
        use_warp: The feature network displaces the inputs of the two stationary terms. Has no
            effect without `use_features`.
        use_support: The variance grows outside the `TrainingSupport`.
        parameters: The input columns, if they are parameters whose transforms and relevance the GP
            selects.
    """

    use_features: bool = True
    use_linear: bool = True
    use_rbf: bool = True
    use_matern: bool = True
    use_warp: bool = True
    use_support: bool = False
    parameters: tuple[ParameterSpec, ...] = ()


@dataclass(frozen=True)
class _Initialization:
    """Empirical initial values and sizes, for inputs and targets with a total variance of 1."""

    # Training starts from a smooth, almost noise-free function: the feature and RBF terms have
    # unit variance, and the linear term, the Matérn term and the nugget are small.
    log_hyperparameters: tuple[float, ...] = (0.0, -2.0, 0.0, -4.0, -5.7, 0.0, 0.0)
    # Principal components also enter the isotropic distance, so their own weights start lower.
    reduced_log_inverse_lengthscale: float = -1.0
    # Small enough that the tanh units start unsaturated.
    first_weight_std: float = 0.4
    first_bias_std: float = 0.5
    second_bias_std: float = 0.1
    # These two limit the number of parameters that the marginal likelihood has to determine.
    max_reduced_ard_dimensions: int = 8
    max_warp_dimensions: int = 10


@dataclass(frozen=True)
class _Prior:
    """Empirical coefficients of the quadratic penalties in the negative log prior."""

    # A weak prior, with a standard deviation of 3.5, that keeps unidentified log lengthscales
    # finite.
    lengthscale_penalty: float = 0.04
    # Weight decay of the feature network and the warp, against overfitting few runs.
    weight_penalty: float = 0.1
    # Very smooth targets drive the variances up without bound, which ruins the conditioning, so
    # log hyperparameters are penalised above this threshold.
    log_hyperparameter_threshold: float = 3.0
    excess_penalty: float = 0.02


@dataclass(frozen=True)
class _RegressorScales:
    """Empirical scales of the regressors, which set the relative step sizes of their weights.

    Stored readout weights depend on both values.
    """

    intercept: float = 0.25
    hidden_units: float = 4.0


_INITIALIZATION = _Initialization()
_PRIOR = _Prior()
REGRESSOR_SCALES = _RegressorScales()


class DeepKernel(Float64Module):
    """`F` kernels of the form in `KernelHyperparameters`, which pool into a single such kernel.

    Each member has a two-layer tanh network. Its `features` are the last hidden layer. Its
    `warped_inputs` are the leading encoded inputs, divided by their lengthscales and displaced by
    a linear function of that layer. Pooling concatenates both over the members. The first axis of
    every parameter indexes the members, so that they train as one batch.

    Attributes:
        log_hyperparameters: The logarithms of the variances, the nugget's standard deviation and
            two inverse lengthscales.
        log_inverse_lengthscale: Shared by the leading encoded inputs.
        log_ard_weights: Automatic relevance determination: one factor for each of those inputs,
            in both the distance and the first layer.
        warp_weight: Maps the hidden units to the displacement.
        outputscale: The factor on each member's covariance.
        is_pca_reduced: 1 if the encoded inputs are principal components, else 0.
    """

    schema: ClassVar[ComponentSchema] = ComponentSchema(
        "deep_kernel",
        1,
        tensors={
            "log_hyperparameters": TensorSchema("log_hyperparameters", "F 7"),
            "log_inverse_lengthscale": TensorSchema("log_inverse_lengthscale", "F 1 1"),
            "log_ard_weights": TensorSchema("log_ard_weights", "F 1 _"),
            "first_layer_weight": TensorSchema("first_layer_weight", "F k w"),
            "first_layer_bias": TensorSchema("first_layer_bias", "F 1 w"),
            "second_layer_weight": TensorSchema("second_layer_weight", "F w w"),
            "second_layer_bias": TensorSchema("second_layer_bias", "F 1 w"),
            "warp_weight": TensorSchema("warp_weight", "F w _"),
            "outputscale": TensorSchema("outputscale", "F"),
            "is_pca_reduced": TensorSchema("is_pca_reduced", ""),
        },
    )

    outputscale: Tensor
    is_pca_reduced: Tensor

    def __init__(self, config: KernelConfig) -> None:
        super().__init__("outputscale", "is_pca_reduced")
        self.config = config
        self.log_hyperparameters = _create_empty_parameter()
        self.log_inverse_lengthscale = _create_empty_parameter()
        self.log_ard_weights = _create_empty_parameter()
        self.first_layer_weight = _create_empty_parameter()
        self.first_layer_bias = _create_empty_parameter()
        self.second_layer_weight = _create_empty_parameter()
        self.second_layer_bias = _create_empty_parameter()
        self.warp_weight = _create_empty_parameter()

    @property
    def member_count(self) -> int:
        """`F`."""
        return len(self.outputscale)

    @property
    def hidden_width(self) -> int:
        """`w`; 0 without the feature network."""
        return self.second_layer_weight.shape[1]

    @property
    def ard_dimension_count(self) -> int:
        """The number of leading encoded inputs that have their own lengthscale."""
        return self.log_ard_weights.shape[2]

    @property
    def inverse_lengthscales(self) -> Tensor:
        """`F x 1 x _` factors on the leading encoded inputs in the stationary terms."""
        return (self.log_ard_weights + self.log_inverse_lengthscale).exp()

    @property
    def network_parameters(self) -> list[Tensor]:
        """The weights and biases of the feature networks."""
        return [
            self.first_layer_weight,
            self.first_layer_bias,
            self.second_layer_weight,
            self.second_layer_bias,
        ]

    @property
    def covariance_parameters(self) -> list[Tensor]:
        """All parameters except `network_parameters`."""
        return [
            self.log_hyperparameters,
            self.log_inverse_lengthscale,
            self.log_ard_weights,
            self.warp_weight,
        ]

    def reset_parameters(
        self, encoded_inputs: Tensor, *, member_count: int, hidden_width: int, is_pca_reduced: bool
    ) -> None:
        """Resize the parameters and draw their initial values.

        Args:
            encoded_inputs: `n x k`. Determines the input size, the dtype and the device.
            member_count: `F`.
            hidden_width: `w`, if the feature network is enabled.
            is_pca_reduced: Whether the encoded inputs are principal components. If so, the leading
                ones have their own lengthscales, and the whole input shares an isotropic one.
                Otherwise every input has its own.
        """

        def sample_normal(*shape: int) -> Tensor:
            return encoded_inputs.new_empty(member_count, *shape).normal_()

        initial = _INITIALIZATION
        input_size = encoded_inputs.shape[1]
        width = hidden_width if self.config.use_features else 0
        ard_count = input_size
        if is_pca_reduced:
            ard_count = min(input_size, initial.max_reduced_ard_dimensions)
        warp_count = min(ard_count + _EXTRA_WARP_DIMENSIONS, initial.max_warp_dimensions)

        log_hyperparameters = encoded_inputs.new_tensor(initial.log_hyperparameters)
        self.log_hyperparameters.data = log_hyperparameters.repeat(member_count, 1)
        self.log_inverse_lengthscale.data = encoded_inputs.new_full(
            (member_count, 1, 1), initial.reduced_log_inverse_lengthscale * is_pca_reduced
        )
        self.log_ard_weights.data = encoded_inputs.new_zeros(member_count, 1, ard_count)
        self.first_layer_weight.data = initial.first_weight_std * sample_normal(input_size, width)
        self.first_layer_bias.data = initial.first_bias_std * sample_normal(1, width)
        self.second_layer_weight.data = sample_normal(width, width) / math.sqrt(max(width, 1))
        self.second_layer_bias.data = initial.second_bias_std * sample_normal(1, width)
        self.warp_weight.data = encoded_inputs.new_zeros(member_count, width, warp_count)
        self.outputscale = encoded_inputs.new_ones(member_count)
        self.is_pca_reduced = encoded_inputs.new_tensor(float(is_pca_reduced))

    def set_outputscale(self, outputscale: Tensor) -> None:
        """Set the `F` factors on the members' covariances."""
        self.outputscale = outputscale

    def set_network_dtype(self, dtype: torch.dtype) -> None:
        """Cast the parameters that `compute_hidden_units` reads, which `Module.to` does not."""
        for parameter in [*self.network_parameters, self.log_ard_weights]:
            parameter.data = parameter.data.to(dtype)

    def compensate_ard_change(self, previous_log_ard_weights: Tensor) -> None:
        """Rescale the first layer to restore the hidden units of `previous_log_ard_weights`."""
        correction = (previous_log_ard_weights - self.log_ard_weights).mT.exp()
        self.first_layer_weight.data[:, : self.ard_dimension_count] *= correction

    def compute_hidden_units(self, encoded_inputs: Tensor) -> Tensor:
        """Map `[F x] n x k` encoded inputs to `F x n x w` hidden units with norms below 1."""
        padding = encoded_inputs.shape[-1] - self.ard_dimension_count
        first_weight = pad(self.log_ard_weights, (0, padding)).mT.exp() * self.first_layer_weight
        batched_inputs = encoded_inputs.expand(self.member_count, -1, -1)
        first_layer = _compute_tanh(
            torch.baddbmm(self.first_layer_bias, batched_inputs, first_weight)
        )
        second_layer = _compute_tanh(
            torch.baddbmm(self.second_layer_bias, first_layer, self.second_layer_weight)
        )
        return second_layer / max(self.hidden_width, 1) ** 0.5

    def embed_inputs(
        self, encoded_inputs: Tensor, squared_norms: Tensor, hidden_units: Tensor
    ) -> KernelEmbedding:
        """Compute each member's embedding.

        Args:
            encoded_inputs: `[F x] n x k`.
            squared_norms: The `[F x] n` squared norms of the scaled inputs.
            hidden_units: `F x n x w`, from `compute_hidden_units`.

        Returns:
            An embedding with the batch shape `F`.
        """
        leading_inputs = encoded_inputs[..., : self.ard_dimension_count]
        warped_inputs = leading_inputs * self.inverse_lengthscales
        if self.config.use_warp and self.config.use_features:
            displacement = hidden_units @ self.warp_weight
            warped_inputs = pad(warped_inputs, (0, _EXTRA_WARP_DIMENSIONS))
            padding = warped_inputs.shape[2] - displacement.shape[2]
            warped_inputs = warped_inputs + pad(displacement, (0, padding))
        feature_std = (self.log_hyperparameters[:, _FEATURE_VARIANCE, None, None] / 2).exp()
        feature_std = feature_std * self.outputscale.sqrt()[:, None, None]
        return KernelEmbedding(squared_norms, warped_inputs, hidden_units * feature_std)

    def pool_embeddings(self, member_embeddings: KernelEmbedding) -> KernelEmbedding:
        """Concatenate the `F` members' embeddings into the embedding of the pooled kernel."""
        member_weight = self.member_count**-0.5
        return KernelEmbedding(
            member_embeddings.squared_norms,
            concatenate_members(member_embeddings.warped_inputs) * member_weight,
            concatenate_members(member_embeddings.features) * member_weight,
        )

    def compute_member_hyperparameters(self) -> KernelHyperparameters:
        """Return each member's hyperparameters, shaped `F x 1 x 1`."""
        values = self.log_hyperparameters.exp().T[..., None, None]
        outputscale = self.outputscale[:, None, None]
        return KernelHyperparameters(
            constant=outputscale,
            linear=outputscale * values[_LINEAR_VARIANCE] * self.config.use_linear,
            rbf=outputscale * values[_RBF_VARIANCE] * self.config.use_rbf,
            matern=outputscale * values[_MATERN_VARIANCE] * self.config.use_matern,
            nugget=outputscale * values[_NUGGET_STD].square(),
            matern_inverse_lengthscale=values[_MATERN_INVERSE_LENGTHSCALE],
            isotropic_weight=values[_ISOTROPIC_INVERSE_LENGTHSCALE].square() * self.is_pca_reduced,
        )

    def compute_pooled_hyperparameters(self) -> KernelHyperparameters:
        """Return the scalar hyperparameters of the pooled kernel.

        They are geometric means over the members. The coefficients of inner products are
        arithmetic means instead, which is consistent with concatenating the embeddings.
        """
        members = self.compute_member_hyperparameters()
        geometric_means = torch.stack(members).flatten(1).log().mean(1).exp()
        return KernelHyperparameters(*geometric_means)._replace(
            linear=members.linear.mean(), isotropic_weight=members.isotropic_weight.mean()
        )

    def compute_negative_log_prior(self) -> Tensor:
        """Return the `F` members' negative log prior densities, up to a constant."""
        lengthscale_squares = (
            _sum_squares(self.log_inverse_lengthscale)
            + _sum_squares(self.log_ard_weights)
            + _sum_squares(self.log_hyperparameters[:, _MATERN_INVERSE_LENGTHSCALE:])
        )
        weight_squares = (
            _sum_squares(self.first_layer_weight) / self.first_layer_weight.shape[1]
            + _sum_squares(self.second_layer_weight)
            + _sum_squares(self.warp_weight)
        )
        penalty = (
            _PRIOR.lengthscale_penalty * lengthscale_squares
            + _PRIOR.weight_penalty * weight_squares
        )
        excess = (self.log_hyperparameters - _PRIOR.log_hyperparameter_threshold).relu()
        return penalty + _PRIOR.excess_penalty * _sum_squares(excess)


def build_regressors(encoded_inputs: Tensor, hidden_units: Tensor) -> Tensor:
    """Build the design matrices of the members' linear readouts.

    Args:
        encoded_inputs: `n x k`.
        hidden_units: `F x n x w`.

    Returns:
        `F x n x (1 + w + k)`: an intercept, the hidden units and the encoded inputs.
    """
    batched_inputs = encoded_inputs.expand(len(hidden_units), -1, -1)
    intercept = torch.full_like(batched_inputs[..., :1], REGRESSOR_SCALES.intercept)
    return torch.cat([intercept, REGRESSOR_SCALES.hidden_units * hidden_units, batched_inputs], 2)


def concatenate_members(member_values: Tensor) -> Tensor:
    """Reshape `F x n x j` values to `n x (F j)`."""
    return member_values.transpose(0, 1).flatten(1)


def _create_empty_parameter() -> nn.Parameter:
    return nn.Parameter(torch.empty(0, device="cpu"), requires_grad=False)


def _sum_squares(member_values: Tensor) -> Tensor:
    """Return the `F` sums of squares of `F x ...` values."""
    return member_values.square().flatten(1).sum(1)


def _compute_tanh(values: Tensor) -> Tensor:
    """Compute tanh through the sigmoid.

    In float64 on a CPU with torch 2.13, this measured 1.6 to 1.8 times as fast as `torch.tanh` on
    100,000 values or more, and about as fast on 4,000.
    """
    return 2 * torch.sigmoid(2 * values) - 1
