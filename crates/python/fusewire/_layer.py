"""The expert layer's operations: inference, and the two passes of training."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewire import _native
from fusewire._library import Context, are_symbolic, has_data, inference_operation, operation, unknown_size
from fusewire._operands import Precision, Weights, new_seed

_ARGUMENTS = (
    "Tensor x, Tensor ids, Tensor gates, Tensor up, Tensor down, Tensor? up_bias, Tensor? down_bias, "
    "Tensor? up_scales, Tensor? up_tensor_scales, Tensor? down_scales, Tensor? down_tensor_scales, "
    "str function, str gate, float[]? clamp, bool transposed, str? precision"
)
# How many of them can have gradients, and how many are tensors.
_DIFFERENTIABLE, _TENSORS = 7, 11


class _Call(NamedTuple):
    """`_ARGUMENTS`, which every operation ends with."""

    x: Tensor
    ids: Tensor
    gates: Tensor
    up: Tensor
    down: Tensor
    up_bias: Tensor | None
    down_bias: Tensor | None
    up_scales: Tensor | None
    up_tensor_scales: Tensor | None
    down_scales: Tensor | None
    down_tensor_scales: Tensor | None
    function: str
    gate: str
    clamp: list[float] | None
    transposed: bool
    precision: Precision

    def weights(self) -> tuple[Weights, Weights]:
        up = Weights(self.up, self.up_scales, self.up_tensor_scales)
        return up, Weights(self.down, self.down_scales, self.down_tensor_scales)

    def check(self) -> tuple[int, int, int]:
        """Returns the experts, `hidden` and `inner`. The crates check the rest, but see a stack as one matrix."""
        up, down = self.weights()
        count, hidden, inner = down.features("down", self.transposed)
        if up.features("up", self.transposed)[0] != count:
            raise ValueError(f"up has {self.up.shape[0]} experts, but down has {count}")
        up.check_precision("up", self.x, self.precision)
        return count, hidden, inner

    def for_native(self) -> tuple[tuple[Tensor, Tensor, Tensor], "_native.Experts"]:
        up, down = self.weights()
        operands = up.operand(self.precision), down.operand(self.precision)
        experts = self.up.shape[0], operands, (self.up_bias, self.down_bias), self.activation(), self.transposed
        return (self.x, self.ids, self.gates), experts

    def activation(self) -> "_native.Activation":
        return self.function, self.gate, self.clamp

    def quantization(self) -> str:
        if self.up_scales is not None:
            return "fp8" if self.weights()[0].is_stored_fp8() else "weights_only"
        return self.precision or "none"

    def saved_lens(self, frozen: bool) -> tuple[int, int]:
        sizes, choices = self.check(), (math.prod(self.ids.shape[:-1]), self.ids.size(-1))
        if not self.x.is_cuda:
            return 0, 0
        if are_symbolic(*choices, *sizes):
            return unknown_size(), unknown_size()
        return _native.saved_lens(*choices, sizes, self.activation(), self.quantization(), frozen)


@inference_operation(f"experts_inference({_ARGUMENTS}) -> Tensor")
def inference(*arguments: Any) -> Tensor:
    call = _Call(*arguments)
    call.check()
    y = torch.empty_like(call.x, memory_format=torch.contiguous_format)
    if has_data(y):
        _native.experts_inference(*call.for_native(), y)
    return y


@operation(f"experts_forward(bool frozen, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)")
def forward(frozen: bool, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and the bytes of the routing and the activations. `frozen` weights get no gradients."""
    call = _Call(*arguments)
    routing, saved = (call.x.new_empty(length, dtype=torch.uint8) for length in call.saved_lens(frozen))
    outputs = call.x.new_empty(call.x.shape), routing, saved
    if has_data(call.x):
        _native.experts_forward(*call.for_native(), frozen, *outputs)
    return outputs


@operation(
    "experts_backward(Tensor dy, Tensor routing, Tensor saved, Tensor? seed, bool[] wanted, bool frozen, "
    f"{_ARGUMENTS}) -> Tensor[]"
)
def _backward(
    dy: Tensor, routing: Tensor, saved: Tensor, seed: Tensor | None, wanted: list[bool], frozen: bool, *arguments: Any
) -> list[Tensor]:
    """The gradients that are `wanted` of the first seven arguments of the call."""
    call = _Call(*arguments)

    def allocate(index: int) -> Tensor | None:
        return arguments[index].new_empty(arguments[index].shape) if wanted[index] else None

    # The largest gradient comes last, when the workspace has been freed.
    defers_up = wanted[3] and dy.is_cuda and call.precision is None
    dx, dgates, ddown, dup_bias, ddown_bias = map(allocate, (0, 2, 4, 5, 6))
    width = call.weights()[0].features("up", call.transposed)[1]
    dup, dproduct = (None, dy.new_empty(call.ids.numel(), width)) if defers_up else (allocate(3), None)
    if has_data(dy):
        outputs = dx, dgates, dup, ddown, dup_bias, ddown_bias, dproduct
        _native.experts_backward(*call.for_native(), frozen, dy, (routing, saved), seed, outputs)
    if dproduct is not None:
        dup = call.up.new_empty(call.up.shape)
        if has_data(dy):
            _native.experts_up_wgrad(*call.for_native(), dproduct, routing, dup)
    return [gradient for gradient in (dx, dgates, dup, ddown, dup_bias, ddown_bias) if gradient is not None]


def _save(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.frozen, *arguments = inputs
    ctx.options = arguments[_TENSORS:]
    ctx.save_for_backward(*output[1:], *arguments[:_TENSORS])
    # Otherwise autograd would make zeros of the size of `saved`.
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Context, dy: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if dy is None:
        return (None,) * len(ctx.needs_input_grad)
    routing, saved, *tensors = ctx.saved_tensors
    call, wanted = _Call._make([*tensors, *ctx.options]), list(ctx.needs_input_grad[1:][:_DIFFERENTIABLE])
    found = iter(_backward(dy, routing, saved, new_seed(dy, call.precision), wanted, ctx.frozen, *call))
    return None, *(next(found) if is_wanted else None for is_wanted in wanted), *[None] * (len(call) - len(wanted))


forward.register_autograd(_differentiate, setup_context=_save)
