"""Resize measured depth without blending values and without losing sparse points."""

from collections.abc import Sequence

import cv2
import numpy as np

# ScanNet's 1296×968 and 640×480 show the same view, and differ by 0.4%.
_ASPECT_TOLERANCE = 0.006


def resize_depth(depth: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize `depth` [H, W], which is 0 where invalid, to `size` (height, width).

    Each output pixel takes the value at its centre, since interpolating across an edge or a hole gives an unmeasured
    depth. Where the centre is a hole, it takes the closest measurement within the pixel, if there is one.
    """
    # Upsampling loses no point, so it comes first, and the remaining steps only downsample.
    depth = _resize_nearest(depth, (max(depth.shape[0], size[0]), max(depth.shape[1], size[1])))
    resized = _resize_nearest(depth, size)
    if resized is depth or resized.all():
        return resized
    (row_cells, row_offsets), (column_cells, column_offsets) = map(_assign_cells, depth.shape, size)
    in_empty_cell = (resized == 0)[:, column_cells][row_cells]
    rows, columns = np.divmod(np.flatnonzero(in_empty_cell & (depth > 0)), depth.shape[1])
    cells = row_cells[rows] * size[1] + column_cells[columns]
    # Ties are broken at random, since always taking the upper point would favour the farther ground.
    jitter = 1e-6 * np.random.default_rng(0).random(len(rows))
    distances = row_offsets[rows] + column_offsets[columns] + jitter
    min_distances = np.full(resized.size, np.inf)
    np.minimum.at(min_distances, cells, distances)
    closest = distances == min_distances[cells]
    resized.flat[cells[closest]] = depth[rows[closest], columns[closest]]
    return resized


def is_same_aspect(first: Sequence[int], second: Sequence[int]) -> bool:
    """Return whether two shapes (height, width, ...) have the same aspect ratio, up to pixel rounding."""
    (height, width), (large_height, large_width) = sorted((tuple(first[:2]), tuple(second[:2])))
    mismatch = abs(height * large_width / (width * large_height) - 1)
    return mismatch <= max(_ASPECT_TOLERANCE, 1 / min(height, width))


def _resize_nearest(depth: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    if depth.shape == tuple(size):
        return depth
    return cv2.resize(depth, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)


def _assign_cells(length: int, cells: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the cell of each pixel along an axis, and its squared distance in pixels from the cell's centre."""
    positions = (np.arange(length) + 0.5) * cells / length
    return positions.astype(np.intp), np.square((positions % 1 - 0.5) * length / cells)
