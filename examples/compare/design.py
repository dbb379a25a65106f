"""The default model against BoTorch's GPs and SciPy's least squares, on the same seeds.

python examples/compare/design.py environmental --trials 10
"""

import contextlib
import warnings
from functools import partial

import gpytorch
import torch
from botorch.acquisition import GenericMCObjective, LogExpectedImprovement
from botorch.acquisition.logei import qLogExpectedImprovement
from botorch.acquisition.monte_carlo import qSimpleRegret
from botorch.models.higher_order_gp import FlattenedStandardize, HigherOrderGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from botorch.optim.fit import fit_gpytorch_mll_torch
from botorch.sampling import IIDNormalSampler, SobolQMCNormalSampler
from linear_operator.settings import _fast_solves
from peers import fit_gp
from scipy.optimize import least_squares

import botorch_opuq as opuq
from botorch_opuq.benchmarks import cli
from botorch_opuq.benchmarks.arguments import add_choices
from botorch_opuq.benchmarks.design import command
from botorch_opuq.benchmarks.design.trial import Trial, compute_log10, run_campaign, run_trial
from botorch_opuq.fields.layout import Layout
from botorch_opuq.search_space.space import as_search_space


def maximize_acquisition(acquisition, task, restarts=8, samples=256):
    options = {"batch_limit": restarts, "init_batch_limit": 32}
    return optimize_acqf(acquisition, task.bounds, 1, restarts, samples, options=options)[0]


def build_objective(task, Y, axes=1):
    """Minus the task's quantity, on samples whose last `axes` hold the field."""
    value = task.quantity.bind(Layout(tuple(Y.shape[1:]), task.domain))
    return GenericMCObjective(lambda samples, X=None: -value(samples.flatten(-axes)))


def run_scalar_gp(task, seed):
    def fit_model(X, Y):
        return fit_gp(X, -task.quantity.evaluate(Y, task.domain)[:, None], None, task.bounds)

    def select_candidates(model, round):
        best = -task.quantity.evaluate(round.Y, task.domain).min()
        return maximize_acquisition(LogExpectedImprovement(model, best), task)

    return run_campaign(task, seed, model=fit_model, acquisition=select_candidates)[0]


def run_gp_per_output(task, seed):
    """With noise fixed at 1e-10 of the variance, or inferred if the task has any."""

    def fit_model(X, Y):
        return fit_gp(X, Y.flatten(1), None if task.noise else 1e-10, task.bounds)

    def select_candidates(model, round):
        value = build_objective(task, round.Y)
        sampler = SobolQMCNormalSampler(torch.Size([64]))
        fields = model.posterior(round.X).mean.detach() if task.noise else round.Y.flatten(1)
        return maximize_acquisition(
            qLogExpectedImprovement(model, value(fields).max(), sampler, value), task
        )

    trial, campaign = run_campaign(task, seed, model=fit_model, acquisition=select_candidates)
    if task.noise:
        expected = qSimpleRegret(campaign.model, objective=build_objective(task, campaign.Y))
        trial.recommended = compute_log10(
            task.evaluate_quantity(maximize_acquisition(expected, task)[0])
        )
    return trial


def run_higher_order_gp(task, seed):
    def fit_model(X, Y):
        model = HigherOrderGP(
            X,
            Y,
            outcome_transform=FlattenedStandardize(Y.shape[1:]),
            input_transform=Normalize(X.shape[1], bounds=task.bounds),
            latent_init="gp",
        )
        likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
        with _fast_solves(True):
            fit_gpytorch_mll_torch(
                likelihood, step_limit=100, optimizer=partial(torch.optim.Adam, lr=0.05)
            )
        return model.eval()

    def select_candidates(model, round):
        value = build_objective(task, round.Y, round.Y.ndim - 1)
        sampler = IIDNormalSampler(torch.Size([32]))
        acq_function = qLogExpectedImprovement(model, value(round.Y).max(), sampler, value)
        return maximize_acquisition(acq_function, task, restarts=2, samples=64)

    with gpytorch.settings.fast_computations(covar_root_decomposition=False):
        return run_campaign(task, seed, model=fit_model, acquisition=select_candidates)[0]


def run_scipy_least_squares(task, seed):
    """From the first point of the same design. Each finite difference counts as a run."""
    trial = Trial()
    target = task.quantity.target

    def compute_residuals(x):
        if len(trial.values) == task.budget:
            raise TimeoutError
        difference = (task.simulate(task.bounds.new_tensor(x)) - target).flatten()
        trial.record_value(float(difference.square().sum()))
        return difference.cpu().numpy()

    start = as_search_space(task.bounds).sample(1, seed)[0].cpu()
    (lower, upper) = task.bounds.cpu().numpy()
    with contextlib.suppress(TimeoutError):
        least_squares(
            compute_residuals,
            start,
            bounds=(lower, upper),
            x_scale=upper - lower,
            xtol=1e-15,
            ftol=None,
            gtol=None,
        )
    trial.values += trial.values[-1:] * (task.budget - len(trial.values))
    return trial


PEERS = {
    "scalar-gp": run_scalar_gp,
    "gp-per-output": run_gp_per_output,
    "higher-order-gp": run_higher_order_gp,
    "least-squares": run_scipy_least_squares,
}


def run_peer_trial(peer, task_factory, seed):
    warnings.simplefilter("ignore")  # The GPs warn of jitter at every step.
    return PEERS[peer](task_factory(seed), seed)


def add_arguments(parser, name):
    command.add_arguments(parser, name)
    add_choices(parser, "--peers", PEERS, PEERS if name == "environmental" else ["scalar-gp"])


def run_benchmark(study, options):
    task_factory = partial(command.build_task, options)
    functions = {model: partial(run_trial, task_factory, model) for model in options.model}
    for peer in options.peers:
        exact_misfit = (
            isinstance(task_factory(0).quantity, opuq.Misfit) and not task_factory(0).noise
        )
        if peer != "least-squares" or exact_misfit:
            functions[peer] = partial(run_peer_trial, peer, task_factory)
    command.report_trials(
        study, {name: study.run_trials(function, name) for name, function in functions.items()}
    )


if __name__ == "__main__":
    cli.run_commands(
        dict.fromkeys(command.TASKS, cli.Command(__doc__, add_arguments, run_benchmark)),
        "results/compare",
    )
