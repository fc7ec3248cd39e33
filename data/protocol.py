"""Evaluation protocols: which pixels of a data set are scored, and how a prediction is scaled first."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Protocol:
    """The depth range, crop and scaling that a data set is scored with. The default changes nothing.

    `crop` is (top, bottom, left, right), as fractions of the height and width.
    """

    min_depth: float = 0.0
    max_depth: float = math.inf
    median_scaling: bool = False
    crop: tuple[float, float, float, float] | None = None
    cropped_size: tuple[int, int] | None = None  # maps of this height and width are already cropped
    # If false, every measured pixel is scored, and the range only clips predictions. Stored runs hash the repr.
    masks_target: bool = field(default=True, repr=False)

    def mask_target(self, target: "Tensor") -> "Tensor":
        """Return `target` [..., H, W] with 0 outside the crop and the depth range."""
        if not self.masks_target:
            return target
        keep = (target > self.min_depth) & (target < self.max_depth)
        if self.crop is not None and target.shape[-2:] != self.cropped_size:
            height, width = target.shape[-2:]
            sides = (height, height, width, width)
            # The small term keeps 45/480 · 480 from being truncated to 44.
            top, bottom, left, right = (int(s * n + 1e-9) for s, n in zip(self.crop, sides, strict=True))
            keep[..., :top, :] = keep[..., bottom:, :] = False
            keep[..., :left] = keep[..., right:] = False
        return target.masked_fill(~keep, 0)
