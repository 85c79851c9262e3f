"""How an operation joins `torch.library`, and the checks that operations share.

One function is both the implementation and the shape function. It checks its arguments and allocates its outputs, and
then calls the native module if the tensors have data.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad

Operation = Callable[..., Any]
# What autograd passes from `setup_context` to `backward`.
Context = Any


def operation(schema: str) -> Callable[[Operation], torch.library.CustomOpDef]:
    """Makes a function `torch.ops.fusewire.<name>`. Differentiating it raises, unless `register_autograd` follows."""
    name, signature = _split(schema)

    def define(function: Operation) -> torch.library.CustomOpDef:
        defined = torch.library.custom_op(
            f"fusewire::{name}", _refusing_tangents(function), mutates_args=(), schema=signature
        )
        defined.register_fake(_shape_function(name, function))
        return defined

    return define


def inference_operation(schema: str) -> Callable[[Operation], Operation]:
    """As `operation`, for one that never meets a gradient and whose host time counts.

    It skips autograd's Python, and the dispatcher too unless something is tracing the call.
    """
    name, signature = _split(schema)

    def define(function: Operation) -> Operation:
        direct = _refusing_tangents(function)
        torch.library.define(f"fusewire::{name}", signature)
        torch.library.impl(f"fusewire::{name}", "default", direct)
        torch.library.register_fake(f"fusewire::{name}", _shape_function(name, function))
        dispatched = getattr(torch.ops.fusewire, name).default
        return lambda first, *others: (dispatched if _is_traced(first) else direct)(first, *others)

    return define


def _is_traced(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or type(tensor) is not Tensor or tensor.is_meta:
        return True
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def _refusing_tangents(function: Operation) -> Operation:
    """PyTorch would give the outputs tangents of zero."""

    def checked(*arguments: object) -> object:
        if forward_ad._current_level >= 0:
            raise NotImplementedError("Fusewire's operations have no forward-mode derivatives")
        return function(*arguments)

    return checked


def _split(schema: str) -> tuple[str, str]:
    name, parenthesis, rest = schema.partition("(")
    return name, parenthesis + rest


def _shape_function(name: str, function: Operation) -> Operation:
    """PyTorch also calls it when only some tensors are on the meta device, which must not pass for a result."""

    def tensors(arguments: Sequence[object]) -> Iterator[tuple[str, Tensor]]:
        for parameter, argument in zip(getattr(torch.ops.fusewire, name).default._schema.arguments, arguments):  # noqa: B905
            values = argument if isinstance(argument, list) else [argument]
            yield from ((parameter.name, value) for value in values if isinstance(value, Tensor))

    def shapes(*arguments: object) -> object:
        (first_name, first), *others = tensors(arguments)
        for other_name, other in others:
            if other.device != first.device:
                raise ValueError(f"{other_name} is on {other.device}, but {first_name} is on {first.device}")
        return function(*arguments)

    return shapes


def has_data(tensor: Tensor) -> bool:
    """False while a shape function runs."""
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def are_symbolic(*sizes: int) -> bool:
    """Whether a compiler has left some of `sizes` open. What the crates compute from them is then `unknown_size`."""
    return any(isinstance(size, torch.SymInt) for size in sizes)


def unknown_size() -> Any:
    return torch.library.get_ctx().new_dynamic_size()


def check_shape(name: str, tensor: Tensor, *wanted: int | str) -> None:
    """Refuses any shape but `wanted`, in which a name stands for any size."""
    pairs = zip(tensor.shape, wanted, strict=False)
    if tensor.dim() != len(wanted) or any(size != other for size, other in pairs if not isinstance(other, str)):
        raise ValueError(f"{name} has the shape {list(tensor.shape)}, but must have [{', '.join(map(str, wanted))}]")


def check_positive(name: str, value: int) -> None:
    if value < 1:
        raise ValueError(f"{name} is {value}, but must be at least 1")


def as_budget(sm_budget: int | None) -> int:
    if sm_budget is None:
        return sys.maxsize
    if sm_budget < 2:
        raise ValueError(f"sm_budget is {sm_budget}, but must be at least 2")
    return sm_budget


def as_offsets(offsets: Tensor) -> Tensor:
    """`cumsum` gives int64."""
    if not isinstance(offsets, Tensor):
        raise TypeError(f"offsets is a {type(offsets).__name__}, but must be a Tensor")
    return offsets.int() if offsets.dtype == torch.int64 else offsets


def group_count(offsets: Tensor) -> int:
    check_shape("offsets", offsets, "groups + 1")
    check_positive("the length of offsets", offsets.shape[0])
    return offsets.shape[0] - 1
