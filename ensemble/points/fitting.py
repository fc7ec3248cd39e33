"""Fitting of the point-correction parameters, by sampling points from held-out frames and predicting other pixels."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from sigmadepth.common.resize import limit_pixel_count, resize_bilinear
from sigmadepth.common.threads import choose_worker_count, map_in_threads
from sigmadepth.ensemble.calibration import GAUSSIAN_90, compute_scene_quantiles
from sigmadepth.ensemble.points.constants import PROBABILITIES, Density, PointCalibration
from sigmadepth.ensemble.points.covariance import (
    COORDINATE_COUNT,
    Covariance,
    CovarianceConstants,
    solve_system,
)
from sigmadepth.ensemble.points.field import MAX_GRID_PIXELS, DepthPrior, condition_depth
from sigmadepth.ensemble.points.measurements import (
    DEFAULT_NOISE,
    Measurements,
    gather_points,
    sample_valid_pixels,
)
from sigmadepth.ensemble.points.tiles import compute_tile_side, select_points

# With fewer scenes, the covariance keeps its defaults and only the sigma is calibrated.
_MIN_SCENE_COUNT = 20
_FITTED_COUNTS = (1, 8, 64, 500, 4000)
_CALIBRATED_COUNTS = (1, 4, 16, 100, 700, 8000)
_TILES_PER_FRAME = 10
_PIXELS_PER_TILE = 48
_TILES_PER_STEP = 24
_STEP_COUNT = 200
_MIN_TRIAL_COUNT = 20
_PIXELS_PER_TRIAL = 1000


class CalibrationFrame(NamedTuple):
    """A held-out frame: depth, calibrated relative sigma and target [h, w], and the photo [h, w, 3]."""

    depth: Tensor
    sigma: Tensor
    target: Tensor
    photo: np.ndarray

    @classmethod
    def from_maps(cls, depth: Tensor, sigma: Tensor, target: Tensor, image: Tensor) -> Self:
        """Downsample `depth`, `sigma` in metres, `target` and the uint8 `image` [3, H, W], which may differ in size."""
        size = limit_pixel_count(target.shape, MAX_GRID_PIXELS)
        depth, sigma = (resize_bilinear(maps[None].float(), size)[0].cpu() for maps in (depth, sigma / depth))
        target = F.interpolate(target[None, None].float(), size, mode="nearest-exact")[0, 0].cpu()
        photo = resize_bilinear(image[None].cpu(), size, antialias=True)[0].permute(1, 2, 0)
        return cls(depth, sigma, target, photo.numpy())


def fit_points(frames: Sequence[CalibrationFrame], scenes: Sequence[int]) -> PointCalibration:
    """Fit to frames that the predictor was not fitted to. Frames without a valid pixel are skipped."""
    usable_indices = [index for index, frame in enumerate(frames) if (frame.target > 0).any()]
    if not usable_indices:
        return PointCalibration()
    frames = [frames[index] for index in usable_indices]
    scenes = [scenes[index] for index in usable_indices]
    rng = np.random.default_rng(0)
    constants = fit_covariance(frames, rng) if len(set(scenes)) >= _MIN_SCENE_COUNT else CovarianceConstants()
    return calibrate_densities(frames, scenes, constants, rng)


@torch.enable_grad()
def fit_covariance(frames: Sequence[CalibrationFrame], rng: np.random.Generator) -> CovarianceConstants:
    """Minimise the absolute error of the corrected depth, and the Laplace negative log-likelihood of its variance."""
    tiles_by_count: dict[tuple[int, int], list[Tensor]] = {}
    for frame in frames:
        prior = DepthPrior.from_maps(frame.depth, frame.sigma, frame.photo, frame.depth.numel())
        for count in _FITTED_COUNTS:
            tiles = _sample_training_tiles(frame, prior, count, rng)
            tiles_by_count.setdefault((count, tiles.shape[2]), []).append(tiles)
    # Sparse frames yield fewer points than requested; groups with a rare point count are dropped.
    batches = [torch.cat(tiles) for tiles in tiles_by_count.values() if 4 * len(tiles) > len(frames)]
    covariance = Covariance(CovarianceConstants()).requires_grad_()
    defaults = parameters_to_vector(covariance.parameters()).detach()
    optimiser = torch.optim.Adam(covariance.parameters(), 0.05, betas=(0.8, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.03, _STEP_COUNT)
    for _ in range(_STEP_COUNT):
        # An L2 penalty towards the defaults, with the weight of a few frames, regularises small data sets.
        loss = (parameters_to_vector(covariance.parameters()) - defaults).square().sum() * 0.1 / len(frames)
        for tiles in batches:
            loss = loss + _compute_loss(
                covariance, tiles[rng.integers(len(tiles), size=_TILES_PER_STEP).tolist()]
            )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return covariance.export_constants()


def _sample_training_tiles(
    frame: CalibrationFrame, prior: DepthPrior, count: int, rng: np.random.Generator
) -> Tensor:
    """Return [tiles, 2 + F, K + P]: the error, the unit and the features of a tile's points, and then of its pixels."""
    errors = (frame.target / frame.depth).log() / prior.unit
    rows = torch.cat([errors[None], torch.full_like(errors, prior.unit)[None], prior.features]).flatten(1)
    height, width = errors.shape
    tiles = []
    measured, unmeasured = sample_valid_pixels(frame.target, count, rng)
    xy = torch.from_numpy(
        gather_points(frame.target, np.append(measured, unmeasured[:_TILES_PER_FRAME]))[:, :2]
    ).float()
    side = compute_tile_side(height * width, len(measured))
    point_indices, _ = select_points(xy[: len(measured)], rows[0, measured], xy[len(measured) :], side)
    is_unmeasured = np.zeros((height, width), bool)
    is_unmeasured.flat[unmeasured] = True
    radius = math.ceil(side / 2)
    for indices, (x, y) in zip(point_indices, xy[len(measured) :].long().tolist(), strict=True):
        top = max(0, y - radius)
        left = max(0, x - radius)
        ys, xs = is_unmeasured[top : y + radius + 1, left : x + radius + 1].nonzero()
        pixels = rng.choice((ys + top) * width + xs + left, _PIXELS_PER_TILE)
        # With few points all tiles would share one set, so each tile samples a separate set.
        points = (
            rng.choice(unmeasured, len(indices))
            if len(indices) == len(measured)
            else measured[indices.numpy()]
        )
        tiles.append(rows[:, torch.from_numpy(np.append(points, pixels))])
    return torch.stack(tiles)


