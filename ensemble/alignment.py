"""Scale-and-shift alignment of relative depth to a reference depth map."""

from typing import Literal

import torch
from torch import Tensor

Space = Literal["inverse", "depth", "log"]

# Only two parameters are fitted per image, so the maps are subsampled to about this side length.
_GRID_SIDE = 96
# The first iteration excludes inverse depth above this multiple of its geometric mean.
_MAX_NORMALISED_VALUE = 4.0
# Residuals are relative to inverse depth plus this fraction of its mean, so that far pixels do not dominate.
_RESIDUAL_FLOOR = 0.5
_SKY_WEIGHT = 0.1
_ITERATION_COUNT = 6


def align_depth(
    depth: Tensor, reference: Tensor, space: Space = "inverse", *, robust: bool = True, sparse: bool = False
) -> Tensor:
    """Fit a scale and a shift of each image in `depth` to `reference`. Both maps are [B, H, W].

    The fit is iteratively reweighted least squares with the Geman-McClure loss.

    Args:
        depth: The relative depth.
        reference: The depth to align to.
        space: "inverse" fits the inverse of `depth` to inverse depth. "depth" and "log" fit its raw values
            to depth or to log depth, for models that min-max normalise each map.
        robust: If False, the fit is ordinary least squares of the relative error.
        sparse: Whether `reference` has missing values, encoded as 0.
    """
    valid = reference > 0
    max_depth = reference.amax((1, 2), keepdim=True)
    min_depth = torch.where(valid, reference, max_depth).amin((1, 2), keepdim=True)
    if space == "inverse":
        x = depth.reciprocal()
        y = torch.where(valid, reference.reciprocal(), 0)
    else:  # the fit needs positive values
        x = depth
        y = reference if space == "depth" else torch.where(valid, (reference / min_depth).log() + 1, 0)
    step = 1 if sparse else max(1, max(depth.shape[-2:]) // _GRID_SIDE)
    slope, shift = (
        _fit_robust_line(x[:, ::step, ::step], y[:, ::step, ::step])
        if robust
        else fit_line(x, y, reference.square())
    )
    fitted = slope * x + shift
    # A shift can make values zero, infinite or negative, so they are clamped.
    if space == "inverse":
        return fitted.maximum(0.5 / max_depth).reciprocal()
    return (fitted if space == "depth" else min_depth * (fitted - 1).exp()).clamp(
        min_depth / 2, 2 * max_depth
    )


def _fit_robust_line(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    valid = (y > 0).to(y.dtype)
    # The geometric means are weighted by the smaller normalised value of `x` and `y`. This down-weights the sky, and
    # an outlier in one map cannot increase its weight.
    joint_weight = valid
    for _ in range(4):
        mean_x, mean_y = (
            _compute_weighted_mean(maps.log(), joint_weight).exp() for maps in (x, y + (1 - valid))
        )
        joint_weight = (x / mean_x).minimum(y / mean_y).clamp(max=_MAX_NORMALISED_VALUE)
    normalised_y = (y / mean_y).clamp(max=_MAX_NORMALISED_VALUE)
    # Sky pixels do not constrain the slope, so they must not dominate even if they are the majority.
    weight = valid * (normalised_y / (normalised_y + _RESIDUAL_FLOOR) + _SKY_WEIGHT)
    precision = weight / (normalised_y + _RESIDUAL_FLOOR).square()
    robust_weight = ((x < _MAX_NORMALISED_VALUE * mean_x) & (normalised_y < _MAX_NORMALISED_VALUE)).to(
        y.dtype
    )
    for _ in range(_ITERATION_COUNT):
        slope, shift = fit_line(x, y, precision * robust_weight)
        residuals = (slope * x + shift - y).abs() / (normalised_y + _RESIDUAL_FLOOR) / mean_y
        residual_scale = 2 * _compute_weighted_mean(residuals, weight * robust_weight) + 1e-3
        robust_weight = 1 / (1 + (residuals / residual_scale).square()).square()
    return fit_line(x, y, precision * robust_weight)


def fit_line(x: Tensor, y: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Fit `y` = slope · `x` + shift by least squares with `weight`, over the last two axes of maps [..., H, W].

    Returns the slope and the shift, [..., 1, 1]. The slope is never negative, which would hide an inverted
    prediction, and it is 0 where `x` is constant.
    """
    axes = (x.ndim - 2, x.ndim - 1)
    weight = weight / (weight.sum(axes, keepdim=True) + 1e-30)
    mean_x = (weight * x).sum(axes, keepdim=True)
    mean_y = (weight * y).sum(axes, keepdim=True)
    centred = x - mean_x
    weighted = weight * centred
    variance = (weighted * centred).sum(axes, keepdim=True) + 1e-12 * mean_x.square() + 1e-30
    slope = ((weighted * (y - mean_y)).sum(axes, keepdim=True) / variance).clamp(min=0)
    return slope, mean_y - slope * mean_x


def _compute_weighted_mean(maps: Tensor, weight: Tensor) -> Tensor:
    return (maps * weight).sum((1, 2), keepdim=True) / (weight.sum((1, 2), keepdim=True) + 1e-30)
