"""The expert layer's operations: inference, and the two passes of training."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewire import _native
from fusewire._library import (
    Context,
    are_symbolic,
    as_budget,
    check_shape,
    has_data,
    inference_operation,
    operation,
    training_operation,
    unknown_size,
)
from fusewire._operands import Weights, new_seed

_ARGUMENTS = (
    "Tensor x, Tensor ids, Tensor gates, Tensor up, Tensor down, Tensor? up_bias, Tensor? down_bias, "
    "Tensor? up_scales, Tensor? up_tensor_scales, Tensor? down_scales, Tensor? down_tensor_scales, "
    "str function, str gate, float[]? clamp, bool transposed, str? precision, int? sm_budget"
)
# Those that can have gradients. They come before the other tensors, and the tensors before the options.
_DIFFERENTIABLE = "x", "ids", "gates", "up", "down", "up_bias", "down_bias"
_FIRST_SCALES, _TENSORS = len(_DIFFERENTIABLE), _ARGUMENTS.count("Tensor")


def check_tokens(x: Tensor, ids: Tensor, gates: Tensor) -> None:
    """The crates see only rows, and would take `[batch, sequence]` for `[sequence, batch]`."""
    shape = ids.shape
    if gates.shape != shape:
        raise ValueError(f"gates has the shape {list(gates.shape)}, but ids has {list(shape)}")
    if not shape or x.shape[:-1] != shape[:-1]:
        raise ValueError(f"x has the shape {list(x.shape)}, but must have the tokens of ids, which has {list(shape)}")


class _Call:
    """`_ARGUMENTS`, which every operation has."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.x, self.ids, self.gates, up, down, self.up_bias, self.down_bias = arguments[:_FIRST_SCALES]
        up_scales, up_tensor_scales, down_scales, down_tensor_scales = arguments[_FIRST_SCALES:_TENSORS]
        self.up = Weights(up, up_scales, up_tensor_scales)
        self.down = Weights(down, down_scales, down_tensor_scales)
        self.activation: _native.Activation = tuple(arguments[_TENSORS:-3])
        self.transposed, self.precision, self.sm_budget = arguments[-3:]

    def check(self) -> tuple[int, int, int]:
        """Returns the experts, `hidden` and `inner`. The crates check the rest, but see a stack as one matrix."""
        up, down = self.up, self.down
        count, hidden, inner = down.features("down", self.transposed)
        if up.features("up", self.transposed)[0] != count:
            raise ValueError(f"up has {up.values.shape[0]} experts, but down has {count}")
        check_tokens(self.x, self.ids, self.gates)
        up.check("up", self.x, self.precision)
        down.check("down", self.x, self.precision)
        if up.quantization(transposed=False) != down.quantization(transposed=False):
            raise TypeError(f"down is {down.values.dtype}, but up is {up.values.dtype}: they have one format")
        if self.up_bias is not None:
            check_shape("up_bias", self.up_bias, count, "features")
        if self.down_bias is not None:
            check_shape("down_bias", self.down_bias, count, "features")
        return count, hidden, inner

    def for_native(self) -> tuple[tuple[Tensor, Tensor, Tensor], "_native.Experts"]:
        operands = self.up.operand(self.precision), self.down.operand(self.precision)
        experts = self.up.values.shape[0], operands, (self.up_bias, self.down_bias), self.activation, self.transposed
        return (self.x, self.ids, self.gates), experts

    def training(self, frozen: bool) -> "_native.Training":
        return frozen, as_budget(self.sm_budget)

    def saved_lens(self, frozen: bool) -> tuple[int, int]:
        sizes, choices = self.check(), (math.prod(self.ids.shape[:-1]), self.ids.size(-1))
        if not self.x.is_cuda:
            return 0, 0
        if are_symbolic(*choices, *sizes):
            return unknown_size(), unknown_size()
        quantization = self.up.quantization(self.transposed) or self.precision or "none"
        return _native.saved_lens(*choices, sizes, self.activation, quantization, frozen)