def _compute_loss(covariance: Covariance, tiles: Tensor) -> Tensor:
    observed = tiles[..., :-_PIXELS_PER_TILE]
    query = tiles[..., -_PIXELS_PER_TILE:]
    points = covariance.prepare_points(observed[:, 2:], torch.zeros_like(observed[:, :COORDINATE_COUNT]))
    solution = solve_system(points, observed[:, 0], (DEFAULT_NOISE / observed[:, 1]).square())
    posterior = covariance.compute_posterior(points, solution, query[:, 2:])
    absolute_errors = (posterior.mean - query[:, 0]).abs()
    loss = ((absolute_errors * query[:, 1]).mean() + 1e-6).log()
    # The variance must also be calibrated without the local factor, since outlier screening uses it.
    for weight, variance in (
        (0.3, posterior.variance * posterior.variance_factor),
        (0.1, posterior.variance),
    ):
        loss = loss + weight * (absolute_errors * (2 / variance).sqrt() + variance.log() / 2).mean()
    return loss


class _Trials(NamedTuple):
    """Corrections for one point count, at pixels that were not measured. The maps are [trials, 1, K]."""

    errors: Tensor
    variance: Tensor
    limit: Tensor
    remaining: Tensor
    scenes: list[int]


def calibrate_densities(
    frames: Sequence[CalibrationFrame],
    scenes: Sequence[int],
    constants: CovarianceConstants,
    rng: np.random.Generator,
) -> PointCalibration:
    """Calibrate the corrected sigma for several point counts, up to a quarter of a frame's valid pixels."""
    max_count = max(int((frame.target > 0).sum()) for frame in frames) // 4
    counts = sorted({max(1, min(count, max_count)) for count in _CALIBRATED_COUNTS})
    trials = [_run_trials(frames, scenes, Covariance(constants), count, rng) for count in counts]
    calibration = PointCalibration(
        covariance=constants, densities=tuple(_fit_density(trial) for trial in trials)
    )
    # A pixel's factors are interpolated between densities, so the quantiles are computed after all factors.
    densities = (
        _fit_quantiles(*pair, calibration) for pair in zip(calibration.densities, trials, strict=True)
    )
    return PointCalibration(covariance=constants, densities=tuple(densities))


