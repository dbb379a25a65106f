"""A diverged trial is reported once, and is not the best trial."""

import warnings

import numpy as np

import botorch_opuq as opuq
from botorch_opuq.ax import FieldClient


def test_diverged_trial_is_reported_once_and_is_not_the_best(recwarn):
    warnings.simplefilter("always")
    t = np.linspace(0, 1, 11)
    client = FieldClient(quantities={"peak": opuq.Maximum()})
    client.configure_experiment({"a": opuq.Real(1, 3)})
    client.configure_optimization("peak")
    for index, a in enumerate(np.linspace(1, 2, 8).tolist()):
        client.attach_trial({"a": a})
        client.complete_trial(index, field=a * np.exp(t * (40 if index == 2 else 1)))
    for _ in range(3):
        ((index, point),) = client.get_next_trials(1).items()
        client.complete_trial(index, field=point["a"] * np.exp(t))
    assert client.get_best_parameterization()[0]["a"] > 2
    (message,) = (str(item.message) for item in recwarn if item.category is opuq.OutlierWarning)
    assert "trials [2]" in message
