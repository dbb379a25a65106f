"""The ask/tell interface of a sequential optimisation or active-learning campaign."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from typing import Any, Generic, NamedTuple, Self, TypeAlias

import pandas as pd
from botorch.acquisition import AcquisitionFunction
from torch import Tensor

from botorch_opuq.campaign.dispatcher import SimulationDispatcher
from botorch_opuq.campaign.executors import adapt_executor
from botorch_opuq.campaign.failure_policy import FailurePolicy
from botorch_opuq.campaign.goals import Goal
from botorch_opuq.campaign.model_builder import (
    ModelBuilder,
    ModelFactory,
    ModelT,
    resolve_factory_domain,
)
from botorch_opuq.campaign.model_cache import ModelCache, SeedStream
from botorch_opuq.campaign.optimize import History, Optimize, Optimum
from botorch_opuq.campaign.outcome_recording import (
    RunIds,
    parse_outcomes,
    parse_run_ids,
    record_outcomes,
)
from botorch_opuq.campaign.result_assessment import ResultAssessor
from botorch_opuq.campaign.round import Round
from botorch_opuq.campaign.run import Run, RunOrigin, RunOutcome
from botorch_opuq.campaign.run_log import RunLog
from botorch_opuq.campaign.run_session import RunSession
from botorch_opuq.campaign.run_snapshot import ResultBatch, RunSnapshot
from botorch_opuq.campaign.run_store import RunStore
from botorch_opuq.campaign.run_table import build_run_table
from botorch_opuq.campaign.scheduler import SimulationScheduler
from botorch_opuq.campaign.setup_checks import check_result_agreement, check_setup
from botorch_opuq.campaign.simulation import Simulator
from botorch_opuq.fields.output_schema import DomainLike
from botorch_opuq.fields.quantities import Constraint, Quantity, QuantityLike, as_quantity
from botorch_opuq.models.config import ModelConfig
from botorch_opuq.search_space.parameters import ParameterValue
from botorch_opuq.utils.seeding import derive_seed, fork_seeded_rng
from botorch_opuq.utils.validation import ArrayLike, check_count

_LOGGER = logging.getLogger(__name__)

AcquisitionRule: TypeAlias = Callable[[ModelT, Round], ArrayLike | AcquisitionFunction]
"""Maps the model and the round to a batch of inputs, or to an acquisition function."""

# One result has no variance, so the initial design continues until there are two.
_MIN_RESULT_COUNT = 2


class Failure(NamedTuple):
    """The input `x` of a run that failed or was set aside, and the `reason`."""

    x: Tensor
    reason: str


class Campaign(Generic[ModelT]):
    """A search for the best design, or for an accurate model, in few simulator runs.

    Args:
        goal: `Maximize`, `Minimize` or `Learn`.
        domain: The domain of the fields, or a dict of domains by output name. It defaults to that
            of a `ModelConfig` in `model`, or else to the one that `directory` stores.
        model: A `ModelConfig`, or a factory from `(X, Y)` to a model; `NLLDeepONet` by default. An
            `OperatorModel` that a factory creates gets the campaign's domains and search space,
            and is fitted unless it already is. A factory also gets `domain` and `input_domain` if
            its signature accepts them.
        acquisition: Maps the model and the `Round` to a batch of inputs, or to an acquisition
            function that the campaign then maximises.
        constraints: Outcome constraints, such as `Maximum() <= 3`. A bare quantity must be at
            most 0.
        n_initial: The size of the initial design. By default `2 d + 2`, at most 20, for bounds, and
            16 for a pool; or 0 if at least two results are told before the first `ask`.
        directory: Where every run is saved. The same call on the same directory resumes, and any
            number of processes may use it at once.
        seed: Determines every random choice of a serial campaign.
    """

    def __init__(
        self,
        goal: Goal,
        *,
        domain: DomainLike = None,
        model: ModelConfig | ModelFactory[ModelT] | None = None,
        acquisition: AcquisitionRule[ModelT] | None = None,
        constraints: Sequence[Constraint | QuantityLike] = (),
        n_initial: int | None = None,
        directory: str | os.PathLike[str] | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(goal, Goal):
            raise TypeError(
                f"Expected `goal` to be Maximize, Minimize or Learn, got {goal!r}. Pass, for "
                "example, Maximize(quantity, bounds) or Learn(pool)."
            )
        check_count(seed, "seed", minimum=0)
        if n_initial is not None:
            check_count(n_initial, "n_initial", minimum=0)
        self.goal = goal
        self.acquisition = acquisition
        self.n_initial = n_initial
        self.seed = seed
        self.constraints = [_as_constraint(constraint) for constraint in constraints]
        if self.constraints:
            self._require_optimization_goal("constraints")
        builder = ModelBuilder(model, domain, goal.input_domain, goal.search_space)
        store = None
        if directory is not None:
            store = RunStore(directory, goal.describe_search_space(), builder.domain)
        self._directory = None if store is None else store.directory
        assessor = ResultAssessor(list(self._quantities.values()), self._to_quantity_parameters)
        self._run_log = RunLog(goal.input_template, builder.domain, assessor, store)
        self._model_cache = ModelCache(builder, seed, self._directory)

    @property
    def X(self) -> Tensor:
        """The `n x *input_shape` inputs of the complete and partial runs, in completion order."""
        snapshot = self._run_log.take_snapshot()
        return snapshot.stack_inputs(snapshot.successful_runs)

    @property
    def Y(self) -> ResultBatch:
        """The results at `X`, with NaN where they are unobserved.

        An array output is an `n x *shape` tensor, and an output with its own points is a list of
        `n` fields. Named outputs are a dict of those.
        """
        snapshot = self._run_log.take_snapshot()
        return snapshot.stack_results(snapshot.successful_runs)

    @property
    def pending(self) -> Tensor:
        """The inputs that were asked for and have no outcome yet."""
        snapshot = self._run_log.take_snapshot()
        return snapshot.stack_inputs(snapshot.pending_runs)

    @property
    def pending_ids(self) -> list[int]:
        """The run ids of the rows of `pending`."""
        return [run.run_id for run in self._run_log.take_snapshot().pending_runs]

    @property
    def failures(self) -> list[Failure]:
        """The runs whose input failed, or whose result is set aside. The budget counts them."""
        snapshot = self._run_log.take_snapshot()
        reasons = ((run, snapshot.get_reason(run)) for run in snapshot.runs)
        return [Failure(run.x.clone(), reason) for run, reason in reasons if reason is not None]

    @property
    def model(self) -> ModelT:
        """The model, fitted to every complete and partial run so far."""
        return self._fit_model(self._require_results("model"))[0]

    @property
    def best(self) -> Optimum:
        """The best run that lies in the search space and satisfies the constraints."""
        goal = self._require_optimization_goal("best")
        snapshot = self._require_results("best")
        get_model = partial(self._model_cache.get_fitted_model, snapshot)
        return goal.find_best_run(Round.from_snapshot(snapshot), self.constraints, get_model)

    @property
    def history(self) -> History:
        """The goal's quantity for each row of `X`, and the running best."""
        goal = self._require_optimization_goal("history")
        snapshot = self._require_results("history")
        get_model = partial(self._model_cache.get_fitted_model, snapshot)
        return goal.compute_history(Round.from_snapshot(snapshot), self.constraints, get_model)

    def recommend(self) -> Optimum:
        """Return the optimum of the posterior mean, which need not have been simulated."""
        goal = self._require_optimization_goal("recommend()")
        model, snapshot = self._fit_model(self._require_results("recommend()"))
        seed = derive_seed(self.seed, len(snapshot.successful_runs), SeedStream.RECOMMENDATION)
        with fork_seeded_rng(seed, goal.input_template.device):
            return goal.predict_optimum(model, Round.from_snapshot(snapshot), self.constraints)

    def to_parameters(self, X: Any) -> list[dict[str, ParameterValue]]:
        """Convert inputs to dicts by parameter name. Plain bounds have the names `x0`, `x1`, ....

        Args:
            X: `n x d` inputs, such as those of `ask`, `pending` or `X`.
        """
        space = self.goal.search_space
        if space is None:
            raise TypeError(
                "Expected a goal with parameter names for `to_parameters`, got a pool without "
                "labels. Pass the pool as a DataFrame."
            )
        return [space.to_parameters(x) for x in space.parse_inputs(X)]

    def to_dataframe(self) -> pd.DataFrame:
        """Tabulate all runs, in creation order.

        Returns:
            The columns `run_id`, `status`, one per parameter, `objective`, `constraint_0`, ...,
            `seconds` and `reason`. A parameter with one of those names gets the prefix
            `parameter_`.
        """
        snapshot = self._run_log.take_snapshot()
        table = build_run_table(snapshot, self.goal.to_parameters, self._quantities)
        for name, constraint in self._named_constraints.items():
            if constraint.is_negated:
                table[name] = -table[name]
        return table

    def ask(self, q: int | None = None) -> Tensor:
        """Select inputs to simulate. They stay pending until `tell` or `fail` receives them.

        Args:
            q: The batch size. If None, it is 1, unless `acquisition` returns a batch of its own.

        Returns:
            `q x *input_shape` inputs.
        """
        if q is not None:
            check_count(q, "q")
        runs = self._ask_runs(q, budget=None)
        if not runs:
            raise RuntimeError("The search space has no new input. Enlarge the pool or the bounds.")
        return self._run_log.take_snapshot().stack_inputs(runs)

    def tell(self, X: Any, Y: Any, *, run_ids: RunIds | None = None) -> None:
        """Store results, whether or not they were asked for. Repeating a call adds nothing.

        A result that does not fit the others is stored too, and is set aside until it fits.

        Args:
            X: The inputs that were simulated: `n x *input_shape` values, a DataFrame or a list of
                dicts; or one input without a batch axis.
            Y: Their `n` results, or one result. NaN is an unobserved value, and None a failed run.
            run_ids: The runs that the results belong to. By default, each result belongs to the
                pending run with the same input, up to rounding through text.
        """
        inputs = self.goal.parse_inputs(X)
        outcomes = parse_outcomes(Y, X, inputs)
        runs = record_outcomes(self._run_log, inputs, outcomes, run_ids, self.goal.search_space)
        snapshot = self._run_log.take_snapshot()
        check_setup(snapshot, [run for run in runs if run.has_result], self._quantities.values())
        for run in runs:
            if (reason := snapshot.get_reason(run)) is not None:
                _LOGGER.warning("The result of run %d is stored but unused. %s", run.run_id, reason)

    def fail(self, X: Any, reason: str = "failed", *, run_ids: RunIds | None = None) -> None:
        """Store that inputs failed. Repeating a call adds nothing, and no result is removed.

        Args:
            X: The inputs, as in `tell`.
            reason: The text that `failures` reports for each of them.
            run_ids: The runs that failed, as in `tell`.
        """
        inputs = self.goal.parse_inputs(X)
        outcomes = [RunOutcome(failure_reason=str(reason))] * len(inputs)
        record_outcomes(self._run_log, inputs, outcomes, run_ids, self.goal.search_space)

    def cancel(self, run_ids: RunIds) -> list[int]:
        """Withdraw pending runs from the budget. A result that still arrives for one is kept.

        Args:
            run_ids: The runs to cancel. Those that are no longer pending are left unchanged.

        Returns:
            The ids of the runs that this call cancelled.
        """
        return self._run_log.cancel_runs(parse_run_ids(run_ids))

    def retry_failed(self, run_ids: RunIds | None = None) -> list[int]:
        """Make failed runs pending again, so that `run` simulates them within the same budget.

        Args:
            run_ids: The runs to retry; by default all failed ones. Set-aside runs keep their
                result, and are not retried.

        Returns:
            The ids of the runs that this call made pending.
        """
        if run_ids is None:
            run_ids = [run.run_id for run in self._run_log.take_snapshot().failed_runs]
        return self._run_log.reopen_failed_runs(parse_run_ids(run_ids))

    def run(
        self,
        simulate: Simulator,
        budget: int,
        q: int | None = None,
        *,
        executor: Executor | None = None,
        max_retries: int = 0,
        progress: bool = True,
    ) -> Self:
        """Simulate the pending inputs, then ask and simulate until `budget` runs have completed.

        A run fails if `simulate` raises or returns no finite value, and the campaign continues. It
        stops if the first 8 runs fail (or the whole initial design, if larger), or any 20
        consecutive runs. A signal, a pickling error or a mistake in the simulator fails no run.

        Args:
            simulate: Maps one input to its result. The input is a dict for named parameters, a
                NumPy array if the bounds or the pool are, and otherwise a tensor.
            budget: The total number of runs, including earlier, told and failed ones.
            q: The batch size, as in `ask`. On an executor it is the number of runs in flight, by
                default one per worker.
            executor: Runs the simulations concurrently. A new input is selected whenever a run
                completes.
            max_retries: The number of further attempts before a run fails. They are not counted
                against `budget`.
            progress: Whether to show a progress bar.

        Returns:
            This campaign.
        """
        if not callable(simulate):
            raise TypeError(f"Expected `simulate` to be a function of one input, got {simulate!r}.")
        check_count(budget, "budget")
        check_count(max_retries, "max_retries", minimum=0)
        if q is not None:
            check_count(q, "q")
        adapter = None if executor is None else adapt_executor(executor)
        previous_runs = set(self._run_log.take_snapshot().result_runs)
        session = RunSession(self._run_log, self.goal.search_space)
        design_size = self.n_initial or self.goal.initial_design_size
        scheduler = SimulationScheduler(
            session=session,
            dispatcher=SimulationDispatcher(simulate, adapter, session, self._directory),
            failure_policy=FailurePolicy(session, max_retries, design_size),
            budget=budget,
            q=q,
            ask_runs=partial(self._ask_runs, owner=session.owner),
            to_simulator_input=self.goal.to_argument,
            check_results=partial(self._check_results, previous_runs),
            get_best_value=self._get_best_value,
        )
        scheduler.run_simulations(show_progress=progress)
        return self

    def _ask_runs(self, q: int | None, budget: int | None, owner: str | None = None) -> list[Run]:
        """Add `q` pending runs of `owner`, or the acquisition rule's number, within `budget`."""
        with self._run_log.serialize_asks():
            snapshot = self._run_log.take_snapshot()
            max_count = None if budget is None else budget - len(snapshot.budget_runs)
            if max_count is not None and max_count <= 0:
                return []
            if q is not None and max_count is not None:
                q = min(q, max_count)
            drawn_count = sum(run.origin is RunOrigin.INITIAL_DESIGN for run in snapshot.runs)
            design_size = self._get_initial_design_size(snapshot, drawn_count)
            missing_count = design_size - len(snapshot.budget_runs)
            if missing_count <= 0 and len(snapshot.successful_runs) >= _MIN_RESULT_COUNT:
                X = self._select_batch(snapshot, q)[: q or max_count]
                round_index = snapshot.next_round_index
                return self._run_log.add_pending_runs(X, RunOrigin.ACQUISITION, round_index, owner)
            count = q or 1
            # `ask` returns exactly `q` inputs, whereas `run` ends a batch with the initial design.
            if budget is not None and missing_count > 0:
                count = min(count, missing_count)
            excluded_X = snapshot.stack_excluded_inputs()
            X = self.goal.sample_initial_design(count, self.seed, drawn_count, excluded_X)
            return self._run_log.add_pending_runs(X, RunOrigin.INITIAL_DESIGN, None, owner)

    def _get_initial_design_size(self, snapshot: RunSnapshot, initial_run_count: int) -> int:
        """Resolve `n_initial`. Results told before the design starts replace the default design."""
        if self.n_initial is not None:
            return self.n_initial
        external_count = sum(run.origin is RunOrigin.EXTERNAL for run in snapshot.successful_runs)
        if initial_run_count == 0 and external_count >= _MIN_RESULT_COUNT:
            return 0
        return self.goal.initial_design_size

    def _select_batch(self, snapshot: RunSnapshot, q: int | None) -> Tensor:
        """Select inputs with the model; none if the search space is exhausted."""
        model, snapshot = self._fit_model(snapshot)
        round = Round.from_snapshot(snapshot, q)
        seed = derive_seed(self.seed, len(snapshot.runs), SeedStream.ACQUISITION)
        with fork_seeded_rng(seed, self.goal.input_template.device):
            batch = None if self.acquisition is None else self.acquisition(model, round)
            if batch is None or isinstance(batch, AcquisitionFunction):
                batch = self.goal.select_candidates(model, round, self.constraints, batch)
                if not len(batch):
                    return self.goal.input_template
        if isinstance(batch, tuple):  # `optimize_acqf` returns candidates and acquisition values.
            batch = batch[0]
        X = self.goal.parse_inputs(self.goal.resolve_batch(batch), "the batch")
        X = self.goal.validate_batch(X)
        self._model_cache.save_warm_start(model, snapshot)
        return X

    def _fit_model(self, snapshot: RunSnapshot) -> tuple[ModelT, RunSnapshot]:
        """Return the model and its snapshot, which is a new one if a factory sets the domain."""
        model = self._model_cache.get_fitted_model(snapshot)
        if self._quantities:
            domain = resolve_factory_domain(model, snapshot)
            if domain is not snapshot.domain:
                self._run_log.adopt_domain(domain)
                snapshot = self._run_log.take_snapshot()
                model = self._model_cache.get_fitted_model(snapshot)
        return model, snapshot

    def _to_quantity_parameters(self, x: Tensor) -> dict[str, Any] | Tensor:
        space = self.goal.search_space
        return x.clone() if space is None or space.names is None else space.to_parameters(x)

    @property
    def _quantities(self) -> dict[str, Quantity]:
        """The objective and the constraint quantities, by their column in `to_dataframe`."""
        quantities = {"objective": self.goal.quantity} if isinstance(self.goal, Optimize) else {}
        for name, constraint in self._named_constraints.items():
            quantities[name] = as_quantity(constraint.quantity)
        return quantities

    @property
    def _named_constraints(self) -> dict[str, Constraint]:
        """The constraints by their column in `to_dataframe`."""
        return {f"constraint_{index}": each for index, each in enumerate(self.constraints)}

    def _check_results(self, previous_runs: set[Run]) -> None:
        """Raise if the results that are not in `previous_runs` reveal a mistake in the set-up."""
        snapshot = self._run_log.take_snapshot()
        new_runs = [run for run in snapshot.result_runs if run not in previous_runs]
        check_setup(snapshot, new_runs, self._quantities.values())
        check_result_agreement(snapshot, new_runs)

    def _get_best_value(self) -> float | None:
        """Return the best feasible objective value for display, or None if there is none."""
        with suppress(RuntimeError, ValueError):
            return self.best.value if isinstance(self.goal, Optimize) else None
        return None

    def _require_optimization_goal(self, name: str) -> Optimize:
        if not isinstance(self.goal, Optimize):
            raise TypeError(
                f"Expected the goal Maximize or Minimize for `{name}`, got "
                f"{type(self.goal).__name__}, which has no objective."
            )
        return self.goal

    def _require_results(self, name: str) -> RunSnapshot:
        """Take a snapshot, and raise unless it has a successful run."""
        snapshot = self._run_log.take_snapshot()
        if not snapshot.successful_runs:
            remedy = "Call `run` or `tell` first."
            if snapshot.completed_runs:
                reason = snapshot.get_reason(snapshot.completed_runs[-1])
                remedy = f"Every run failed or is set aside, the latest with: {reason}"
            raise RuntimeError(f"Expected at least one result for `{name}`, got none. {remedy}")
        return snapshot


def _as_constraint(constraint: Constraint | QuantityLike) -> Constraint:
    return constraint if isinstance(constraint, Constraint) else Constraint(as_quantity(constraint))
