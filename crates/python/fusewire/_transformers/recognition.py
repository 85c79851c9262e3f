"""Finds which of the fused activations an experts module has, if any.

Names are not trusted. The module's own code runs on a probe that reaches past any clamp, and only an activation that
gives the same values is fused. Otherwise that code runs between the two products.

The probe's `self` is a stand-in, which has a few settings and lets nothing else be read. So the result holds for every
module with that code and those settings, and a compiled graph is guarded by all that it depends on.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, get_args

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar
from transformers.activations import ACT2CLS

from fusewire import _native
from fusewire._activation import Activation, Clamp, Function, Gate

# Where models keep the numbers of a clamp.
_SETTINGS = ("limit", "swiglu_limit", "alpha", "swiglu_alpha")
_ABSENT = "absent"
# What an activation module may have. The GELUs keep their function in `act`.
_PLAIN = {*vars(torch.nn.Module()), "inplace", "act"}
_MAGNITUDES = [0.03, 0.4, 0.9, 1.7, 2.6, 4.1, 6.3, 9.5, 23.0, 120.0, 3e3, 7e4, 1e9]
_PROBE = list(itertools.product([sign * magnitude for magnitude in _MAGNITUDES for sign in (1, -1)], repeat=2))


def activation_of(module: Any) -> Activation | Callable[[Tensor], Tensor]:
    attributes = module.__dict__
    gate: Gate = "none" if not module.has_gate else "halves" if module.is_concatenated else "interleaved"
    act_fn, act, is_patched = attributes.get("act_fn"), None, "_apply_gate" in attributes
    if "act_fn" in module._modules:
        own = module._modules["act_fn"]
        act_fn, act = type(own), own.__dict__.get("act")
        is_patched = is_patched or bool(own._forward_hooks) or bool(own._forward_pre_hooks) or "forward" in own.__dict__
    settings = [attributes.get(name, _ABSENT) for name in _SETTINGS]
    recognize = _recognize_while_compiling if torch.compiler.is_compiling() else _recognize
    found = None if is_patched else recognize(type(module)._apply_gate, act_fn, act, gate, *settings)
    if found is None:
        return module._apply_gate if module.has_gate else module.act_fn
    return found


def _recognize_while_compiling(*arguments: Any) -> Activation | None:
    # A number that differs from one layer to the next would become symbolic.
    fields = _constant(*[guard_scalar(value) if isinstance(value, int | float) else value for value in arguments])
    if fields is None:
        return None
    function, gate, clamp = fields
    return Activation(function, gate, None if clamp is None else Clamp(*clamp))


@torch.compiler.assume_constant_result
def _constant(*arguments: Any) -> tuple[Any, ...] | None:
    """The compiler calls this as it is, where it would trace through the cache. Its constants are plain tuples."""
    found = _recognize(*arguments)
    return found and (found.function, found.gate, found.clamp and tuple(found.clamp))


class _StandIn:
    def __getattr__(self, name: str) -> Any:
        # `getattr` with a default would swallow an AttributeError.
        raise LookupError(name)


@functools.lru_cache(maxsize=1024)
def _recognize(apply_gate: Any, act_fn: Any, act: Any, gate: Gate, *settings: object) -> Activation | None:
    stand_in = _StandIn()
    known = {
        name: value for name, value in zip(_SETTINGS, settings, strict=True) if isinstance(value, int | float | None)
    }
    vars(stand_in).update(known)
    if act_fn in ACT2CLS.values():
        # transformers makes these with no arguments.
        vars(stand_in).update(act_fn=act_fn())
        if not _PLAIN.issuperset(vars(stand_in.act_fn)):
            return None
        vars(stand_in.act_fn).update(act=act)
    elif act_fn is not None and not isinstance(act_fn, type):
        vars(stand_in).update(act_fn=act_fn)

    probe = torch.tensor(_PROBE, dtype=torch.float64, device="cpu")
    features = {"none": probe[:, 0], "halves": probe.T, "interleaved": probe}[gate].reshape(1, -1).clone()
    try:
        theirs = stand_in.act_fn(features) if gate == "none" else apply_gate(stand_in, features)
    except (LookupError, RuntimeError, TypeError):
        # It reads more than the stand-in has, or has tensors of its own.
        return None
    numbers = [float(value) for value in known.values() if value is not None and value > 0]
    return next((candidate for candidate in _candidates(gate, numbers) if _gives(candidate, probe, theirs)), None)


def _candidates(gate: Gate, numbers: list[float]) -> Iterator[Activation]:
    yield from (Activation(function, gate) for function in get_args(Function))
    if gate != "none":
        alphas = [1.0, *(number for number in numbers if number != float("inf"))]
        for fields in itertools.product(numbers, alphas, (0.0, 1.0), (False, True)):
            yield Activation("silu", gate, Clamp(*fields))


def _gives(candidate: Activation, probe: Tensor, theirs: Tensor) -> bool:
    ours = probe.new_tensor([_native.units(candidate, *probe.T.tolist())])
    # `1 + erf(x)` loses the tail of a GELU. Its exact and its tanh form differ by far more than this allows.
    tail = 1e-6 * probe[:, 1].abs().clamp(min=1) * (probe[:, 0].abs() < 10)
    return theirs.shape == ours.shape and bool(((theirs - ours).abs() <= 1e-5 * ours.abs() + tail + 1e-12).all())
