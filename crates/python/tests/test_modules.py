"""`fusewire.nn`, and when it casts its weights."""

from collections.abc import Callable

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusewire
from common import ERRORS, assert_near, experts_inputs, normal, offsets_of, plain_experts, plain_linear


@pytest.mark.parametrize("precision", [None, "fp8", "nvfp4"])
def test_both_modules_compute_from_their_parameters_and_learn(device: str, precision: str | None) -> None:
    (x, ids, gates, *_), offsets = experts_inputs(device), offsets_of(device, 30, 7)
    linear = fusewire.nn.GroupedLinear(2, 128, 128, bias=True, precision=precision, device=device)
    experts = fusewire.nn.Experts(4, 128, 128, precision=precision, device=device)
    assert_near(linear(x, offsets), plain_linear(x, linear.weight, offsets, linear.bias), ERRORS[precision])
    wanted = plain_experts(x, ids, gates, experts.gate_up_proj, experts.down_proj)
    assert_near(experts(x, ids, gates), wanted, ERRORS[precision])

    optimizer, losses = torch.optim.Adam([*linear.parameters(), *experts.parameters()], lr=3e-3), []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.mse_loss(experts(linear(x, offsets), ids, gates).float(), x.detach().float()))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.7 * losses[0]


def test_experts_with_no_gate_have_transformers_names() -> None:
    experts = fusewire.nn.Experts(2, 8, 24, activation=fusewire.Activation("relu2", "none"), bias=True, device="meta")
    shapes = {name: list(parameter.shape) for name, parameter in experts.named_parameters()}
    assert shapes == {"up_proj": [2, 24, 8], "up_proj_bias": [2, 24], "down_proj": [2, 8, 24], "down_proj_bias": [2, 8]}


@pytest.fixture
def weight_casts(monkeypatch: pytest.MonkeyPatch) -> list[object]:
    """Grows with every cast of a stack to FP8."""
    casts, cast = [], fusewire._native.cast_fp8

    def counting(x: torch.Tensor, *rest: object) -> None:
        casts.extend([x.shape] * (x.dim() == 3))
        cast(x, *rest)

    monkeypatch.setattr(fusewire._native, "cast_fp8", counting)
    return casts


def fused_step(linear: fusewire.nn.GroupedLinear) -> None:
    torch.optim.AdamW(linear.parameters(), lr=0.1, fused=True).step()


@pytest.mark.parametrize(
    "change",
    [
        fused_step,
        lambda linear: torch.nn.init.normal_(linear.weight),
        lambda linear: linear.load_state_dict({"weight": -linear.weight}),
        lambda linear: setattr(linear.weight, "data", -linear.weight.data),
    ],
    ids=["fused_step", "in_place", "load", "new_data"],
)
def test_weights_are_cast_again_only_after_a_change(
    device: str, weight_casts: list[object], change: Callable[[torch.nn.Module], object]
) -> None:
    x, offsets = normal(device, 20, 128), offsets_of(device, 9, 11)
    linear = fusewire.nn.GroupedLinear(2, 128, 128, precision="fp8", device=device)
    for _ in range(2):
        checkpoint(linear, x, offsets, use_reentrant=False).sum().backward()
    assert len(weight_casts) == 1
    change(linear)
    assert_near(linear(x, offsets), plain_linear(x, linear.weight, offsets), ERRORS["fp8"])
    assert len(weight_casts) == 2
