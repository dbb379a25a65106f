"""NLL-DeepONet."""

from typing import Any, ClassVar, Unpack

from botorch_opuq.models.config import ModelOptions
from botorch_opuq.models.operator_model import OperatorModel
from botorch_opuq.networks.base import Architecture
from botorch_opuq.networks.pod_deeponet import PODDeepONet


class NLLDeepONet(OperatorModel):
    """An `OperatorModel` with a DeepONet: the default for any input and any domain.

    The default network is a POD-DeepONet whose branch is a deep-kernel Gaussian process.

    The published model is `network=DeepONet()` with `uncertainty=NLL.published()`.

    Args:
        train_X: `n x d` parameters, or `n x [channels] x *grid` functions.
        train_Y: `n x [channels] x *grid` fields, or other results; see `OperatorModel`.
        train_Yvar: Known noise variances: shaped like `train_Y`, one per run, or one for all.
        network: `PODDeepONet()` by default.
        options: The keyword arguments of `OperatorModel`.
    """

    model_type: ClassVar[str] = "nll_deeponet"

    def __init__(
        self,
        train_X: Any,
        train_Y: Any,
        train_Yvar: Any = None,
        *,
        network: Architecture | None = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        super().__init__(network or PODDeepONet(), train_X, train_Y, train_Yvar, **options)
