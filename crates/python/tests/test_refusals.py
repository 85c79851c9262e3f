"""Bad input raises an exception that names the argument."""

from collections.abc import Callable

import pytest
import torch
from torch import Tensor

import fusewire
from common import experts_inputs, normal, offsets_of

NAMES = ["x", "ids", "gates", "up", "down"]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "name, spoil, kind",
    [
        ("x", lambda x: x[:, :64], ValueError),
        ("x", lambda x: x[1:], ValueError),
        ("x", lambda x: x.half(), TypeError),
        ("x", lambda x: x[None], ValueError),
        ("up", lambda up: up.to(torch.float8_e4m3fn), TypeError),
        ("ids", lambda ids: ids.float(), TypeError),
        ("ids", lambda ids: ids.tolist(), TypeError),
        ("ids", lambda ids: ids.short(), TypeError),
        ("gates", lambda gates: gates[:, :1], ValueError),
        ("gates", lambda gates: gates.double(), TypeError),
        ("up", lambda up: up[0], ValueError),
        ("up", lambda up: up[:, :200], ValueError),
        ("up", lambda up: up.view(2, 512, 128), ValueError),
        ("up", lambda up: [up], TypeError),
        ("down", lambda down: down[:, :64], ValueError),
        ("down", lambda down: down.half(), TypeError),
        ("down", lambda down: down.to("meta"), ValueError),
    ],
)
def test_experts(device: str, training: bool, name: str, spoil: Callable[[Tensor], Tensor], kind: type) -> None:
    inputs = dict(zip(NAMES, experts_inputs(device), strict=True))
    with torch.set_grad_enabled(training), pytest.raises(kind, match=rf"\b{name}\b"):
        fusewire.experts(**inputs | {name: spoil(inputs[name])})


@pytest.mark.parametrize(
    "name, activation",
    [
        ("function", fusewire.Activation("tanh")),
        ("clamp", fusewire.Activation(clamp=fusewire.Clamp(-1, 1, 0))),
        ("clamp", fusewire.Activation("gelu", clamp=fusewire.Clamp(7, 1, 0))),
        ("clamp", fusewire.Activation(clamp=7.0)),
        ("activation", "gelu"),
        ("activation", fusewire.Activation(gate=None)),
    ],
)
def test_activations(device: str, name: str, activation: object) -> None:
    with pytest.raises((ValueError, TypeError), match=f"^{name} "):
        fusewire.experts(*experts_inputs(device), activation=activation)
    with pytest.raises((ValueError, TypeError), match=f"^{name} "):
        fusewire.nn.Experts(2, 8, 8, activation=activation, device=device)


@pytest.mark.parametrize(
    "name, option",
    [
        ("the result of activation", {"activation": torch.relu}),
        ("down_bias", {"down_bias": torch.zeros(2, 2, 128)}),
        ("precision", {"precision": "fp6"}),
        ("sm_budget", {"sm_budget": 0}),
    ],
)
def test_options_of_experts(device: str, name: str, option: dict[str, object]) -> None:
    with pytest.raises((ValueError, TypeError), match=f"^{name} "):
        fusewire.experts(*experts_inputs(device), **option)


@pytest.mark.parametrize(
    "name, call",
    [
        ("multiple", lambda x, offsets: fusewire.pad_groups(x, offsets, 0)),
        ("offsets", lambda x, offsets: fusewire.pad_groups(x, offsets.float(), 4)),
        ("offsets", lambda x, offsets: fusewire.pad_groups(x, offsets[:0], 4)),
        ("x", lambda x, offsets: fusewire.unpad_groups(x, offsets, 16, 100)),
        ("scaling", lambda x, _: fusewire.quantize(x, "int4")),
        ("dtype", lambda x, _: fusewire.quantize(x, "1x128", dtype=torch.float16)),
        ("x", lambda x, _: fusewire.quantize(x[0], "1x128")),
        ("x", lambda x, _: fusewire.quantize(x.long(), "1x128")),
        ("seed", lambda x, offsets: fusewire.quantize(x, "nvfp4", seed=offsets[:1].long())),
        ("x", lambda x, _: fusewire.dequantize(fusewire.quantize(x, "1x128")._replace(shape=(900, 900)))),
        ("offsets", lambda x, _: fusewire.pad_groups(x, [0, 16], 4)),
        ("scale", lambda x, _: fusewire.fwht(x, scale=0)),
        ("length", lambda x, _: fusewire.inverse_rht(x, -1)),
        ("group_limit", lambda x, _: fusewire.route(x, 2, group_limit=(-1, 1))),
        ("size", lambda x, _: fusewire.fwht(x[:, :9])),
        ("signs", lambda x, _: fusewire.fwht(x, signs=x[0, :3])),
        ("signs", lambda x, _: fusewire.rht(x, signs=1 << 16)),
        ("x", lambda x, offsets: fusewire.grouped_linear(x, x.view(2, 16, 16), offsets)),
        ("offsets", lambda x, offsets: fusewire.grouped_linear(x, x.view(4, 4, 32), offsets)),
        ("bias", lambda x, offsets: fusewire.grouped_linear(x, x.view(2, 8, 32), offsets, x[:2])),
    ],
)
def test_the_families(device: str, name: str, call: Callable[[Tensor, Tensor], object]) -> None:
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
        call(normal(device, 16, 32), offsets_of(device, 7, 9))


def test_a_tensor_whose_storage_was_freed(device: str) -> None:
    inputs = experts_inputs(device)
    inputs[3].untyped_storage().resize_(0)
    try:
        with pytest.raises(ValueError, match="^up .* has no storage"):
            fusewire.experts(*inputs)
    finally:
        inputs[3].untyped_storage().resize_(inputs[3].nbytes)


def test_a_second_derivative(device: str) -> None:
    inputs = experts_inputs(device)
    (dx,) = torch.autograd.grad(fusewire.experts(*inputs).sum(), inputs[0], create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        dx.sum().backward()


def test_a_forward_mode_derivative(device: str) -> None:
    x, *others = (tensor.detach() for tensor in experts_inputs(device))
    with pytest.raises(NotImplementedError, match="no forward-mode"):
        torch.func.jvp(lambda x: fusewire.experts(x, *others), (x,), (x,))


def test_autocast_does_not_take_codes_for_weights(device: str) -> None:
    x, ids, gates, *weights = experts_inputs(device)
    with torch.autocast(device), pytest.raises(TypeError, match="^up .* StoredWeights"):
        fusewire.experts(x, ids, gates, *(weight.to(torch.float8_e4m3fn) for weight in weights))


def test_the_cpu_refuses_offsets_and_rows_that_are_out_of_range() -> None:
    x, ids, gates, *_ = experts_inputs("cpu")
    with pytest.raises(ValueError, match="^offsets "):
        fusewire.pad_groups(x, offsets_of("cpu", 30, 30), 4)
    routing = fusewire.sort_choices(ids, gates, 4)
    with pytest.raises(ValueError, match="^choice_rows "):
        fusewire.dispatch(x, routing._replace(choice_rows=routing.choice_rows + 1))


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_a_cpu_tensor_among_cuda_tensors(name: str) -> None:
    inputs = dict(zip(NAMES, experts_inputs("cuda"), strict=True))
    with pytest.raises(ValueError, match=rf"\b{name} is on cpu"):
        fusewire.experts(**inputs | {name: inputs[name].cpu()})