def _run_trials(
    frames: Sequence[CalibrationFrame],
    scenes: Sequence[int],
    covariance: Covariance,
    count: int,
    rng: np.random.Generator,
) -> _Trials:
    # The error after a single point depends strongly on its location.
    repeats = max(3 if count == 1 else 1, math.ceil(_MIN_TRIAL_COUNT / len(frames)))

    def run_frame_trials(frame_and_rng: tuple[CalibrationFrame, np.random.Generator]) -> list[Tensor]:
        frame, frame_rng = frame_and_rng
        samples = []
        prior = DepthPrior.from_maps(frame.depth, frame.sigma, frame.photo, count)
        height, width = frame.target.shape
        for _ in range(repeats):
            measured, unmeasured = sample_valid_pixels(frame.target, count, frame_rng)
            points = gather_points(frame.target, measured)
            depth, variance, limit, remaining, _ = condition_depth(
                prior, [Measurements.from_points(points, (height, width))], covariance
            )
            maps = torch.stack(
                [frame.target / depth, variance, limit, resize_bilinear(remaining[None], depth.shape)[0]]
            )
            samples.append(maps.flatten(1)[:, None, np.resize(unmeasured, _PIXELS_PER_TRIAL)])
        return samples

    frames_and_rngs = zip(frames, rng.spawn(len(frames)), strict=True)
    by_frame = map_in_threads(
        run_frame_trials, frames_and_rngs, workers=choose_worker_count(torch.get_num_threads())
    )
    ratios, variance, limit, remaining = torch.stack(list(chain.from_iterable(by_frame)), 1)
    return _Trials(ratios.log(), variance, limit, remaining, np.repeat(scenes, repeats).tolist())


def _fit_density(trials: _Trials) -> Density:
    """Fit the factors for which 90% of the errors are within 1.645 sigmas, as for a Gaussian.

    The errors are heavy-tailed, so their mean square is not representative of most pixels.
    """
    scale = trials.errors.mean(2, keepdim=True)
    sigma = trials.variance.sqrt()

    def fit_factor(z_scores: Tensor) -> float:
        return (_compute_quantiles(z_scores, trials.scenes)[PROBABILITIES.index(0.9)] / GAUSSIAN_90) ** 2

    factor = fit_factor(trials.errors / sigma)
    fields = {
        "remaining": float(trials.remaining.mean()),
        "factor": factor,
        "shape_share": min(1, fit_factor((trials.errors - scale) / sigma) / factor),
        "scale_share": min(1, fit_factor(scale / sigma.mean(2, keepdim=True)) / factor),
    }
    # The default quantiles are placeholders until `_fit_quantiles` replaces them.
    return PointCalibration().densities[0].model_copy(update=fields)


def _fit_quantiles(density: Density, trials: _Trials, calibration: PointCalibration) -> Density:
    maps = zip(trials.variance, trials.limit, trials.remaining, strict=True)
    variances, scale_variances = zip(
        *(calibration.calibrate_variances(*trial_maps) for trial_maps in maps), strict=True
    )
    errors = trials.errors
    variance = torch.stack(variances)
    scale = trials.errors.mean(2, keepdim=True)
    standardised = {
        "quantiles": errors / variance.sqrt(),
        "shape_quantiles": (errors - scale) / (density.shape_share * variance).sqrt(),
        "scale_quantiles": scale.flatten() / torch.tensor(scale_variances).sqrt(),
    }
    return density.model_copy(
        update={name: _compute_quantiles(z_scores, trials.scenes) for name, z_scores in standardised.items()}
    )


def _compute_quantiles(errors: Tensor, scenes: Sequence[int]) -> tuple[float, ...]:
    quantiles = compute_scene_quantiles(errors.abs().reshape(len(scenes), -1).numpy(), scenes, PROBABILITIES)
    return tuple(float(f"{value:.4g}") for value in quantiles.clip(min=1e-6))
