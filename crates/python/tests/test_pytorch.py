"""The operations among PyTorch's other features."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import fusewire
from common import assert_near, experts_inputs, normal, offsets_of, step, swiglu

ops = torch.ops.fusewire
LAYERS = {
    "bf16": fusewire.experts,
    "fp8": partial(fusewire.experts, precision="fp8"),
    "not_fused": partial(fusewire.experts, activation=swiglu),
}
each_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


def assert_identical(got: list[Tensor], wanted: list[Tensor]) -> None:
    assert [torch.equal(*pair) for pair in zip(got, wanted, strict=True)] == [True] * len(wanted)


def samples(device: str) -> Iterator[tuple[str, tuple[object, ...]]]:
    x, ids, gates, up, down = experts_inputs(device)
    offsets, form = offsets_of(device, 20, 0, 7, 9), (*[None] * 6, "silu", "halves", None, False, None, None)
    routing = fusewire.sort_choices(ids, gates.detach(), 4)
    yield "pad_groups", (x, offsets, 8, None)
    yield "unpad_groups", (x, offsets_of(device, 3, 9), 4, 12)
    yield "transpose", (x,)
    yield "quantize", (x.detach(), "nvfp4", torch.uint8, True, True, None, False, None, False, None)
    codes = fusewire.quantize(x, "nvfp4")
    yield (
        "dequantize",
        (*codes._replace(rowwise=[part.view(torch.uint8) for part in codes.rowwise[:2]] + codes.rowwise[2:]), x.dtype),
    )
    yield "fwht", (x, 64, 0.5, None, False)
    yield "rht", (x, True, 5, None)
    yield "grouped_linear", (x, down, normal(device, 4, 128), offsets, None, None, False, None, None)
    yield "route", (x, None, "softmax", 4, True, 1.0, None)
    yield "sort_choices", (ids, gates, 4)
    yield "dispatch", (x, *routing)
    yield "combine", (normal(device, 74, 16), True, routing.row_gates.clone().requires_grad_(), *routing[1:])
    yield "experts_forward", (x, ids, gates, up, down, *form, False)
    yield "experts_inference", (*(tensor.detach() for tensor in (x, ids, gates, up, down)), *form)


@pytest.mark.parametrize("name", [name for name, _ in samples("cpu")])
def test_opcheck(device: str, name: str) -> None:
    torch.library.opcheck(getattr(ops, name).default, dict(samples(device))[name])


@each_layer
def test_compile_with_one_graph_for_every_batch(device: str, layer: Callable[..., Tensor]) -> None:
    torch.compiler.reset()
    # On the CPU, Inductor would only add the time of a C++ compiler.
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for tokens, stance in [(37, "default"), (20, "default"), (51, "fail_on_recompile")]:
        inputs = experts_inputs(device, tokens)
        with torch.compiler.set_stance(stance):
            results = step(compiled, inputs)
        for got, wanted in zip(results, step(layer, inputs), strict=True):
            assert_near(got, wanted)
    with torch.no_grad():
        # Not the training pass's output: in FP8, decode leaves the tokens in BF16.
        assert_near(compiled(*inputs), layer(*inputs))


@each_layer
def test_autocast_with_f32_weights(device: str, layer: Callable[..., Tensor]) -> None:
    narrow = experts_inputs(device)
    wide = [tensor.detach().float().requires_grad_() if tensor.requires_grad else tensor for tensor in narrow]
    y, *gradients = step(torch.autocast(device, torch.bfloat16)(layer), wide)
    assert y.dtype == torch.bfloat16 and all(gradient.dtype == torch.float32 for gradient in gradients)
    for got, wanted in zip([y, *gradients], step(layer, narrow), strict=True):
        assert_near(got, wanted)


@each_layer
def test_activation_checkpointing(device: str, layer: Callable[..., Tensor]) -> None:
    inputs = experts_inputs(device)
    assert_identical(step(partial(checkpoint, layer, use_reentrant=False), inputs), step(layer, inputs))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", [lambda f, inputs: make_fx(f)(*inputs), torch.jit.trace], ids=["make_fx", "jit"])
@torch.no_grad()
def test_tracers_see_inference(device: str, trace: Callable[..., Callable[..., Tensor]]) -> None:
    traced, inputs = trace(lambda *inputs: fusewire.experts(*inputs), experts_inputs(device)), experts_inputs(device)
    assert torch.equal(traced(*inputs), fusewire.experts(*inputs))


def test_vmap_passes_gradients(device: str) -> None:
    x, *others = experts_inputs(device)
    others = [tensor.detach() for tensor in others]
    mapped = step(lambda x: torch.vmap(lambda one: fusewire.experts(one, *others))(x[None])[0], [x])
    assert_identical(mapped, step(lambda x: fusewire.experts(x, *others), [x]))


@each_layer
def test_a_second_backward_pass(device: str, layer: Callable[..., Tensor]) -> None:
    inputs = experts_inputs(device)
    y, leaves = layer(*inputs), [tensor for tensor in inputs if tensor.requires_grad]
    assert_identical(*(list(torch.autograd.grad(y, leaves, y.detach(), retain_graph=True)) for _ in range(2)))


@pytest.mark.gpu
@each_layer
def test_a_cuda_graph_follows_its_inputs_and_weights(layer: Callable[..., Tensor]) -> None:
    def both() -> list[Tensor]:
        y, leaves = layer(*inputs), [tensor for tensor in inputs if tensor.requires_grad]
        with torch.no_grad():
            served = layer(*inputs)
        return [y.detach(), served, *torch.autograd.grad(y, leaves, y.detach())]

    inputs, graph = experts_inputs("cuda"), torch.cuda.CUDAGraph()
    inputs[3:] = map(torch.nn.Parameter, inputs[3:])
    both()
    with torch.cuda.graph(graph):
        results = both()
    with torch.no_grad():
        for tensor, other in zip(inputs, experts_inputs("cuda"), strict=True):
            tensor.copy_(other)
    graph.replay()
    assert_identical(results, both())


@pytest.mark.gpu
@each_layer
def test_a_side_stream_is_followed_and_never_waited_for(layer: Callable[..., Tensor]) -> None:
    (x, *others), side = experts_inputs("cuda"), torch.cuda.Stream()

    def late_step() -> list[Tensor]:
        late = torch.zeros_like(x)
        torch.cuda._sleep(1 << 29)
        y = layer(late.copy_(x), *others)
        return [y.detach(), *torch.autograd.grad(y, late, y.detach())]

    wanted = late_step()
    with torch.cuda.stream(side):
        side.wait_stream(torch.cuda.default_stream())
        late_step()
        torch.cuda.synchronize()
        results = late_step()
    assert not side.query()
    torch.cuda.synchronize()
    assert_identical(results, wanted)


FIRST_CALL = """
import sys, threading, time

sys.modules["transformers"] = None
import fusewire, torch


def compilers():
    return {line.split()[-1] for line in open("/proc/self/maps") if "libnvrtc.so" in line}


x, pytorchs, ticks = torch.ones(4, 4096, device="cuda"), compilers(), 0
fusewire.fwht(x.cpu())
call = threading.Thread(target=fusewire.fwht, args=[x])
call.start()
while call.is_alive():
    time.sleep(0.001)
    ticks += 1
assert ticks > 10, ticks
assert fusewire.fwht(x)[0, 0] == 4096 and pytorchs and compilers() == pytorchs, (pytorchs, compilers())
"""


@pytest.mark.gpu
def test_a_first_call_compiles_with_pytorchs_nvrtc_while_other_threads_run(tmp_path: Path) -> None:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("FUSEWIRE_")}
    subprocess.run([sys.executable, "-c", FIRST_CALL], env=environment | {"FUSEWIRE_CACHE_DIR": tmp_path}, check=True)
    assert any(tmp_path.iterdir())
