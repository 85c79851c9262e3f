"""A test that takes `device` runs the references on the CPU, and the kernels where there is a GPU."""

import inspect

import pytest
import torch

from ranks import Ranks

_ranks: dict[str, Ranks] = {}


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    """Runs a test that is marked `ranks` in the processes of all ranks, which are kept until one fails."""
    if not pyfuncitem.get_closest_marker("ranks"):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    device = arguments["device"]
    if device not in _ranks:
        _ranks[device] = Ranks(device)
    try:
        _ranks[device].run(pyfuncitem.obj, **arguments)
    except BaseException:
        _ranks.pop(device).close()
        raise
    return True


def pytest_sessionfinish() -> None:
    for ranks in _ranks.values():
        ranks.close()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture(autouse=True)
def seeded_and_poisoned() -> None:
    """In this mode PyTorch fills every new tensor with NaN or the largest integer, so an unwritten element shows."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
