"""Gaussian process conditioning of a depth map on measured distances."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sigmadepth.common.resize import limit_pixel_count, resize_bilinear
from sigmadepth.ensemble.points.covariance import (
    COORDINATE_COUNT,
    LOG_DEPTH_INDEX,
    Covariance,
    PreparedPoints,
    Solution,
    compute_pixel_features,
    solve_system,
)
from sigmadepth.ensemble.points.measurements import Measurements, sample_bilinear
from sigmadepth.ensemble.points.screening import OutlierScreener, estimate_variance_inflation
from sigmadepth.ensemble.points.tiles import Tiles

# The correction is computed on a grid, whose pixel count grows with the point count, and then upsampled.
_MIN_GRID_PIXELS = 180 * 240
MAX_GRID_PIXELS = 300 * 400
_PIXELS_PER_POINT = 25
# Tiles are processed in chunks of this many covariance entries, which fit in the CPU cache.
_CHUNK_SIZE = 200_000
# A coarse sensor may report a cell's mean, median or centre value. These differ by about this fraction of the
# standard deviation within the cell.
_CELL_NOISE_FRACTION = 0.3


class DepthPrior(NamedTuple):
    """A prediction and its pixel features, before conditioning. `unit` is the geometric mean of `sigma`."""

    depth: Tensor
    sigma: Tensor
    unit: float
    mean_log_depth: float
    features: Tensor

    @classmethod
    def from_maps(
        cls, depth: Tensor, sigma: Tensor, photo: np.ndarray | None, point_count: int
    ) -> "DepthPrior":
        """Build the prior from `depth` [H, W], its relative `sigma`, and the optional uint8 RGB `photo`."""
        grid = limit_pixel_count(
            depth.shape, min(max(_MIN_GRID_PIXELS, _PIXELS_PER_POINT * point_count), MAX_GRID_PIXELS)
        )
        sigma = sigma.clamp(min=1e-3)
        log_depth, grid_sigma = (resize_bilinear(maps[None], grid)[0] for maps in (depth, sigma))
        log_depth = log_depth.log()
        unit = float(grid_sigma.log().mean().exp())
        mean = float(log_depth.mean())
        return cls(
            depth, sigma, unit, mean, compute_pixel_features(log_depth - mean, grid_sigma / unit, photo)
        )


class Observations(NamedTuple):
    """All the sensors' N measurements. `errors` are those of the predicted log depth, and `noise` is a variance."""

    normalised_xy: Tensor
    log_depth: Tensor
    errors: Tensor
    noise: Tensor
    is_pixel: Tensor


class Correction(NamedTuple):
    """The corrected `depth` [H, W], and the variance of its logarithm before calibration.

    `limit` is the prior variance, inflated if the measured errors are much larger than sigma. `remaining` is a
    coarse map of log(posterior variance / prior variance). It measures the local point density independently of the
    points' pattern and noise.
    """

    depth: Tensor
    variance: Tensor
    limit: Tensor
    remaining: Tensor
    rejected: Tensor


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def condition_depth(
    prior: DepthPrior, sensors: Sequence[Measurements], covariance: Covariance, lens_variance: float = 0.0
) -> Correction:
    """Condition `prior` on `sensors`. `rejected` has one flag per measurement, in the order of `sensors`.

    `lens_variance` is the variance of the log scale that `prior.sigma` does not include.
    """
    offset_variance = lens_variance / prior.unit**2
    if offset_variance:
        covariance = covariance.add_offset_variance(offset_variance)
    observations = Observations(
        *map(torch.cat, zip(*(_create_observations(prior, sensor) for sensor in sensors), strict=True))
    )
    grid = prior.features.shape[1], prior.features.shape[2]
    tiles = Tiles(grid, observations.normalised_xy, observations.errors)
    selected = tiles.selected
    point_indices = tiles.point_indices
    features, extents = _sample_features(prior, sensors, observations, selected)
    points = covariance.prepare_points(
        *(part.T[point_indices].mT.contiguous() for part in (features, extents))
    )
    offset, scale_variance = _estimate_scale_offset(
        observations.errors[selected],
        float(sample_bilinear(prior.sigma[None], observations.normalised_xy[selected]).median()),
    )
    errors = (observations.errors[selected] - offset) / prior.unit
    noise = observations.noise[selected] / prior.unit**2
    screening = OutlierScreener(observations.normalised_xy * torch.tensor(grid[::-1]), observations.log_depth)
    noise, is_outlier, factor = screening.reweight_points(points, tiles, errors, noise, prior.unit)
    solution = solve_system(points, errors[point_indices], noise[point_indices])

    # Leave-one-out residuals can be small even if the low-frequency error is much larger than sigma.
    factor = max(factor, estimate_variance_inflation((errors - errors.median()).square()))
    mean, variance, remaining = _compute_posterior_maps(
        prior, covariance, tiles, points, solution, factor, offset_variance
    )
    maps = torch.stack([mean * prior.unit + offset, variance * prior.unit**2 + scale_variance])
    shift, variance = resize_bilinear(maps, prior.depth.shape)

    # Points without a leave-one-out residual are tested against the corrected map.
    sampled_shift, sampled_variance = sample_bilinear(maps, observations.normalised_xy)
    residuals = observations.errors - sampled_shift
    unscreened = (
        torch.ones_like(observations.is_pixel).index_put_((selected,), tiles.home_indices < 0).nonzero()[:, 0]
    )
    rejected = torch.zeros_like(observations.is_pixel).index_put_((selected,), is_outlier)
    rejected[unscreened] = screening.detect_outliers(
        unscreened, residuals[unscreened], (sampled_variance + observations.noise)[unscreened]
    )
    _fuse_at_pixels(
        shift, variance, observations, residuals, sampled_variance, observations.is_pixel & ~rejected
    )
    limit = prior.sigma.square() * factor + scale_variance + lens_variance
    return Correction(prior.depth * shift.exp(), variance, limit, remaining, rejected)


