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

# The types of argument that ask nothing of the dispatcher.
_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None), bool, int, str, list})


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


def training_operation(schema: str, save: Operation, differentiate: Operation) -> Callable[[Operation], Operation]:
    """As `operation` with `register_autograd`, for one whose host time counts.

    The dispatcher's Python takes longer than all the rest of a call, so it is skipped unless something is tracing.
    """

    def define(function: Operation) -> Operation:
        dispatched, direct = operation(schema)(function), _refusing_tangents(function)
        dispatched.register_autograd(differentiate, setup_context=save)

        class Fusewire(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Context, *inputs: object) -> object:
                output = direct(*inputs)
                save(ctx, inputs, output)
                return output

            backward = staticmethod(differentiate)

        def call(*arguments: Any) -> Any:
            is_transformed = torch._C._are_functorch_transforms_active()
            return (dispatched if is_transformed or _is_traced(arguments) else Fusewire.apply)(*arguments)

        return call

    return define


def inference_operation(schema: str) -> Callable[[Operation], Operation]:
    """As `training_operation`, for one that never meets a gradient."""
    name, signature = _split(schema)

    def define(function: Operation) -> Operation:
        direct = _refusing_tangents(function)
        torch.library.define(f"fusewire::{name}", signature)
        torch.library.impl(f"fusewire::{name}", "default", direct)
        torch.library.register_fake(f"fusewire::{name}", _shape_function(name, function))
        dispatched = getattr(torch.ops.fusewire, name).default
        return lambda *arguments: (dispatched if _is_traced(arguments) else direct)(*arguments)

    return define


def _is_traced(arguments: Sequence[Any]) -> bool:
    """The first argument is a tensor."""
    if torch.compiler.is_compiling() or not _PLAIN.issuperset(map(type, arguments)) or arguments[0].is_meta:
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


def check_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}, but must be a Tensor")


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
    check_tensors(offsets=offsets)
    return offsets.int() if offsets.dtype == torch.int64 else offsets


def group_count(offsets: Tensor) -> int:
    check_shape("offsets", offsets, "groups + 1")
    check_positive("the length of offsets", offsets.shape[0])
    return offsets.shape[0] - 1
