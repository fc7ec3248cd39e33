"""Depth sharpening: high-pass detail, joint bilateral filtering and edge-preserving upsampling."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sigmadepth import fusion


def extract_detail(depths: Tensor, sigma_fraction: float) -> Tensor:
    """Return log depth minus its Gaussian blur, whose sigma is `sigma_fraction` of the long side."""
    log_depths = depths.log()
    # Two matrix products blur both axes, and each row's weights sum to 1 at the border too.
    rows, columns = (
        _create_gaussian_matrix(side, sigma_fraction * max(log_depths.shape[-2:]), log_depths)
        for side in log_depths.shape[-2:]
    )
    with torch.autocast(log_depths.device.type, enabled=False):
        return log_depths - rows @ log_depths @ columns.T


def _create_gaussian_matrix(side: int, sigma: float, like: Tensor) -> Tensor:
    coordinates = torch.arange(side, device=like.device, dtype=like.dtype)
    # The clamp avoids subnormal numbers, which are slow to multiply.
    return ((coordinates[:, None] - coordinates) / sigma).square().clamp(max=60).mul(-0.5).softmax(1)


def apply_joint_bilateral_filter(depth: Tensor, image: Tensor, radius_fraction: float) -> Tensor:
    """Filter log depth with a joint bilateral filter, in three 3×3 passes of decreasing dilation.

    Args:
        depth: The depth [B, H, W].
        image: The guide image [B, 3, h, w].
        radius_fraction: The dilation of the first pass, as a fraction of the long side.
    """
    dilations = [_fraction_to_pixels(radius_fraction / divisor, depth.shape[-2:]) for divisor in (1, 2, 4)]
    return fusion.joint_bilateral_filter(depth, image.float(), dilations)


def upsample_with_sharpening(depth: Tensor, size: Sequence[int], radius_fraction: float) -> Tensor:
    """Upsample `depth` [B, h, w] to `size`, and sharpen its edges within `radius_fraction` of the long side."""
    return fusion.steepen_edges(
        depth, _fraction_to_pixels(0.75 * radius_fraction, depth.shape[-2:]), size=size
    )


def _fraction_to_pixels(fraction: float, size: Sequence[int]) -> int:
    return min(max(1, round(fraction * int(max(size)))), int(min(size)) - 1)
