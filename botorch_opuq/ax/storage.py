"""Storage of an experiment's configuration, within the sizes of Ax's SQL columns."""

from __future__ import annotations

import json
from typing import Any, cast

import pandas as pd
from ax.core.analysis_card import AnalysisCard
from ax.core.experiment import Experiment
from ax.core.parameter import Parameter
from ax.storage.json_store.encoders import range_parameter_to_dict
from ax.storage.json_store.registry import CORE_DECODER_REGISTRY, CORE_ENCODER_REGISTRY
from ax.storage.sqa_store.decoder import Decoder
from ax.storage.sqa_store.load import load_analysis_cards_by_experiment_name
from ax.storage.sqa_store.save import save_analysis_card
from ax.storage.sqa_store.sqa_classes import SQAParameter
from ax.storage.sqa_store.structs import DBSettings

from botorch_opuq.ax.internals import NarrowRangeParameter, get_experiment_properties
from botorch_opuq.ax.parameters import MIN_RANGE_WIDTH
from botorch_opuq.models.payloads import Payload

PAYLOAD_KEY = "botorch_opuq"
"""The key of the payloads in properties, snapshots and run metadata, and the name of the card."""

# Half of MySQL's TEXT type, since Ax keeps entries of its own in an experiment's properties.
_MAX_PROPERTY_BYTES = 2**15
# Replaces a larger payload in the properties.
_EXTERNAL_PAYLOAD = {"is_external": True}

CORE_ENCODER_REGISTRY[NarrowRangeParameter] = range_parameter_to_dict
CORE_DECODER_REGISTRY["NarrowRangeParameter"] = NarrowRangeParameter


class FieldDecoder(Decoder):
    """An SQL decoder that also reads a `NarrowRangeParameter`."""

    def parameter_from_sqa(self, parameter_sqa: SQAParameter) -> Parameter:
        """Convert the row `parameter_sqa` to a parameter."""
        lower = parameter_sqa.lower
        upper = parameter_sqa.upper
        if lower is None or upper is None or upper - lower >= MIN_RANGE_WIDTH:
            return super().parameter_from_sqa(parameter_sqa)
        parameter = NarrowRangeParameter(
            parameter_sqa.name,
            parameter_sqa.parameter_type,
            float(lower),
            float(upper),
            bool(parameter_sqa.log_scale),
        )
        parameter.db_id = parameter_sqa.id
        return parameter


def write_config_property(experiment: Experiment, payload: Payload) -> None:
    """Put `payload` into the properties of `experiment`, or a marker if it is too large."""
    fits_column = len(json.dumps(payload)) <= _MAX_PROPERTY_BYTES
    stored_value = payload if fits_column else dict(_EXTERNAL_PAYLOAD)
    get_experiment_properties(experiment)[PAYLOAD_KEY] = stored_value


def read_config_property(experiment: Experiment) -> Payload | None:
    """Return the payload in the properties of `experiment`, or None if it is stored elsewhere."""
    payload = get_experiment_properties(experiment).get(PAYLOAD_KEY)
    if payload is None:
        raise ValueError(
            "Expected an experiment created by a FieldClient, got one without a field "
            "configuration. Load it with Ax's Client."
        )
    return None if payload == _EXTERNAL_PAYLOAD else payload


def write_config_card(experiment: Experiment, payload: Payload, settings: DBSettings) -> None:
    """Store a large payload in an analysis card, unless the database already holds it.

    A card's blob is the only LONGTEXT column that is free before the first trial exists.

    Args:
        experiment: An experiment that has been saved to the database.
        payload: Its configuration.
        settings: The settings of the database.
    """
    if _find_config_payloads(experiment, settings)[-1:] != [payload]:
        title = "Configuration of the FieldClient"
        subtitle = "The experiment cannot be loaded without this card."
        card = AnalysisCard(PAYLOAD_KEY, title, subtitle, pd.DataFrame(), json.dumps(payload))
        save_analysis_card(card, experiment, settings.encoder.config)


def read_config_card(experiment: Experiment, settings: DBSettings) -> Payload:
    """Invert `write_config_card`, whose arguments have the same names."""
    payloads = _find_config_payloads(experiment, settings)
    if not payloads:
        raise ValueError(
            f"Expected the analysis card {PAYLOAD_KEY!r}, which holds the configuration of the "
            f"experiment {experiment.name!r}, got none. Restore the database from a backup."
        )
    return payloads[-1]


def _find_config_payloads(experiment: Experiment, settings: DBSettings) -> list[Any]:
    cards = load_analysis_cards_by_experiment_name(experiment.name, settings.decoder.config)
    config_cards = [cast(AnalysisCard, card) for card in cards if card.name == PAYLOAD_KEY]
    return [json.loads(card.blob) for card in config_cards]
