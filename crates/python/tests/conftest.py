"""A test that takes `device` runs the references on the CPU, and the kernels where there is a GPU."""

import pytest
import torch


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture(autouse=True)
def seeded_and_poisoned() -> None:
    """In this mode PyTorch fills every new tensor with NaN or the largest integer, so an unwritten element shows."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
