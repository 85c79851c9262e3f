"""The forms that the inputs of a product can take, and the casts that each precision makes of them."""

from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fusewire._cast_cache import cached
from fusewire._casts import Quantized, quantize
from fusewire._hadamard import DEFAULT_SIGNS
from fusewire._library import check_tensors

Precision = Literal["fp8", "nvfp4"] | None
# A tensor, with a checkpoint's scales and tensor scales or with none.
Parts = tuple[Tensor, Tensor | None, Tensor | None]
# As the native module takes it: that, or what a cast wrote.
Operand = Parts | Quantized

_WIDE = (torch.bfloat16, torch.float16, torch.float32)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


class StoredWeights(NamedTuple):
    """Quantized weights as a checkpoint has them. They are read where they lie, and get no gradient.

    `codes` is `[experts, out, in]` in FP8, or `[experts, out, in / 2]` in bytes of two E2M1 codes. The format follows
    from the scales:

    | Format | `scales` |
    |---|---|
    | FP8 in blocks | `[experts, ceil(out / 128), ceil(in / 128)]` |
    | FP8 by row, or by tensor | `[experts, out, 1]`, or `[experts, 1, 1]` |
    | MXFP4 | `[experts, out, in / 32]` in E8M0 or bytes |
    | NVFP4 | `[experts, out, in / 16]` in E4M3, and F32 `tensor_scales`: one, or one or two for each expert |

    Where the gate and up halves of FP8 weights were quantized apart, their scales are `[experts, 2, ..., ...]`.
    """

    codes: Tensor
    scales: Tensor
    tensor_scales: Tensor | None = None


def parts_of(name: str, weights: Tensor | StoredWeights) -> Parts:
    """Either kind, as the operations take it. A list of tensors in a schema would double the host time of a call."""
    if isinstance(weights, Tensor):
        return weights, None, None
    if not isinstance(weights, StoredWeights):
        raise TypeError(f"{name} is a {type(weights).__name__}, but must be a Tensor or StoredWeights")
    codes, scales, tensor_scales = weights
    check_tensors(codes=codes, scales=scales)
    if tensor_scales is not None:
        check_tensors(tensor_scales=tensor_scales)
    # transformers makes parameters of them, which ask for gradients.
    return StoredWeights._make([part.detach() if part is not None and part.requires_grad else part for part in weights])


class Weights:
    """Those parts, inside an operation."""

    def __init__(self, values: Tensor, scales: Tensor | None, tensor_scales: Tensor | None) -> None:
        self.values, self.scales, self.tensor_scales = values, scales, tensor_scales

    def quantization(self, transposed: bool) -> Literal["fp8", "weights_only"] | None:
        """What follows from their being stored quantized. Only FP8 weights as `[out, in]` meet FP8 tokens."""
        if self.scales is None:
            return None
        return "fp8" if self.values.dtype in _FP8 and not transposed else "weights_only"

    def features(self, name: str, transposed: bool) -> tuple[int, int, int]:
        """The groups, the output features and the input features."""
        shape = self.values.shape
        if len(shape) != 3:
            raise ValueError(f"{name} has the shape {list(shape)}, but must be a stack of matrices")
        groups, rows, cols = shape
        if self.scales is not None and self.values.dtype not in _FP8:
            cols *= 2
        return (groups, cols, rows) if transposed else (groups, rows, cols)

    def check(self, name: str, x: Tensor, precision: Precision) -> None:
        """Refuses what does not go with `x` and `precision`. The CPU's references would take more than the kernels."""
        dtype = self.values.dtype
        if self.scales is not None:
            if precision is not None:
                raise ValueError(f"precision is {precision!r}, but {name} is quantized already")
            self._check_scales(name, self.scales)
        elif dtype not in _WIDE:
            raise TypeError(f"{name} is {dtype}, but must have 16 or 32 bits, or be StoredWeights with scales")
        if self.scales is not None or precision is not None:
            check_precision(precision)
            if x.dtype != torch.bfloat16:
                raise TypeError(f"x is {x.dtype}, but must be torch.bfloat16 where {name} is quantized")
        elif x.dtype != dtype:
            raise TypeError(f"x is {x.dtype}, but {name} is {dtype}: they have one type, except under autocast")
        elif dtype == torch.float32 and x.is_cuda:
            raise TypeError("x is torch.float32, but the GPU's products take 16 bits: use torch.bfloat16, or autocast")

    def _check_scales(self, name: str, scales: Tensor) -> None:
        """The crates see a stack as one matrix, and could take one expert's scales for another's."""
        count, whole = self.values.shape[0], self.tensor_scales
        if scales.dim() < 3 or scales.shape[0] != count:
            raise ValueError(
                f"scales has the shape {list(scales.shape)}, but {name} needs a matrix for each of {count}"
            )
        if whole is None and self.values.dtype not in _FP8 and scales.dtype == torch.float8_e4m3fn:
            raise ValueError(f"tensor_scales is None, but {name} is NVFP4, which has them")
        if whole is not None and tuple(whole.shape) not in ((), (1,), (count,), (count, 1), (count, 2)):
            raise ValueError(
                f"tensor_scales has the shape {list(whole.shape)}, but must have [], [{count}] or [{count}, 2]"
            )

    def operand(self, precision: Precision) -> Operand:
        if precision is None:
            return self.values, self.scales, self.tensor_scales
        if precision == "fp8":
            cast = partial(quantize, self.values, "128x128", columnwise=True, propagate_infinity=True)
        else:
            cast = partial(quantize, self.values, "nvfp4", columnwise=True, square_blocks=True)
        return cached(self.values, precision, cast)


def is_transposed_view(weight: Tensor) -> bool:
    return weight.dim() == 3 and weight.stride(2) != 1 and weight.stride(1) == 1


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def autocast(x: Tensor, weights: list[Tensor], is_quantized: bool) -> tuple[Tensor, list[Tensor]]:
    """The tokens and the weights in the type of their products, if autocast is on."""
    if (dtype := autocast_dtype(x)) is None:
        return x, weights
    if is_quantized:
        return x.bfloat16(), weights
    return x.to(dtype), [weight.to(dtype) if weight.dtype in _WIDE else weight for weight in weights]


def check_precision(precision: Precision) -> None:
    if precision not in (None, "fp8", "nvfp4"):
        raise ValueError(f"precision is {precision!r}, but must be None, 'fp8' or 'nvfp4'")


def token_operand(
    x: Tensor, offsets: Tensor, precision: Precision, *, rowwise: bool, columnwise: bool, seed: Tensor | None = None
) -> Operand:
    """Tokens or their gradient. The forward product and dgrad read rowwise codes, and wgrad reads columnwise ones."""
    if precision is None:
        return x, None, None
    if precision == "fp8":
        return quantize(x, "1x128", rowwise=rowwise, columnwise=columnwise, offsets=offsets, propagate_infinity=True)
    signs = DEFAULT_SIGNS if columnwise else None
    return quantize(x, "nvfp4", rowwise=rowwise, columnwise=columnwise, offsets=offsets, rht_signs=signs, seed=seed)


def new_seed(like: Tensor, precision: Precision) -> Tensor | None:
    """NVFP4 rounds gradients stochastically, by PyTorch's generator. The experts cast two, with a pair for each."""
    return torch.randint(1 << 62, (4,), device=like.device) if precision == "nvfp4" else None
