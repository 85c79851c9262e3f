"""Modules that own the weights of a grouped linear layer or of experts.

The parameters are BF16 by default, or F32 as master weights. With a `precision` of "fp8" or "nvfp4" they are cast to
it, and cast again only when they have changed.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fusewire import _native
from fusewire._activation import SWIGLU, Activation, check_activation
from fusewire._cast_cache import weight_of
from fusewire._experts import experts
from fusewire._linear import grouped_linear
from fusewire._operands import Precision, check_precision

__all__ = ["Experts", "GroupedLinear"]

Device: TypeAlias = torch.device | str | None


class GroupedLinear(torch.nn.Module):
    """A `torch.nn.Linear` for each group of rows: see `fusewire.grouped_linear`."""

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        *,
        bias: bool = False,
        precision: Precision = None,
        device: Device = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        super().__init__()
        check_precision(precision)
        self.precision = precision
        self.weight, self.bias = _stack(num_groups, in_features, out_features, bias, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _initialize(self.weight, self.bias)

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        weight = weight_of(self, self.weight) if self.precision else self.weight
        return grouped_linear(x, weight, offsets, self.bias, precision=self.precision)

    def extra_repr(self) -> str:
        groups, out_features, in_features = self.weight.shape
        return f"{groups}, {in_features}, {out_features}, bias={self.bias is not None}, precision={self.precision!r}"


class Experts(torch.nn.Module):
    """The experts of a layer: see `fusewire.experts`. The parameters have the names and layout of transformers'.

    A function that is given as the `activation` takes `2 * intermediate_size` features to `intermediate_size`.
    """

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: Activation | Callable[[Tensor], Tensor] = SWIGLU,
        bias: bool = False,
        precision: Precision = None,
        device: Device = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        super().__init__()
        check_precision(precision)
        check_activation(activation)
        if isinstance(activation, Activation):
            _native.units(activation, [], [])  # It refuses what the kernels do not fuse.
        self.activation, self.precision = activation, precision
        has_gate = not (isinstance(activation, Activation) and activation.gate == "none")
        self._up_name, width = ("gate_up_proj", 2 * intermediate_size) if has_gate else ("up_proj", intermediate_size)
        up, up_bias = _stack(num_experts, hidden_size, width, bias, device, dtype)
        self.register_parameter(self._up_name, up)
        self.register_parameter(f"{self._up_name}_bias", up_bias)
        self.down_proj, self.down_proj_bias = _stack(num_experts, intermediate_size, hidden_size, bias, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _initialize(*self._weights())

    def forward(self, x: Tensor, ids: Tensor, gates: Tensor) -> Tensor:
        weights = self._weights()
        if self.precision:
            weights[::2] = [weight_of(self, weight) for weight in weights[::2]]
        return self._run(weights, x, ids, gates)

    def extra_repr(self) -> str:
        sizes = ", ".join(map(str, self.down_proj.shape))
        return f"{sizes}, {self.activation}, bias={self.down_proj_bias is not None}, precision={self.precision!r}"

    def _weights(self) -> list[Any]:
        """Each projection and its bias, if any."""
        up = self._up_name
        return [getattr(self, name) for name in (up, f"{up}_bias", "down_proj", "down_proj_bias")]

    def _run(self, weights: list[Any], x: Tensor, ids: Tensor, gates: Tensor, **options: Any) -> Tensor:
        up, up_bias, down, down_bias = weights
        options |= {"activation": self.activation, "precision": self.precision}
        return experts(x, ids, gates, up, down, up_bias=up_bias, down_bias=down_bias, **options)


def _stack(
    groups: int, in_features: int, out_features: int, has_bias: bool, device: Device, dtype: torch.dtype
) -> tuple[torch.nn.Parameter, torch.nn.Parameter | None]:
    def parameter(*shape: int) -> torch.nn.Parameter:
        return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

    return parameter(groups, out_features, in_features), parameter(groups, out_features) if has_bias else None


def _initialize(*parameters: Any, generator: torch.Generator | None = None) -> None:
    """Fills weights as `torch.nn.Linear` does. Each is followed by its bias, or by None."""
    for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
        bound = max(weight.shape[2], 1) ** -0.5
        for parameter in (weight, bias):
            if parameter is not None:
                torch.nn.init.uniform_(parameter, -bound, bound, generator)
