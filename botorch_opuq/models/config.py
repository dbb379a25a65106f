"""The configuration of an `OperatorModel`, separate from its training data."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

from torch import Tensor, nn

from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.output_schema import DomainLike
from botorch_opuq.models.input_transform import InputTransformLike, parse_input_transform
from botorch_opuq.models.option_validation import check_options_are_effective
from botorch_opuq.networks.base import Architecture
from botorch_opuq.networks.pod_deeponet import PODDeepONet
from botorch_opuq.search_space.space import SearchSpaceLike, as_search_space
from botorch_opuq.surrogates.uncertainty import Uncertainty
from botorch_opuq.training.adam import Adam


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelConfig:
    """The arguments of `OperatorModel` other than the training data.

    Pass one to `Campaign(model=...)` or `OperatorModel.from_config`.

    Attributes:
        network: An architecture, or any module from `n x *input shape` to the field.
        domain: The trailing axes of the fields, or a dict of them by output name.
        input_domain: The trailing axes of the input functions.
        input_map: A differentiable map from `n x d` parameters to the network's input functions.
        offset: A differentiable map from `n` inputs to a known additive term of their fields.
        uncertainty: `NLL`, `Ensemble`, `Dropout` or `NoUncertainty`. None selects `NLL()`.
        training: The optimiser settings for minibatch training.
        frozen: Add uncertainty to a trained module without changing its weights or its mean.
        search_space: The named parameters, which the model encodes: in logarithms if `log=True`,
            and as indicators if categorical. It is stored without its parameter constraints.
        input_transform: "auto", "log", "sqrt" or None: for all parameters, in a list with one entry
            per parameter, or in a dict by parameter name.
    """

    network: Architecture | nn.Module = field(default_factory=PODDeepONet)
    domain: DomainLike = None
    input_domain: Domain | None = None
    input_map: Callable[[Tensor], Tensor] | None = None
    offset: Callable[[Tensor], Any] | None = None
    uncertainty: Uncertainty | None = None
    training: Adam | None = None
    frozen: bool = False
    search_space: SearchSpaceLike | None = None
    input_transform: InputTransformLike = "auto"

    def __post_init__(self) -> None:
        if self.frozen and not isinstance(self.network, nn.Module):
            raise ValueError(
                f"Expected a trained nn.Module as network with frozen=True, got {self.network}. "
                "Pass the module, or omit frozen."
            )
        object.__setattr__(self, "input_transform", parse_input_transform(self.input_transform))
        check_options_are_effective(vars(self))
        if self.search_space is not None:
            space = replace(as_search_space(self.search_space), parameter_constraints=())
            object.__setattr__(self, "search_space", space)


class ModelOptions(TypedDict, total=False):
    """The keyword-only arguments of `OperatorModel`, for subclasses that forward them."""

    domain: DomainLike
    input_domain: Domain | None
    train_at: Any
    input_map: Callable[[Tensor], Tensor] | None
    offset: Callable[[Tensor], Any] | None
    uncertainty: Uncertainty | None
    training: Adam | None
    frozen: bool
    search_space: SearchSpaceLike | None
    input_transform: InputTransformLike


_default_config: ContextVar[ModelConfig | None] = ContextVar("default_config", default=None)


@contextmanager
def use_config_defaults(
    *,
    domain: DomainLike = None,
    input_domain: Domain | None = None,
    search_space: SearchSpaceLike | None = None,
) -> Iterator[None]:
    """Supply the arguments that a user's model factory omits, to every model that it constructs.

    Args:
        domain: The default of `ModelConfig.domain`.
        input_domain: The default of `ModelConfig.input_domain`.
        search_space: The default of `ModelConfig.search_space`.
    """
    defaults = ModelConfig(domain=domain, input_domain=input_domain, search_space=search_space)
    token = _default_config.set(defaults)
    try:
        yield
    finally:
        _default_config.reset(token)


def apply_config_defaults(config: ModelConfig) -> ModelConfig:
    """Fill the fields of `config` that are None from the enclosing `use_config_defaults`."""
    defaults = _default_config.get()
    if defaults is None:
        return config
    names = ("domain", "input_domain", "search_space")
    missing_names = [name for name in names if getattr(config, name) is None]
    return replace(config, **{name: getattr(defaults, name) for name in missing_names})
