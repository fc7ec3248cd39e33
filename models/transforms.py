"""Prepares an image for one member: resizes it, and optionally sharpens, blurs or mirrors it.

The filters are those of the ensemble paper's Appendix B.
"""

from functools import partial
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sigmadepth.common.resize import match_aspect_ratio, resize_bilinear
from sigmadepth.models.precision import run_in_float32

type Filter = Literal["none", "sharpen", "blur"]


def _create_sharpen_kernel(offsets: Tensor) -> Tensor:
    """Return 5 at the centre of 3×3 pixels, and −1 at its four neighbours."""
    distances = offsets[1:-1, None].abs() + offsets[1:-1].abs()
    return 5.0 * (distances == 0) - 1.0 * (distances == 1)


def _create_blur_kernel(offsets: Tensor) -> Tensor:
    gaussian = offsets.square().mul(-0.5).softmax(0)
    return torch.outer(gaussian, gaussian)


# Each kernel is built on the device from the offsets −2 to 2, since a copy from the host would wait for the GPU.
KERNELS = {"sharpen": _create_sharpen_kernel, "blur": _create_blur_kernel}


class InputTransform(NamedTuple):
    size: tuple[int, int]
    filter: Filter = "none"
    mirror: bool = False
    # Keep the image's aspect ratio, at about the pixel count of `size`.
    keep_aspect: bool = False

    def __call__(self, image: Tensor) -> Tensor:
        """Convert RGB images in [0, 1], [B, 3, H, W], to the network's input."""
        size = match_aspect_ratio(self.size, image.shape[-2:]) if self.keep_aspect else self.size
        return self.flip(apply_filter(resize_bilinear(image, size, antialias=True), self.filter))

    def flip(self, maps: Tensor) -> Tensor:
        return maps.flip(-1) if self.mirror else maps


def apply_filter(image: Tensor, name: Filter) -> Tensor:
    if name == "none":
        return image
    kernel = KERNELS[name](torch.arange(-2.0, 3.0, device=image.device))
    padded = F.pad(image, [len(kernel) // 2] * 4, mode="reflect")
    convolve = partial(F.conv2d, weight=kernel.expand(3, 1, -1, -1), groups=3)
    return run_in_float32(convolve, padded).clamp(0, 1)
