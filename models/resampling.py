"""Reproduces torch's antialiased resize of uint8 images, which neither ONNX nor a GPU has, bit for bit.

A resize in floats rounds some pixels the other way, which moves a network's depth at edges.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

type Interpolation = Literal["bilinear", "bicubic"]

# Torch stores the filter's weights as int16, with at most this many fractional bits.
_MAX_FRACTION_BITS = 22


def resize_8_bit_values(pixels: Tensor, size: Sequence[int], mode: Interpolation = "bilinear") -> Tensor:
    """Resize `pixels` [B, 3, H, W], which are uint8 or floats with the integer values 0 to 255."""
    if pixels.dtype == torch.uint8:
        return F.interpolate(pixels, tuple(size), mode=mode, antialias=True)
    for axis, length in [(3, size[1]), (2, size[0])]:
        if (input_length := int(pixels.shape[axis])) == length:
            continue
        indices, weights, unit = _compute_filter(input_length, length, mode)
        taps = pixels.int().index_select(axis, torch.tensor(indices.ravel(), device=pixels.device))
        factors = torch.tensor(weights if axis == 3 else weights[..., None], device=pixels.device)
        sums = (taps.unflatten(axis, indices.shape) * factors).sum(axis, dtype=torch.int32)
        pixels = (sums + unit // 2).clamp(0, 255 * unit).floor_divide(unit).float()
    return pixels


def _compute_filter(
    input_length: int, length: int, mode: Interpolation
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the input indices and the fixed-point weights [taps, `length`], and the integer that represents 1."""
    scale = input_length / length
    stretch = max(scale, 1)
    support = stretch * (1 if mode == "bilinear" else 2)
    centres = scale * (np.arange(length) + 0.5)
    indices = (centres - support + 0.5).astype(np.int64).clip(min=0) + np.arange(int(2 * support) + 1)[
        :, None
    ]
    distances = abs(indices - centres + 0.5) / stretch
    if mode == "bilinear":
        weights = (1 - distances).clip(min=0)
    else:  # Keys' kernel with a = -0.5
        far_weights = np.polyval([-0.5, 2.5, -4, 2], distances.clip(max=2))
        weights = np.where(distances < 1, np.polyval([1.5, -2.5, 0, 1], distances), far_weights)
    weights *= indices < input_length
    weights /= weights.sum(0)
    unit = 1
    while unit < 2**_MAX_FRACTION_BITS and int(2 * unit * weights.max() + 0.5) < 2**15:
        unit *= 2
    fixed_point = (weights * unit + np.copysign(0.5, weights)).astype(np.int32)
    return indices.clip(max=input_length - 1), fixed_point, unit
