from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .pixels import resize, upcast_tensors


def joint_bilateral_filter(
    depth: Tensor, image: Tensor, dilations: Sequence[int], colour_distance: float
) -> Tensor:
    depth, image = upcast_tensors(depth, image)
    height, width = depth.shape[-2:]
    colours = resize(image, (height, width), antialias=True).contiguous()
    colours = _compute_box_sums(colours) / (
        colour_distance * _compute_box_sums(torch.ones_like(colours[:1, :1]))
    )
    values = depth.log()[:, None]
    for step in dilations:
        padded_values = _pad_by_extrapolation(values, step)
        padded_colours = F.pad(colours, [step] * 4, mode="replicate")
        sums = values
        weights = torch.ones_like(values)
        # Weights are symmetric, so each is computed once for two opposite directions.
        for row_offset, column_offset in ((0, step), (step, -step), (step, 0), (step, step)):
            rows = height + row_offset
            columns = width + abs(column_offset)
            start = step - max(column_offset, 0)
            differences = _crop_window(
                padded_colours, step - row_offset, start, rows, columns
            ) - _crop_window(padded_colours, step, start + column_offset, rows, columns)
            pair_weights = (1 + differences.square().sum(1, keepdim=True)) ** -2
            for top, left, sign in ((row_offset, max(column_offset, 0), 1), (0, max(-column_offset, 0), -1)):
                weight = _crop_window(pair_weights, top, left, height, width)
                neighbours = _crop_window(
                    padded_values, step + sign * row_offset, step + sign * column_offset, height, width
                )
                sums = sums.addcmul(weight, neighbours)
                weights = weights + weight
        values = sums / weights
    return values[:, 0].exp()


def steepen_edges(
    depth: Tensor, size: Sequence[int], radius: int, steepness: float, threshold: float
) -> Tensor:
    return blend_edges(resize(compute_edge_candidates(depth, radius, steepness, threshold), size))


def blend_edges(maps: Tensor) -> Tensor:
    """Return the depth of the softmax-weighted mean of the three inverse depths of `compute_edge_candidates`."""
    logits = torch.cat([maps[:, 3:], -maps[:, 4:]], 1)
    return (logits.softmax(1) * maps[:, :3]).sum(1).reciprocal()


def compute_edge_candidates(depth: Tensor, radius: int, steepness: float, threshold: float) -> Tensor:
    """Return [B, 5, H, W], in the order of `EdgeMap` in csrc/ops/sharpening.h."""
    values = upcast_tensors(depth)[0].reciprocal()[:, None]
    padded = _pad_by_extrapolation(values, radius).clamp(min=values.amin((2, 3), keepdim=True) / 2)
    extremes = torch.cat([padded, -padded], 1)
    for axis in (2, 3):
        extremes = _compute_sliding_maximum(extremes, axis, 2 * radius + 1)
    nearest, farthest = extremes.abs().split(1, 1)
    extreme_logits = (
        steepness * (values - (nearest + farthest) / 2) / (2 * (nearest - farthest) + 1e-6 * nearest)
    )
    identity_logits = steepness * (1 - (nearest / farthest).log() / threshold).clamp(min=-1)
    return torch.cat([values, nearest, farthest, identity_logits, extreme_logits], 1)


def _crop_window(maps: Tensor, top: int, left: int, height: int, width: int) -> Tensor:
    return maps[..., top : top + height, left : left + width]


def _compute_box_sums(maps: Tensor) -> Tensor:
    """Sum each pixel's 3×3 window. On a CPU, torch's pooling takes several times as long."""
    maps = F.pad(maps, [1] * 4)
    maps = maps[:, :, :-2] + maps[:, :, 1:-1] + maps[:, :, 2:]
    return maps[..., :-2] + maps[..., 1:-1] + maps[..., 2:]


def _compute_sliding_maximum(maps: Tensor, axis: int, window: int) -> Tensor:
    """Return the maximum of each `window` neighbours along an axis, by doubling the span that a value covers."""
    span = 1
    while span < window:
        shift = min(span, window - span)
        length = maps.shape[axis] - shift
        maps = maps.narrow(axis, 0, length).maximum(maps.narrow(axis, shift, length))
        span = span + shift
    return maps


def _pad_by_extrapolation(maps: Tensor, margin: int) -> Tensor:
    """Pad `maps` by `margin` pixels with odd reflection, which preserves the gradient at the border."""
    for sides in ((margin, margin, 0, 0), (0, 0, margin, margin)):
        maps = 2 * F.pad(maps, sides, mode="replicate") - F.pad(maps, sides, mode="reflect")
    return maps
