"""Overlapping tiles of a map, and the selection of the points that each tile is conditioned on.

Distant points are nearly redundant given the near points. A fixed point count per tile is therefore a close
approximation, with a cost linear in both points and pixels.
"""

import math

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial import KDTree
from torch import Tensor

from sigmadepth.common.resize import resize_bilinear

# Each tile gets its nearest points, and a few anchors that are spread over all the points and shared by all tiles.
NEAREST_COUNT = 26
ANCHOR_COUNT = 6
_POINTS_PER_TILE = 8
_MIN_TILE_SIDE = 5
# A tile with more points than this is subsampled to one point per cell of a square grid with this side.
_MAX_POINTS_PER_TILE = 18
_SUBGRID_SIDE = 4
# The guided filter preserves log-depth edges above about this threshold.
_EDGE_THRESHOLD = 0.1


class Tiles:
    """Tiles over a map of `size`, for points at `normalised_xy` [N, 2] (fractions of its width and height).

    Attributes:
        selected: The indices of the M points that remain after dense tiles are subsampled.
        point_indices: Each tile's points [tiles, K], as indices into `selected`.
        home_indices: For each selected point, its index in `point_indices.flatten()` within its tile, or -1.
    """

    def __init__(self, size: tuple[int, int], normalised_xy: Tensor, errors: Tensor) -> None:
        self.size = height, width = size
        xy = normalised_xy * torch.tensor([width, height])
        self.side = side = _compute_adaptive_tile_side(xy, size)
        self.margin = max(1, round(side / 6))
        self.counts = rows, columns = -(-height // side), -(-width // side)
        x, y = (xy * (_SUBGRID_SIDE / side)).int().unbind(1)
        x = x.clamp(0, _SUBGRID_SIDE * columns - 1)
        y = y.clamp(0, _SUBGRID_SIDE * rows - 1)
        tile = y // _SUBGRID_SIDE * columns + x // _SUBGRID_SIDE
        is_dense = (torch.bincount(tile) > _MAX_POINTS_PER_TILE)[tile] & (
            len(xy) > NEAREST_COUNT + ANCHOR_COUNT
        )
        dense_indices = is_dense.nonzero()[:, 0]
        cell_indices = (y * _SUBGRID_SIDE * columns + x)[dense_indices]
        self.selected = torch.cat(
            [
                (~is_dense).nonzero()[:, 0],
                dense_indices[_find_median_indices(cell_indices, errors[dense_indices])],
            ]
        )

        centres = (torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1) + 0.5) * side
        self.point_indices, self.nearest_distances = select_points(
            xy[self.selected], errors[self.selected], centres, side
        )
        in_tile_indices = (
            (tile[self.selected][self.point_indices] == torch.arange(len(centres))[:, None])
            .flatten()
            .nonzero()[:, 0]
        )
        self.home_indices = torch.full_like(self.selected, -1).index_put_(
            (self.point_indices.flatten()[in_tile_indices],), in_tile_indices
        )

    def split_maps(self, maps: Tensor) -> Tensor:
        """Split `maps` [C, h, w] into patches [tiles, C, P]."""
        rows, columns = self.counts
        height, width = self.size
        side = self.side
        margin = self.margin
        padding = (margin, columns * side - width + margin, margin, rows * side - height + margin)
        patch = side + 2 * margin
        patches = F.pad(maps, padding, mode="replicate").unfold(1, patch, side).unfold(2, patch, side)
        return patches.permute(1, 2, 0, 3, 4).reshape(rows * columns, len(maps), -1)

    def merge_patches(self, patches: Tensor) -> Tensor:
        """Merge `patches` [tiles, C, P] into maps [C, h, w], with linear blending where tiles overlap."""
        side = self.side
        margin = self.margin
        patch = side + 2 * margin
        ramp = ((torch.arange(patch) + 0.5) / (2 * margin)).clamp(max=1)
        ramp = ramp.minimum(ramp.flip(0))
        weighted = torch.cat([patches, torch.ones_like(patches[:, :1])], 1) * ramp.outer(ramp).flatten()
        padded = tuple(count * side + 2 * margin for count in self.counts)
        sums = F.fold(weighted.flatten(1).T, padded, patch, stride=side)
        sums = sums[:, margin : margin + self.size[0], margin : margin + self.size[1]]
        return sums[:-1] / sums[-1]

    def smooth_seams(self, maps: Tensor, log_depth: Tensor) -> Tensor:
        """Smooth `maps` [C, h, w] by their distance from the points, but not across the edges of `log_depth`.

        Tiles far from the points extrapolate, and differ by more than the blending removes.
        """
        window = self.side
        max_distance = float(self.nearest_distances.max())
        nearest_distances = resize_bilinear(self.nearest_distances.view(1, *self.counts), self.size)[0]
        while window < max_distance:
            smooth = torch.stack([_apply_guided_filter(channel, log_depth, window | 1) for channel in maps])
            maps = maps.lerp(smooth, (nearest_distances / window - 1).clamp(0, 1))
            window = 2 * window
        return maps


