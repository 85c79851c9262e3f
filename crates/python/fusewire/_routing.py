"""Sorting tokens by expert, and the moves between tokens and their rows."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewire import _native
from fusewire._library import Context, check_positive, check_shape, has_data, operation

_ROUTING = "Tensor row_gates, Tensor row_tokens, Tensor choice_rows, Tensor offsets"


class Routing(NamedTuple):
    """Each of a token's choices has a row. Rows are in the order of the experts, and spare rows come last."""

    row_gates: Tensor
    """The gate of each row in F32, or 0."""
    row_tokens: Tensor
    """The token of each row, or -1."""
    choice_rows: Tensor
    """`[tokens, top_k]`: the row of each choice, or -1 if it has no expert here."""
    offsets: Tensor
    """The experts' groups of rows."""


def sort_choices(ids: Tensor, gates: Tensor, num_experts: int) -> Routing:
    """Sorts `[tokens, top_k]` choices by expert, stably. An id that is no expert's leaves its choice out."""
    return Routing(*_sort_choices(ids, gates, num_experts))


def dispatch(x: Tensor, routing: Routing) -> Tensor:
    """Copies each token to its rows. Spare rows are zeros."""
    return _dispatch(x, *routing)


def combine(y: Tensor, routing: Routing, *, gated: bool = True) -> Tensor:
    """Gives each token the sum of its rows, each times its gate if `gated`."""
    return _combine(y, gated, *routing)


@operation("sort_choices(Tensor ids, Tensor gates, int num_experts) -> (Tensor, Tensor, Tensor, Tensor)")
def _sort_choices(ids: Tensor, gates: Tensor, num_experts: int) -> tuple[Tensor, ...]:
    check_shape("ids", ids, "tokens", "top_k")
    check_positive("num_experts", num_experts)
    indices = (ids.new_empty(shape, dtype=torch.int32) for shape in ([ids.numel()], ids.shape, [num_experts + 1]))
    routing = ids.new_empty(ids.numel(), dtype=torch.float32), *indices
    if has_data(ids):
        _native.sort_choices(ids, gates, routing)
    return routing


@operation(f"dispatch(Tensor x, {_ROUTING}) -> Tensor")
def _dispatch(x: Tensor, *routing: Tensor) -> Tensor:
    choice_rows = Routing(*routing).choice_rows
    check_shape("choice_rows", choice_rows, "tokens", "top_k")
    check_shape("x", x, choice_rows.shape[0], "columns")
    out = x.new_empty(choice_rows.numel(), x.shape[1])
    if has_data(x):
        _native.dispatch(x, routing, out)
    return out


@operation(f"combine(Tensor y, bool gated, {_ROUTING}) -> Tensor")
def _combine(y: Tensor, gated: bool, *routing: Tensor) -> Tensor:
    choice_rows = Routing(*routing).choice_rows
    check_shape("choice_rows", choice_rows, "tokens", "top_k")
    check_shape("y", y, choice_rows.numel(), "columns")
    out = y.new_empty(choice_rows.shape[0], y.shape[1])
    if has_data(y):
        _native.combine(y, routing, gated, out)
    return out


def _save_sort(ctx: Context, inputs: tuple[Tensor, Tensor, int], output: tuple[Tensor, ...]) -> None:
    ctx.dtype = inputs[1].dtype
    ctx.save_for_backward(*output)


def _sort_backward(ctx: Context, drow_gates: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    """Each choice fetches its own row, as if it were a token with one choice."""
    routing = Routing(*ctx.saved_tensors)
    single = routing._replace(choice_rows=routing.choice_rows.view(-1, 1))
    dgates = combine(drow_gates[:, None], single, gated=False)
    return None, dgates.view_as(routing.choice_rows).to(ctx.dtype), None


def _save_dispatch(ctx: Context, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


def _dispatch_backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
    return _combine(dy, False, *ctx.saved_tensors), None, None, None, None


def _save_combine(ctx: Context, inputs: tuple[Any, ...], output: Tensor) -> None:
    y, ctx.gated, *routing = inputs
    ctx.save_for_backward(y if ctx.gated and Routing(*routing).row_gates.requires_grad else None, *routing)


def _combine_backward(ctx: Context, dout: Tensor) -> tuple[Tensor | None, ...]:
    y, *parts = ctx.saved_tensors
    routing = Routing(*parts)
    rows = dispatch(dout, routing)
    dy = (rows * routing.row_gates[:, None]).to(rows.dtype) if ctx.gated else rows
    return dy, None, None if y is None else (rows.float() * y).sum(1), None, None, None


_sort_choices.register_autograd(_sort_backward, setup_context=_save_sort)
_dispatch.register_autograd(_dispatch_backward, setup_context=_save_dispatch)
_combine.register_autograd(_combine_backward, setup_context=_save_combine)
