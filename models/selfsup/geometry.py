"""Pinhole geometry for warping one frame into another.

Cameras look along z, with x to the right and y down. Pixel centres have integer coordinates. Intrinsics are
[B, 4]: fx, fy, cx, cy. Matrix products are avoided, since mixed precision would round them by whole pixels.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

# Points at or behind the camera are projected as if they were this far in front of it.
NEAR_PLANE = 1e-4


class Motion(NamedTuple):
    """A rigid transform from p in one camera's frame to R p + t in another's. R is [B, 3, 3], and t is [B, 3]."""

    rotation: Tensor
    translation: Tensor

    @classmethod
    def from_vector(cls, vector: Tensor) -> "Motion":
        """Create a motion from `vector` [B, 6]: an axis-angle rotation, and then the translation."""
        axis = vector[:, :3]
        translation = vector[:, 3:]
        angle = axis.norm(dim=1)[:, None, None]
        identity = torch.eye(3, dtype=vector.dtype, device=vector.device)
        skew = torch.linalg.cross(identity[None], axis[:, None])
        outer = axis[:, :, None] * axis[:, None]
        # Rodrigues' formula, written with sinc so that it holds at angle 0.
        sine = torch.sinc(angle / math.pi)
        versine = torch.sinc(angle / math.tau).square() / 2
        return cls(angle.cos() * identity + sine * skew + versine * outer, translation)

    def inverse(self) -> "Motion":
        return Motion(self.rotation.mT, -(self.rotation * self.translation[:, :, None]).sum(1))

    def compose_with(self, first: "Motion") -> "Motion":
        """Return the composition that applies `first` and then this motion."""
        rotation = (self.rotation[..., None] * first.rotation[:, None]).sum(2)
        return Motion(rotation, (self.rotation * first.translation[:, None]).sum(2) + self.translation)


def compute_rays(depth: Tensor, intrinsics: Tensor) -> tuple[Tensor, Tensor]:
    """Return x / z for each column of `depth`, [B, 1, W], and y / z for each row, [B, H, 1]."""
    height, width = depth.shape[1:]
    fx, fy, cx, cy = intrinsics.T[..., None, None]
    ray_x = (torch.arange(width, device=depth.device) - cx) / fx
    return ray_x, (torch.arange(height, device=depth.device)[:, None] - cy) / fy


def reproject_pixels(depth: Tensor, motion: Motion, intrinsics: Tensor) -> Tensor:
    """Return the x and y coordinates [B, H, W, 2] of each pixel of `depth` [B, H, W] in the other camera."""
    fx, fy, cx, cy = intrinsics.T[..., None, None]
    ray_x, ray_y = compute_rays(depth, intrinsics)
    # Both are now indexed by coordinate first.
    rotation = motion.rotation.permute(1, 2, 0)[..., None, None]
    translation = motion.translation.T[..., None, None]
    x, y, z = depth * (rotation[:, 0] * ray_x + rotation[:, 1] * ray_y + rotation[:, 2]) + translation
    z = z.clamp(min=NEAR_PLANE)
    return torch.stack([fx * x / z + cx, fy * y / z + cy], -1)


def warp_image(source: Tensor, depth: Tensor, motion: Motion, intrinsics: Tensor) -> Tensor:
    """Warp `source` into the target view.

    Args:
        source: The source frames, [B, C, H, W].
        depth: The target view's depth, [B, H, W].
        motion: The transform from the target camera to the source camera.
        intrinsics: fx, fy, cx and cy of both cameras, [B, 4].
    """
    return sample_bilinear(source, reproject_pixels(depth, motion, intrinsics))


def sample_bilinear(source: Tensor, coordinates: Tensor) -> Tensor:
    """Sample `source` [B, C, H, W] at `coordinates` [B, H, W, 2], with border padding."""
    height, width = coordinates.shape[1:3]
    x, y = coordinates.unbind(-1)
    grid = torch.stack([2 * x / (width - 1) - 1, 2 * y / (height - 1) - 1], -1)
    # grid_sample can read out of bounds at NaN, which overflow in half precision can produce.
    return F.grid_sample(source, grid.nan_to_num(), padding_mode="border", align_corners=True)
