"""Outlier detection for measurements, such as a return through glass or a misprojected point."""

import math
from functools import cached_property

import numpy as np
import torch
from scipy.spatial import KDTree
from scipy.stats import binom
from torch import Tensor

from sigmadepth.ensemble.points.covariance import MASKED_VARIANCE, PreparedPoints, solve_system
from sigmadepth.ensemble.points.tiles import Tiles

# With two inconsistent points, the outlier cannot be identified.
MIN_SCREENING_POINTS = 3
# Residual thresholds for down-weighting and for rejection, as (sigma count, log-depth margin). The margin allows for
# the heavy tails of inlier errors.
_DOWNWEIGHT_THRESHOLD = (1.5, 0.08)
_REJECTION_THRESHOLD = (3.0, 0.13)
_ITERATION_COUNT = 3
# A nearest neighbour supports a point if their log depths differ by less than the tolerance.
_NEIGHBOUR_COUNT = 8
_SUPPORT_TOLERANCE = 0.05
# With this support count a point keeps its full weight, regardless of its residual.
_FULL_SUPPORT_COUNT = 5
# A point behind the predicted surface needs this support count. Support is ignored above this residual.
_MIN_SUPPORT_BEHIND = 3
_MAX_SUPPORTED_RESIDUAL = math.log(8)
_SIGNIFICANCE_LEVEL = 0.01


class OutlierScreener:
    """Detect outliers among measurements at `xy` [N, 2] with `log_depth` [N].

    A residual is a measurement's log depth minus its leave-one-out prediction.
    """

    def __init__(self, xy: Tensor, log_depth: Tensor) -> None:
        self.xy = xy.numpy()
        self.log_depth = log_depth
        self._support_counts = torch.full(log_depth.shape, -1, dtype=torch.int8)

    def reweight_points(
        self, points: PreparedPoints, tiles: Tiles, errors: Tensor, noise: Tensor, unit: float
    ) -> tuple[Tensor, Tensor, float]:
        """Return the updated noise of `tiles.selected`, their outlier mask, and the variance inflation factor.

        `errors` and `noise` are normalised by `unit`. An outlier also inflates its neighbours' residuals, so outlier
        candidates are down-weighted iteratively.
        """
        has_residual = tiles.home_indices >= 0
        extra_noise = torch.zeros_like(noise)
        factor = 1.0
        if len(errors) < MIN_SCREENING_POINTS:
            return noise, torch.zeros_like(has_residual), factor
        for iteration in range(_ITERATION_COUNT):
            solution = solve_system(
                points, errors[tiles.point_indices], (noise / factor + extra_noise)[tiles.point_indices]
            )
            residuals = solution.residuals.flatten()[tiles.home_indices] * has_residual
            variances = (solution.variances.flatten()[tiles.home_indices] - extra_noise).maximum(
                noise / factor + 1e-6
            )
            # In the first iteration, the outliers still contaminate all residuals.
            if iteration:
                factor = estimate_variance_inflation((residuals.square() / variances)[has_residual])
            in_log_depth = residuals * unit, variances * factor * unit**2
            threshold_ratio = _compute_threshold_ratio(*in_log_depth, _DOWNWEIGHT_THRESHOLD)
            candidates = (threshold_ratio > 1).nonzero()[:, 0]
            candidates = candidates[
                self._count_support(tiles.selected[candidates], in_log_depth[0][candidates])
                < _FULL_SUPPORT_COUNT
            ]
            if not len(candidates) and not extra_noise.any():
                break
            extra_noise = torch.zeros_like(noise)
            extra_noise[candidates] = (variances * (threshold_ratio**4 - 1).clamp(max=1e3))[candidates]
        is_outlier = self.detect_outliers(tiles.selected, *in_log_depth)
        return torch.where(is_outlier, 2 * MASKED_VARIANCE, noise / factor + extra_noise), is_outlier, factor

    def detect_outliers(self, indices: Tensor, residuals: Tensor, variances: Tensor) -> Tensor:
        """Return a mask of the measurements with a large residual and no more support than expected by chance.

        Points in front of the predicted surface need less support, since they may be on a thin object.
        """
        is_outlier = _compute_threshold_ratio(residuals, variances, _REJECTION_THRESHOLD) > 1
        support_counts = self._count_support(indices[is_outlier], residuals[is_outlier])
        # At an outlier rate of 10% with a common offset, 43% of the outliers have a support count of 0.
        outlier_rate = min(0.5, int((support_counts == 0).sum()) / 0.43 / max(1, len(indices)))
        chance_support = (
            int(binom.isf(_SIGNIFICANCE_LEVEL, _NEIGHBOUR_COUNT, outlier_rate)) if outlier_rate else 0
        )
        min_support = min(_FULL_SUPPORT_COUNT, chance_support + 1)
        is_unsupported = support_counts < torch.where(
            residuals[is_outlier] > 0, max(min_support, _MIN_SUPPORT_BEHIND), min_support
        )
        return is_outlier.masked_scatter(is_outlier, is_unsupported)

    def _count_support(self, indices: Tensor, residuals: Tensor) -> Tensor:
        # With fewer points, the nearest neighbours are not local.
        if len(self.xy) <= 2 * _NEIGHBOUR_COUNT:
            return torch.zeros_like(indices)
        uncached = indices[self._support_counts[indices] < 0]
        if len(uncached):
            neighbours = torch.from_numpy(
                self._tree.query(self.xy[uncached.numpy()], _NEIGHBOUR_COUNT + 1)[1]
            )
            agreeing = (
                self.log_depth[neighbours] - self.log_depth[uncached, None]
            ).abs() < _SUPPORT_TOLERANCE
            self._support_counts[uncached] = (agreeing.sum(1) - 1).to(torch.int8)
        return self._support_counts[indices] * (residuals < _MAX_SUPPORTED_RESIDUAL)

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.xy, leafsize=32, balanced_tree=False, compact_nodes=False)


def estimate_variance_inflation(squared_z_scores: Tensor) -> float:
    """Return the factor, at least 1, by which a variance is underestimated, from squared z-scores.

    The 30% quantile of a squared standard normal variable is 0.15, and is robust to outliers. The estimate is shrunk
    towards 1 for small samples.
    """
    count = len(squared_z_scores)
    if not count:
        return 1.0
    return max(1.0, float(np.quantile(squared_z_scores.numpy(), 0.3) / 0.15) ** (count / (count + 8)))


def _compute_threshold_ratio(residuals: Tensor, variances: Tensor, threshold: tuple[float, float]) -> Tensor:
    return residuals.abs() / (threshold[0] * variances.sqrt() + threshold[1])
