"""From a router's logits to the gates and ids of each token's experts."""

from typing import Any, Literal

import torch
from torch import Tensor

from fusewire import _native
from fusewire._library import Context, check_positive, check_shape, has_data, operation

_ROUTER = "str scoring, int top_k, bool renormalize, float scale, int[]? group_limit"


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    renormalize: bool = False,
    scale: float = 1.0,
    bias: Tensor | None = None,
    group_limit: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor]:
    """The `top_k` best scores of each token and their experts, like the values and indices of `torch.topk`.

    The gates are divided by their sum if they `renormalize`, and then multiplied by `scale`. `bias` is added to the
    scores for the choice alone, and gets no gradient. `group_limit` is how many equal groups the experts form, and in
    how many of them a token may choose.
    """
    bias = None if bias is None else bias.detach().float()
    return _route(logits, bias, scoring, top_k, renormalize, scale, None if group_limit is None else list(group_limit))


@operation(f"route(Tensor logits, Tensor? bias, {_ROUTER}) -> (Tensor, Tensor)")
def _route(logits: Tensor, bias: Tensor | None, *router: Any) -> tuple[Tensor, Tensor]:
    _, top_k, *_, group_limit = router
    check_positive("top_k", top_k)
    if group_limit is not None and (len(group_limit) != 2 or min(group_limit) < 1):
        raise ValueError(f"group_limit is {group_limit}, but must be two positive numbers")
    if bias is not None:
        check_shape("bias", bias, logits.size(-1))
    gates, ids = (logits.new_empty(*logits.shape[:-1], top_k, dtype=dtype) for dtype in (logits.dtype, torch.int64))
    if has_data(logits):
        _native.route(logits, bias, router, gates, ids)
    return gates, ids


@operation(f"route_backward(Tensor dgates, Tensor ids, Tensor logits, Tensor? bias, {_ROUTER}) -> Tensor")
def _backward(dgates: Tensor, ids: Tensor, logits: Tensor, bias: Tensor | None, *router: Any) -> Tensor:
    dlogits = logits.new_empty(logits.shape)
    if has_data(logits):
        _native.route_backward(logits, bias, router, dgates, ids, dlogits)
    return dlogits


def _save(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, bias, *ctx.router = inputs
    ctx.save_for_backward(output[1], logits, bias)


def _differentiate(ctx: Context, dgates: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return _backward(dgates, *ctx.saved_tensors, *ctx.router), None, *[None] * len(ctx.router)


_route.register_autograd(_differentiate, setup_context=_save)