def _compute_posterior_maps(
    prior: DepthPrior,
    covariance: Covariance,
    tiles: Tiles,
    points: PreparedPoints,
    solution: Solution,
    factor: float,
    offset_variance: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the error's mean and variance on the grid, and `Correction.remaining` with one value for each tile."""
    patches = tiles.split_maps(prior.features)
    chunks = []
    remaining = []
    step = max(1, _CHUNK_SIZE // (patches.shape[2] * tiles.point_indices.shape[1]))
    for start in range(0, len(patches), step):
        rows = slice(start, start + step)
        chunk_points = PreparedPoints(
            points.centre[rows], points.polynomials[:, rows], points.image[rows], points.covariance[rows]
        )
        posterior = covariance.compute_posterior(
            chunk_points, Solution(*(part[rows] for part in solution)), patches[rows], factor
        )
        chunks.append(
            torch.stack([posterior.mean, (posterior.variance * posterior.variance_factor).log()], 1)
        )
        remaining.append((posterior.variance / (posterior.prior - offset_variance)).log().mean(1))
    mean, log_variance = tiles.smooth_seams(
        tiles.merge_patches(torch.cat(chunks)), prior.features[LOG_DEPTH_INDEX]
    )
    return mean, log_variance.exp(), torch.cat(remaining).view(tiles.counts)


def _create_observations(prior: DepthPrior, sensor: Measurements) -> Observations:
    log_depth = sensor.metres.log()
    noise = sensor.noise.square()
    errors = log_depth - sensor.sample_maps(prior.depth[None])[0].log()
    if sensor.cells is not None:
        cell_variances = _compute_cell_variances(sensor, prior.features[LOG_DEPTH_INDEX, None])[0]
        noise = noise + _CELL_NOISE_FRACTION**2 * cell_variances
    return Observations(
        sensor.normalised_xy, log_depth, errors, noise, torch.full(errors.shape, sensor.cells is None)
    )


def _compute_cell_variances(sensor: Measurements, maps: Tensor) -> Tensor:
    return (sensor.sample_maps(maps.square()) - sensor.sample_maps(maps).square()).clamp(min=0)


def _sample_features(
    prior: DepthPrior, sensors: Sequence[Measurements], observations: Observations, selected: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the features of the `selected` measurements, and the variance of the coordinates over their areas."""
    features = sample_bilinear(prior.features, observations.normalised_xy[selected])
    extents = torch.zeros(COORDINATE_COUNT, len(selected))
    start = 0
    # The grid may be too coarse to resolve the object that a point lies on.
    features[LOG_DEPTH_INDEX] = (
        observations.log_depth[selected] - observations.errors[selected]
    ) - prior.mean_log_depth
    for sensor in sensors:
        in_sensor = (selected >= start) & (selected < start + len(sensor.metres))
        if sensor.cells is not None:
            features[:, in_sensor] = sensor.sample_maps(prior.features)[:, selected[in_sensor] - start]
            extents[:, in_sensor] = _compute_cell_variances(sensor, prior.features[:COORDINATE_COUNT])[
                :, selected[in_sensor] - start
            ]
        start += len(sensor.metres)
    return features, extents


def _estimate_scale_offset(errors: Tensor, sigma: float) -> tuple[float, float]:
    """Return the component of the median error that exceeds the prior, e.g. due to another lens, and its variance.

    The variance accounts for the case that one or two points have a large local error instead.
    """
    median = float(np.median(errors.numpy()))
    excess = max(0.0, median**2 - (3 * sigma) ** 2)
    fraction = excess / (excess + (2 * sigma) ** 2)
    return fraction * median, fraction * (1 - fraction) * (median / len(errors)) ** 2


def _fuse_at_pixels(
    shift: Tensor,
    variance: Tensor,
    observations: Observations,
    residuals: Tensor,
    sampled_variance: Tensor,
    used: Tensor,
) -> None:
    """Update `shift` and `variance` in place at each measured pixel with the remaining residual."""
    height, width = shift.shape
    # A residual beyond three sigmas shows that the variance is too small at this pixel.
    gains = 1 - observations.noise / sampled_variance.maximum(residuals.square() / 9)
    updated = (used & (gains > 0)).nonzero()[:, 0]
    x, y = (observations.normalised_xy[updated] * torch.tensor([width, height])).long().unbind(1)
    pixels = y.clamp(0, height - 1) * width + x.clamp(0, width - 1)
    targets = observations.errors[updated] - (1 - gains[updated]) * residuals[updated]
    shift.view(-1).scatter_reduce_(0, pixels, targets, "mean", include_self=False)
    variance.view(-1).scatter_reduce_(0, pixels, observations.noise[updated].clamp(min=1e-8), "amin")
