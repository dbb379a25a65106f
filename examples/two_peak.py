"""Maximise the integral of a simulated curve, first with a campaign and then with stock BoTorch."""

import torch
from botorch.acquisition import UpperConfidenceBound
from botorch.optim import optimize_acqf

import botorch_opuq as opuq
from botorch_opuq.problems.two_peak import BOUNDS, velocity

bounds = torch.tensor(BOUNDS, dtype=torch.float64)
campaign = opuq.Campaign(opuq.Maximize(opuq.Integral(), bounds)).run(velocity, budget=30)
print("best run:", campaign.best)

model = opuq.NLLDeepONet(campaign.X, campaign.Y).fit(seed=0)
acq_function = UpperConfidenceBound(model.quantity(opuq.Integral()), beta=4.0)
x, _ = optimize_acqf(acq_function, bounds, q=1, num_restarts=4, raw_samples=128)
print("UCB would run next:", x[0].tolist())
