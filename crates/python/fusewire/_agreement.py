"""How the ranks find out that they disagree, so that all of them raise and none waits."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DeviceMesh

# The type of a call's tokens, and whether gradients will come back.
Call = tuple[torch.dtype, bool]

_DTYPES = torch.bfloat16, torch.float16, torch.float32
# None stands for a rank whose arguments do not fit.
_CALLS = [None, *((dtype, has_gradients) for dtype in _DTYPES for has_gradients in (False, True))]


def check_settings(mesh: DeviceMesh, settings: dict[str, object]) -> None:
    everyones: list[Any] = [None] * mesh.size()
    dist.all_gather_object(everyones, settings, mesh.get_group())
    for rank, theirs in enumerate(everyones):
        for name, first in everyones[0].items():
            if theirs[name] != first:
                raise ValueError(f"{name} is {first} on rank 0, but {theirs[name]} on rank {rank}")


def share_counts(mesh: DeviceMesh, call: Call | None, counts: Tensor) -> Tensor:
    """Every rank's `counts` on the host, if all make the same `call`. It is the one read from the device.

    A rank that has refused its arguments takes part with None, and then raises its own error.
    """
    own = torch.nn.functional.pad(counts.flatten().int(), (1, 0), value=_CALLS.index(call))
    everyones = own.new_empty(mesh.size() * len(own))
    dist.all_gather_into_tensor(everyones, own, mesh.get_group())
    everyones = everyones.cpu().view(mesh.size(), -1)
    if call is not None:
        _check_calls([_CALLS[index] for index in everyones[:, 0].tolist()])
    return everyones[:, 1:].unflatten(1, counts.shape)


def _check_calls(calls: list[Call | None]) -> None:
    if None in calls:
        raise ValueError(f"x, ids or gates do not fit the experts on rank {calls.index(None)}, which says why")
    first, *others = (f"{dtype} with{'' if has else 'out'} gradients" for dtype, has in filter(None, calls))
    for rank, other in enumerate(others, 1):
        if other != first:
            raise ValueError(f"x is {first} on rank 0, but {other} on rank {rank}")
