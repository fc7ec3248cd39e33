"""Estimates the camera motion between two frames by direct image alignment, given the depth of one of them.

Gauss-Newton steps minimise the photometric residual, coarse to fine on an image pyramid. There are no learned
parameters, so the motion is useful from the first training step.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from sigmadepth.models.selfsup.geometry import Motion, compute_rays, reproject_pixels, sample_bilinear

# The approximate pixel count of each pyramid level, and the number of steps per level.
PYRAMID_PIXEL_COUNTS = (12 * 16, 24 * 32, 48 * 64, 96 * 128)
STEPS_PER_LEVEL = 5
# Levenberg-Marquardt damping. With constant depth, forward motion over a ground plane resembles upward motion
# with pitch. Less damping converges to that wrong solution, and much more does not converge within the steps.
DAMPING = 0.03
# A map counts as flat while the standard deviation of its disparity is below this fraction of the mean.
MIN_DISPARITY_VARIATION = 0.15


def add_ground_plane_prior(depth: Tensor) -> Tensor:
    """Add a vertical gradient to each flat map in `depth`, so that its lower rows are nearer. Others are unchanged.

    With constant depth, lateral translation and rotation are ambiguous. Alignment may then reverse the
    translation's sign, and the network would learn inverted depth.
    """
    std, mean = torch.std_mean(1 / depth, (1, 2), keepdim=True)
    flatness = (1 - std / (MIN_DISPARITY_VARIATION * mean)).clamp(min=0)
    return depth / (1 + flatness * torch.linspace(-0.5, 0.5, depth.shape[1], device=depth.device)[:, None])


@torch.compiler.disable  # the compiler would unroll every step
@torch.no_grad()
def estimate_motion(target: Tensor, source: Tensor, depth: Tensor, intrinsics: Tensor) -> Motion:
    """Return the motion from the camera of `target` to that of `source`, in the unit of `depth`.

    Args:
        target: The reference frames, [B, 3, H, W].
        source: The frames to align to `target`, [B, 3, H, W].
        depth: The depth of `target`, [B, h, w], at any resolution.
        intrinsics: fx, fy, cx and cy at the frames' resolution, [B, 4].
    """
    height, width = target.shape[-2:]
    fx, fy, cx, cy = intrinsics.T
    grey = torch.stack([target.mean(1), source.mean(1)], 1)
    mean_disparity = depth.reciprocal().mean((1, 2))[:, None]
    disparity = 1 / (depth * mean_disparity[..., None])[:, None]
    motion = Motion.from_vector(target.new_zeros(len(target), 6))
    with torch.autocast(target.device.type, enabled=False):
        for pixel_count in PYRAMID_PIXEL_COUNTS:
            scale = min(1.0, math.sqrt(pixel_count / (height * width)))
            size = (max(3, round(scale * height)), max(3, round(scale * width)))
            frames, level_disparity = (
                F.interpolate(maps, size, mode="bilinear", antialias=True) for maps in (grey, disparity)
            )
            scale_y = size[0] / height
            scale_x = size[1] / width
            level_intrinsics = torch.stack(
                [fx * scale_x, fy * scale_y, (cx + 0.5) * scale_x - 0.5, (cy + 0.5) * scale_y - 0.5], 1
            )
            motion = _refine_motion(
                motion, frames[:, 0], frames[:, 1:], 1 / level_disparity[:, 0], level_intrinsics
            )
    return Motion(motion.rotation, motion.translation / mean_disparity)


def _refine_motion(
    motion: Motion, target: Tensor, source: Tensor, depth: Tensor, intrinsics: Tensor
) -> Motion:
    """Refine `motion` by inverse compositional steps, which all use the same Jacobian."""
    height, width = target.shape[1:]
    jacobian = _compute_jacobian(target, depth, intrinsics)
    for _ in range(STEPS_PER_LEVEL):
        coordinates = reproject_pixels(depth, motion, intrinsics)
        x, y = coordinates.flatten(1, 2).unbind(-1)
        is_in_bounds = (x >= 0) & (x <= width - 1) & (y >= 0) & (y <= height - 1)
        residual = (sample_bilinear(source, coordinates)[:, 0] - target).flatten(1)
        residual = residual - residual.mean(1, keepdim=True)  # the exposure may have changed
        # Cauchy weights down-weight outliers, such as the pixels of moving objects.
        cauchy_scale = 2 * residual.abs().mean(1, keepdim=True) + 1e-4
        weighted = jacobian * (is_in_bounds / (1 + (residual / cauchy_scale).square()))[:, None]
        hessian = weighted @ jacobian.mT
        hessian = hessian + torch.diag_embed(DAMPING * hessian.diagonal(dim1=1, dim2=2) + 1e-6)
        # Unlike `solve`, this causes no host synchronisation on a GPU.
        step = torch.linalg.solve_ex(hessian, weighted @ residual[..., None]).result[..., 0]
        motion = motion.compose_with(Motion.from_vector(step).inverse())
    return motion


def _compute_jacobian(image: Tensor, depth: Tensor, intrinsics: Tensor) -> Tensor:
    """Return the Jacobian of pixel intensity with respect to the six motion parameters, [B, 6, H · W]."""
    ray_x, ray_y = compute_rays(depth, intrinsics)
    fx, fy, *_ = intrinsics.T[..., None, None]
    gradient_y, gradient_x = torch.gradient(image, dim=(1, 2))
    # The change in brightness when a point at depth 1 moves along each axis.
    x = fx * gradient_x
    y = fy * gradient_y
    z = -(x * ray_x + y * ray_y)
    rotation_terms = [ray_y * z - y, x - ray_x * z, ray_x * y - ray_y * x]
    return torch.stack([*rotation_terms, x / depth, y / depth, z / depth], 1).flatten(2)
