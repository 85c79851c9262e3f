"""The back end against the eager code of every experts class in transformers."""

import importlib
import inspect
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from torch import Tensor

import fusewire
from common import BF16_ERROR, ERRORS, assert_near, choices, normal, step
from fusewire._transformers.recognition import activation_of

COUNT, HIDDEN, INNER = 4, 64, 128
# Low enough to cut off a good share of the values, so that a clamp which is left out shows. First products are
# multiples of 1/16, which BF16 holds exactly, so no rounding decides on which side of it one falls.
LIMIT = 0.99


def experts_classes() -> Iterator[str]:
    for path in sorted(Path(transformers.models.__file__).parent.glob("*/modeling_*.py")):
        for name in re.findall(
            r"^@use_experts_implementation.*\n(?:@.*\n)*class (\w+)", path.read_text(), re.MULTILINE
        ):
            yield f"{path.parent.name}.{path.stem}.{name}"


CLASSES = {path.rpartition(".")[2]: path for path in experts_classes()}


def small_config(**settings: object) -> transformers.PreTrainedConfig:
    """It has each size under every name that a model knows it by."""
    counts = ["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"]
    inners = ["intermediate_size", "moe_intermediate_size", "expert_ffn_hidden_size", "ffn_hidden_size"]
    functions = ["hidden_act", "hidden_activation", "mlp_hidden_act"]
    defaults = dict.fromkeys(counts, COUNT) | dict.fromkeys(inners, INNER) | dict.fromkeys(functions, "silu")
    defaults |= {"hidden_size": HIDDEN, "moe_latent_size": None, "swiglu_limit": LIMIT, "swiglu_alpha": 1.702}
    return transformers.PreTrainedConfig(**defaults | settings)


def build(name: str, device: str, **settings: object) -> torch.nn.Module:
    module_path = CLASSES[name].rpartition(".")[0]
    kind = getattr(importlib.import_module(f"transformers.models.{module_path}"), name)
    others = {"intermediate_size": INNER, "swiglu_limit": LIMIT}
    parameters = inspect.signature(kind.__init__).parameters
    module = kind(small_config(**settings), **{key: value for key, value in others.items() if key in parameters})
    if hasattr(module, "limit"):
        module.limit = LIMIT
    for key, parameter in module.named_parameters():
        torch.nn.init.normal_(parameter, std=HIDDEN**-0.5)
        if "up_proj" in key:
            parameter.data.mul_(16).round_().div_(16)
    return module.to(device, torch.bfloat16)


def results(module: torch.nn.Module, implementation: str, inputs: list[Tensor]) -> list[Tensor]:
    module.config._experts_implementation = implementation
    return step(lambda *tensors: module(*tensors[:3]), [*inputs, *module.parameters()])


def assert_agrees_with_eager(module: torch.nn.Module, device: str, implementation: str = "fusewire") -> None:
    """The CPU's reference takes F32, which leaves no room for a difference to hide."""
    x, (ids, gates) = normal(device, 50, HIDDEN), choices(device, 50, 2, COUNT)
    x.data.round_()
    error = {"fusewire_fp8": 2 * ERRORS["fp8"]}.get(implementation, 3 * BF16_ERROR)
    if device == "cpu" and implementation == "fusewire":
        module, x, gates, error = module.float(), x.float(), gates.float(), 1e-5
    wanted = results(module, "eager", [x, ids, gates])
    for index, pair in enumerate(zip(results(module, implementation, [x, ids, gates]), wanted, strict=True)):
        assert pair[0].dtype == pair[1].dtype
        assert_near(*pair, error, f"result {index}")
    with torch.no_grad():
        assert_near(module(x[:3], ids[:3], gates[:3]), wanted[0][:3], error, "inference")


def test_the_search_finds_the_classes() -> None:
    assert len(CLASSES) >= 55


@pytest.mark.parametrize("name", CLASSES)
def test_every_class_is_fused_and_agrees_with_its_eager_code(device: str, name: str) -> None:
    module = build(name, device)
    assert isinstance(activation_of(module), fusewire.Activation)
    assert_agrees_with_eager(module, device)


@pytest.mark.parametrize(
    "theirs, ours",
    [("gelu", "gelu"), ("gelu_pytorch_tanh", "gelu_tanh"), ("quick_gelu", "quick_gelu"), ("relu2", "relu2")]
    + [("gelu_10", None), ("relu6", None), ("mish", None), ("prelu", None)],
)
@pytest.mark.parametrize("name", ["MixtralExperts", "NemotronHExperts"])
def test_other_activations(device: str, name: str, theirs: str, ours: str | None) -> None:
    module = build(name, device, hidden_act=theirs, mlp_hidden_act=theirs)
    assert getattr(activation_of(module), "function", None) == ours
    assert_agrees_with_eager(module, device)


