"""Detection of options that have no effect in their combination with the others."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from botorch_opuq.networks.fno import FNO
from botorch_opuq.networks.pod_deeponet import PODDeepONet
from botorch_opuq.surrogates.uncertainty import NLL


class _UnusedOption(NamedTuple):
    """An option that the model does not read.

    Attributes:
        argument: The argument of `ModelConfig`.
        attribute: The attribute of that argument, or None for the argument itself.
        condition: Why it is unused, as the end of the sentence "It has no effect ...".
    """

    argument: str
    attribute: str | None
    condition: str


def check_options_are_effective(arguments: Mapping[str, Any]) -> None:
    """Raise a `ValueError` if an unused option differs from its default.

    Args:
        arguments: The keyword arguments of `ModelConfig`.
    """
    for argument, attribute, condition in _find_ineffective_options(arguments):
        value = arguments[argument]
        option = f"{argument}={value}"
        if attribute is not None:
            option = f"{type(value).__name__}({attribute}={getattr(value, attribute)!r})"
        raise ValueError(
            f"Expected the default value of `{attribute or argument}`, got {option}, which has no "
            f"effect {condition}. Omit it."
        )


def reset_ineffective_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Replace unused options by their defaults. Format version 1 stored them unchecked.

    Args:
        arguments: Keyword arguments of `ModelConfig`. `network` is absent if it is user code.
    """
    result = dict(arguments)
    for argument, attribute, _ in _find_ineffective_options(arguments):
        if attribute is None:
            result[argument] = None
        else:
            default = getattr(type(result[argument]), attribute)
            result[argument] = replace(result[argument], **{attribute: default})
    return result


def _find_ineffective_options(arguments: Mapping[str, Any]) -> Iterator[_UnusedOption]:
    """Yield the unused options that differ from their defaults."""
    for option in _find_unused_options(arguments):
        value = arguments.get(option.argument)
        if value is None:
            continue
        attribute = option.attribute
        if attribute is None or getattr(value, attribute) != getattr(type(value), attribute):
            yield option


def _find_unused_options(arguments: Mapping[str, Any]) -> Iterator[_UnusedOption]:
    network = arguments.get("network")
    uncertainty = arguments["uncertainty"] or NLL()
    is_nll = isinstance(uncertainty, NLL)
    is_pod_gp = isinstance(network, PODDeepONet) and is_nll and uncertainty.last_stage
    has_std_network = is_nll and uncertainty.head and not is_pod_gp

    if not is_pod_gp and arguments.get("input_transform") != "auto":
        yield _UnusedOption("input_transform", None, "on networks other than the default DeepONet")
    if is_nll and not has_std_network:
        condition = "on the default DeepONet" if is_pod_gp else "with head=False"
        for attribute in ("detach", "floor"):
            yield _UnusedOption("uncertainty", attribute, f"{condition}: no network predicts σ")
    if not has_std_network:
        condition = "without NLL(head=True)"
        if isinstance(network, FNO):
            yield _UnusedOption("network", "sigma", condition)
        if arguments["frozen"]:
            yield _UnusedOption("training", None, f"with frozen=True and {condition}")
    if not isinstance(network, PODDeepONet):
        return
    if not is_pod_gp:
        for attribute in ("rbf", "matern", "warp"):
            yield _UnusedOption("network", attribute, "without NLL(last_stage=True)")
    elif not network.features:
        condition = "with features=False, because there is no neural network"
        yield _UnusedOption("network", "warp", condition)
        yield _UnusedOption("training", None, condition)
    elif not (network.rbf or network.matern):
        yield _UnusedOption("network", "warp", "with rbf=False and matern=False")
