"""Resizes, aligns and clamps predictions to the ground truth, without GPU synchronisation."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from sigmadepth.common.resize import resize_bilinear
from sigmadepth.data.protocol import Protocol
from sigmadepth.ensemble.alignment import fit_line

type Alignment = Literal["median", "inverse"]


def align_to_target(
    depths: Tensor, sigmas: Tensor | None, target: Tensor, protocol: Protocol, alignment: Alignment | None
) -> tuple[Tensor, Any]:
    """Return `depths` and `sigmas` at the size of `target`.

    Args:
        depths, sigmas: Maps [B, M, h, w]. If `sigmas` is None, it stays None.
        target: The ground truth [B, H, W].
        protocol: Defines the depth range to clamp to.
        alignment: "median" scales each map and its sigma to the median of `target`. "inverse" fits a scale and a
            shift in inverse depth.
    """
    size = target.shape[1:]
    if alignment == "inverse":
        depths = _align_inverse_depth(resize_bilinear(depths.reciprocal(), size), target[:, None])
    depths = resize_bilinear(depths, size)
    if alignment == "median":
        invalid = target <= 0
        medians = torch.stack([_compute_masked_median(depth, invalid) for depth in depths.unbind(1)], 1)
        factors = (_compute_masked_median(target, invalid)[:, None] / medians).where(medians > 0, 1)[
            ..., None, None
        ]
        depths = depths * factors
        sigmas = None if sigmas is None else sigmas * factors
    if protocol.min_depth > 0 or protocol.max_depth < math.inf:
        depths = depths.clamp(protocol.min_depth, protocol.max_depth)
    return depths, None if sigmas is None else resize_bilinear(sigmas, size)


def _align_inverse_depth(inverse: Tensor, target: Tensor) -> Tensor:
    """Fit scale and shift, and cap depth at the maximum of `target`, as the shift can make inverse depth ≤ 0."""
    slope, shift = fit_line(inverse, target.reciprocal().nan_to_num_(posinf=0), target.sign())
    return (slope * inverse + shift).maximum(1 / target.amax((2, 3), keepdim=True)).reciprocal()


def _compute_masked_median(maps: Tensor, invalid: Tensor) -> Tensor:
    """Average each image's two middle values, as published protocols do. `nanmedian` returns the lower value."""
    values = maps.masked_fill(invalid, math.nan).flatten(1)
    return (values.nanmedian(1).values - values.neg_().nanmedian(1).values) / 2
