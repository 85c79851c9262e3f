"""The router against plain PyTorch."""

import pytest
import torch
from torch import Tensor

import fusewire
from common import assert_same_step, normal


@pytest.mark.parametrize("renormalize", [False, True])
def test_softmax(device: str, renormalize: bool) -> None:
    def plain(logits: Tensor) -> Tensor:
        gates = logits.softmax(-1).topk(4).values
        return gates / gates.sum(-1, keepdim=True) if renormalize else gates

    logits = normal(device, 3, 11, 32, dtype=torch.float32)
    assert_same_step(lambda x: fusewire.route(x, 4, renormalize=renormalize)[0], plain, [logits], error=1e-5)
    assert torch.equal(fusewire.route(logits, 4)[1], logits.topk(4).indices)


def test_deepseeks_router(device: str) -> None:
    def ours(logits: Tensor) -> Tensor:
        return fusewire.route(logits, 3, scoring="sigmoid", renormalize=True, scale=2.5, bias=bias, group_limit=(4, 2))[
            0
        ]

    def plain(logits: Tensor) -> Tensor:
        keys = (logits.sigmoid() + bias).view(-1, 4, 8)
        worst = keys.topk(2).values.sum(-1).topk(2, largest=False).indices
        ids = keys.scatter(1, worst[..., None].expand(-1, -1, 8), -torch.inf).flatten(1).topk(3).indices
        gates = logits.sigmoid().gather(1, ids)
        return 2.5 * gates / gates.sum(-1, keepdim=True)

    bias = 0.2 * torch.randn(32, device=device)
    assert_same_step(ours, plain, [normal(device, 50, 32, dtype=torch.float32)], error=1e-5)


def test_more_choices_than_experts_are_refused(device: str) -> None:
    with pytest.raises(ValueError, match="^top_k is 9, but there are 8 experts"):
        fusewire.route(normal(device, 5, 8), 9)
