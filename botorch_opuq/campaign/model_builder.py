"""Construction of a campaign's model from a `ModelConfig` or a factory."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, cast

from botorch.models.model import Model
from torch import Tensor
from typing_extensions import TypeVar

from botorch_opuq.campaign.domain_resolution import are_domains_equal, count_fitting_results
from botorch_opuq.campaign.result_assessment import get_result
from botorch_opuq.campaign.run_snapshot import RunSnapshot
from botorch_opuq.fields.domain import Domain
from botorch_opuq.fields.output_schema import DomainLike, OutputSchema
from botorch_opuq.models.config import ModelConfig, apply_config_defaults, use_config_defaults
from botorch_opuq.models.deeponet import NLLDeepONet
from botorch_opuq.models.fno import NLLFNO
from botorch_opuq.models.operator_model import OperatorModel
from botorch_opuq.search_space.space import SearchSpace

ModelT = TypeVar("ModelT", bound=Model, default=OperatorModel)

ModelFactory: TypeAlias = Callable[..., ModelT]
"""Maps `(X, Y)`, and optionally the keywords `domain` and `input_domain`, to a model."""

# These classes read the fields in chunks, so they need no copy of all fields in one tensor.
_CHUNKED_MODEL_CLASSES = (OperatorModel, NLLDeepONet, NLLFNO)


class ModelBuilder(Generic[ModelT]):
    """Builds a model on the successful runs of a snapshot.

    Args:
        model: A configuration, a factory, or None for `NLLDeepONet`.
        domain: The campaign's domain of the fields.
        input_domain: The goal's domain of the inputs.
        search_space: The goal's search space, or None for a pool.

    Attributes:
        domain: The domain of the fields, from the argument or else from `model`.
    """

    def __init__(
        self,
        model: ModelConfig | ModelFactory[ModelT] | None,
        domain: DomainLike,
        input_domain: Domain | None,
        search_space: SearchSpace | None,
    ) -> None:
        OutputSchema.infer([], domain)  # It raises if `domain` has the wrong type.
        if isinstance(model, ModelConfig):
            domain = _merge_domains("domain", domain, model.domain)
            input_domain = _merge_domains("input_domain", input_domain, model.input_domain)
        elif model is not None and (isinstance(model, Model) or not callable(model)):
            raise TypeError(
                f"Expected `model` to be a ModelConfig or a factory from (X, Y) to a model, got "
                f"{type(model).__name__}. Pass the class, or lambda X, Y: NLLDeepONet(X, Y, ...)."
            )
        self.domain = domain
        self._source: ModelConfig | ModelFactory[Model] = NLLDeepONet if model is None else model
        self._input_domain = input_domain
        self._search_space = search_space

    def build_model(self, snapshot: RunSnapshot) -> ModelT:
        """Build a model on the successful runs of `snapshot`. Only a factory may have fitted it."""
        source = self._source
        X = snapshot.stack_inputs(snapshot.successful_runs)
        domains: dict[str, Any] = {"domain": snapshot.domain, "input_domain": self._input_domain}
        with use_config_defaults(**domains, search_space=self._search_space):
            if isinstance(source, ModelConfig):
                Y = _prepare_results(snapshot, reads_chunks=True)
                return cast(ModelT, OperatorModel.from_config(apply_config_defaults(source), X, Y))
            # `func` unwraps a `functools.partial`.
            reads_chunks = getattr(source, "func", source) in _CHUNKED_MODEL_CLASSES
            Y = _prepare_results(snapshot, reads_chunks=reads_chunks)
            return cast(ModelT, source(X, Y, **_filter_accepted_kwargs(source, domains)))


def resolve_factory_domain(model: Model, snapshot: RunSnapshot) -> DomainLike:
    """Return the one domain on which both `model` and the observed quantities are evaluated.

    Args:
        model: A model of the runs of `snapshot`. Its factory may have passed it a domain.
        snapshot: The runs, and the campaign's domain.
    """
    domain = model.config.domain if isinstance(model, OperatorModel) else None
    if domain is None or are_domains_equal(domain, snapshot.domain):
        return snapshot.domain
    results = [get_result(run) for run in snapshot.successful_runs]
    if count_fitting_results(results, domain) < len(results):
        return snapshot.domain  # The factory models a transformation of the results.
    return _merge_domains("domain", snapshot.domain, domain)


class _LazyResultArray:
    """The plain results of a snapshot, as an array that copies only the rows that are read."""

    def __init__(self, snapshot: RunSnapshot) -> None:
        self._snapshot = snapshot
        self.shape = (len(self), *self[:1].shape[1:])

    def __len__(self) -> int:
        return len(self._snapshot.successful_runs)

    def __getitem__(self, rows: slice) -> Tensor:
        return cast(Tensor, self._snapshot.stack_results(self._snapshot.successful_runs[rows]))


def _prepare_results(snapshot: RunSnapshot, *, reads_chunks: bool) -> Any:
    """Return the `Y` of a model: in the form of `Campaign.Y`, unless that would lose labels."""
    runs = snapshot.successful_runs
    specs = snapshot.assessment.schema.specs
    if reads_chunks and snapshot.align_results(runs[:1])[0].is_plain:
        return _LazyResultArray(snapshot)
    if reads_chunks or any(spec.labels for spec in specs):
        return snapshot.align_results(runs)
    return snapshot.stack_results(runs)


def _merge_domains(name: str, campaign_domain: Any, model_domain: Any) -> Any:
    if campaign_domain is None:
        return model_domain
    if model_domain is not None and not are_domains_equal(model_domain, campaign_domain):
        raise ValueError(
            f"Expected one `{name}`, got {campaign_domain} for the campaign and a different one, "
            f"{model_domain}, for its model. Pass `{name}` only once."
        )
    return campaign_domain


def _filter_accepted_kwargs(
    factory: ModelFactory[Model], domains: dict[str, DomainLike]
) -> dict[str, DomainLike]:
    """Keep the domains that are set and that the signature of `factory` accepts."""
    parameters = inspect.signature(factory).parameters
    accepts_any_keyword = any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
    )
    return {
        name: domain
        for name, domain in domains.items()
        if domain is not None and (accepts_any_keyword or name in parameters)
    }
