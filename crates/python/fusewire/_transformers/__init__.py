"""The experts back end of Hugging Face transformers. Importing this registers it."""

from functools import partial

from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from fusewire._transformers.backend import IMPLEMENTATIONS, experts_forward, fp8_experts_forward
from fusewire._transformers.mxfp4 import Mxfp4Quantizer

for name, precision in IMPLEMENTATIONS.items():
    ALL_EXPERTS_FUNCTIONS.register(name, partial(experts_forward, precision=precision))
    ALL_FP8_EXPERTS_FUNCTIONS.register(name, fp8_experts_forward)
AUTO_QUANTIZER_MAPPING["mxfp4"] = Mxfp4Quantizer
