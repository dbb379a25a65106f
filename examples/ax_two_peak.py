"""The two-peak problem as an Ax experiment in which each trial returns a curve."""

import torch
from ax.api.configs import RangeParameterConfig

import botorch_opuq as opuq
from botorch_opuq.ax import FieldClient
from botorch_opuq.problems.two_peak import velocity

client = FieldClient(quantities={"position": opuq.Integral()}, random_seed=0)
client.configure_experiment(
    [RangeParameterConfig("alpha", (-7, 4), "float"), RangeParameterConfig("beta", (0, 6), "float")]
)
client.configure_optimization("position")
for _ in range(30):
    for index, point in client.get_next_trials(1).items():
        theta = torch.tensor([point["alpha"], point["beta"]], dtype=torch.float64)
        client.complete_trial(index, field=velocity(theta))

best, metrics, *_ = client.get_best_parameterization()
print(best, metrics)
