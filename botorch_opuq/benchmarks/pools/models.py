"""The models that the active-learning studies compare."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import botorch_opuq as opuq
from botorch_opuq.networks.base import Architecture
from botorch_opuq.surrogates.uncertainty import Uncertainty

MODELS: dict[str, tuple[Architecture, Uncertainty]] = {
    "deeponet": (opuq.PODDeepONet(), opuq.NLL()),
    "deeponet-no-linear": (opuq.PODDeepONet(linear=False), opuq.NLL()),
    "ridge": (opuq.PODDeepONet(features=False, rbf=False, matern=False), opuq.NLL()),
    "fno": (opuq.FNO(), opuq.NLL()),
    "fno-published-nll": (opuq.FNO(), opuq.NLL.published()),
    "fno-plain": (opuq.FNO(), opuq.NoUncertainty()),
    "fno-ensemble": (opuq.FNO(), opuq.Ensemble(5)),
    "fno-dropout": (opuq.FNO(), opuq.Dropout()),
    "conv-deeponet": (opuq.ConvDeepONet(), opuq.NLL()),
    "conv-deeponet-published-nll": (opuq.ConvDeepONet(), opuq.NLL.published()),
    "conv-deeponet-plain": (opuq.ConvDeepONet(), opuq.NoUncertainty()),
}


def create_model_factory(
    name: str, paper_problem: str | None, epochs: int | None, batch_size: int | None
) -> Callable[..., opuq.OperatorModel]:
    """Create a factory from `(X, Y)` to a model.

    Args:
        name: A key of `MODELS`.
        paper_problem: Take the paper's sizes and training for this problem, if any.
        epochs: Overrides the number of epochs per round.
        batch_size: Overrides the minibatch size.
    """
    network, uncertainty = MODELS[name]
    training = None
    if not isinstance(network, opuq.PODDeepONet):
        training = opuq.Adam(epochs)
        if paper_problem is not None:
            training = _build_published_training(paper_problem, network, uncertainty, epochs)
            network = opuq.FNO.published() if isinstance(network, opuq.FNO) else network
            uncertainty = (
                replace(uncertainty, members=15)
                if isinstance(uncertainty, opuq.Ensemble)
                else uncertainty
            )
        training = replace(training, batch_size=batch_size or training.batch_size)
    return partial(opuq.OperatorModel, network, uncertainty=uncertainty, training=training)


def _build_published_training(
    problem: str, network: Architecture, uncertainty: Uncertainty, epochs: int | None
) -> opuq.Adam:
    """The settings of the paper's appendix C."""
    is_fno = isinstance(network, opuq.FNO)
    epoch_count = 150
    batch_size = 32
    initial_rate = 0.00025
    decay = 0.99
    minimum_rate = 5e-05
    if problem == "wave":
        epoch_count, batch_size = (1000, 4) if is_fno else (1500, 32)
        initial_rate = 2.5e-4 if isinstance(uncertainty, opuq.NLL) and not is_fno else 5e-4
        decay, minimum_rate = (
            (0.985, 1e-4) if isinstance(uncertainty, opuq.NoUncertainty) else (decay, minimum_rate)
        )
    elif isinstance(uncertainty, opuq.Dropout):
        epoch_count = 350
    epoch_count = epochs or epoch_count
    rates = tuple(max(initial_rate * decay**epoch, minimum_rate) for epoch in range(epoch_count))
    return opuq.Adam(epoch_count, batch_size, rates, decay=0)
