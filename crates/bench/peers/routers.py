#!/usr/bin/env python3
"""Write what transformers' routers make of a few tokens, with their gradients, as one safetensors file.

usage: routers.py FILE

It runs on the CPU, in F32. Each router's weight is the identity, so its input is its logits. Ids are stored as F32.
"""

import sys

import torch
import transformers
from safetensors.torch import save_file
from transformers import DeepseekV3Config, GptOssConfig, MixtralConfig, Qwen3MoeConfig
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssTopKRouter
from transformers.models.mixtral.modeling_mixtral import MixtralTopKRouter, load_balancing_loss_func
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

TOKENS = 6


def routers() -> dict[str, torch.nn.Module]:
    """Each at the sizes of its published model."""
    return {
        "qwen3": Qwen3MoeTopKRouter(Qwen3MoeConfig(hidden_size=128, norm_topk_prob=True)),
        "qwen3_unnormalized": Qwen3MoeTopKRouter(Qwen3MoeConfig(hidden_size=128, norm_topk_prob=False)),
        "mixtral": MixtralTopKRouter(MixtralConfig(hidden_size=8, num_attention_heads=1)),
        "deepseek_v3": DeepseekV3TopkRouter(DeepseekV3Config(hidden_size=256)),
        "gpt_oss": GptOssTopKRouter(GptOssConfig(hidden_size=32, num_local_experts=32)),
    }


def run(router: torch.nn.Module) -> dict[str, torch.Tensor]:
    experts, top_k = router.num_experts, router.top_k
    router.weight.data = torch.eye(experts)
    logits, dgates = (2 * torch.randn(TOKENS, experts)).requires_grad_(), torch.randn(TOKENS, top_k)
    saved = {"logits": logits}
    if hasattr(router, "e_score_correction_bias"):
        saved["bias"] = router.e_score_correction_bias.normal_(std=0.1)
    _, gates, ids = router(logits)
    loss = (gates * dgates).sum()
    if "bias" not in saved:
        balancing = load_balancing_loss_func((logits,), experts, top_k)
        saved["balancing_loss"], loss = balancing.view(1), loss + balancing
    (dlogits,) = torch.autograd.grad(loss, logits)
    return saved | {"ids": ids.float(), "gates": gates, "dgates": dgates, "dlogits": dlogits}


def main(path: str) -> None:
    torch.manual_seed(0)
    saved = {f"{model}.{name}": t for model, router in routers().items() for name, t in run(router).items()}
    facts = {"source": f"transformers {transformers.__version__}, PyTorch {torch.__version__}"}
    save_file({name: t.detach().contiguous() for name, t in saved.items()}, path, facts)


if __name__ == "__main__":
    main(sys.argv[1])
