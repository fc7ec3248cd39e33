from collections.abc import Sequence

import torch
from torch import Tensor

from ...checks import Intrinsics
from ...constants import VARIANCE_FLOOR
from .cameras import apply_inverse_pose, mask_invalid_depths, project_points

_SLAB_VOXEL_COUNT = 2**22  # bounds the size of the temporary tensors


def integrate_tsdf(
    volume: Tensor,
    depths: Tensor,
    variances: Tensor,
    attributes: Tensor,
    poses: Tensor,
    intrinsics: Intrinsics,
    origin: Sequence[float],
    voxel_size: float,
    truncation: float,
) -> None:
    depths, variances, is_valid = mask_invalid_depths(depths.to(volume), variances.to(volume))
    weights = is_valid / variances.clamp(min=VARIANCE_FLOOR)
    frames = torch.cat([depths[:, None], weights[:, None], attributes.to(volume)], 1)
    x, y, z = (
        start + voxel_size * torch.arange(count).to(volume)
        for start, count in zip(origin, volume.shape[1:], strict=True)
    )
    slab_size = max(1, _SLAB_VOXEL_COUNT // max(1, len(y) * len(z)))
    for slab, slab_x in zip(volume.split(slab_size, 1), x.split(slab_size), strict=True):
        centres = (slab_x[:, None, None], y[:, None], z)
        integrate_slab(slab, centres, frames, poses.to(volume), intrinsics, truncation)


def integrate_slab(
    slab: Tensor,
    centres: Sequence[Tensor],
    frames: Tensor,
    poses: Tensor,
    intrinsics: Intrinsics,
    truncation: float,
) -> None:
    """Update the voxels at `centres` from `frames` [N, 2 + A, H, W]: depth, weight and attributes."""
    height, width = frames.shape[-2:]
    # An attribute's weight is weight · (1 − distance), so the first two channels determine the sum of those.
    weight_sum = slab[1]
    surface_sum = weight_sum * (1 - slab[0])
    attribute_sums = surface_sum * slab[2:]
    is_updated = is_near_surface = torch.zeros_like(weight_sum, dtype=torch.bool)
    for frame, pose in zip(frames, poses, strict=True):
        point = apply_inverse_pose(pose, centres)
        column, row, is_visible = project_points(point, intrinsics, height, width)
        pixels = frame.flatten(1)[:, (row + 0.5).long() * width + (column + 0.5).long()]
        distance = (pixels[0] - point[2]) / truncation
        weight = torch.where(is_visible & (distance >= -1), pixels[1], 0.0)
        surface_weight = torch.where((weight > 0) & (distance < 1), weight * (1 - distance), 0.0)
        weight_sum = weight_sum + weight
        surface_sum = surface_sum + surface_weight
        attribute_sums = attribute_sums + torch.where(surface_weight > 0, surface_weight * pixels[2:], 0.0)
        is_updated = is_updated | (weight > 0)
        is_near_surface = is_near_surface | (surface_weight > 0)
    slab[0] = torch.where(is_updated, 1 - surface_sum / weight_sum, slab[0])
    slab[1] = weight_sum
    slab[2:] = torch.where(is_near_surface, attribute_sums / surface_sum, slab[2:])
