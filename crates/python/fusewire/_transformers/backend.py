"""The functions that transformers calls in place of an experts module's `forward`."""

from typing import Any

import torch
from torch import Tensor

from fusewire._cast_cache import weight_of
from fusewire._experts import experts
from fusewire._operands import Precision, StoredWeights, autocast_dtype
from fusewire._transformers.recognition import activation_of

# The values of `experts_implementation`.
IMPLEMENTATIONS: dict[str, Precision] = {"fusewire": None, "fusewire_fp8": "fp8", "fusewire_nvfp4": "nvfp4"}


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, *, precision: Precision = None
) -> Tensor:
    up, up_bias, down_bias = (module.gate_up_proj if module.has_gate else module.up_proj), None, None
    if module.has_bias:
        up_bias = module.gate_up_proj_bias if module.has_gate else module.up_proj_bias
        down_bias = module.down_proj_bias
    down = module.down_proj
    if precision:
        up, down = weight_of(module, up), weight_of(module, down)
    # As in transformers' own back ends, tokens come in any type and leave in it.
    x, dtype = hidden_states, torch.bfloat16 if precision else up.dtype
    if x.dtype != dtype and autocast_dtype(x) is None:
        x = x.to(dtype)
    y = experts(
        x,
        top_k_index,
        top_k_weights,
        up,
        down,
        up_bias=up_bias,
        down_bias=down_bias,
        activation=activation_of(module),
        transposed=module.is_transposed,
        precision=precision,
    )
    return y if y.dtype == hidden_states.dtype else y.to(hidden_states.dtype)


def fp8_experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """For `FP8Experts`. Tokens are scaled by their own amaxes, so a checkpoint's static ones are not read."""
    down = _stored(module, module.down_proj, module.down_proj_scale_inv, halves=False)
    if module.has_gate:
        up = _stored(module, module.gate_up_proj, module.gate_up_proj_scale_inv, halves=True)
    else:
        up = _stored(module, module.up_proj, module.up_proj_scale_inv, halves=False)
    y = experts(hidden_states.bfloat16(), top_k_index, top_k_weights, up, down, activation=activation_of(module))
    return y.to(hidden_states.dtype)


def _stored(module: Any, codes: Tensor, scales: Tensor, *, halves: bool) -> StoredWeights:
    """Checkpoints quantize the gate and up projections apart, and the loader joins them."""
    if codes.dtype == torch.int8:
        return StoredWeights(codes, scales)
    if module.block_size is not None and tuple(module.block_size) != (128, 128):
        raise ValueError(f"weight_block_size is {module.block_size}, but the kernels take [128, 128] or none")
    return StoredWeights(codes, scales.unflatten(1, (2, -1)) if halves and scales.shape[1] % 2 == 0 else scales)
