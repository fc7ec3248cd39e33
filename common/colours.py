"""Map values to colours, identically for previews, videos, contact sheets and the web page.

matplotlib is imported only where it is called, since it is slow to import and prediction alone does not need it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

MISSING_COLOUR = (128, 128, 128)
# Above this ratio of the 99th to the 25th percentile, a linear scale would map most values to one colour.
_MAX_LINEAR_RATIO = 30
# Members' weights that differ by less than this are tied, as under the rule `mean`.
_WEIGHT_TOLERANCE = 1e-4
# The colour-blind-safe Okabe-Ito palette. Further members use tab20b.
_MEMBER_PALETTE = [
    (0, 114, 178), (230, 159, 0), (0, 158, 115), (204, 121, 167), (240, 228, 66), (213, 94, 0), (86, 180, 233)
]  # fmt: skip


@dataclass(frozen=True)
class ColourScale:
    label: str
    low: float
    high: float
    colormap: str
    logarithmic: bool = False

    @classmethod
    def for_depth(cls, depth: np.ndarray, *, relative: bool = False) -> ColourScale:
        label = "relative depth (no unit)" if relative else "depth (m)"
        low, quartile, high = _compute_percentiles(depth)
        return cls(label, low, high, "viridis_r", high > _MAX_LINEAR_RATIO * quartile)

    @classmethod
    def for_sigma(cls, sigma: np.ndarray, *, relative: bool = False) -> ColourScale:
        label = "relative sigma (no unit)" if relative else "sigma (m)"
        _, quartile, high = _compute_percentiles(sigma)
        logarithmic = high > _MAX_LINEAR_RATIO * quartile
        return cls(label, quartile / 4 if logarithmic else 0.0, high, "magma", logarithmic)

    def normalise_values(self, values: np.ndarray) -> np.ndarray:
        """Return `values` clipped and scaled to [0, 1], where 0 is `low` and 1 is `high`."""
        values = np.clip(values, self.low, self.high)
        if self.logarithmic:
            return np.log(values / self.low) / math.log(self.high / self.low)
        return (values - self.low) / (self.high - self.low)

    def sample_values(self, count: int) -> np.ndarray:
        """Return `count` values from `low` to `high` that are evenly spaced on this scale."""
        if self.logarithmic:
            return np.geomspace(self.low, self.high, count)
        return np.linspace(self.low, self.high, count)

    def compute_ticks(self, max_count: int) -> list[float]:
        """Return up to about `max_count` round values between `low` and `high`."""
        from matplotlib.ticker import LogLocator, MaxNLocator

        locator = (
            LogLocator(numticks=max_count)
            if self.logarithmic
            else MaxNLocator(max_count, steps=[1, 2, 5, 10])
        )
        return [tick for tick in locator.tick_values(self.low, self.high) if self.low <= tick <= self.high]

    def apply_colormap(self, values: np.ndarray) -> np.ndarray:
        """Return colours as uint8 [..., 3], with grey for NaN."""
        # The same lookup-table indices as matplotlib's. `fmax` maps NaN to 0.
        indices = np.fmax(self.normalise_values(values) * 256, 0).clip(max=255).astype(np.uint8)
        colours = cv2.applyColorMap(indices.reshape(1, -1), _get_lookup_table(self.colormap)).reshape(
            *values.shape, 3
        )
        if (missing := np.isnan(values)).any():
            colours[missing] = MISSING_COLOUR
        return colours


@cache
def _get_lookup_table(colormap: str) -> np.ndarray:
    """Return a colour map's entries as uint8 [N, 1, 3]."""
    from matplotlib import colormaps

    return np.ascontiguousarray(
        colormaps[colormap](np.arange(colormaps[colormap].N), bytes=True)[:, None, :3]
    )


def get_member_colours(member_indices: np.ndarray) -> np.ndarray:
    """Return colours as uint8 [..., 3] for an array of member indices, with grey for -1."""
    palette = np.concatenate(
        [np.array(_MEMBER_PALETTE, np.uint8), _get_lookup_table("tab20b")[np.arange(20) * 7 % 20, 0]]
    )
    colours = palette[member_indices % len(palette)]
    return np.where(member_indices[..., None] < 0, np.array(MISSING_COLOUR, np.uint8), colours)


def _compute_percentiles(values: np.ndarray) -> tuple[float, float, float]:
    """Return the 1st, 25th and 99th percentile of the positive finite `values`, which outliers do not affect."""
    valid_values = values[np.isfinite(values) & (values > 0)]
    if not valid_values.size:
        return 0.0, 0.25, 1.0
    low, quartile, high = map(
        float, np.percentile(valid_values[:: valid_values.size // 2**15 + 1], [1, 25, 99])
    )
    return low, quartile, max(high, low * 1.001)


def find_dominant_members(weights: np.ndarray) -> np.ndarray:
    """Return the index [H, W] of the largest of `weights` [M, H, W], or -1 where it is tied or NaN."""
    is_unique = (weights > weights.max(0) - _WEIGHT_TOLERANCE).sum(0) == 1
    return np.where(is_unique, weights.argmax(0), -1)
