"""Hadamard transforms. Each is orthogonal up to a factor, so its gradient is its inverse."""

from torch import Tensor

from fusewire import _native
from fusewire._library import Context, check_positive, check_shape, has_data, operation

# Transformer Engine's. Bit `i` negates input `i` of every 16.
DEFAULT_SIGNS = 0xD7E8


def fwht(
    x: Tensor, size: int | None = None, *, scale: float = 1.0, signs: Tensor | None = None, inverse: bool = False
) -> Tensor:
    """The Walsh-Hadamard transform `scale * H @ (signs * x)` of each run of `size` along the last dimension.

    `size` is that whole dimension by default. It is 1, 12, 20, 28 or 40 times a power of two, from 2 to 32768. `signs`
    has a 1 or -1 for each column, and gets no gradient. With `inverse`, it is the transform that undoes this one.
    """
    signs = None if signs is None else signs.detach().float()
    return _fwht(x, x.size(-1) if size is None else size, scale, signs, inverse)


def rht(x: Tensor, *, columnwise: bool = False, signs: int = DEFAULT_SIGNS) -> Tensor:
    """NVFP4's random Hadamard transform of every 16 neighbours in the rows, or the columns, of a matrix.

    The lines that were transformed are the rows of the result. They are extended with zeros to a multiple of 16.
    """
    return _rht(x, columnwise, signs, None)


def inverse_rht(
    y: Tensor, length: int | None = None, *, columnwise: bool = False, signs: int = DEFAULT_SIGNS
) -> Tensor:
    """Undoes `rht`. `length` is that of the lines before they were extended."""
    return _rht(y, columnwise, signs, y.size(-1) if length is None else length)


@operation("fwht(Tensor x, int size, float scale, Tensor? signs, bool inverse) -> Tensor")
def _fwht(x: Tensor, size: int, scale: float, signs: Tensor | None, inverse: bool) -> Tensor:
    check_positive("size", size)
    if scale == 0:
        raise ValueError("scale is 0, which leaves the transform no inverse")
    if signs is not None:
        check_shape("signs", signs, x.size(-1))
    out = x.new_empty(x.shape)
    if has_data(x):
        _native.fwht(x, size, scale, signs, inverse, out)
    return out


def _save_fwht(ctx: Context, inputs: tuple[Tensor, int, float, Tensor | None, bool], output: Tensor) -> None:
    _, ctx.size, ctx.scale, signs, ctx.inverse = inputs
    ctx.save_for_backward(signs)


def _fwht_backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
    dx = _fwht(dy, ctx.size, 1 / (ctx.scale * ctx.size), *ctx.saved_tensors, not ctx.inverse)
    return dx, None, None, None, None


@operation("rht(Tensor x, bool columnwise, int signs, SymInt? inverse_length) -> Tensor")
def _rht(x: Tensor, columnwise: bool, signs: int, inverse_length: int | None) -> Tensor:
    check_shape("x", x, "rows", "columns")
    check_signs(signs)
    if inverse_length is None:
        lines, length = x.shape[::-1] if columnwise else x.shape
        out = x.new_empty(lines, (length + 15) // 16 * 16)
    elif inverse_length < 0:
        raise ValueError(f"length is {inverse_length}, but cannot be negative")
    else:
        out = x.new_empty((inverse_length, x.shape[0]) if columnwise else (x.shape[0], inverse_length))
    if has_data(x):
        _native.rht(x, columnwise, signs, inverse_length is not None, out)
    return out


def check_signs(signs: int) -> None:
    if not 0 <= signs <= 0xFFFF:
        raise ValueError(f"signs is {signs}, but must be a mask of 16 bits")


def _save_rht(ctx: Context, inputs: tuple[Tensor, bool, int, int | None], output: Tensor) -> None:
    x, columnwise, signs, inverse_length = inputs
    ctx.options = columnwise, signs, x.shape[0 if columnwise else 1] if inverse_length is None else None


def _rht_backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
    return _rht(dy, *ctx.options), None, None, None


_fwht.register_autograd(_fwht_backward, setup_context=_save_fwht)
_rht.register_autograd(_rht_backward, setup_context=_save_rht)
