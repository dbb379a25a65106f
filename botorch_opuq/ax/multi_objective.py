"""Candidate generation for several objectives, with the acquisition function that Ax chooses."""

from __future__ import annotations

from dataclasses import replace

from ax.core.search_space import SearchSpaceDigest
from ax.generators.torch.botorch_modular.acquisition import Acquisition
from ax.generators.torch.botorch_modular.surrogate import Surrogate
from ax.generators.torch.botorch_modular.utils import choose_botorch_acqf_class
from ax.generators.torch_base import TorchOptConfig
from botorch.acquisition import AcquisitionFunction
from torch import Tensor

from botorch_opuq.ax.search_space import InputTransform
from botorch_opuq.optim.candidate_generator import CandidateGenerator
from botorch_opuq.optim.search_region import SearchRegion


class MultiObjectiveCandidateGenerator(CandidateGenerator):
    """Maximises Ax's acquisition function, usually qLogNEHVI, within the search region.

    Args:
        region: The search space, and the inputs that have been simulated.
        surrogate: Ax's fitted surrogate.
        digest: The transformed search space.
        config: The objectives and the constraints on the outcomes.
        transform: Maps inputs in the user's units to those of `surrogate`.
    """

    def __init__(
        self,
        region: SearchRegion,
        surrogate: Surrogate,
        digest: SearchSpaceDigest,
        config: TorchOptConfig,
        transform: InputTransform,
    ) -> None:
        super().__init__(region)
        self.surrogate = surrogate
        self.digest = digest
        self.config = config
        self.transform = transform

    def rank_candidates(self, X_pending: Tensor) -> Tensor:
        pending_by_metric = [self.transform.transform(X_pending)] * len(self.surrogate.outcomes)
        config = replace(
            self.config, pending_observations=pending_by_metric if len(X_pending) else None
        )
        acquisition_class = choose_botorch_acqf_class(
            self.digest, config, self.surrogate.training_data
        )
        acq_function = Acquisition(self.surrogate, self.digest, config, acquisition_class).acqf
        return self.region.maximize_acquisition(
            _TransformedInputAcquisition(acq_function, self.transform), self.region.successful_X
        )


class _TransformedInputAcquisition(AcquisitionFunction):
    """Evaluates a log-valued acquisition function of Ax's inputs in the user's units."""

    def __init__(self, acq_function: AcquisitionFunction, transform: InputTransform) -> None:
        super().__init__(acq_function.model)
        self.acq_function = acq_function
        self.transform = transform

    def forward(self, X: Tensor) -> Tensor:
        return self.acq_function(self.transform.transform(X))