def test_a_clamp_is_never_left_out() -> None:
    module = build("DeepseekV4Experts", "cpu")
    assert activation_of(module).clamp == fusewire.Clamp(LIMIT, 1, 0)
    module.limit = 5000
    assert activation_of(module).clamp == fusewire.Clamp(5000, 1, 0)

    class WithAConstant(type(module)):
        def _apply_gate(self, gate_up: Tensor) -> Tensor:
            gate, up = gate_up.chunk(2, -1)
            return self.act_fn(gate) * up.clamp(min=-60000)

    class WithAnotherName(type(module)):
        def _apply_gate(self, gate_up: Tensor) -> Tensor:
            gate, up = gate_up.clamp(max=getattr(self, "clip", torch.inf)).chunk(2, -1)
            return self.act_fn(gate) * up

    module.clip = LIMIT
    for module.__class__ in (WithAConstant, WithAnotherName):
        assert activation_of(module) == module._apply_gate


@pytest.mark.parametrize(
    "change",
    [
        lambda act_fn: act_fn.register_forward_hook(lambda _, __, y: y.clamp(max=0.5)),
        lambda act_fn: setattr(act_fn, "forward", torch.tanh),
        lambda act_fn: setattr(act_fn, "act", torch.relu),
    ],
    ids=["hook", "forward", "attribute"],
)
def test_a_change_to_one_activation_module_is_followed(change: Callable[[torch.nn.Module], object]) -> None:
    module = build("MixtralExperts", "cpu", hidden_act="gelu")
    assert activation_of(module).function == "gelu"
    change(module.act_fn)
    assert_agrees_with_eager(module, "cpu")


@pytest.mark.parametrize("name", ["Qwen3MoeExperts", "GptOssExperts"])
def test_one_setting_trains_in_fp8(device: str, name: str) -> None:
    module, inputs = build(name, device), [normal(device, 9, HIDDEN), *choices(device, 9, 2, COUNT)]
    assert_agrees_with_eager(module, device, "fusewire_fp8")
    assert not torch.equal(results(module, "fusewire_fp8", inputs)[0], results(module, "fusewire", inputs)[0])


def test_compiled_layers_keep_their_own_clamps(device: str) -> None:
    torch.compiler.reset()
    compiled = torch.compile(lambda module, *inputs: module(*inputs), fullgraph=True, backend="aot_eager")
    inputs = [normal(device, 9, HIDDEN), *choices(device, 9, 2, COUNT)]
    for limit in (0.5, 1.0, 2.0):
        module = build("GptOssExperts", device)
        module.limit, module.config._experts_implementation = limit, "fusewire"
        for got, wanted in zip(step(partial(compiled, module), inputs), step(module, inputs), strict=True):
            assert torch.equal(got, wanted)


@pytest.mark.parametrize("function", ["silu", "gelu_pytorch_tanh"])
def test_an_activation_module_is_recognised_in_a_compiled_graph(function: str) -> None:
    module = build("MixtralExperts", "cpu", hidden_act=function)
    module.config._experts_implementation = "fusewire"
    compiled = torch.compile(lambda *inputs: module(*inputs), fullgraph=True, backend="eager")
    inputs = [normal("cpu", 9, HIDDEN), *choices("cpu", 9, 2, COUNT)]
    assert torch.equal(compiled(*inputs), module(*inputs))


def test_a_whole_model_loads_generates_and_trains(device: str, tmp_path: Path) -> None:
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": INNER, "num_experts": COUNT, "num_experts_per_tok": 2}
    config = transformers.Qwen3MoeConfig(vocab_size=99, num_hidden_layers=1, num_attention_heads=4, **sizes)
    config.initializer_range = 0.1
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path / "a model")
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, tmp_path / "a model", device_map=device)
    ours, eager = load(experts_implementation="fusewire"), load(experts_implementation="eager")

    tokens = torch.randint(99, (2, 12), device=device)
    assert ours.generate(tokens, min_new_tokens=3, max_new_tokens=3).shape == (2, 15)
    for model in (ours, eager):
        model(tokens, labels=tokens).loss.backward()
    for (name, got), wanted in zip(ours.named_parameters(), eager.parameters(), strict=True):
        assert_near(got.grad, wanted.grad, 4 * BF16_ERROR, name)
