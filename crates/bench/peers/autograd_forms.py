#!/usr/bin/env python3
"""Write small experts of every kind, and what PyTorch's autograd makes of them, as one safetensors file.

usage: autograd_forms.py FILE

It runs on the CPU in FP64, and stores BF16. The clamped activations are transformers' own. The first product is exact
in BF16 near the activations' kinks, so no rounding decides on which side of one it falls.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import gelu, relu, silu
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Experts
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.step3p7.modeling_step3p7 import Step3p7Experts

TOKENS, TOP_K, EXPERTS, HIDDEN, INNER = 12, 2, 2, 8, 64
MODULE = SimpleNamespace(limit=1.25, alpha=1.702, act_fn=silu)

Function = Callable[[Tensor], Tensor]


@dataclass
class Kind:
    activation: Function
    width: int = 2 * INNER
    separate: bool = False
    transposed: bool = False
    biases: bool = False


def gated(function: Function) -> Function:
    return lambda product: function(product[:INNER]) * product[INNER:]


KINDS = {
    "gpt_oss": Kind(partial(GptOssExperts._apply_gate, MODULE), transposed=True, biases=True),
    "deepseek_v4": Kind(partial(DeepseekV4Experts._apply_gate, MODULE)),
    "step3p7": Kind(partial(Step3p7Experts._apply_gate, MODULE), separate=True, biases=True),
    "gated_gelu_tanh": Kind(gated(partial(gelu, approximate="tanh")), separate=True, transposed=True),
    "gated_relu": Kind(gated(relu)),
    "gelu": Kind(gelu, width=INNER, biases=True),
    "squared_relu": Kind(lambda product: relu(product).square(), width=INNER),
}


def on_grid(step: float, spread: float, *shape: int) -> Tensor:
    return (torch.randn(shape, dtype=torch.float64) * spread / step).round() * step


def parameters_of(kind: Kind) -> dict[str, Tensor]:
    names = ["gate_proj", "up"] if kind.separate else ["up"]
    weights = {name: on_grid(1 / 32, 0.35, EXPERTS, kind.width // len(names), HIDDEN) for name in names}
    weights["down"] = on_grid(1 / 128, 0.125, EXPERTS, HIDDEN, INNER)
    biases = {"up_bias": on_grid(1 / 32, 0.5, EXPERTS, kind.width), "down_bias": on_grid(1 / 32, 0.5, EXPERTS, HIDDEN)}
    return {name: w.mT.contiguous() if kind.transposed else w for name, w in weights.items()} | (
        biases if kind.biases else {}
    )


def expert(kind: Kind, own: dict[str, Tensor], x: Tensor) -> Tensor:
    def linear(name: str, features: Tensor) -> Tensor:
        return features @ own[name] if kind.transposed else own[name] @ features

    product = torch.cat([linear(name, x) for name in ("gate_proj", "up") if name in own]) + own.get("up_bias", 0)
    return linear("down", kind.activation(product)) + own.get("down_bias", 0)


def step(kind: Kind, ids: Tensor, inputs: dict[str, Tensor], dy: Tensor) -> dict[str, Tensor]:
    parameters = parameters_of(kind)
    leaves = {name: t.clone().requires_grad_() for name, t in (inputs | parameters).items()}
    experts = [{name: leaves[name][index] for name in parameters} for index in range(EXPERTS)]
    outputs = [[expert(kind, experts[index], x) for index in own] for x, own in zip(leaves["x"], ids, strict=True)]
    y = torch.stack([gates @ torch.stack(own) for gates, own in zip(leaves["gates"], outputs, strict=True)])
    gradients = zip(leaves, torch.autograd.grad(y, [*leaves.values()], dy), strict=True)
    return parameters | {"y": y} | {"d" + name: t for name, t in gradients}


def main(path: str) -> None:
    torch.manual_seed(0)
    ids, dy = torch.rand(TOKENS, EXPERTS).topk(TOP_K).indices, on_grid(1 / 32, 1, TOKENS, HIDDEN)
    inputs = {"x": on_grid(1 / 2, 1, TOKENS, HIDDEN), "gates": torch.rand(TOKENS, TOP_K).bfloat16().double()}
    saved = inputs | {"ids": ids, "dy": dy}
    for prefix, kind in KINDS.items():
        saved |= {f"{prefix}.{name}": t for name, t in step(kind, ids, inputs, dy).items()}
    facts = {"source": f"PyTorch {torch.__version__}, transformers {transformers.__version__}"}
    save_file({name: t.detach().bfloat16().contiguous() for name, t in saved.items()}, path, facts)


if __name__ == "__main__":
    main(sys.argv[1])
