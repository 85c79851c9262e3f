"""The expert layer in every form, against plain PyTorch."""

from collections.abc import Callable
from functools import partial

import pytest
import torch
from torch import Tensor
from torch.nn import functional

import fusewire
from common import ERRORS, assert_near, assert_same_step, experts_inputs, normal, plain_experts, step, swiglu
from fusewire import Activation, Clamp


def with_biases(
    x: Tensor, ids: Tensor, gates: Tensor, up: Tensor, down: Tensor, *biases: Tensor, **options: object
) -> Tensor:
    return fusewire.experts(x, ids, gates, up, down, up_bias=biases[0], down_bias=biases[1], **options)


@pytest.mark.parametrize("precision", [None, "fp8", "nvfp4"])
def test_training_and_inference(device: str, precision: str | None) -> None:
    inputs, ours = experts_inputs(device), partial(fusewire.experts, precision=precision)
    assert_same_step(ours, plain_experts, inputs, ERRORS[precision])
    with torch.no_grad():
        assert_near(ours(*inputs), plain_experts(*inputs), ERRORS[precision])


def test_a_batch_whose_product_outweighs_the_weights(device: str) -> None:
    assert_same_step(fusewire.experts, plain_experts, experts_inputs(device, tokens=300))


def gpt_oss(product: Tensor) -> Tensor:
    gate, up = product[..., ::2].clamp(max=1.0), product[..., 1::2].clamp(-1.0, 1.0)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def softsign_gate(product: Tensor) -> Tensor:
    gate, up = product.chunk(2, -1)
    return functional.softsign(gate) * up


@pytest.mark.parametrize(
    "activation, plain, error",
    [
        # Rounding moves a few values across the limit, and so switches their gradients.
        (Activation("silu", "interleaved", Clamp(1.0, alpha=1.702, offset=1.0)), gpt_oss, 0.08),
        (Activation("gelu"), lambda x: functional.gelu(x[..., :128]) * x[..., 128:], ERRORS[None]),
        (softsign_gate, softsign_gate, ERRORS[None]),
    ],
    ids=["clamped", "geglu", "not_fused"],
)
def test_activations_with_biases_and_transposed_views(
    device: str, activation: Activation, plain: Callable[[Tensor], Tensor], error: float
) -> None:
    x, ids, gates, *weights = experts_inputs(device)
    up, down = (weight.detach().mT.contiguous().mT.requires_grad_() for weight in weights)
    inputs = [x, ids, gates, up, down, normal(device, 4, 256), normal(device, 4, 128)]
    assert_same_step(
        partial(with_biases, activation=activation), partial(plain_experts, activation=plain), inputs, error
    )


@pytest.mark.parametrize("activation", [Activation(), swiglu], ids=["fused", "not_fused"])
def test_ids_of_other_ranks_are_left_out(device: str, activation: Activation) -> None:
    inputs = experts_inputs(device)
    inputs[1][::3, 0], inputs[1][::2, 1] = 4, -1
    assert_same_step(partial(fusewire.experts, activation=activation), plain_experts, inputs)


@pytest.mark.parametrize("trained", [0, 2, 3, 4], ids=["x", "gates", "up", "down"])
def test_one_gradient_alone(device: str, trained: int) -> None:
    inputs = [tensor if index == trained else tensor.detach() for index, tensor in enumerate(experts_inputs(device))]
    assert_same_step(fusewire.experts, plain_experts, inputs)


@pytest.mark.parametrize("activation", [Activation(), swiglu], ids=["fused", "not_fused"])
def test_an_sm_budget(device: str, activation: Activation) -> None:
    inputs, ours = experts_inputs(device), partial(fusewire.experts, activation=activation, sm_budget=2)
    assert_same_step(ours, plain_experts, inputs)
    with torch.no_grad():
        assert_near(ours(*inputs), plain_experts(*inputs))


def test_views_int32_ids_and_an_expanded_gradient(device: str) -> None:
    def summed(experts: Callable[..., Tensor], x: Tensor, ids: Tensor, gates: Tensor, *weights: Tensor) -> Tensor:
        return experts(x[::2], ids.int()[::2], gates.T.contiguous().T[::2], *weights).sum(0)

    assert_same_step(partial(summed, fusewire.experts), partial(summed, plain_experts), experts_inputs(device))


@pytest.mark.parametrize("activation", [Activation(), swiglu], ids=["fused", "not_fused"])
def test_leading_dimensions(device: str, activation: Activation) -> None:
    ours = partial(fusewire.experts, activation=activation)
    x, ids, gates, *weights = experts_inputs(device, tokens=36)
    y = ours(*(tensor.unflatten(0, (4, 9)) for tensor in (x, ids, gates)), *weights)
    assert torch.equal(y.flatten(0, 1), ours(x, ids, gates, *weights))


@pytest.mark.parametrize("activation", [Activation(), swiglu], ids=["fused", "not_fused"])
def test_an_empty_batch(device: str, activation: Activation) -> None:
    inputs, ours = experts_inputs(device, tokens=0), partial(fusewire.experts, activation=activation)
    y, *gradients = step(ours, inputs)
    assert y.shape == (0, 128) and not any(gradient.any() for gradient in gradients)
    with torch.no_grad():
        assert ours(*inputs).shape == (0, 128)
