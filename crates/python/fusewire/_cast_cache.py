"""Keeps the cast of a parameter until the parameter changes.

It is consulted inside the operations, so a compiled graph has it too.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from fusewire._casts import Quantized


class _Entry(NamedTuple):
    parameter: weakref.ref[Tensor]
    version: int
    cast: Quantized


# By storage, since autograd and checkpointing hand a parameter back detached. A cast goes when its storage does.
_entries: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, _Entry]] = weakref.WeakKeyDictionary()
# What stands in for a parameter: see `for_one_call`.
_owners: weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.ref[Tensor]] = weakref.WeakKeyDictionary()


def cached(weight: Tensor, recipe: str, cast: Callable[[], Quantized]) -> Quantized:
    """`cast()`, or what it gave before. A cast is kept only if `weight` is a parameter, whose changes can be seen."""
    # A graph must follow the weights when it is replayed, and inference tensors count no versions.
    if weight.is_inference() or (weight.is_cuda and torch.cuda.is_current_stream_capturing()):
        return cast()
    storage, key = weight.untyped_storage(), _key(weight, recipe)
    entry = _entries.get(storage, {}).get(key)
    if entry is not None and (parameter := entry.parameter()) is not None and parameter._version == entry.version:
        return entry.cast
    owner = _owners.get(storage) or (weakref.ref(weight) if isinstance(weight, torch.nn.Parameter) else None)
    if owner is None or (parameter := owner()) is None:
        return cast()
    _forget_freed()
    entry = _entries.setdefault(storage, {})[key] = _Entry(owner, parameter._version, cast())
    return entry.cast


def for_one_call(weight: Tensor) -> Tensor:
    """A view whose cast serves one call and its backward pass. It is for sharded parameters, which change unseen."""
    view = weight.view_as(weight)
    _owners[view.untyped_storage()] = weakref.ref(view)
    _entries.pop(view.untyped_storage(), None)
    return view


def weight_of(module: torch.nn.Module, weight: Tensor) -> Tensor:
    """A parameter that is about to be cast. FSDP2 refills one without raising its version."""
    is_sharded = "_is_fsdp_managed_module" in module.__dict__ and not torch.compiler.is_compiling()
    return for_one_call(weight) if is_sharded else weight


def _key(weight: Tensor, recipe: str) -> Hashable:
    """A cast serves only the stream that made it, since nothing orders it before the work of another."""
    stream = torch.cuda.current_stream(weight.device).cuda_stream if weight.is_cuda else None
    return recipe, stream, weight.storage_offset(), weight.shape, weight.stride()


def _forget_freed() -> None:
    """FSDP shrinks the storage of a layer that it is done with. Casts of all layers would undo its sharding."""
    for storage in [storage for storage in _entries if storage.nbytes() == 0]:
        del _entries[storage]


def _forget_trained(*_: object) -> None:
    """Fused and sharded optimizers change a parameter without raising its version."""
    for entries in list(_entries.values()):
        for key, entry in list(entries.items()):
            if (parameter := entry.parameter()) is None or parameter.requires_grad:
                del entries[key]


register_optimizer_step_post_hook(_forget_trained)
