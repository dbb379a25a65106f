import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    max_examples=12,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seed_global_rng():
    torch.manual_seed(0)
