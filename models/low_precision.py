"""Keeps weights in bfloat16 or int8 for inference, so that they need not be converted at every call."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from sigmadepth.common.precision import is_int8_enabled
from sigmadepth.models.int8 import BLOCK_SIZE, apply_int8_linear, quantise_weight

# The layers with weights in the neck of a depth checkpoint, which lies between its backbone and its head.
NECK_LAYERS = (nn.Linear, nn.Conv2d, nn.ConvTranspose2d)
# Packing gains nothing for a layer with fewer weights than this.
_MIN_PACKED_WEIGHT_COUNT = 2**16


def find_layers(module: nn.Module, *layer_types: type[nn.Module]) -> list[nn.Module]:
    return [layer for layer in module.modules() if isinstance(layer, layer_types)]


def convert_to_bfloat16(layers: Sequence[nn.Module], *, keep_values: bool = True) -> None:
    """Convert `layers` in place. They then run only under autocast.

    Args:
        layers: The modules to convert.
        keep_values: If False, the weights are left uninitialised, for a caller that loads them afterwards.
    """
    convert = Tensor.to if keep_values else torch.empty_like
    enable_packing(layers)
    for layer in layers:
        for parameter in layer.parameters():
            parameter.data = convert(parameter.data, dtype=torch.bfloat16)
        if isinstance(layer, PackedLinear):
            layer.packs_bfloat16 = True


def enable_packing(layers: Iterable[nn.Module]) -> None:
    """Turn the large linear layers among `layers` into `PackedLinear`, which leaves float32 results unchanged."""
    for layer in layers:
        is_plain = isinstance(layer, nn.Linear) and type(layer).forward is nn.Linear.forward
        if is_plain and layer.get_parameter("weight").numel() >= _MIN_PACKED_WEIGHT_COUNT:
            layer.__class__ = PackedLinear


@dataclass
class _PackedWeight:
    # The address, the version and the dtype of the weights that were packed.
    cache_key: tuple[int, int, torch.dtype]
    # A `QuantisedWeight` for float32 weights, or a tensor for bfloat16 ones. None until they are packed.
    weight: Any = None
    call_count: int = 0


class PackedLinear(nn.Linear):
    """A linear layer that, on a CPU, caches its bfloat16 or int8 weights in oneDNN's packed layout.

    `nn.Linear` packs bfloat16 weights at every call. This layer packs them at the second call, so that a single
    prediction has no overhead, and again whenever the weights have changed.
    """

    # Training leaves this False, since its results must not depend on the number of earlier calls.
    packs_bfloat16 = False

    def forward(self, inputs: Tensor) -> Tensor:
        weight = self.weight
        if not torch.compiler.is_compiling() and is_int8_enabled() and self._supports_int8(inputs):
            packed = self._get_cache_entry()
            packed.weight = packed.weight or quantise_weight(weight)
            return apply_int8_linear(inputs, packed.weight, self.bias)
        if (
            not self.packs_bfloat16
            or torch.compiler.is_compiling()
            or torch.is_grad_enabled()
            or not (weight.is_cpu and weight.dtype == torch.bfloat16 and _can_pack())
            or weight.is_inference()  # such a tensor has no version
        ):
            return super().forward(inputs)
        packed = self._get_cache_entry()
        packed.call_count += 1
        if packed.call_count == 1:
            return super().forward(inputs)
        if packed.weight is None:
            packed.weight = torch.ops.mkldnn._reorder_linear_weight(weight, None)
        return _apply_packed_linear(inputs.bfloat16(), packed.weight, self.bias)

    def _supports_int8(self, inputs: Tensor) -> bool:
        needs_gradient = torch.is_grad_enabled() and (inputs.requires_grad or self.weight.requires_grad)
        return (
            not needs_gradient
            and inputs.dtype == self.weight.dtype == torch.float32
            and self.in_features % BLOCK_SIZE == 0
        )

    def _get_cache_entry(self) -> _PackedWeight:
        weight = self.weight
        cache_key = (weight.data_ptr(), 0 if weight.is_inference() else weight._version, weight.dtype)
        if self not in _PACKED_WEIGHTS or _PACKED_WEIGHTS[self].cache_key != cache_key:
            _PACKED_WEIGHTS[self] = _PackedWeight(cache_key)
        return _PACKED_WEIGHTS[self]


# The cache is outside the layers, since packed weights cannot be pickled or moved to another device.
_PACKED_WEIGHTS: WeakKeyDictionary[nn.Module, _PackedWeight] = WeakKeyDictionary()


def _apply_packed_linear(inputs: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")


@cache
def _can_pack() -> bool:
    """Return whether the private packing operators, which `torch.compile` also uses, give correct results."""
    weight = torch.arange(12, device="cpu").view(3, 4).bfloat16()
    try:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, None)
        actual = _apply_packed_linear(weight[None], packed, weight[:, 0].contiguous())
    except (AttributeError, RuntimeError, TypeError):
        return False
    return torch.equal(actual, nn.functional.linear(weight[None], weight, weight[:, 0]))
