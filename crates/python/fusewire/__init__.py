"""GPU kernels for low-precision transformer and mixture-of-experts training and serving, as PyTorch operations.

CUDA tensors run the kernels, on the current stream. CPU tensors run the references, which are exact and slow. Where
transformers is installed, importing this package adds `experts_implementation="fusewire"` to it.
"""

from fusewire import nn
from fusewire._activation import Activation, Clamp
from fusewire._casts import Quantized, Scaling, dequantize, quantize, transpose
from fusewire._experts import experts
from fusewire._hadamard import fwht, inverse_rht, rht
from fusewire._linear import grouped_linear
from fusewire._operands import Precision, StoredWeights
from fusewire._padding import pad_groups, unpad_groups
from fusewire._router import route
from fusewire._routing import Routing, combine, dispatch, sort_choices

try:
    from fusewire import _transformers  # noqa: F401
except ImportError as error:
    # It is not installed, or is from before experts had back ends.
    if not (error.name or "").startswith("transformers"):
        raise

__all__ = [
    "Activation",
    "Clamp",
    "Precision",
    "Quantized",
    "Routing",
    "Scaling",
    "StoredWeights",
    "combine",
    "dequantize",
    "dispatch",
    "experts",
    "fwht",
    "grouped_linear",
    "inverse_rht",
    "nn",
    "pad_groups",
    "quantize",
    "rht",
    "route",
    "sort_choices",
    "transpose",
    "unpad_groups",
]
