from collections.abc import Sequence

import torch
from torch import Tensor

from ...checks import Intrinsics
from ...constants import MAX_RELATIVE_WEIGHT, MAX_SURFACE_RATIO, MIN_DEPTH_SLOPE
from .cameras import apply_inverse_pose, mask_invalid_depths, project_points
from .pixels import upcast_tensors


def fuse_views(
    inputs: Sequence[Tensor], intrinsics: Intrinsics, max_deviation: float, correlation: float
) -> tuple[Tensor, Tensor]:
    """`inputs` are the five tensors of the public function, as batches."""
    *maps, poses = inputs
    depth, variance, source_depths, source_variances = upcast_tensors(*maps)
    height, width = depth.shape[-2:]
    fx, fy, cx, cy = intrinsics
    target_depth, target_variance, is_target_valid = mask_invalid_depths(depth[:, None], variance[:, None])
    ray_x = (torch.arange(width).to(depth) - cx) / fx
    ray_y = (torch.arange(height).to(depth)[:, None] - cy) / fy
    poses = poses.to(depth)[:, :, None, None]
    point = apply_inverse_pose(poses, (target_depth * ray_x, target_depth * ray_y, target_depth))
    column, row, is_visible = project_points(point, intrinsics, height, width)
    sampled_depth, sampled_variance, is_valid = sample_surface(source_depths, source_variances, column, row)

    # The derivative of the target camera's z along the source pixel's ray.
    slope = (target_depth - poses[..., 2, 3]) / torch.where(is_visible, point[2], 1.0)
    is_used = is_target_valid & is_visible & is_valid & (slope >= MIN_DEPTH_SLOPE)
    slope = torch.where(is_used, slope, 1.0)
    difference = torch.where(is_used, slope * (sampled_depth - point[2]), 0.0)
    candidate_variance = sampled_variance * slope.square()
    tolerance = max_deviation * (target_variance + candidate_variance).sqrt()
    is_used = is_used & (difference.abs() <= tolerance) & (difference > -target_depth)

    # Weights are relative to the target's, which is therefore 1.
    weights = (target_variance / candidate_variance).clamp(max=MAX_RELATIVE_WEIGHT)
    root_sum = 1 + torch.where(is_used, weights.sqrt(), 0.0).sum(1)
    weights = torch.where(is_used, weights, 0.0)
    weight_sum = 1 + weights.sum(1)
    variance_factor = (1 + correlation * (root_sum.square() / weight_sum - 1)) / weight_sum
    fused_variance = torch.where(is_target_valid[:, 0], target_variance[:, 0] * variance_factor, variance)
    return depth + (weights * difference).sum(1) / weight_sum, fused_variance


def sample_surface(
    depths: Tensor, variances: Tensor, column: Tensor, row: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the depth, variance and validity at each coordinate: bilinear on a surface, and else the nearest."""
    height, width = depths.shape[-2:]
    left = column.detach().floor().clamp(max=max(width - 2, 0))
    top = row.detach().floor().clamp(max=max(height - 2, 0))
    first_index = top.long() * width + left.long()
    column_step = min(width - 1, 1)
    row_step = min(height - 1, 1) * width
    indices = [(first_index + step).flatten(2) for step in (0, column_step, row_step, row_step + column_step)]
    depths, variances, is_valid = (
        torch.stack([maps.flatten(2).gather(2, index).view_as(column) for index in indices])
        for maps in mask_invalid_depths(depths, variances)
    )
    is_surface = is_valid.all(0) & (depths.amax(0) <= MAX_SURFACE_RATIO * depths.amin(0))
    right, below = (
        torch.where(is_surface, fraction, (fraction >= 0.5).to(fraction))
        for fraction in (column - left, row - top)
    )
    weights = torch.stack(
        [(1 - right) * (1 - below), right * (1 - below), (1 - right) * below, right * below]
    )
    return (weights * depths).sum(0), (weights * variances).sum(0), (is_valid | (weights == 0)).all(0)
