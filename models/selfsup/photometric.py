"""Self-supervised photometric losses. Images are [B, 3, H, W] in [0, 1], and maps are [B, H, W]."""

from collections.abc import Iterable, Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional as F

from sigmadepth.common.resize import resize_bilinear
from sigmadepth.models.selfsup.geometry import Motion, warp_image

SSIM_WEIGHT = 0.85
SSIM_C1 = 0.01**2
SSIM_C2 = 0.03**2


def _compute_local_mean(image: Tensor) -> Tensor:
    """Average over 3×3 pixels. On a CPU, shifted sums are faster than `avg_pool2d`."""
    padded = F.pad(image, (1, 1, 1, 1), mode="reflect")
    row_sums = padded[..., :-2] + padded[..., 1:-1] + padded[..., 2:]
    return (row_sums[..., :-2, :] + row_sums[..., 1:-1, :] + row_sums[..., 2:, :]) / 9


def compute_photometric_error(image: Tensor, target: Tensor) -> Tensor:
    """Return 0.85 · (1 − SSIM) / 2 + 0.15 · |image − target|, averaged over the colour channels.

    SSIM is the structural similarity index, here over a 3×3 window.
    """
    image_mean = _compute_local_mean(image)
    target_mean = _compute_local_mean(target)
    mean_product = image_mean * target_mean
    mean_squares = image_mean.square() + target_mean.square()
    covariance = _compute_local_mean(image * target) - mean_product
    variances = _compute_local_mean(image.square() + target.square()) - mean_squares
    ssim = (2 * mean_product + SSIM_C1) * (2 * covariance + SSIM_C2)
    ssim = ssim / ((mean_squares + SSIM_C1) * (variances + SSIM_C2))
    return (SSIM_WEIGHT * ((1 - ssim) / 2).clamp(0, 1) + (1 - SSIM_WEIGHT) * (image - target).abs()).mean(1)


def compute_min_photometric_error(images: Iterable[Tensor], target: Tensor) -> Tensor:
    """Return the per-pixel minimum error over `images`, so that occlusion in one frame is not penalised."""
    return reduce(torch.minimum, (compute_photometric_error(image, target) for image in images))


def compute_reprojection_error(
    target: Tensor, sources: Sequence[Tensor], depth: Tensor, motions: Sequence[Motion], intrinsics: Tensor
) -> Tensor:
    """Warp each source into the target's view, and return the per-pixel minimum error.

    Args:
        target: The reference frames.
        sources: The neighbouring frames.
        depth: The depth of `target`. A coarse map is upsampled as disparity (inverse depth).
        motions: The transform from the target camera to each source camera.
        intrinsics: fx, fy, cx and cy, [B, 4].
    """
    depth = 1 / resize_bilinear(1 / depth, target.shape[-2:])
    return compute_min_photometric_error(
        (
            warp_image(source, depth, motion, intrinsics)
            for source, motion in zip(sources, motions, strict=True)
        ),
        target,
    )


def normalise_depth_scale(depth: Tensor) -> Tensor:
    """Return `depth`, scaled so that each image's mean disparity is 1."""
    return depth * depth.reciprocal().mean((1, 2), keepdim=True)


def compute_smoothness_loss(depth: Tensor, image: Tensor) -> Tensor:
    """Return the edge-aware smoothness loss of the disparity. It is invariant to the scale of `depth`."""
    image = F.interpolate(image, depth.shape[-2:], mode="area")
    disparity = 1 / normalise_depth_scale(depth)
    loss_x, loss_y = (
        (disparity.diff(dim=axis).abs() * torch.exp(-image.diff(dim=axis).abs().mean(1))).mean()
        for axis in (-1, -2)
    )
    return loss_x + loss_y


def apply_automask(error: Tensor, unwarped: Tensor, *, guarded: bool = False) -> Tensor:
    """Stop the gradient at pixels that an unwarped source matches at least as well as a warped one.

    Such pixels are static relative to the camera, and do not constrain depth.

    Args:
        error: The photometric error of the warped sources.
        unwarped: The photometric error of the unwarped sources.
        guarded: Mask an image only if warping lowers its mean error. While the estimated motion is wrong,
            the mask would also remove the gradient that corrects it.
    """
    is_masked = error >= unwarped
    if guarded:
        is_masked = is_masked & ((error - unwarped).mean((1, 2), keepdim=True) < 0)
    return torch.where(is_masked, unwarped, error)


def compute_laplace_nll(error: Tensor, scale: Tensor) -> Tensor:
    """Return error / u + ln u, the negative log-likelihood of a Laplace distribution with the scale u."""
    log_scale = resize_bilinear(scale.log(), error.shape[-2:])
    return error * torch.exp(-log_scale) + log_scale
