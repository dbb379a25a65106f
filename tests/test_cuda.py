"""Tests that need a CUDA device, and are skipped without one."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from botorch.acquisition import qLogExpectedImprovement
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from toy import (
    BOUNDS,
    DOMAIN,
    MODEL_CONFIGS,
    PROBABILISTIC_MODEL_NAMES,
    SHORT_TRAINING,
    STRUCTURED_SIMULATORS,
    build_model,
    compute_forcing,
    sample_inputs,
    simulate_fields,
)

import botorch_opuq as opuq
from botorch_opuq.benchmarks.cli import main
from botorch_opuq.problems.wave import Wave
from botorch_opuq.training.cuda_graphs import allow_cuda_graphs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


class HostTransferMonitor(TorchDispatchMode):
    """Records the size of the largest CUDA argument of any operation with a CPU result."""

    max_element_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_cpu:
            sizes = [arg.numel() for arg in args if isinstance(arg, torch.Tensor) and arg.is_cuda]
            self.max_element_count = max([self.max_element_count, *sizes])
        return result


@pytest.mark.parametrize("model_name", MODEL_CONFIGS)
def test_cpu_and_cuda_predictions_match(model_name):
    X = sample_inputs(21).cuda()
    test_X = sample_inputs(5, seed=1)
    model = build_model(model_name, X, simulate_fields(X)).fit()
    cuda_prediction = model.predict(test_X.cuda())
    assert cuda_prediction.mean.is_cuda
    assert cuda_prediction.std.is_cuda
    cpu_prediction = copy.deepcopy(model).cpu().predict(test_X)
    assert_close(cpu_prediction, cuda_prediction, check_device=False, rtol=0.02, atol=1e-5)


@pytest.mark.parametrize("simulator_name", STRUCTURED_SIMULATORS)
def test_structured_outputs_stay_on_device_and_match_cpu(simulator_name, tmp_path):
    simulate, channel = STRUCTURED_SIMULATORS[simulator_name]
    X = sample_inputs(21).cuda()
    test_X = sample_inputs(5, seed=1).cuda()
    points = torch.tensor([0.1, 0.4]).double()
    model = opuq.NLLDeepONet(X, simulate(X)).fit()
    model.save(tmp_path / "model")
    loaded = opuq.load(tmp_path / "model", device="cuda")
    assert_close(loaded.predict(test_X, at=points.cuda()), model.predict(test_X, at=points))
    conditioned = model.condition_on_observations(test_X[:2], simulate(test_X[:2]))
    quantity_model = conditioned.quantity(opuq.Integral(channel=channel))
    candidates = test_X[2:].clone().requires_grad_()
    draws = quantity_model.draw_functions(3)(candidates)
    assert draws.is_cuda
    assert torch.autograd.grad(draws.sum(), candidates)[0].isfinite().all()
    cuda_mean = conditioned.predict_mean(test_X)
    cpu_mean = conditioned.cpu().predict_mean(test_X.cpu())
    assert_close(cpu_mean, cuda_mean, check_device=False, rtol=0.02, atol=1e-5)
    assert model.device.type == "cuda"


@pytest.mark.parametrize("model_name", PROBABILISTIC_MODEL_NAMES)
def test_pool_selection_and_gradients_stay_on_device(model_name):
    X = sample_inputs(21).cuda()
    pool = sample_inputs(100, seed=1).cuda()
    model = build_model(model_name, X, simulate_fields(X)).fit()
    for rule in ("bait", "greedy", "top-k", "random"):
        indices = opuq.select_pool(model, pool, 3, rule=rule)
        assert indices.is_cuda
        assert len(indices.unique()) == 3
    candidates = pool[None, :2].clone().requires_grad_()
    qLogExpectedImprovement(model.quantity(opuq.Maximum()), 0.5)(candidates).backward()
    assert candidates.grad.isfinite().all()


@pytest.mark.parametrize("model_class", [opuq.NLLDeepONet, opuq.NLLFNO])
def test_fields_are_not_copied_to_host(model_class):
    problem = Wave((17, 21), 5, cells=4)
    X = problem.inputs(problem.sample(100, 0)).cuda()
    Y = problem.solve(X[:20])
    training = SHORT_TRAINING if model_class is opuq.NLLFNO else None
    with HostTransferMonitor() as monitor, allow_cuda_graphs(False):
        model = model_class(
            X[:20], Y, domain=problem.domain, input_domain=problem.input_domain, training=training
        )
        model.fit().predict(X)
        opuq.select_pool(model, X, 5)
    assert monitor.max_element_count <= len(X)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"network": opuq.FNO(), "input_map": compute_forcing, "training": SHORT_TRAINING},
        {"network": opuq.DeepONet(), "training": opuq.Adam(40, precondition=True)},
        {
            "network": opuq.DeepONet(),
            "training": SHORT_TRAINING,
            "uncertainty": opuq.NLL(likelihood="laplace"),
        },
    ],
)
def test_cuda_graph_training_matches_eager_training(options):
    X = sample_inputs(21).cuda()
    config = opuq.ModelConfig(domain=DOMAIN, **options)
    model = opuq.OperatorModel.from_config(config, X, simulate_fields(X))
    with allow_cuda_graphs(False):
        eager_mean = model.fit().predict_mean(X * 0.99)
    assert_close(model.fit().predict_mean(X * 0.99), eager_mean, rtol=0, atol=1e-4)


def test_campaign_runs_with_cuda_simulator_threads(tmp_path):
    def simulate_with_cuda_calls(x):
        # Synchronisation and random numbers in another thread conflict with graph capture.
        torch.cuda.synchronize()
        return simulate_fields(x) + 0 * torch.rand_like(x[0])

    optimal_x = sample_inputs(1, seed=3)[0].cuda()
    goal = opuq.Minimize(opuq.Misfit(simulate_fields(optimal_x)), BOUNDS.cuda())
    with ThreadPoolExecutor(2) as executor:
        opuq.Campaign(goal, directory=tmp_path).run(simulate_with_cuda_calls, 12, executor=executor)
    campaign = opuq.Campaign(goal, directory=tmp_path).run(simulate_fields, 16)
    assert not campaign.failures
    assert_close(campaign.best.x, optimal_x, rtol=0, atol=0.01)


@pytest.mark.filterwarnings("ignore::Warning:(ax|pandas|botorch\\.).*")
@pytest.mark.parametrize(
    "command",
    [
        "gpu-check",
        "two-peak --strategy ucb --rounds 2",
        "two-peak --preset paper --form function --strategy ucb --rounds 1 --steps 0.01",
        "calibration --runs 30",
        "ablation --off nothing",
        "advection --scale smoke --model deeponet fno fno-ensemble fno-dropout --rule bait",
        "wave --scale smoke --model deeponet fno conv-deeponet --rule bait",
        "darcy --scale smoke --rule greedy",
        "environmental --steps 2",
        "brusselator --steps 2",
        "source-design --steps 1",
        "elliptic --problem poisson-disk --size 12 --test 10 --functions 64 --data grid points",
        "elliptic --problem poisson-disk --size 12 --test 10 --functions 64 --data points "
        "--preset paper --epochs 2",
        "size-scaling --length 0.2 --first 100 --epochs 1",
        "real-time --size 12",
        "speed --case tiny",
    ],
)
def test_benchmark_commands_run_on_cuda(command, tmp_path):
    main([*command.split(), "--device", "cuda", "--out", str(tmp_path)])
    assert torch.cuda.get_device_name() in (tmp_path / "results.json").read_text()
