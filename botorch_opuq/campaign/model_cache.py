"""Fitting and caching of a campaign's model, with warm starts."""

from __future__ import annotations

import logging
from enum import IntEnum
from pathlib import Path
from typing import Generic

from botorch_opuq.campaign.model_builder import ModelBuilder, ModelT
from botorch_opuq.campaign.run import Run
from botorch_opuq.campaign.run_snapshot import RunSnapshot
from botorch_opuq.data.outliers import OutlierReporter
from botorch_opuq.models.model_file import load_warm_start, save_warm_start
from botorch_opuq.models.operator_model import OperatorModel
from botorch_opuq.utils.seeding import derive_seed, fork_seeded_rng

_LOGGER = logging.getLogger(__name__)

# A fit on `n` results starts from the latest file with fewer results. The newest file may have
# exactly `n`, so its predecessor is kept too.
_WARM_START_FILE_COUNT = 2


class SeedStream(IntEnum):
    """Keys that derive independent random streams from a campaign's seed."""

    FIT = 0
    RECOMMENDATION = 1
    ACQUISITION = 2


class ModelCache(Generic[ModelT]):
    """Fits one model per set of results. A network starts from the last one that selected inputs.

    Args:
        builder: Builds the models.
        seed: The campaign's seed.
        directory: Where warm-start weights are saved for a resumed campaign, or None.
    """

    def __init__(self, builder: ModelBuilder[ModelT], seed: int, directory: Path | None) -> None:
        self._builder = builder
        self._seed = seed
        self._directory = directory
        self._entry: tuple[tuple[object, ...], ModelT] | None = None
        self._outlier_reporter = OutlierReporter()
        self._warm_start_runs: tuple[Run, ...] = ()
        self._warm_start_model: OperatorModel | None = None

    def get_fitted_model(self, snapshot: RunSnapshot) -> ModelT:
        """Return the model of the successful runs of `snapshot`."""
        key = (snapshot.successful_runs, snapshot.assessment)
        entry = self._entry
        if entry is None or entry[0] != key:
            entry = self._entry = None  # Free the previous model before the next fit.
            entry = self._entry = (key, self._fit_model(snapshot))
        return entry[1]

    def save_warm_start(self, model: ModelT, snapshot: RunSnapshot) -> None:
        """Make `model` the start of later fits, if it supports warm starts.

        Args:
            model: The model that has just selected inputs.
            snapshot: The runs that it was fitted to.
        """
        if not (isinstance(model, OperatorModel) and model.supports_warm_start):
            return
        self._warm_start_model = model
        self._warm_start_runs = snapshot.successful_runs
        if self._directory is not None:
            path = self._directory / f"warm-{len(snapshot.successful_runs)}.safetensors"
            save_warm_start(path, model.surrogate)
            for path in list(self._list_warm_start_files().values())[:-_WARM_START_FILE_COUNT]:
                path.unlink(missing_ok=True)

    def _fit_model(self, snapshot: RunSnapshot) -> ModelT:
        seed = derive_seed(self._seed, len(snapshot.successful_runs), SeedStream.FIT)
        with fork_seeded_rng(seed, snapshot.input_template.device):
            model = self._builder.build_model(snapshot)
        if isinstance(model, OperatorModel) and not model.is_fitted:
            model.fit(seed, warm_start=self._find_warm_start(model, snapshot), outliers="drop")
            self._report_new_outliers(model, snapshot)
        return model

    def _report_new_outliers(self, model: OperatorModel, snapshot: RunSnapshot) -> None:
        """Warn once about each run that a model ignores."""
        runs = snapshot.successful_runs
        indices = model.outlier_rows
        description = "training rows"
        if model.has_training_inputs(snapshot.stack_inputs(runs).flatten(1)):
            indices = [runs[row].run_id for row in indices]
            description = "runs with the ids"
        self._outlier_reporter.report_new_runs(description, indices)

    def _find_warm_start(self, model: OperatorModel, snapshot: RunSnapshot) -> OperatorModel | None:
        if not model.supports_warm_start:
            return None
        if snapshot.successful_runs[: len(self._warm_start_runs)] != self._warm_start_runs:
            return None  # Some of its training runs have been set aside.
        previous = self._warm_start_model or self._load_warm_start(snapshot)
        return previous if previous is not None and model.can_warm_start_from(previous) else None

    def _list_warm_start_files(self) -> dict[int, Path]:
        """Map result counts, in ascending order, to the files of their weights."""
        paths = self._directory.glob("warm-[0-9]*.safetensors") if self._directory else ()
        return dict(sorted((int(path.stem.removeprefix("warm-")), path) for path in paths))

    def _load_warm_start(self, snapshot: RunSnapshot) -> OperatorModel | None:
        """Restore the latest saved model that has fewer results than `snapshot`."""
        paths = self._list_warm_start_files()
        earlier_counts = [count for count in paths if count < len(snapshot.successful_runs)]
        if not earlier_counts:
            return None
        result_count = earlier_counts[-1]
        earlier_snapshot = snapshot.select_runs(snapshot.successful_runs[:result_count])
        # The file overwrites the initial weights; the fork only protects the caller's generator.
        with fork_seeded_rng(0, snapshot.input_template.device):
            model = self._builder.build_model(earlier_snapshot)
        assert isinstance(model, OperatorModel)
        try:
            load_warm_start(paths[result_count], model.surrogate)
        except (ValueError, FileNotFoundError):
            _LOGGER.info(
                "%s holds no weights for the current network, which is trained from scratch.",
                paths[result_count],
            )
            return None
        return model
