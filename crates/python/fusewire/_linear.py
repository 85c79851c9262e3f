"""The grouped GEMM."""

from typing import Any

from torch import Tensor

from fusewire import _native
from fusewire._library import Context, as_budget, as_offsets, check_shape, check_tensors, has_data, operation
from fusewire._operands import (
    Precision,
    StoredWeights,
    Weights,
    autocast,
    is_transposed_view,
    new_seed,
    parts_of,
    token_operand,
)

_ARGUMENTS = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor offsets, Tensor? scales, Tensor? tensor_scales, bool transposed, "
    "str? precision, int? sm_budget"
)


def grouped_linear(
    x: Tensor,
    weight: Tensor | StoredWeights,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    transposed: bool = False,
    precision: Precision = None,
    sm_budget: int | None = None,
) -> Tensor:
    """`linear(x[offsets[g] : offsets[g + 1]], weight[g], bias[g])` for every group `g`, in one launch.

    `weight` is `[groups, out, in]`, or `[groups, in, out]` if it is `transposed`. With a `precision`, the inputs of the
    product and of both its gradients are cast to that. Rows after the last group give zeros. The products use at
    most `sm_budget` SMs.
    """
    check_tensors(x=x)
    weight, scales, tensor_scales = parts_of("weight", weight)
    x, (weight,) = autocast(x, [weight], scales is not None or precision is not None)
    if scales is None and is_transposed_view(weight):
        weight, transposed = weight.mT, not transposed
    options = bool(transposed), precision, sm_budget
    return _forward(x, weight, bias, as_offsets(offsets), scales, tensor_scales, *options)


@operation(f"grouped_linear({_ARGUMENTS}) -> Tensor")
def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    scales: Tensor | None,
    tensor_scales: Tensor | None,
    transposed: bool,
    precision: Precision,
    sm_budget: int | None,
) -> Tensor:
    weights = Weights(weight, scales, tensor_scales)
    groups, out_features, in_features = weights.features("weight", transposed)
    check_shape("x", x, "rows", in_features)
    check_shape("offsets", offsets, groups + 1)
    if bias is not None:
        check_shape("bias", bias, groups, out_features)
    weights.check("weight", x, precision)
    y = x.new_empty(x.shape[0], out_features)
    if has_data(x):
        of_tokens = "fp8" if weights.quantization(transposed) == "fp8" else precision
        tokens = token_operand(x, offsets, of_tokens, rowwise=True, columnwise=False)
        _native.grouped_gemm(
            tokens, weights.operand(precision), offsets, bias, (transposed, False, as_budget(sm_budget)), y
        )
    return y


@operation(f"grouped_linear_backward(Tensor dy, Tensor? seed, bool[] wanted, {_ARGUMENTS}) -> Tensor[]")
def _backward(dy: Tensor, seed: Tensor | None, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    """The gradients that are `wanted` of `x`, `weight` and `bias`."""
    x, weight, _, offsets, *scales, transposed, precision, sm_budget = arguments
    dx, dweight, dbias = gradients = [
        like.new_empty(like.shape) if is_wanted else None for like, is_wanted in zip(arguments, wanted, strict=False)
    ]
    if has_data(dy) and (dx is not None or dweight is not None):
        doutputs = token_operand(dy, offsets, precision, rowwise=wanted[0], columnwise=wanted[1], seed=seed)
        if dx is not None:
            weights = Weights(weight, *scales).operand(precision)
            _native.grouped_gemm(doutputs, weights, offsets, None, (transposed, True, as_budget(sm_budget)), dx)
        if dweight is not None:
            inputs = token_operand(x, offsets, precision, rowwise=False, columnwise=True)
            first, second = (inputs, doutputs) if transposed else (doutputs, inputs)
            _native.grouped_wgrad(first, second, offsets, as_budget(sm_budget), dweight)
    if has_data(dy) and dbias is not None:
        _native.grouped_dbias(dy, offsets, dbias)
    return [gradient for gradient in gradients if gradient is not None]


def _save(ctx: Context, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.transposed, ctx.precision, ctx.sm_budget = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
    wanted, seed = list(ctx.needs_input_grad[:3]), new_seed(dy, ctx.precision)
    gradients = iter(_backward(dy, seed, wanted, *ctx.saved_tensors, ctx.transposed, ctx.precision, ctx.sm_budget))
    return *(next(gradients) if is_wanted else None for is_wanted in wanted), *[None] * 6


_forward.register_autograd(_differentiate, setup_context=_save)
