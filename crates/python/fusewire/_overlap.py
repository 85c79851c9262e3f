"""Autograd through a move between ranks that starts in one place and is waited for in another.

The backward pass visits those places in the opposite order, so it overlaps whatever the forward pass did.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fusewire._library import Context

Wait = Callable[[], tuple[Tensor, ...]]
# It starts a move of its arguments, and returns at once.
Move = Callable[..., Wait]


def start(move: Move, adjoint: Move, *tensors: Tensor) -> Wait:
    """`move(*tensors)`, whose gradients go back by `adjoint`."""
    flight = _Flight(move, adjoint)
    link = _Start.apply(flight, *tensors)
    return lambda: _Finish.apply(flight, link)


@dataclass
class _Flight:
    move: Move
    adjoint: Move
    wait: Wait | None = None

    def land(self) -> tuple[Tensor, ...]:
        """Lets go of the buffers too, which would otherwise live as long as the graph."""
        wait, self.wait = self.wait, None
        assert wait is not None
        return wait()


class _Start(torch.autograd.Function):
    """Gives an empty tensor, which only links the two nodes."""

    @staticmethod
    def forward(ctx: Context, flight: _Flight, *tensors: Tensor) -> Tensor:
        ctx.flight, flight.wait = flight, flight.move(*tensors)
        return tensors[0].new_empty(0, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Context, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.flight.land()


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, flight: _Flight, link: Tensor) -> tuple[Tensor, ...]:
        ctx.flight = flight
        return flight.land()

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, *gradients: Tensor) -> tuple[None, Tensor]:
        ctx.flight.wait = ctx.flight.adjoint(*gradients)
        return None, gradients[0].new_empty(0, dtype=torch.float32)
