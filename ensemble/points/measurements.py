"""Measured distances, and sampling of maps at their locations."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

# One standard deviation of a measurement, as a fraction of its depth.
DEFAULT_NOISE = 0.01
# A sensor's cell measures an area if it covers more than this many pixels of the photo.
_MIN_CELL_AREA = 2


@dataclass(frozen=True)
class Measurements:
    """N distances from one sensor. `normalised_xy` [N, 2] holds fractions of the photo's width and height.

    `cells` is the height and width of a coarse sensor's map, whose values each describe a whole cell.
    The constructors take values that `load_measurements` has validated.
    """

    normalised_xy: Tensor
    metres: Tensor
    noise: Tensor
    cells: tuple[int, int] | None = None
    # Whether the user specified the unit. If not, metres are only assumed.
    is_unit_stated: bool = False

    @classmethod
    def from_points(cls, points: ArrayLike, size: tuple[int, int], noise: ArrayLike | None = None) -> Self:
        """Create from rows of x, y and metres, where x and y are pixels of a photo of this height and width."""
        rows = torch.from_numpy(np.array(points, np.float32)).reshape(-1, 3)
        normalised_xy = (rows[:, :2] + 0.5) / torch.tensor(size[::-1])
        return cls(normalised_xy, rows[:, 2], _expand_noise(noise, len(rows)))

    @classmethod
    def from_map(cls, depth: np.ndarray, size: tuple[int, int], noise: ArrayLike | None = None) -> Self:
        """Create from the positive values of `depth`, in row-major order. It covers the view of a photo of `size`."""
        valid = depth > 0
        height, width = depth.shape
        normalised_xy = (
            torch.from_numpy(valid).nonzero().float().flip(1).add_(0.5).div_(torch.tensor([width, height]))
        )
        if noise is not None and np.shape(noise) == depth.shape:
            noise = np.asarray(noise)[valid]
        is_coarse = size[0] * size[1] > _MIN_CELL_AREA * depth.size
        metres = torch.from_numpy(depth[valid].astype(np.float32))
        return cls(
            normalised_xy, metres, _expand_noise(noise, len(metres)), (height, width) if is_coarse else None
        )

    def sample_maps(self, maps: Tensor) -> Tensor:
        """Return the values [C, N] of `maps` [C, H, W] at each point, or their means over each cell."""
        if self.cells is not None:
            maps = F.adaptive_avg_pool2d(maps, self.cells)
        return sample_bilinear(maps, self.normalised_xy)


def sample_bilinear(maps: Tensor, normalised_xy: Tensor) -> Tensor:
    """Interpolate `maps` [C, H, W] at `normalised_xy` [N, 2], and return [C, N]."""
    grid = 2 * normalised_xy[None, None] - 1
    return F.grid_sample(maps[None], grid, padding_mode="border", align_corners=False)[0, :, 0]


def sample_valid_pixels(
    target: Tensor, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat indices of `count` valid pixels, but at most half of them, and the indices of the remainder.

    A single valid pixel is returned in both arrays.
    """
    valid = rng.permutation(np.flatnonzero(target.numpy() > 0))
    count = min(count, len(valid) // 2)
    return (valid[:count], valid[count:]) if count else (valid, valid)


def gather_points(target: Tensor, pixels: np.ndarray) -> np.ndarray:
    """Return rows of x, y and metres for the flat indices `pixels` of a depth map."""
    y, x = np.divmod(pixels, target.shape[1])
    return np.stack([x, y, target.numpy()[y, x]], 1)


def _expand_noise(noise: ArrayLike | None, count: int) -> Tensor:
    return torch.from_numpy(np.array(DEFAULT_NOISE if noise is None else noise, np.float32)).expand(count)
