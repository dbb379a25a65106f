"""Place a source and a sink so that a sensor reads the most, while the plume's peak is capped."""

import torch
from ax.api.configs import RangeParameterConfig

import botorch_opuq as opuq
from botorch_opuq.ax import FieldClient
from botorch_opuq.problems.advection import Advection

problem = Advection(grid=(24, 16), times=4)
names = ["source_x", "source_y", "sink_x", "sink_y", "width"]

client = FieldClient(
    quantities={"sensor": opuq.PointValue((0.7, 1.2, 0.5)), "peak": opuq.Maximum()},
    domain=problem.domain,
    input_map=problem.inputs,
    input_domain=problem.input_domain,
    random_seed=0,
)
ranges = zip(names, problem.bounds.T.tolist(), strict=True)
client.configure_experiment(
    [RangeParameterConfig(n, tuple(limits), "float") for n, limits in ranges]
)
client.configure_optimization("sensor", outcome_constraints=["peak <= 8"])
for _ in range(8):
    for index, point in client.get_next_trials(2).items():
        x = torch.tensor([point[name] for name in names], dtype=torch.float64)
        client.complete_trial(index, field=problem.solve(problem.inputs(x)))

best, metrics, *_ = client.get_best_parameterization()
mean, std = client.predict_field(best)
print(best, metrics)
