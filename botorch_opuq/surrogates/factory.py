"""Selection of the surrogate class for a network and an uncertainty method."""

from dataclasses import replace

from botorch_opuq.data.layouts import OperatorLayouts
from botorch_opuq.data.parameter_transforms import ParameterSpec
from botorch_opuq.gp.kernels import KernelConfig
from botorch_opuq.networks.base import Architecture, uses_function_inputs
from botorch_opuq.networks.pod_deeponet import PODDeepONet
from botorch_opuq.surrogates.base import Surrogate
from botorch_opuq.surrogates.dropout import DropoutSurrogate
from botorch_opuq.surrogates.ensemble import EnsembleSurrogate
from botorch_opuq.surrogates.network_nll import NetworkNLLSurrogate
from botorch_opuq.surrogates.pod_gp import PODGPSurrogate
from botorch_opuq.surrogates.uncertainty import NLL, Dropout, Ensemble, NoUncertainty, Uncertainty
from botorch_opuq.training.adam import Adam


def build_surrogate(
    network: Architecture,
    uncertainty: Uncertainty,
    training: Adam | None,
    layouts: OperatorLayouts,
    parameters: tuple[ParameterSpec, ...] = (),
) -> Surrogate:
    """Build an unfitted surrogate.

    Args:
        network: The architecture.
        uncertainty: The uncertainty method.
        training: The optimiser settings, or None for the defaults.
        layouts: The layouts of the inputs and outputs.
        parameters: The input columns, if they are parameters. Only the default surrogate uses them.

    Returns:
        The surrogate, on the CPU.
    """
    if isinstance(network, type) or not hasattr(network, "build"):
        raise TypeError(
            "Expected `network` to be an nn.Module or an architecture such as FNO(), got "
            f"{network!r}. Pass an instance of one."
        )
    if uses_function_inputs(network):
        layouts = replace(layouts, inputs_are_functions=True)
    match uncertainty:
        case NLL(last_stage=True) if isinstance(network, PODDeepONet):
            kernel_config = _build_kernel_config(network, parameters)
            return PODGPSurrogate(layouts, kernel_config, uncertainty, training)
        case NLL():
            return NetworkNLLSurrogate(layouts, network, uncertainty, training)
        case Ensemble(member_count):
            return EnsembleSurrogate(layouts, network, member_count, training)
        case Dropout():
            return DropoutSurrogate(layouts, network, uncertainty, training)
        case NoUncertainty():
            return EnsembleSurrogate(layouts, network, 1, training)
    raise TypeError(
        "Expected `uncertainty` to be NLL(), Ensemble(), Dropout() or NoUncertainty(), got "
        f"{uncertainty!r}. Pass an instance of one."
    )


def _build_kernel_config(
    network: PODDeepONet, parameters: tuple[ParameterSpec, ...]
) -> KernelConfig:
    return KernelConfig(
        use_features=network.features,
        use_linear=network.linear,
        use_rbf=network.rbf,
        use_matern=network.matern,
        use_warp=network.warp,
        use_support=True,
        parameters=parameters,
    )
