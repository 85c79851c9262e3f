"""The activations that the experts' kernels fuse."""

from typing import Literal, NamedTuple

Function = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2", "sigmoid"]
Gate = Literal["halves", "interleaved", "none"]


class Clamp(NamedTuple):
    """Makes SwiGLU `g * sigmoid(alpha * g) * (up.clamp(-limit, limit) + offset)`, where `g = gate.clamp(max=limit)`.

    gpt-oss has `Clamp(7.0, alpha=1.702, offset=1.0)`, and DeepSeek-V4 an `alpha` of 1 and an `offset` of 0. With
    `after_activation`, the limit applies to `gate * sigmoid(alpha * gate)` in place of `gate`.
    """

    limit: float
    alpha: float
    offset: float
    after_activation: bool = False


class Activation(NamedTuple):
    """`function(gate) * up`, which is SwiGLU by default.

    `gate` says where those two are among the first product's features: in its halves, or interleaved, the gate's first
    either way. With "none" it is `function(up)`.
    """

    function: Function = "silu"
    gate: Gate = "halves"
    clamp: Clamp | None = None


SWIGLU = Activation()


def check_activation(activation: object) -> None:
    """Checks the types. The native calls check the names and the numbers."""
    if isinstance(activation, Activation):
        function, gate, clamp = activation
        if not (isinstance(function, str) and isinstance(gate, str)):
            raise TypeError(f"activation is {activation!r}, but its function and its gate must be names")
        if clamp is not None and not isinstance(clamp, Clamp):
            raise TypeError(f"clamp is {clamp!r}, but must be a Clamp")
    elif not callable(activation):
        raise TypeError(f"activation is {activation!r}, but must be an Activation or a function of a tensor")
