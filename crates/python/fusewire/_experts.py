"""The expert layer as its callers see it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusewire import _layer
from fusewire._activation import SWIGLU, Activation, check_activation
from fusewire._library import check_shape, check_tensors
from fusewire._linear import grouped_linear
from fusewire._operands import Precision, StoredWeights, Weights, autocast, is_transposed_view, parts_of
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
    sm_budget: int | None = None,
) -> Tensor:
    """Gives each token the sum of `gate * down(activation(up(x)))` over the experts that it has chosen.

    `x` is `[tokens, hidden]`, and `ids` and `gates` are `[tokens, top_k]`. An id that is no expert's, such as -1,
    leaves its choice out. `up` is `[experts, 2 * inner, hidden]`, or has `inner` features if the activation has no
    gate, and `down` is `[experts, hidden, inner]`. If they are `transposed`, each matrix is `[in, out]`.

    An `Activation` is fused into the products. Any other function of rows runs between them; it also gets a row of
    zeros for each choice that was left out, on which its gradient must be finite.

    Where no gradient can be asked for, nothing is saved and small batches take the decode kernels. An `sm_budget` keeps
    the products to that many SMs, so that they can run beside communication.
    """
    check_tensors(x=x, ids=ids, gates=gates)
    check_activation(activation)
    if not isinstance(activation, Activation):
        _layer.check_tokens(x, ids, gates)
        routing = sort_choices(_as_rows(ids), _as_rows(gates), parts_of("up", up)[0].size(0))
        rows = dispatch(_as_rows(x), routing)
        keywords: dict[str, Any] = {"transposed": transposed, "precision": precision, "sm_budget": sm_budget}
        rows = grouped_linear(rows, up, routing.offsets, up_bias, **keywords)
        units = activation(rows).to(rows.dtype)
        inner = Weights(*parts_of("down", down)).features("down", transposed)[2]
        check_shape("the result of activation", units, rows.shape[0], inner)
        rows = grouped_linear(units, down, routing.offsets, down_bias, **keywords)
        return combine(rows, routing).view(x.shape)

    up, up_scales, up_tensor_scales = parts_of("up", up)
    down, down_scales, down_tensor_scales = parts_of("down", down)
    is_stored = up_scales is not None
    x, (up, down) = autocast(x, [up, down], is_stored or precision is not None)
    if not is_stored and is_transposed_view(up) and is_transposed_view(down):
        up, down, transposed = up.mT, down.mT, not transposed

    function, gate, clamp = activation
    limits = None if clamp is None else [float(field) for field in clamp]
    tensors = x, ids, gates, up, down, up_bias, down_bias
    arguments = *tensors, up_scales, up_tensor_scales, down_scales, down_tensor_scales, function, gate, limits
    options = bool(transposed), precision, sm_budget
    is_trained = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
    # Under `vmap`, a tensor does not show that it needs a gradient.
    if not is_trained and not torch._C._are_functorch_transforms_active():
        return _layer.inference(*arguments, *options)
    frozen = not (torch.is_grad_enabled() and (up.requires_grad or down.requires_grad))
    return _layer.forward(*arguments, *options, frozen)[0]


def _as_rows(tensor: Tensor) -> Tensor:
    return torch.atleast_2d(tensor).flatten(0, -2)
