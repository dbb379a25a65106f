"""NLL-FNO."""

from typing import Any, ClassVar, Unpack

from botorch_opuq.models.config import ModelOptions
from botorch_opuq.models.operator_model import OperatorModel
from botorch_opuq.networks.fno import FNO


class NLLFNO(OperatorModel):
    """An `OperatorModel` with an FNO, for input functions on the same grid as the field.

    The published model is `network=FNO.published()` with `uncertainty=NLL.published()`.

    Args:
        train_X: `n x [channels] x *grid` functions, or `n x d` parameters with an `input_map`.
        train_Y: `n x [channels] x *grid` fields, or other results; see `OperatorModel`.
        train_Yvar: Known noise variances: shaped like `train_Y`, one per run, or one for all.
        network: `FNO()` by default.
        options: The keyword arguments of `OperatorModel`.
    """

    model_type: ClassVar[str] = "nll_fno"

    def __init__(
        self,
        train_X: Any,
        train_Y: Any,
        train_Yvar: Any = None,
        *,
        network: FNO | None = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        super().__init__(network or FNO(), train_X, train_Y, train_Yvar, **options)
