"""Saving and loading of a client whose experiment has fields."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self, TypedDict, Unpack

from ax.api.configs import StorageConfig
from ax.core.experiment import Experiment
from ax.exceptions.core import ObjectNotFoundError
from ax.generation_strategy.generation_strategy import GenerationStrategy
from ax.storage.sqa_store.structs import DBSettings
from torch import Tensor, nn

from botorch_opuq.ax.experiment_config import FieldExperimentConfig
from botorch_opuq.ax.internals import ClientBase
from botorch_opuq.ax.storage import (
    PAYLOAD_KEY,
    FieldDecoder,
    read_config_card,
    read_config_property,
    write_config_card,
    write_config_property,
)
from botorch_opuq.ax.trial_results import TrialResults
from botorch_opuq.fields.quantities import QuantityLike, as_quantity
from botorch_opuq.models.payloads import Payload
from botorch_opuq.networks.base import Architecture
from botorch_opuq.search_space.constraints import ParameterConstraint
from botorch_opuq.utils.atomic_write import write_atomically


class UserCode(TypedDict, total=False):
    """The arguments that are passed again on loading if they are user code, which is not stored."""

    quantities: Mapping[str, QuantityLike] | None
    parameter_constraints: Sequence[str | ParameterConstraint] | None
    network: Architecture | nn.Module | None
    input_map: Callable[[Tensor], Tensor] | None
    offset: Callable[[Tensor], Tensor] | None


class PersistentClient(ClientBase):
    """A client that stores the configuration of its experiment, without any user code."""

    @property
    def trial_results(self) -> TrialResults:
        """The trials' fields, and the configuration of the experiment."""
        return TrialResults.from_experiment(self.experiment)

    @property
    def db_settings(self) -> DBSettings:
        """The settings of the database, with a decoder for the package's parameters."""
        settings = super().db_settings
        decoder = FieldDecoder(settings.decoder.config)
        return DBSettings(settings.creator, decoder, settings.encoder, settings.url)

    def open_experiment(
        self,
        experiment: Experiment,
        config: FieldExperimentConfig,
        strategy: GenerationStrategy | None,
    ) -> None:
        """Adopt a new or loaded experiment, and save it to the database, if there is one.

        Args:
            experiment: The experiment.
            config: Its configuration.
            strategy: Its generation strategy, if it has one.
        """
        TrialResults(experiment, config)
        payload = config.to_payload(experiment.search_space)
        write_config_property(experiment, payload)
        self.set_experiment(experiment)
        if self.db_settings_set and read_config_property(experiment) is None:
            write_config_card(experiment, payload, self.db_settings)
        if strategy is not None:
            self.set_generation_strategy(strategy)

    def save_to_json_file(self, filepath: str = "ax_client_snapshot.json") -> None:
        """As `Client.save_to_json_file`, but `filepath` is replaced atomically."""
        snapshot = self.build_json_snapshot()
        if read_config_property(self.experiment) is None:
            config = self.trial_results.config
            snapshot[PAYLOAD_KEY] = config.to_payload(self.experiment.search_space)
        with write_atomically(Path(filepath)) as temporary_path:
            temporary_path.write_text(json.dumps(snapshot), encoding="utf-8")

    @classmethod
    def load_from_json_file(
        cls,
        filepath: str = "ax_client_snapshot.json",
        storage_config: StorageConfig | None = None,
        **user_code: Unpack[UserCode],
    ) -> Self:
        """Load a client from a file that `save_to_json_file` wrote.

        Args:
            filepath, storage_config: As for `Client.load_from_json_file`.
            user_code: Those of `quantities`, `parameter_constraints`, `network`, `input_map` and
                `offset` that are user code.

        Returns:
            The client. Its model is refitted on first use.
        """
        client = cls(storage_config=storage_config)
        try:
            snapshot = json.loads(Path(filepath).read_text(encoding="utf-8"))
            experiment, strategy = client.decode_json_snapshot(snapshot)
            payload = read_config_property(experiment) or snapshot[PAYLOAD_KEY]
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise ValueError(
                f"Expected an Ax snapshot in {filepath}, got a damaged file or another format: "
                f"{error!r}. Restore the file from a backup."
            ) from error
        client.open_experiment(
            experiment, _restore_config(experiment, payload, user_code), strategy
        )
        return client

    @classmethod
    def load_from_database(
        cls,
        experiment_name: str,
        storage_config: StorageConfig | None = None,
        **user_code: Unpack[UserCode],
    ) -> Self:
        """Load a client from an SQL database.

        Args:
            experiment_name, storage_config: As for `Client.load_from_database`.
            user_code: As for `load_from_json_file`.

        Returns:
            The client. Its model is refitted on first use.
        """
        client = cls(storage_config=storage_config)
        experiment, strategy = client.read_database(experiment_name)
        if experiment is None:
            raise ObjectNotFoundError(
                f"Expected an experiment named {experiment_name!r} in the database, got none. "
                "Check experiment_name and storage_config."
            )
        payload = read_config_property(experiment) or read_config_card(
            experiment, client.db_settings
        )
        client.open_experiment(
            experiment, _restore_config(experiment, payload, user_code), strategy
        )
        return client


def _restore_config(
    experiment: Experiment, payload: Payload, user_code: UserCode
) -> FieldExperimentConfig:
    """Unpack `payload`. A given quantity replaces a stored one, if no reported metric changes."""
    quantities = {name: as_quantity(q) for name, q in (user_code.get("quantities") or {}).items()}
    stored_config = FieldExperimentConfig.from_payload(
        payload, experiment.search_space, **(user_code | {"quantities": quantities})
    )
    if all(stored_config.quantities[name] is quantities[name] for name in quantities):
        return stored_config
    config = replace(stored_config, quantities={**stored_config.quantities, **quantities})
    stored_assessments = TrialResults(experiment, stored_config).assess_trials()
    for index, assessment in TrialResults(experiment, config).assess_trials().items():
        stored_metrics = stored_assessments[index].metrics
        if assessment.metrics != stored_metrics:
            raise ValueError(
                f"Expected `quantities` to reproduce the metrics {stored_metrics} of the completed "
                f"trial {index}, got {assessment.metrics}. Omit the built-in quantities, which are "
                "stored, or attach the trials to a new experiment."
            )
    return config
