import math

import torch
from torch import Tensor

from ...constants import DELTA, METRIC_DEPTH_FLOOR, Weighting
from .fuse import fuse
from .oracle import find_closest_member
from .pixels import as_map, compute_image_mean, mask_invalid_pixels, resize, upcast_tensors
from .silog import compute_silog


def is_within_ratio(depth: Tensor, target: Tensor, factor: float) -> Tensor:
    return (depth < factor * target) & (target < factor * depth)


def load_prediction(
    depth: Tensor, variance: Tensor, target: Tensor, mask: Tensor | None, log_space: bool
) -> list[Tensor]:
    """Return the validity mask, the target, the depth in metres and the variance in m², as 1 at invalid pixels."""
    weights, target, depth, variance = mask_invalid_pixels(mask, target, depth.detach(), variance.detach())
    valid = weights > 0
    if log_space:
        variance = torch.where(valid, (variance + 2 * depth).exp(), 1.0)
        depth = torch.where(valid, depth.exp(), 1.0)
    return [valid, target, depth, variance]


def depth_metrics(depth: Tensor, target: Tensor, mask: Tensor | None, log_space: bool = False) -> Tensor:
    weights, target, depth = mask_invalid_pixels(mask, target, depth.detach())
    depth = depth.exp() if log_space else depth
    error = (depth - target).abs()
    log_error = (depth.clamp_min(METRIC_DEPTH_FLOOR) / target).log()
    columns = [
        compute_silog(log_error, weights, 1.0),
        compute_image_mean(error.square(), weights).sqrt(),
        compute_image_mean(error, weights),
        compute_image_mean(error / target, weights),
        compute_image_mean(error.square() / target, weights),
        compute_image_mean(log_error.square(), weights).sqrt(),
        compute_image_mean(log_error.abs(), weights) / math.log(10),
        *(
            compute_image_mean(is_within_ratio(depth, target, DELTA**power).to(depth.dtype), weights)
            for power in (1, 2, 3)
        ),
    ]
    return torch.where(weights.flatten(1).any(1, keepdim=True), torch.stack(columns, dim=1), torch.nan)


def compare_rules(
    logits: Tensor,
    depths: Tensor,
    variances: Tensor,
    target: Tensor,
    mask: Tensor | None,
    category: Tensor,
    tau: float,
    weighting: Weighting,
) -> Tensor:
    target, *stacks = upcast_tensors(as_map(target), logits.detach(), depths.detach(), variances.detach())
    logits, depths, variances = (resize(stack, target.shape[-2:]) for stack in stacks)
    is_expert = torch.arange(depths.shape[1], device=depths.device) == category[:, None]
    expert = torch.where(is_expert[:, :, None, None], depths, 0.0).sum(1)
    predictions = [
        fuse(logits, depths, variances, tau, weighting)[0],
        depths[:, 0],
        depths.mean(1),
        fuse(torch.ones_like(logits), depths, variances, 1.0, "scaled")[0],
        fuse(torch.zeros_like(logits), depths, variances, 1.0, "precision")[0],
        torch.where(is_expert.any(1)[:, None, None], expert, torch.nan),
        depths.gather(1, find_closest_member(depths, target))[:, 0],
    ]
    return torch.stack([depth_metrics(depth, target, mask) for depth in predictions], dim=1)
