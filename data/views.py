"""Simulation of another lens, aspect ratio or image quality from an RGB-D frame."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np


class View(NamedTuple):
    """A centre crop of a frame, which keeps the focal length in pixels, and a degradation of its image.

    Attributes:
        zoom: The factor by which the crop is smaller than the frame on both axes.
        aspect_factor: The crop's width-to-height ratio divided by the frame's.
        gain: The factor on the pixel values.
        blur: The standard deviation of a Gaussian blur, as a fraction of the long side.
    """

    zoom: float = 1.0
    aspect_factor: float = 1.0
    gain: float = 1.0
    blur: float = 0.0

    def compute_size(self, size: Sequence[int]) -> tuple[int, int]:
        """Return the height and width of the crop of a frame of `size`."""
        height = size[0] / self.zoom / max(self.aspect_factor, 1)
        width = size[1] / self.zoom * min(self.aspect_factor, 1)
        return max(1, round(height)), max(1, round(width))

    def compute_box(self, size: Sequence[int]) -> tuple[slice, slice]:
        """Return the rows and columns of the crop in a map of `size` that covers the frame."""
        height, width = self.compute_size(size)
        top = (size[0] - height) // 2
        left = (size[1] - width) // 2
        return slice(top, top + height), slice(left, left + width)

    def apply(self, image: np.ndarray, depth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return this view of a uint8 `image` [H, W, 3] and of its `depth` [H, W]."""
        box = self.compute_box(depth.shape)
        image = image[box].copy()
        if self.blur:
            image = cv2.GaussianBlur(image, (0, 0), self.blur * max(image.shape))
        if self.gain != 1:
            image = cv2.convertScaleAbs(image, alpha=self.gain)
        return image, depth[box].copy()