@inference_operation(f"experts_inference({_ARGUMENTS}) -> Tensor")
def inference(*arguments: Any) -> Tensor:
    call = _Call(arguments)
    call.check()
    y = torch.empty_like(call.x, memory_format=torch.contiguous_format)
    if has_data(y):
        _native.experts_inference(*call.for_native(), as_budget(call.sm_budget), y)
    return y


@operation(
    "experts_backward(Tensor dy, Tensor routing, Tensor saved, Tensor? seed, bool[] wanted, bool frozen, "
    f"{_ARGUMENTS}) -> Tensor[]"
)
def _backward(
    dy: Tensor, routing: Tensor, saved: Tensor, seed: Tensor | None, wanted: list[bool], frozen: bool, *arguments: Any
) -> list[Tensor]:
    """The gradients that are `wanted` of the `_DIFFERENTIABLE` arguments."""
    call, is_wanted = _Call(arguments), dict(zip(_DIFFERENTIABLE, wanted, strict=True))

    def allocate(name: str) -> Tensor | None:
        like = arguments[_DIFFERENTIABLE.index(name)]
        return like.new_empty(like.shape) if is_wanted[name] else None

    # `dup` can wait until the workspace is freed, if `dproduct` is kept meanwhile. That pays where it is the smaller.
    count, width, hidden = call.up.features("up", call.transposed)
    can_defer = is_wanted["up"] and dy.is_cuda and has_data(dy) and call.precision is None
    defers_up = can_defer and call.ids.numel() < count * hidden
    dx, dgates, ddown, dup_bias, ddown_bias = map(allocate, ("x", "gates", "down", "up_bias", "down_bias"))
    dup, dproduct = (None, dy.new_empty(call.ids.numel(), width)) if defers_up else (allocate("up"), None)
    if has_data(dy):
        outputs = dx, dgates, dup, ddown, dup_bias, ddown_bias, dproduct
        _native.experts_backward(*call.for_native(), call.training(frozen), dy, (routing, saved), seed, outputs)
    if dproduct is not None:
        dup = call.up.values.new_empty(call.up.values.shape)
        _native.experts_up_wgrad(*call.for_native(), call.training(frozen), dproduct, routing, dup)
    return [gradient for gradient in (dx, dgates, dup, ddown, dup_bias, ddown_bias) if gradient is not None]


def _save(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    *arguments, ctx.frozen = inputs
    ctx.options = arguments[_TENSORS:]
    ctx.save_for_backward(*output[1:], *arguments[:_TENSORS])
    # Otherwise autograd would make zeros of the size of `saved`.
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Context, dy: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if dy is None:
        return (None,) * len(ctx.needs_input_grad)
    routing, saved, *tensors = ctx.saved_tensors
    arguments, wanted = [*tensors, *ctx.options], list(ctx.needs_input_grad[: len(_DIFFERENTIABLE)])
    seed = new_seed(dy, _Call(arguments).precision)
    found = iter(_backward(dy, routing, saved, seed, wanted, ctx.frozen, *arguments))
    others = [None] * (len(ctx.needs_input_grad) - len(wanted))
    return *(next(found) if is_wanted else None for is_wanted in wanted), *others


@training_operation(f"experts_forward({_ARGUMENTS}, bool frozen) -> (Tensor, Tensor, Tensor)", _save, _differentiate)
def forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and the bytes of the routing and the activations. `frozen` weights get no gradients."""
    call, frozen = _Call(arguments[:-1]), arguments[-1]
    routing, saved = (call.x.new_empty(length, dtype=torch.uint8) for length in call.saved_lens(frozen))
    outputs = call.x.new_empty(call.x.shape), routing, saved
    if has_data(call.x):
        _native.experts_forward(*call.for_native(), call.training(frozen), *outputs)
    return outputs
