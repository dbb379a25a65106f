"""Transformation, scaling and PCA reduction of the Gaussian process's inputs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_opuq.data.parameter_transforms import (
    EXPONENTS,
    ParameterSpec,
    apply_power_transform,
    compute_linear_widths,
)
from botorch_opuq.data.pod import compute_pod
from botorch_opuq.data.transforms import AffineTransform, compute_unit_variance_scaling
from botorch_opuq.serialization.schema import ComponentSchema, TensorSchema

# All are empirical. Up to this many columns keep their own axes, and so their own lengthscales,
# even if they are correlated.
_MAX_UNREDUCED_CORRELATED_INPUTS = 64
# More parameters of equal relevance are reduced by PCA, because their own lengthscales overfit.
_MAX_UNREDUCED_ISOTROPIC_PARAMETERS = 16
# Columns are correlated if their effective rank is this factor below that of independent columns.
_MIN_RANK_DEFICIT = 2
_MAX_CORRELATION_ROWS = 256
# A smaller weight is reported as irrelevant.
_MIN_RELEVANT_WEIGHT = 0.1
# Bounds the input width of the kernel's feature networks.
MAX_COMPONENTS = 256
# The number of groups of consecutive components in `compute_band_energies`.
_BAND_COUNT = 8


class InputSelection(NamedTuple):
    """The treatment of `p` parameters.

    Attributes:
        exponents: The `p` exponents of `apply_power_transform`; 1 for no transform.
        weights: `p` factors in (0, 1] on the standardised parameters.
        is_isotropic: Whether the data favour one lengthscale for all parameters.
    """

    exponents: Tensor
    weights: Tensor
    is_isotropic: bool = False


def is_sampled_function(inputs: Tensor) -> bool:
    """Return whether `n x p` inputs have many columns that are strongly correlated."""
    if inputs.shape[1] <= _MAX_UNREDUCED_CORRELATED_INPUTS:
        return False
    rows = inputs[:: -(-len(inputs) // _MAX_CORRELATION_ROWS)]
    center, scale = compute_unit_variance_scaling(rows, rows.shape[1])
    scaled_rows = (rows - center) / scale
    gram_matrix = scaled_rows @ scaled_rows.T
    effective_rank = gram_matrix.trace().square() / gram_matrix.square().sum()
    varying_count = (rows != rows[0]).any(0).sum()
    independent_rank = 1 / (1 / varying_count + 1 / max(len(rows) - 1, 1))
    return bool(_MIN_RANK_DEFICIT * effective_rank < independent_rank)


class PCAInputEncoder(AffineTransform):
    """Scales `p` inputs to a total variance of 1, and projects them onto `k` principal components.

    Calling the module applies the transforms and the scaling, and `encode` applies the projection.
    `center` and `scale` always refer to the untransformed inputs.

    Args:
        parameters: The columns, whose names `print` shows; none if they are not known.

    Attributes:
        components: `p x k` principal directions; empty if the inputs are not reduced.
        weights: See `InputSelection`. `scale` includes them. Empty without a selection.
        power_transform: `4 x p` exponents, linear widths, and centers and scales of the transformed
            inputs; empty if no input is transformed.
    """

    schema = ComponentSchema(
        tag="pca_input_encoder",
        version=1,
        tensors={
            "center": TensorSchema("center", "p"),
            "scale": TensorSchema("scale", "p"),
            "components": TensorSchema("components", "p k"),
            "weights": TensorSchema("weights", "p", is_optional=True),
            "power_transform": TensorSchema("power_transform", "4 p", is_optional=True),
        },
    )

    components: Tensor
    weights: Tensor
    power_transform: Tensor

    def __init__(self, parameters: Sequence[ParameterSpec] = ()) -> None:
        super().__init__("components", "weights", "power_transform")
        self.parameter_names = [parameter.name for parameter in parameters]

    @property
    def is_reduced(self) -> bool:
        """Whether `encode` projects onto principal components, instead of being the identity."""
        return self.components.numel() > 0

    @property
    def has_parameters(self) -> bool:
        """Whether the encoder was fitted with an `InputSelection`."""
        return self.weights.numel() > 0

    def fit(
        self, inputs: Tensor, channel_count: int | None, selection: InputSelection | None = None
    ) -> None:
        """Fit the scaling and, where needed, the principal components.

        Args:
            inputs: `n x p` training inputs.
            channel_count: The number of channels of function inputs, or None for flat vectors.
            selection: If given, the inputs are parameters, with these transforms and weights.
        """
        input_size = inputs.shape[1]
        self.components = inputs.new_empty(0, dtype=torch.float64)
        self.weights = self.components.clone() if selection is None else selection.weights
        self.power_transform = self.components.clone()
        is_transformed = selection is not None and bool((selection.exponents != 1).any())
        if selection is None:
            is_reduced = channel_count is not None or is_sampled_function(inputs)
        else:
            is_reduced = selection.is_isotropic and input_size > _MAX_UNREDUCED_ISOTROPIC_PARAMETERS
        if is_reduced and not is_transformed:
            pod = compute_pod(inputs, channel_count or input_size, MAX_COMPONENTS)
            self.center = pod.center
            self.scale = pod.scale
            self.components = pod.basis.T.double().contiguous()
            return
        self.center, self.scale = compute_unit_variance_scaling(inputs, input_size)
        if selection is None:
            return
        scale_factors = self.weights.square().mean().sqrt() / self.weights
        self.scale = self.scale * scale_factors
        if is_transformed:
            widths = compute_linear_widths(inputs)
            transformed_inputs = apply_power_transform(inputs, selection.exponents, widths)
            center, scale = compute_unit_variance_scaling(transformed_inputs, input_size)
            self.power_transform = torch.stack(
                [selection.exponents, widths, center, scale * scale_factors]
            )

    def forward(self, values: Tensor) -> Tensor:
        """Map `... x p` inputs in the user's units to `... x p` scaled float64 inputs."""
        scaled_values = super().forward(values)
        if not self.power_transform.numel():
            return scaled_values
        exponents, widths, center, scale = self.power_transform
        transformed_values = (apply_power_transform(values, exponents, widths) - center) / scale
        return scaled_values.where(exponents == 1, transformed_values)

    def extra_repr(self) -> str:
        """Describe the transforms, the irrelevant parameters and the reduction."""
        if self.is_reduced:
            return f"principal_components={self.components.shape[1]}"
        if not self.has_parameters:
            return ""
        transform_names = {exponent: name for name, exponent in EXPONENTS.items()}
        exponents = self.power_transform[:1].flatten().tolist()
        transforms = {
            name: transform_names[exponent]
            for name, exponent in zip(self.parameter_names, exponents, strict=False)
            if exponent != 1
        }
        relevant_names = {
            name
            for name, weight in zip(self.parameter_names, self.weights.tolist(), strict=True)
            if weight >= _MIN_RELEVANT_WEIGHT
        }
        names = dict.fromkeys(self.parameter_names)
        irrelevant_names = [name for name in names if name not in relevant_names]
        return f"input_transform={transforms or None}, irrelevant_parameters={irrelevant_names}"

    def encode(self, scaled_inputs: Tensor) -> Tensor:
        """Project scaled inputs onto the principal components.

        Args:
            scaled_inputs: `... x p` results of `forward`.

        Returns:
            `... x k` coordinates, or `scaled_inputs` if the inputs are not reduced.
        """
        return scaled_inputs @ self.components if self.is_reduced else scaled_inputs

    def compute_band_energies(self, scaled_inputs: Tensor) -> Tensor:
        """Compute features that detect inputs rougher than the training inputs.

        On such inputs, the energies of the last bands grow by orders of magnitude.

        Args:
            scaled_inputs: `... x p` results of `forward`.

        Returns:
            `... x feature_count`: the constant 1 and, for reduced inputs, the squared norms of
            each band of components and of the PCA residual.
        """
        bands = [torch.ones_like(scaled_inputs[..., :1])]
        if self.is_reduced:
            encoded_inputs = self.encode(scaled_inputs)
            bands.extend(encoded_inputs.tensor_split(_BAND_COUNT, -1))
            bands.append(scaled_inputs - encoded_inputs @ self.components.T)
        return torch.stack([band.square().sum(-1) for band in bands], -1)
