"""Padding groups of rows."""

from torch import Tensor

from fusewire import _native
from fusewire._library import (
    Context,
    are_symbolic,
    as_offsets,
    check_positive,
    check_shape,
    group_count,
    has_data,
    operation,
    unknown_size,
)


def pad_groups(x: Tensor, offsets: Tensor, multiple: int) -> tuple[Tensor, Tensor]:
    """Fills each group of the rows of `x` up to a `multiple` with zeros. Returns the rows and their offsets.

    The host never reads the offsets, so the result has the rows of the worst routing. Those left over are zeros.
    """
    return _pad_groups(x, as_offsets(offsets), multiple, None)


def unpad_groups(x: Tensor, offsets: Tensor, multiple: int, rows: int) -> Tensor:
    """Undoes `pad_groups`, given its `offsets` and `multiple`, and the `rows` of its input."""
    return _unpad_groups(x, as_offsets(offsets), multiple, rows)


@operation("pad_groups(Tensor x, Tensor offsets, int multiple, SymInt? rows) -> (Tensor, Tensor)")
def _pad_groups(x: Tensor, offsets: Tensor, multiple: int, rows: int | None) -> tuple[Tensor, Tensor]:
    check_shape("x", x, "rows", "columns")
    check_positive("multiple", multiple)
    sizes = x.shape[0], group_count(offsets)
    if rows is None:
        rows = unknown_size() if are_symbolic(*sizes) else _native.padded_capacity(*sizes, multiple)
    out, padded_offsets = x.new_empty(rows, x.shape[1]), offsets.new_empty(offsets.shape)
    if has_data(x):
        _native.pad_groups(x, offsets, multiple, out, padded_offsets)
    return out, padded_offsets


@operation("unpad_groups(Tensor x, Tensor offsets, int multiple, SymInt rows) -> Tensor")
def _unpad_groups(x: Tensor, offsets: Tensor, multiple: int, rows: int) -> Tensor:
    check_shape("x", x, "rows", "columns")
    check_positive("multiple", multiple)
    out = x.new_empty(rows, x.shape[1])
    if has_data(x):
        _native.unpad_groups(x, offsets, multiple, out)
    return out


def _save(ctx: Context, inputs: tuple[Tensor, Tensor, int, int | None], output: object) -> None:
    x, offsets, ctx.multiple, _ = inputs
    ctx.rows = x.shape[0]
    ctx.save_for_backward(offsets)


def _pad_backward(ctx: Context, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return _unpad_groups(dy, *ctx.saved_tensors, ctx.multiple, ctx.rows), None, None, None


def _unpad_backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
    return _pad_groups(dy, *ctx.saved_tensors, ctx.multiple, ctx.rows)[0], None, None, None


_pad_groups.register_autograd(_pad_backward, setup_context=_save)
_unpad_groups.register_autograd(_unpad_backward, setup_context=_save)
