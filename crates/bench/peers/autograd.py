#!/usr/bin/env python3
"""Write a small expert layer and what PyTorch's autograd makes of it, as one safetensors file.

usage: autograd.py FILE

The layer is the one that baseline.py times, in BF16 on the GPU. Ids are stored as F32.
"""

import sys

import torch
from safetensors.torch import save_file

from baseline import moe_forward, normal

TOKENS, TOP_K, EXPERTS, HIDDEN, INNER = 64, 2, 3, 64, 64


def main(path: str) -> None:
    torch.manual_seed(0)
    ids = torch.rand(TOKENS, EXPERTS, device="cuda").topk(TOP_K).indices.flatten()
    leaves = {
        "x": normal(TOKENS, HIDDEN),
        "gates": torch.rand(len(ids), 1, device="cuda", dtype=torch.bfloat16),
        "up": normal(EXPERTS, 2 * INNER, HIDDEN) / HIDDEN**0.5,
        "down": normal(EXPERTS, HIDDEN, INNER) / INNER**0.5,
    }
    y, dy = moe_forward(ids, *(t.requires_grad_() for t in leaves.values())), normal(TOKENS, HIDDEN)
    gradients = zip(leaves, torch.autograd.grad(y, [*leaves.values()], dy), strict=True)
    saved = leaves | {"d" + name: t for name, t in gradients} | {"y": y, "dy": dy, "ids": ids.float().view(-1, TOP_K)}
    facts = {"source": f"PyTorch {torch.__version__}", "gpu": torch.cuda.get_device_name()}
    save_file({name: t.detach().contiguous().cpu() for name, t in saved.items()}, path, facts)


if __name__ == "__main__":
    main(sys.argv[1])
