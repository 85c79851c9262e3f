"""Quantized weights as checkpoints store them."""

import copy
import json
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, FP8Experts
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import fusewire
from common import (
    BF16_ERROR,
    FP8_ERROR,
    assert_near,
    assert_same_step,
    choices,
    normal,
    offsets_of,
    plain_experts,
    plain_linear,
    swiglu,
)
from fusewire import StoredWeights

COUNT, HIDDEN, INNER = 4, 256, 128
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FORMATS = ["fp8_blocks", "fp8_rows", "fp8_tensors", "mxfp4", "nvfp4"]


def random_weights(device: str, kind: str, rows: int, cols: int) -> tuple[StoredWeights, Tensor]:
    """Codes with random scales, and the values that they stand for."""
    if kind.startswith("fp8"):
        height, length = {"fp8_blocks": (128, 128), "fp8_rows": (1, cols), "fp8_tensors": (rows, cols)}[kind]
        codes = torch.randn(COUNT, rows, cols).to(torch.float8_e4m3fn)
        scales = (0.5 + torch.rand(COUNT, rows // height, cols // length)) * cols**-0.5
        parts, values, factors = [codes, scales], codes.float(), scales.repeat_interleave(height, 1)
    else:
        codes = torch.randint(256, (COUNT, rows, cols // 2), dtype=torch.uint8)
        values = E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(2).long()]
        if kind == "mxfp4":
            scales = torch.randint(120, 123, (COUNT, rows, cols // 32), dtype=torch.uint8)
            parts, factors = [codes, scales], 2.0 ** (scales.float() - 127)
        else:
            scales = (0.5 + torch.rand(COUNT, rows, cols // 16)).to(torch.float8_e4m3fn)
            tensor_scales = (0.5 + torch.rand(COUNT)) / 50
            parts, factors = [codes, scales, tensor_scales], scales.float() * tensor_scales[:, None, None]
    values = values * factors.repeat_interleave(cols // factors.shape[2], 2)
    return StoredWeights(*(part.to(device) for part in parts)), values.to(device, torch.float64)


def error_of(kind: str) -> float:
    """FP8 weights meet FP8 tokens."""
    return FP8_ERROR if kind.startswith("fp8") else BF16_ERROR


@pytest.mark.parametrize("kind", FORMATS)
def test_grouped_linear(device: str, kind: str) -> None:
    (stored, values), offsets = random_weights(device, kind, 256, HIDDEN), offsets_of(device, 9, 0, 30, 1)
    ours, plain = partial(fusewire.grouped_linear, weight=stored), partial(plain_linear, weight=values)
    inputs = [normal(device, 42, HIDDEN)]
    assert_same_step(partial(ours, offsets=offsets), partial(plain, offsets=offsets), inputs, error_of(kind))


@pytest.mark.parametrize("kind", FORMATS)
def test_experts_serve_and_pass_gradients_to_their_inputs(device: str, kind: str) -> None:
    up, up_values = random_weights(device, kind, 2 * INNER, HIDDEN)
    down, down_values = random_weights(device, kind, HIDDEN, INNER)
    ours, plain = partial(fusewire.experts, up=up, down=down), partial(plain_experts, up=up_values, down=down_values)
    x, (ids, gates) = normal(device, 21, HIDDEN), choices(device, 21, 2, COUNT)
    assert_same_step(ours, plain, [x, ids, gates], error_of(kind))
    with torch.no_grad():
        assert_near(ours(x, ids, gates), plain(x.double(), ids, gates.double()), error_of(kind))


@pytest.mark.parametrize("kind", ["fp8_blocks", "fp8_rows", "nvfp4"])
@pytest.mark.parametrize("activation", [fusewire.Activation(), swiglu], ids=["fused", "not_fused"])
def test_transposed_weights_leave_the_tokens_in_16_bits(device: str, kind: str, activation: object) -> None:
    up, up_values = random_weights(device, kind, HIDDEN, 2 * INNER)
    down, down_values = random_weights(device, kind, INNER, HIDDEN)
    ours = partial(fusewire.experts, up=up, down=down, activation=activation, transposed=True)
    plain = partial(plain_experts, up=up_values.mT, down=down_values.mT)
    x, (ids, gates) = normal(device, 21, HIDDEN), choices(device, 21, 2, COUNT)
    assert_same_step(ours, plain, [x, ids, gates])
    with torch.no_grad():
        assert_near(ours(x, ids, gates), plain(x.double(), ids, gates.double()))


def test_scales_that_do_not_fit_are_refused(device: str) -> None:
    stored, _ = random_weights(device, "mxfp4", 64, HIDDEN)
    with pytest.raises(ValueError, match=r"^scales is E8M0 \[256, 7\].* \[256, 8\]"):
        spoiled = stored._replace(scales=stored.scales[..., 1:])
        fusewire.grouped_linear(normal(device, 4, HIDDEN), spoiled, offsets_of(device, 1, 1, 1, 1))
    stored, _ = random_weights(device, "nvfp4", 64, HIDDEN)
    with pytest.raises(ValueError, match=r"^tensor_scales has the shape \[2, 4\]"):
        spoiled = stored._replace(tensor_scales=stored.tensor_scales.expand(2, -1))
        fusewire.grouped_linear(normal(device, 4, HIDDEN), spoiled, offsets_of(device, 1, 1, 1, 1))
    for tensor_scales in (None, 0.5):
        with pytest.raises((TypeError, ValueError), match="^tensor_scales is "):
            spoiled = stored._replace(tensor_scales=tensor_scales)
            fusewire.grouped_linear(normal(device, 4, HIDDEN), spoiled, offsets_of(device, 1, 1, 1, 1))


@pytest.mark.parametrize("kind, expert_dtype", [("fp8_blocks", "fp8"), ("mxfp4", "fp4")])
def test_transformers_fp8_experts(device: str, kind: str, expert_dtype: str) -> None:
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": INNER, "num_experts": COUNT}
    config = transformers.Qwen3MoeConfig(expert_dtype=expert_dtype, **sizes)
    module = FP8Experts(config, (128, 128), scale_fmt="ue8m0" if kind == "mxfp4" else "float").to(device)
    module.is_concatenated, values = True, {}
    for name, proj, shape in [("up", "gate_up_proj", (2 * INNER, HIDDEN)), ("down", "down_proj", (HIDDEN, INNER))]:
        stored, values[name] = random_weights(device, kind, *shape)
        for parameter, part in zip((getattr(module, proj), getattr(module, f"{proj}_scale_inv")), stored, strict=False):
            parameter.data.copy_(part.view(parameter.dtype))
    ours = partial(ALL_FP8_EXPERTS_FUNCTIONS["fusewire"], module)
    inputs = [normal(device, 21, HIDDEN), *choices(device, 21, 2, COUNT)]
    assert_same_step(ours, partial(plain_experts, **values), inputs, error_of(kind))


def add_quantization(folder: Path, **quantization: object) -> None:
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def assert_same_model(ours: torch.nn.Module, eager: torch.nn.Module, error: float) -> None:
    tokens = torch.randint(99, (2, 12), device=ours.device)
    outputs = [model(tokens, labels=tokens) for model in (ours, eager)]
    sum(output.loss for output in outputs).backward()
    assert_near(*(output.logits for output in outputs), 2 * error)
    assert_near(*(model.model.embed_tokens.weight.grad for model in (ours, eager)), 4 * error)


def test_an_fp8_checkpoint_stays_as_it_is_stored(device: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """It has Qwen3's names, with a tensor for each projection of each expert. Its dense layers are not quantized."""
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": INNER, "num_experts": COUNT, "num_experts_per_tok": 2}
    config = transformers.Qwen3MoeConfig(vocab_size=99, num_hidden_layers=1, num_attention_heads=4, **sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, tmp_path, device_map=device)
    dense = load_file(tmp_path / "model.safetensors")
    quantized = dict(dense)
    for name in [name for name in dense if ".experts." in name]:
        (codes, scales, _), values = random_weights("cpu", "fp8_blocks", *dense[name].shape)
        dense[name] = values[0].bfloat16()
        quantized |= {name: codes[0], f"{name}_scale_inv": scales[0]}
    save_file(dense, tmp_path / "model.safetensors", {"format": "pt"})
    eager = copy.deepcopy(load(experts_implementation="eager"))

    save_file(quantized, tmp_path / "model.safetensors", {"format": "pt"})
    skipped = ["model.layers.0.self_attn", "lm_head"]
    add_quantization(tmp_path, quant_method="fp8", weight_block_size=[128, 128], modules_to_not_convert=skipped)
    if device == "cpu":
        # It would dequantize.
        monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    ours = load(experts_implementation="fusewire")
    assert ours.model.layers[0].mlp.experts.gate_up_proj.dtype == torch.float8_e4m3fn
    assert_same_model(ours, eager, FP8_ERROR / 2)


def write_gpt_oss(folder: Path) -> None:
    """A checkpoint with the names, types and shapes of the published ones."""
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_local_experts": COUNT, "num_experts_per_tok": 2}
    config = transformers.GptOssConfig(vocab_size=99, num_hidden_layers=1, num_attention_heads=8, head_dim=16, **sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        (codes, scales, _), _ = random_weights("cpu", "mxfp4", *tensors.pop(name).shape[:0:-1])
        tensors |= {f"{name}_blocks": codes.unflatten(2, (-1, 16)), f"{name}_scales": scales}
        tensors[f"{name}_bias"] = torch.randn_like(tensors[f"{name}_bias"])
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    add_quantization(folder, quant_method="mxfp4", modules_to_not_convert=skipped)


def test_an_mxfp4_checkpoint_stays_as_it_is_stored(device: str, tmp_path: Path) -> None:
    write_gpt_oss(tmp_path / "published")
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, device_map=device)
    ours = load(tmp_path / "published", experts_implementation="fusewire")
    # With no `kernels` package, transformers' own quantizer dequantizes.
    eager = load(tmp_path / "published", experts_implementation="eager")
    assert ours.model.layers[0].mlp.experts.down_proj_blocks.dtype == torch.uint8
    assert eager.model.layers[0].mlp.experts.down_proj.dtype == torch.bfloat16
    assert_same_model(ours, eager, BF16_ERROR)

    ours.save_pretrained(tmp_path / "again")
    published, again = (load_file(tmp_path / folder / "model.safetensors") for folder in ("published", "again"))
    assert published.keys() == again.keys() and all(torch.equal(published[name], again[name]) for name in again)
