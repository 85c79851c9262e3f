"""The expert layer as its callers see it."""

from collections.abc import Callable

import torch
from torch import Tensor

from fusewire import _layer
from fusewire._activation import SWIGLU, Activation
from fusewire._linear import grouped_linear
from fusewire._operands import Precision, StoredWeights, Weights, autocast_dtype, is_transposed_view
from fusewire._routing import combine, dispatch, sort_choices


def experts(
    x: Tensor,
    ids: Tensor,
    gates: Tensor,
    up: Tensor | StoredWeights,
    down: Tensor | StoredWeights,
    *,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation | Callable[[Tensor], Tensor] = SWIGLU,
    transposed: bool = False,
    precision: Precision = None,
) -> Tensor:
    """Gives each token the sum of `gate * down(activation(up(x)))` over the experts that it has chosen.

    `x` is `[tokens, hidden]`, and `ids` and `gates` are `[tokens, top_k]`. An id that is no expert's, such as -1,
    leaves its choice out. `up` is `[experts, 2 * inner, hidden]`, or has `inner` features if the activation has no
    gate, and `down` is `[experts, hidden, inner]`. If they are `transposed`, each matrix is `[in, out]`.

    An `Activation` is fused into the products. Any other function of rows runs between them. Where no gradient can be
    asked for, nothing is saved and small batches take the decode kernels.
    """
    if not isinstance(activation, Activation):
        routing = sort_choices(ids.flatten(0, -2), gates.flatten(0, -2), Weights.of("up", up).values.size(0))
        rows = dispatch(x.flatten(0, -2), routing)
        rows = grouped_linear(rows, up, routing.offsets, up_bias, transposed=transposed, precision=precision)
        rows = activation(rows).to(rows.dtype)
        rows = grouped_linear(rows, down, routing.offsets, down_bias, transposed=transposed, precision=precision)
        return combine(rows, routing).view(x.shape)

    (up, *up_scales), (down, *down_scales) = Weights.of("up", up), Weights.of("down", down)
    is_stored = up_scales[0] is not None
    if (dtype := autocast_dtype(x)) is not None:
        x = x.to(torch.bfloat16 if is_stored or precision else dtype)
        if not (is_stored or precision):
            up, down = up.to(dtype), down.to(dtype)
    if not is_stored and is_transposed_view(up) and is_transposed_view(down):
        up, down, transposed = up.mT, down.mT, not transposed

    function, gate, clamp = activation
    limits = None if clamp is None else [float(field) for field in clamp]
    tensors = x, ids, gates, up, down, up_bias, down_bias
    arguments = *tensors, *up_scales, *down_scales, function, gate, limits
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        frozen = not (up.requires_grad or down.requires_grad)
        return _layer.forward(frozen, *arguments, transposed, precision)[0]
    return _layer.inference(*arguments, transposed, precision)
