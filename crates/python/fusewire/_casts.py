"""Casts to FP8 and NVFP4, the way back, and the transpose."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fusewire import _native
from fusewire._hadamard import check_signs
from fusewire._library import (
    are_symbolic,
    as_offsets,
    check_shape,
    group_count,
    has_data,
    operation,
    unknown_size,
)

Scaling = Literal["per_tensor", "1x128", "128x128", "mxfp8", "mxfp8_swizzled", "nvfp4", "nvfp4_swizzled"]


class Quantized(NamedTuple):
    """Codes and scales, in the shapes of `docs/layouts.md`.

    Each direction is its codes, their scales and, for NVFP4, the amaxes; or it is empty. NVFP4's codes are `uint8`.
    """

    scaling: Scaling
    dtype: torch.dtype
    shape: Sequence[int]
    rowwise: list[Tensor]
    columnwise: list[Tensor]
    offsets: Tensor | None


def quantize(
    x: Tensor,
    scaling: Scaling,
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    rowwise: bool = True,
    columnwise: bool = False,
    offsets: Tensor | None = None,
    propagate_infinity: bool = False,
    rht_signs: int | None = None,
    square_blocks: bool = False,
    seed: Tensor | None = None,
) -> Quantized:
    """Casts a matrix, a stack of matrices, or the groups of a matrix that `offsets` give. No gradient passes.

    `dtype` and `propagate_infinity` are for FP8, where an infinity otherwise saturates. The rest are for NVFP4:
    `rht_signs` passes the columns through `rht`, `square_blocks` takes scales from blocks of 16 x 16, and `seed`, which
    is two int64, rounds stochastically.
    """
    offsets = None if offsets is None else as_offsets(offsets)
    options = propagate_infinity, rht_signs, square_blocks, seed
    rows, columns = _quantize(x.detach(), scaling, dtype, rowwise, columnwise, offsets, *options)
    return Quantized(scaling, rows[0].dtype if rowwise else columns[0].dtype, x.shape, rows, columns, offsets)


def dequantize(x: Quantized, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The values that `x` stands for. It reads the rowwise codes, unless there are only columnwise ones."""
    return _dequantize(*x, dtype)


def transpose(x: Tensor) -> Tensor:
    """`x.T.contiguous()` for a matrix of any floating-point type up to 32 bits."""
    return _transpose(x)


@operation(
    "quantize(Tensor x, str scaling, ScalarType dtype, bool rowwise, bool columnwise, Tensor? offsets, "
    "bool propagate_infinity, int? rht_signs, bool square_blocks, Tensor? seed) -> (Tensor[], Tensor[])"
)
def _quantize(
    x: Tensor,
    scaling: Scaling,
    dtype: torch.dtype,
    rowwise: bool,
    columnwise: bool,
    offsets: Tensor | None,
    *options: Any,
) -> tuple[list[Tensor], list[Tensor]]:
    if not (rowwise or columnwise):
        raise ValueError("rowwise and columnwise are both off, but a cast needs a direction")
    groups = None if offsets is None else group_count(offsets)
    rows = _allocate(x, scaling, dtype, groups, columnwise=False) if rowwise else []
    columns = _allocate(x, scaling, dtype, groups, columnwise=True) if columnwise else []
    if has_data(x):
        _cast(x, Quantized(scaling, dtype, x.shape, rows, columns, offsets), *options)
    return rows, columns


def _allocate(x: Tensor, scaling: Scaling, dtype: torch.dtype, groups: int | None, *, columnwise: bool) -> list[Tensor]:
    if are_symbolic(*x.shape, groups or 0):
        parts = _native.quantized_shapes(scaling, dtype, (0, 0), None, columnwise)
        return [x.new_empty(unknown_size(), unknown_size(), dtype=part) for _, _, part in parts]
    parts = _native.quantized_shapes(scaling, dtype, x.shape, groups, columnwise)
    return [x.new_empty(rows, cols, dtype=part) for rows, cols, part in parts]


def _cast(
    x: Tensor, out: Quantized, propagate_infinity: bool, rht_signs: int | None, square_blocks: bool, seed: Tensor | None
) -> None:
    if not out.scaling.startswith("nvfp4"):
        if rht_signs is not None or square_blocks or seed is not None:
            raise ValueError(f"rht_signs, square_blocks and seed belong to NVFP4, but scaling is {out.scaling!r}")
        return _native.cast_fp8(x, out, propagate_infinity)
    if propagate_infinity:
        raise ValueError(f"propagate_infinity belongs to FP8, but scaling is {out.scaling!r}")
    check_signs(rht_signs or 0)
    return _native.cast_nvfp4(x, out, rht_signs, square_blocks, seed)


@operation(
    "dequantize(str scaling, ScalarType dtype, SymInt[] shape, Tensor[] rowwise, Tensor[] columnwise, Tensor? offsets, "
    "ScalarType out_dtype) -> Tensor"
)
def _dequantize(*arguments: Any) -> Tensor:
    x, dtype = Quantized(*arguments[:-1]), arguments[-1]
    codes, *_ = x.rowwise or x.columnwise
    out = codes.new_empty(x.shape, dtype=dtype)
    if has_data(codes):
        _native.dequantize(x, out)
    return out


@operation("transpose(Tensor x) -> Tensor")
def _transpose(x: Tensor) -> Tensor:
    check_shape("x", x, "rows", "columns")
    out = x.new_empty(x.shape[::-1])
    if has_data(x):
        _native.transpose(x, out)
    return out


_transpose.register_autograd(lambda _, dy: _transpose(dy))
