import pytest
import torch

from botorch_opuq.optim.search_region import SearchRegion, is_backoff_over


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ("", False),
        ("SSSS", False),
        ("SSFFFF", False),
        ("SSFFFFS", False),
        ("SSFFFFSS", True),
        ("FSSFSSS", False),
        ("FSSFSSSS", True),
    ],
)
def test_backoff_doubles_with_each_burst_of_failures(history, expected):
    assert is_backoff_over([outcome == "F" for outcome in history]) is expected


def test_only_one_pending_run_probes_the_failing_region():
    X = torch.linspace(0, 1, 20, dtype=torch.float64)[:, None]
    history = [True] * 6 + [False] * 14
    region = SearchRegion([[0.0], [1.0]], X[6:], X[:6], failure_history=history)
    failing_x = X[2] + 0.01
    assert not region.is_selectable(failing_x)
    region.update_probing(X[-1:] - 0.01)
    assert region.is_selectable(failing_x)
    region.update_probing(X[:1] + 0.01)
    assert not region.is_selectable(failing_x)
