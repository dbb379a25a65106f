"""Supported devices, and a cache of per-device copies of constant tensors."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_device_copies = WeakIdKeyDictionary()


def check_device_is_supported(device: str | torch.device) -> None:
    """Raise a `ValueError` for a device without float64, in which all covariances are computed.

    Args:
        device: The device of a model or of its data.
    """
    if torch.device(device).type == "mps":
        raise ValueError(
            f"Expected a device that supports float64, got {str(device)!r}. Use 'cpu' or 'cuda', "
            "for example with train_Y.cpu()."
        )


def get_device_copy(constant: Tensor, device: torch.device) -> Tensor:
    """Get `constant` on `device`, transferring it only on the first call.

    Args:
        constant: A tensor that is never modified. Its copies are freed together with it.
        device: The target device.

    Returns:
        The cached copy, or `constant` itself if it is already on `device`.
    """
    if constant.device == device or torch.compiler.is_exporting():
        return constant.to(device)
    copies = _device_copies.setdefault(constant, {})
    if device not in copies:
        # A copy made in inference mode could not be used by autograd later.
        with torch.inference_mode(False):
            copies[device] = constant.to(device)
    return copies[device]
