"""Resizing of maps and images, and the computation of their sizes."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

# The divisors of 224, which is a multiple of the patch size and the stride of every family of networks.
_SIZE_MULTIPLES = (224, 112, 56, 32, 28, 16, 14, 8, 7, 4, 2, 1)
# An aspect-ratio distortion below the first value is ignored. Aspect ratios are clamped to the second.
_MAX_DISTORTION = 1.04
MAX_ASPECT_RATIO = 4
# The maximum pixel count of sharpened and corrected maps, and of the photo that a result stores.
MAX_WORKING_PIXELS = 2**20


def resize_bilinear(maps: Tensor, size: Sequence[int], *, antialias: bool = False) -> Tensor:
    """Resize maps [B, H, W] or [B, C, H, W] bilinearly."""
    if tuple(maps.shape[-2:]) == tuple(size):
        return maps
    if maps.ndim == 3:
        return resize_bilinear(maps[:, None], size, antialias=antialias)[:, 0]
    return F.interpolate(maps, tuple(size), mode="bilinear", antialias=antialias)


def limit_pixel_count(size: Sequence[int], max_pixels: int) -> tuple[int, int]:
    """Return `size`, downscaled at the same aspect ratio to at most about `max_pixels`."""
    height, width = size
    downscale_factor = max(1.0, math.sqrt(height * width / max_pixels))
    return round(height / downscale_factor), round(width / downscale_factor)


def match_aspect_ratio(size: Sequence[int], shape: Sequence[int]) -> tuple[int, int]:
    """Return a size with about as many pixels as `size`, at the aspect ratio of `shape`.

    If a network's patch size divides the sides of `size`, it also divides those of the result.
    """
    height, width = size
    aspect = min(max(int(shape[1]) / int(shape[0]), 1 / MAX_ASPECT_RATIO), MAX_ASPECT_RATIO)
    distortion = aspect * height / width
    if 1 / _MAX_DISTORTION < distortion < _MAX_DISTORTION:
        return height, width
    # torch.compile cannot trace `math.gcd` on Python 3.15.
    multiple = max(divisor for divisor in _SIZE_MULTIPLES if height % divisor == width % divisor == 0)
    short_side_multiples = max(1, round(math.sqrt(height * width / max(aspect, 1 / aspect)) / multiple))
    sides = short_side_multiples * multiple, round(short_side_multiples * max(aspect, 1 / aspect)) * multiple
    return sides if aspect >= 1 else sides[::-1]
