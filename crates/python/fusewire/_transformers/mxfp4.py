"""Loads gpt-oss's MXFP4 checkpoints as they are stored.

transformers gives these experts no back end: its quantizer repacks them for Triton, or dequantizes them. So that
quantizer is replaced by one which does just the same, unless the model asks for Fusewire.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from fusewire._activation import Activation, Clamp
from fusewire._experts import experts
from fusewire._operands import StoredWeights
from fusewire._transformers.backend import IMPLEMENTATIONS

BLOCK = 32


class Mxfp4Experts(torch.nn.Module):
    """In place of `GptOssExperts`, with the tensors of the checkpoint under their own names."""

    def __init__(self, dense: Any) -> None:
        super().__init__()
        self.num_experts = dense.num_experts
        self.activation = Activation("silu", "interleaved", Clamp(dense.limit, dense.alpha, offset=1.0))
        self.gate_up_proj_blocks, self.gate_up_proj_scales = _blocks_and_scales(dense.gate_up_proj)
        self.down_proj_blocks, self.down_proj_scales = _blocks_and_scales(dense.down_proj)
        self.gate_up_proj_bias, self.down_proj_bias = dense.gate_up_proj_bias, dense.down_proj_bias

    def forward(self, hidden_states: Tensor, router_indices: Tensor, routing_weights: Tensor) -> Tensor:
        y = experts(
            hidden_states.bfloat16(),
            router_indices,
            routing_weights,
            StoredWeights(self.gate_up_proj_blocks.flatten(2), self.gate_up_proj_scales),
            StoredWeights(self.down_proj_blocks.flatten(2), self.down_proj_scales),
            up_bias=self.gate_up_proj_bias,
            down_bias=self.down_proj_bias,
            activation=self.activation,
        )
        return y.to(hidden_states.dtype)


def _blocks_and_scales(dense: Tensor) -> tuple[torch.nn.Parameter, torch.nn.Parameter]:
    count, in_features, out_features = dense.shape

    def parameter(*block: int) -> torch.nn.Parameter:
        codes = dense.new_empty(count, out_features, in_features // BLOCK, *block, dtype=torch.uint8)
        return torch.nn.Parameter(codes, requires_grad=False)

    return parameter(BLOCK // 2), parameter()


class Mxfp4Quantizer(Mxfp4HfQuantizer):
    keeps_stored = False

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        """Waits for `update_tp_plan`, which comes next and is the first to see the model's config."""
        self.environment = args, kwargs

    def update_tp_plan(self, config: Any) -> Any:
        is_stored = self.pre_quantized and not self.quantization_config.dequantize
        self.keeps_stored = is_stored and config._experts_implementation in IMPLEMENTATIONS
        if not self.keeps_stored:
            args, kwargs = self.environment
            super().validate_environment(*args, **kwargs)
        return super().update_tp_plan(config)

    def _process_model_before_weight_loading(self, model: Any, *args: Any, **kwargs: Any) -> None:
        if not self.keeps_stored:
            return super()._process_model_before_weight_loading(model, *args, **kwargs)
        skipped = self.quantization_config.modules_to_not_convert
        for name, module in list(model.named_modules()):
            if type(module).__name__ == "GptOssExperts" and should_convert_module(name, skipped):
                model.set_submodule(name, Mxfp4Experts(module))

    def get_weight_conversions(self) -> list[Any]:
        return [] if self.keeps_stored else super().get_weight_conversions()

    @property
    def is_trainable(self) -> bool:
        """Gradients pass through the stored experts to whatever else is trained."""
        return self.keeps_stored or super().is_trainable
