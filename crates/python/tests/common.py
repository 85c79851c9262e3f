"""Data, plain PyTorch versions of the products, and the comparison of an output with all its gradients."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

# The error of a whole tensor, relative to its norm.
BF16_ERROR = 0.012
FP8_ERROR = 0.09
NVFP4_ERROR = 0.35
ERRORS = {None: BF16_ERROR, "fp8": FP8_ERROR, "nvfp4": NVFP4_ERROR}


def normal(device: str, *shape: int, std: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return (std * torch.randn(shape)).to(device, dtype).requires_grad_()


def offsets_of(device: str, *sizes: int) -> Tensor:
    return torch.tensor([0, *sizes], device=device).cumsum(0).int()


def choices(device: str, tokens: int, top_k: int, count: int) -> tuple[Tensor, Tensor]:
    gates, ids = torch.rand(tokens, count).topk(top_k)
    return ids.to(device), gates.to(device, torch.bfloat16).requires_grad_()


def assert_near(got: Tensor, wanted: Tensor, error: float = BF16_ERROR, name: object = "") -> None:
    assert got.shape == wanted.shape, name
    got, wanted = got.detach().double(), wanted.detach().double()
    assert (got - wanted).norm() <= error * wanted.norm(), f"{name} is off by {(got - wanted).norm() / wanted.norm()}"


def step(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The output and the gradient of every input that asks for one, under the same `dy` each time."""
    y = function(*inputs)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(y)
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    return [y, *torch.autograd.grad(y, leaves, dy, materialize_grads=True)]


def assert_same_step(
    ours: Callable[..., Tensor], plain: Callable[..., Tensor], inputs: Sequence[Tensor], error: float = BF16_ERROR
) -> None:
    """`plain` is given the inputs in FP64."""
    wide = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs]
    for index, (got, wanted) in enumerate(zip(step(ours, inputs), step(plain, wide), strict=True)):
        assert_near(got, wanted, error, f"result {index}")


def plain_linear(x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None = None) -> Tensor:
    y = x.new_zeros(len(x), weight.shape[1])
    for group, (start, end) in enumerate(pairwise(offsets.tolist())):
        y[start:end] = x[start:end] @ weight[group].T + (0 if bias is None else bias[group])
    return y


def swiglu(product: Tensor) -> Tensor:
    gate, up = product.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def plain_experts(
    x: Tensor,
    ids: Tensor,
    gates: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Callable[[Tensor], Tensor] = swiglu,
) -> Tensor:
    """Every expert on every token."""
    product = x @ up.mT + (0 if up_bias is None else up_bias[:, None])
    outputs = activation(product) @ down.mT + (0 if down_bias is None else down_bias[:, None])
    is_chosen = ids == torch.arange(len(up), device=x.device)[:, None, None]
    return ((is_chosen * gates).sum(-1, keepdim=True) * outputs).sum(0)


def experts_inputs(device: str, tokens: int = 37, count: int = 4, hidden: int = 128, inner: int = 128) -> list[Tensor]:
    """`x`, `ids`, `gates`, `up` and `down`."""
    up = normal(device, count, 2 * inner, hidden, std=hidden**-0.5)
    down = normal(device, count, hidden, inner, std=inner**-0.5)
    return [normal(device, tokens, hidden), *choices(device, tokens, 2, count), up, down]
