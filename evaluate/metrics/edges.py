"""Boundary F1 score of predicted depth edges against ground-truth edges."""

import math
from functools import reduce
from operator import or_

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# Maps are subsampled to approximately this many pixels on the long side.
_LONG_SIDE = 280
_EDGE_DEPTH_RATIO = 1.1
_TOLERANCE_PIXELS = 2


def subsample_maps(maps: Tensor) -> Tensor:
    """Subsample `maps` [..., H, W] to the resolution at which edges are compared. This is idempotent."""
    stride = max(1, round(max(maps.shape[-2:]) / _LONG_SIDE))
    return maps[..., ::stride, ::stride]


def count_edge_matches(depths: Tensor, target: Tensor) -> Tensor:
    """Compare `depths` [..., M, H, W] with `target` [..., H, W], and return edge pixel counts [..., M, 4].

    The counts are: matched predicted, all predicted, matched ground-truth and all ground-truth edge pixels.
    """
    maps = torch.cat([subsample_maps(target).unsqueeze(-3), subsample_maps(depths)], -3)
    edges = _detect_edges(maps, maps[..., :1, :, :] > 0)
    dilated = F.pad(edges, (_TOLERANCE_PIXELS,) * 4)
    for axis in (-2, -1):
        dilated = reduce(
            or_,
            (dilated.narrow(axis, shift, edges.shape[axis]) for shift in range(2 * _TOLERANCE_PIXELS + 1)),
        )
    (true, predicted), (dilated_true, dilated_predicted) = (
        masks.flatten(-2).tensor_split([1], -2) for masks in (edges, dilated)
    )
    masks = [predicted & dilated_true, predicted, true & dilated_predicted, true]
    counts = [mask.sum(-1, dtype=torch.float32).long() for mask in masks]
    return torch.stack(torch.broadcast_tensors(*counts), -1)


def _detect_edges(maps: Tensor, valid: Tensor) -> Tensor:
    """Mark valid pixels whose two horizontal or vertical neighbours are valid and differ by more than 10%.

    The result is uint8, on which CPU bitwise operations are several times faster than on bool.
    """
    edges = torch.zeros_like(maps, dtype=torch.uint8)
    thresholds = _EDGE_DEPTH_RATIO * maps
    valid = valid.view(torch.uint8)
    offset_slices = slice(None, -2), slice(1, -1), slice(2, None)
    for before, middle, after in (
        [(..., offset) for offset in offset_slices],
        [(..., offset, slice(None)) for offset in offset_slices],
    ):
        discontinuities = (maps[before] > thresholds[after]).view(torch.uint8) | (
            maps[after] > thresholds[before]
        ).view(torch.uint8)
        edges[middle] |= discontinuities & (valid[before] & valid[after])
    return edges & valid


def compute_edge_f1(counts: np.ndarray) -> float:
    """Return a dataset's F1 score from `counts` [images, 4], or NaN if the ground truth has no edge."""
    matched_predicted, predicted, matched_true, true = counts.sum(0).tolist()
    if not true:
        return math.nan
    precision = matched_predicted / max(predicted, 1)
    recall = matched_true / true
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0
