"""The configurations of the uncertainty methods. Each works with any network."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from botorch_opuq.training.likelihoods import LIKELIHOODS, Likelihood
from botorch_opuq.utils.validation import check_count


@dataclass(frozen=True)
class NLL:
    """A predictive standard deviation σ, fitted by the negative log-likelihood.

    Attributes:
        last_stage: Use a Gaussian process over the inputs, whose variance grows away from the
            training runs. For the default DeepONet, its posterior mean is also the branch output.
        head: Multiply σ by a learnt function of the input.
        calibrate: Scale σ to the errors on runs that the network was not trained on.
        modes: Estimate the correlation of the errors over the field from the residuals. If False,
            they are fully correlated, so that σ of an integral is the integral of σ.
        noise: Infer white observation noise, and exclude it from σ.
        detach: Train the mean by least squares, independently of σ.
        floor: The minimum σ of a network's head, relative to the outputs' standard deviation.
        likelihood: The distribution of the errors. Heavy tails reduce the influence of outliers on
            the mean. Student's t has four degrees of freedom. σ is always the standard deviation.
    """

    last_stage: bool = True
    head: bool = True
    calibrate: bool = True
    modes: bool = True
    noise: bool = True
    detach: bool = True
    floor: float = 1e-6
    likelihood: Literal["gaussian", "laplace", "student-t"] = "gaussian"

    def __post_init__(self) -> None:
        if not self.floor > 0:
            raise ValueError(
                f"Expected a positive `floor`, got {self.floor}. Use a small value such as 1e-6."
            )
        if self.likelihood not in LIKELIHOODS:
            raise ValueError(
                f"Expected `likelihood` to be one of {list(LIKELIHOODS)}, got "
                f"{self.likelihood!r}. Pass one of these names."
            )

    @property
    def distribution(self) -> Likelihood:
        """The distribution of an error divided by σ."""
        return LIKELIHOODS[self.likelihood]

    @classmethod
    def published(cls) -> NLL:
        """Return the paper's method: the mean and σ are trained jointly, without calibration."""
        return cls(last_stage=False, calibrate=False, modes=False, noise=False, detach=False)


@dataclass(frozen=True)
class Ensemble:
    """The sample mean and covariance of independently trained networks. It is not calibrated.

    Attributes:
        members: The number of networks.
    """

    members: int = 5

    def __post_init__(self) -> None:
        check_count(self.members, "members", minimum=2)


@dataclass(frozen=True)
class Dropout:
    """Monte Carlo dropout of channels before the last three layers. It is not calibrated.

    Attributes:
        rate: The probability of dropping a channel.
        samples: The number of fixed masks from which the mean and covariance are computed.
    """

    rate: float = 0.05
    samples: int = 25

    def __post_init__(self) -> None:
        check_count(self.samples, "samples", minimum=2)
        if not 0 < self.rate < 1:
            raise ValueError(
                f"Expected a dropout `rate` strictly between 0 and 1, got {self.rate}. "
                "Use a value such as 0.05."
            )


@dataclass(frozen=True)
class NoUncertainty:
    """A single network, trained by least squares. σ is zero."""


Uncertainty: TypeAlias = NLL | Ensemble | Dropout | NoUncertainty