def _apply_guided_filter(values: Tensor, guide: Tensor, window: int) -> Tensor:
    """Fit `values` as a linear function of `guide` in each window, and average the fits."""

    def apply_box_filter(array: Tensor) -> Tensor:
        return torch.from_numpy(cv2.blur(array.numpy(), (window, window)))

    guide_mean = apply_box_filter(guide)
    value_mean = apply_box_filter(values)
    slope = (apply_box_filter(guide * values) - guide_mean * value_mean) / (
        apply_box_filter(guide.square()) - guide_mean.square() + _EDGE_THRESHOLD**2
    )
    return apply_box_filter(slope) * guide + apply_box_filter(value_mean - slope * guide_mean)


def select_points(xy: Tensor, errors: Tensor, centres: Tensor, side: float) -> tuple[Tensor, Tensor]:
    """Return each tile's point indices [centres, K] into `xy` [N, 2], and its distance to the nearest point.

    The distance is 0 if all tiles have the same points. The nearest points of a distant tile are clustered, so it
    selects from points subsampled to a spacing of about half its distance. These cover a larger area and vary less
    between adjacent tiles.
    """
    if len(xy) <= NEAREST_COUNT + ANCHOR_COUNT:
        return torch.arange(len(xy)).expand(len(centres), -1), torch.zeros(len(centres))
    anchors = _select_anchors(xy.numpy())
    candidates = torch.from_numpy(np.delete(np.arange(len(xy)), anchors))
    nearest = torch.empty(len(centres), NEAREST_COUNT, dtype=torch.long)
    nearest_distances = torch.full([len(centres)], math.inf)
    pending = torch.arange(len(centres))
    spacing = side / 2
    while len(pending) and len(candidates) >= NEAREST_COUNT:
        tree = KDTree(xy[candidates].numpy(), balanced_tree=False)
        distances, neighbour_indices = map(
            torch.from_numpy, tree.query(centres[pending].numpy(), NEAREST_COUNT)
        )
        nearest[pending] = candidates[neighbour_indices]
        nearest_distances[pending] = nearest_distances[pending].minimum(distances[:, 0].float())
        pending = pending[distances[:, 0] > 2 * spacing]
        if len(pending):
            x, y = (xy[candidates] / spacing).long().unbind(1)
            candidates = candidates[_find_median_indices(y * (x.max() + 1) + x, errors[candidates])]
            spacing = 2 * spacing
    return torch.cat([nearest, torch.tensor(anchors).expand(len(centres), -1)], 1), nearest_distances


def _select_anchors(xy: np.ndarray) -> list[int]:
    """Return the indices of the anchor points, by farthest point sampling."""
    complex_xy = xy[:, 0] + 1j * xy[:, 1]
    anchors = []
    distances = np.abs(complex_xy - complex_xy.mean())
    for _ in range(ANCHOR_COUNT):
        anchors.append(int(distances.argmax()))
        distances = np.minimum(distances, np.abs(complex_xy - complex_xy[anchors[-1]]))
        distances[anchors] = -1
    return anchors


def compute_tile_side(pixel_count: int, point_count: float) -> float:
    """Return the side of a tile, in pixels, for `point_count` points distributed uniformly over `pixel_count`."""
    return math.sqrt(_POINTS_PER_TILE * pixel_count / point_count)


def _compute_adaptive_tile_side(xy: Tensor, size: tuple[int, int]) -> int:
    """Return the tile side for the points `xy`, reduced by a factor of up to 2 if they are clustered."""
    pixel_count = size[0] * size[1]
    side = min(compute_tile_side(pixel_count, len(xy)), math.sqrt(pixel_count) / 6)
    if len(xy) > NEAREST_COUNT + ANCHOR_COUNT and side > _MIN_TILE_SIDE:
        distances = torch.cdist(xy[:: len(xy) // 64 + 1], xy).topk(_POINTS_PER_TILE + 1, largest=False)[0]
        side = min(side, max(side / 2, math.sqrt(math.pi) * float(distances[:, -1].median())))
    return max(_MIN_TILE_SIDE, round(side))


def _find_median_indices(groups: Tensor, values: Tensor) -> Tensor:
    """Return the index of each group's median value, which is robust to outliers."""
    order = torch.from_numpy((groups.double() + values.atan() / 4).numpy().argsort())
    counts = groups[order].unique_consecutive(return_counts=True)[1]
    return order[counts.cumsum(0) - counts // 2 - 1]
