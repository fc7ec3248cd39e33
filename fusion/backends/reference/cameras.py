"""Pinhole cameras: x right, y down, z forward, with pixel centres at integer coordinates."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...checks import Intrinsics


def apply_inverse_pose(poses: Tensor, point: Sequence[Tensor]) -> list[Tensor]:
    """Return the coordinates of Rᵀ (point − t). The rigid `poses` [..., 4, 4] broadcast against each coordinate."""
    offsets = [point[row] - poses[..., row, 3] for row in range(3)]
    return [
        poses[..., 0, axis] * offsets[0] + poses[..., 1, axis] * offsets[1] + poses[..., 2, axis] * offsets[2]
        for axis in range(3)
    ]


def project_points(
    point: Sequence[Tensor], intrinsics: Intrinsics, height: int, width: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the column and row, clamped to the pixel centres, and whether the point is in the image."""
    x, y, z = point
    fx, fy, cx, cy = intrinsics
    is_in_front = z > 0
    z = torch.where(is_in_front, z, 1.0)
    column = fx * x / z + cx
    row = fy * y / z + cy
    is_visible = (
        is_in_front & (column >= -0.5) & (column < width - 0.5) & (row >= -0.5) & (row < height - 0.5)
    )
    column = torch.where(is_visible, column, 0.0).clamp(0, width - 1)
    row = torch.where(is_visible, row, 0.0).clamp(0, height - 1)
    return column, row, is_visible


def mask_invalid_depths(depth: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return `depth` and `variance` with 1 where either is not finite and positive, and the mask of the rest."""
    is_valid = (depth > 0) & (depth < torch.inf) & (variance > 0) & (variance < torch.inf)
    return torch.where(is_valid, depth, 1.0), torch.where(is_valid, variance, 1.0), is_valid
