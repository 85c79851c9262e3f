"""A batch's way to the ranks that have its experts, and back."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fusewire import _native, _overlap
from fusewire._overlap import Wait


def new_plan(exchange: _native.Exchange, ids: Tensor) -> Tensor:
    """It starts with the count of the tokens for each rank."""
    plan = ids.new_empty(exchange.plan_len(len(ids)), dtype=torch.int32)
    exchange.plan(ids, plan)
    return plan


class Trip(NamedTuple):
    """The exchanges of one batch, forward and backward."""

    exchange: _native.Exchange
    fp8: bool
    group: dist.ProcessGroup
    ids: Tensor
    plan: Tensor
    sent: list[int]
    """The packets for each rank."""
    received: list[int]

    def send(self, x: Tensor, gates: Tensor) -> Wait:
        """Starts the tokens on their way. What arrives is tokens, their ids among this rank's experts, and gates."""
        return _overlap.start(self._pack, lambda dx, _, dgates: self._sum(dx, dgates), x, gates)

    def send_back(self, y: Tensor) -> Wait:
        """Starts the outputs on their way. What arrives is their sum for each token."""
        return _overlap.start(self._sum, self._spread, y)

    def _pack(self, x: Tensor, gates: Tensor) -> Wait:
        packets = x.new_empty(sum(self.sent), self.exchange.packet_len(), dtype=torch.uint8)
        self.exchange.pack(x, self.ids, gates, self.plan, packets)
        wait = _all_to_all(self.group, [packets], self.sent, self.received)
        return lambda: self._unpack(wait()[0], x.shape[1], x.dtype)

    def _unpack(self, packets: Tensor, hidden: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
        ids = packets.new_empty(len(packets), self.ids.shape[1], dtype=torch.int32)
        gates = torch.empty_like(ids, dtype=torch.float32)
        expanded = packets.new_empty(len(packets), hidden, dtype=dtype) if self.fp8 else None
        self.exchange.unpack(packets, expanded, ids, gates)
        return packets.view(dtype)[:, :hidden] if expanded is None else expanded, ids, gates

    def _spread(self, dy: Tensor) -> Wait:
        rows = dy.new_empty(sum(self.sent), dy.shape[1])
        self.exchange.spread(dy, self.plan, rows)
        return _all_to_all(self.group, [rows], self.sent, self.received)

    def _sum(self, *tensors: Tensor) -> Wait:
        def summed(rows: Tensor) -> Tensor:
            out = rows.new_empty(len(self.ids), rows.shape[1])
            self.exchange.sum(rows, self.plan, out)
            return out

        wait = _all_to_all(self.group, tensors, self.received, self.sent)
        return lambda: tuple(map(summed, wait()))


def _all_to_all(group: dist.ProcessGroup, tensors: Sequence[Tensor], sent: list[int], received: list[int]) -> Wait:
    arrived = tuple(tensor.new_empty(sum(received), tensor.shape[1]) for tensor in tensors)
    works = [
        dist.all_to_all_single(out, tensor.contiguous(), received, sent, group, async_op=True)
        for out, tensor in zip(arrived, tensors, strict=True)
    ]

    def wait() -> tuple[Tensor, ...]:
        for work in works:
            work.wait()
        return arrived

    return wait
