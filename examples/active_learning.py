"""Learn the Burgers equation from 64 of 2,000 inputs, and check the result on others."""

import botorch_opuq as opuq
from botorch_opuq.problems.burgers import Burgers

problem = Burgers()
pool = problem.inputs(problem.sample(2000, seed=0))
goal = opuq.Learn(pool, input_domain=problem.input_domain)
campaign = opuq.Campaign(goal, domain=problem.domain).run(problem.solve, budget=64, q=16)

X = problem.inputs(problem.sample(200, seed=1))
Y = problem.solve(X)
mean, std = campaign.model.predict(X)
error = ((mean - Y).norm(dim=1) / Y.norm(dim=1)).mean()
print(f"error {error:.1%}; within 2σ: {((mean - Y).abs() < 2 * std).double().mean():.1%}")
