"""Neural operators with predictive uncertainty, as BoTorch models."""

from botorch_opuq.acquisition.field_variance import FieldVariance
from botorch_opuq.analysis.conformal import ConformalBand
from botorch_opuq.analysis.plots import plot_campaign, plot_curve, plot_field
from botorch_opuq.analysis.report import diagnose
from botorch_opuq.campaign.campaign import Campaign
from botorch_opuq.campaign.external.simulator import ExternalSimulator
from botorch_opuq.campaign.learn import Learn
from botorch_opuq.campaign.optimize import Maximize, Minimize
from botorch_opuq.campaign.round import Round
from botorch_opuq.data.outliers import OutlierWarning
from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.observation import Field
from botorch_opuq.fields.quantities import (
    Constraint,
    CrossingTime,
    Integral,
    Maximum,
    Mean,
    Misfit,
    Output,
    PointValue,
    Quantity,
    Variance,
)
from botorch_opuq.inference.prediction import Prediction
from botorch_opuq.models.config import ModelConfig
from botorch_opuq.models.deeponet import NLLDeepONet
from botorch_opuq.models.fno import NLLFNO
from botorch_opuq.models.loading import load
from botorch_opuq.models.operator_model import OperatorModel
from botorch_opuq.networks.conv_deeponet import ConvDeepONet
from botorch_opuq.networks.deeponet import DeepONet
from botorch_opuq.networks.fno import FNO
from botorch_opuq.networks.pod_deeponet import PODDeepONet
from botorch_opuq.networks.sizing import log_basis_bound, size_deeponet
from botorch_opuq.optim.min_distance_batch import optimize_acqf_spaced
from botorch_opuq.optim.pool_selection import select_pool
from botorch_opuq.search_space.parameters import Categorical, Integer, Real
from botorch_opuq.surrogates.uncertainty import NLL, Dropout, Ensemble, NoUncertainty
from botorch_opuq.training.adam import Adam

__version__ = "0.2.0"

__all__ = [
    "FNO",
    "NLL",
    "NLLFNO",
    "Adam",
    "Campaign",
    "Categorical",
    "ConformalBand",
    "Constraint",
    "ConvDeepONet",
    "CrossingTime",
    "DeepONet",
    "Domain",
    "Dropout",
    "Ensemble",
    "ExternalSimulator",
    "Field",
    "FieldVariance",
    "Integer",
    "Integral",
    "Learn",
    "Maximize",
    "Maximum",
    "Mean",
    "Minimize",
    "Misfit",
    "ModelConfig",
    "NLLDeepONet",
    "NoUncertainty",
    "OperatorModel",
    "OutlierWarning",
    "Output",
    "PODDeepONet",
    "PointValue",
    "Prediction",
    "Quantity",
    "Real",
    "Round",
    "Variance",
    "diagnose",
    "load",
    "log_basis_bound",
    "optimize_acqf_spaced",
    "plot_campaign",
    "plot_curve",
    "plot_field",
    "select_pool",
    "size_deeponet",
]
