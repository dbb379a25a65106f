"""NLL-DeepONet against hand-tuned scalar GPs on two-peak, with UCB on the 147-query schedule.

python examples/compare/two_peak_gp.py two-peak --trials 20
"""

import warnings
from functools import partial

from peers import fit_gp

import botorch_opuq as opuq
from botorch_opuq.benchmarks import cli
from botorch_opuq.benchmarks.two_peak.command import summarize_trials
from botorch_opuq.benchmarks.two_peak.trial import Method, build_domain, build_preset, run_trial


def fit_scalar_gp(X, Y, noise):
    return fit_gp(X, opuq.Integral().evaluate(Y, build_domain())[:, None], noise)


def get_model(model):
    return model


def run_ucb_trial(method, options, seed):
    return run_trial(method, "ucb", seed, options.rounds, options.device)[0]


def add_arguments(parser, name):
    parser.add_argument(
        "--noise", type=float, nargs="+", default=[1e-10], help="fraction of var(Y)"
    )
    parser.add_argument("--rounds", type=int, default=20)


def run_benchmark(study, options):
    warnings.simplefilter("ignore")  # The GPs warn of jitter at every step.
    methods = {"NLL-DeepONet": build_preset("default", "parameters")}
    for noise in options.noise:
        methods[f"GP, noise {noise:g}"] = Method(partial(fit_scalar_gp, noise=noise), get_model)
    results = {
        name: study.run_trials(partial(run_ucb_trial, method, options), name)
        for name, method in methods.items()
    }
    study.write_report(
        [{"method": name, **summarize_trials(trials)} for name, trials in results.items()], results
    )


if __name__ == "__main__":
    cli.run_commands(
        {"two-peak": cli.Command(__doc__, add_arguments, run_benchmark)}, "results/compare"
    )
