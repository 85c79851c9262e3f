#!/usr/bin/env python3
"""Write a small gpt-oss layer in MXFP4 and what transformers makes of it, as one safetensors file.

usage: gpt_oss.py FILE

The codes and scales are random. transformers dequantizes them, and runs its own experts in F32 on the CPU.
"""

import sys

import torch
import transformers
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

TOKENS, TOP_K, EXPERTS, HIDDEN, INNER = 40, 2, 3, 96, 64


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape).bfloat16()


def main(path: str) -> None:
    torch.manual_seed(0)
    config = transformers.GptOssConfig(num_local_experts=EXPERTS, hidden_size=HIDDEN, intermediate_size=INNER)
    config._experts_implementation = "eager"
    experts = GptOssExperts(config)
    saved: dict[str, torch.Tensor] = {}
    for name, rows, cols in [("gate_up_proj", 2 * INNER, HIDDEN), ("down_proj", HIDDEN, INNER)]:
        blocks = torch.randint(256, (EXPERTS, rows, cols // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 126, blocks.shape[:-1], dtype=torch.uint8)
        weights, bias = convert_moe_packed_tensors(blocks, scales), normal(EXPERTS, rows)
        getattr(experts, name).data, getattr(experts, f"{name}_bias").data = weights.float(), bias.float()
        saved |= {f"{name}_blocks": blocks.flatten(2), f"{name}_scales": scales, f"{name}_bias": bias}
    saved["down_proj"] = experts.down_proj.bfloat16().transpose(1, 2)

    scores, ids = torch.randn(TOKENS, EXPERTS).topk(TOP_K)
    x, dy, gates = normal(TOKENS, HIDDEN), normal(TOKENS, HIDDEN), scores.softmax(-1).requires_grad_()
    wide_x = x.float().requires_grad_()
    y = experts(wide_x, ids, gates)
    dx, dgates = torch.autograd.grad(y, [wide_x, gates], dy.float())
    saved |= {"x": x, "dy": dy, "ids": ids.float(), "gates": gates, "y": y, "dx": dx, "dgates": dgates}
    facts = {"source": f"transformers {transformers.__version__}"}
    save_file({name: t.detach().contiguous() for name, t in saved.items()}, path, facts)


if __name__ == "__main__":
    main(sys.argv[1])
