"""Fitting of the lens responses and of the variance inflation, from views of frames with ground truth.

Each view is compared with its own frame, so that the differences between scenes cancel.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy import optimize
from torch import Tensor

from sigmadepth.ensemble.calibration import Calibration
from sigmadepth.ensemble.inflation import VarianceInflation
from sigmadepth.ensemble.lens import LensModel, compute_range
from sigmadepth.ensemble.meta import Fused

# The shape errors of two images are compared at this quantile, which determines the usual interval.
_QUANTILE = 0.9
# The ridge penalties. The shape error's is larger, since a few noisy views could otherwise narrow the intervals.
_RIDGE = 0.01
_SHAPE_RIDGE = 1.0


class ScoredImages(NamedTuple):
    """N images with their `lenses` [N, 3], `quality` [N, 2], and `target` and calibrated maps at pixels [N, 1, K]."""

    lenses: Tensor
    quality: Tensor
    target: Tensor
    fused: Fused


def fit_responses(
    model: LensModel, names: Sequence[str], frame_lenses: Tensor, view_lenses: Tensor, changes: Tensor
) -> LensModel:
    """Return `model` with the least-squares response of each member.

    Args:
        model: The lenses of the run's frames.
        names: The M members' names.
        frame_lenses: The lenses [N, 3] of the frame that each of N crops was taken from.
        view_lenses: The lenses [N, 3] of the crops.
        changes: The mean of log(target / depth) in each crop, minus that in its frame, [N, M].
    """
    features = model.compute_features(view_lenses) - model.compute_features(frame_lenses)
    responses = {
        name: _solve_least_squares(features, change) for name, change in zip(names, changes.T, strict=True)
    }
    ranges = tuple(
        (min(low, float(values.min())), max(high, float(values.max())))
        for (low, high), values in zip(model.seen_ranges, view_lenses.T[:2], strict=True)
    )
    return model.model_copy(update={"responses": responses, "measured_ranges": ranges})


def fit_inflation(
    calibration: Calibration, frames: ScoredImages, views: ScoredImages, frame_rows: Sequence[int]
) -> VarianceInflation:
    """Fit the inflation under which the errors in `views` are as well covered as those in their frames.

    Args:
        calibration: The calibration of the maps, with its lens model.
        frames: The held-out frames.
        views: Crops and degraded copies of them.
        frame_rows: The row in `frames` of each view.
    """
    brightness, sharpness = (compute_range(values.tolist())[0] for values in frames.quality.T)
    inflation = VarianceInflation(min_quality=(brightness, sharpness))
    frame_shifts, view_shifts = (
        inflation.compute_shifts(images.quality, images.lenses, calibration.lens)
        for images in (frames, views)
    )
    frame_shifts = frame_shifts[frame_rows]
    shape_changes, scale_changes = (
        _measure_errors(calibration, views) - _measure_errors(calibration, frames)[:, frame_rows]
    )
    shape_weights = _solve_least_squares(
        view_shifts.relu() - frame_shifts.relu(), shape_changes, _SHAPE_RIDGE
    )
    scale_weights = _solve_least_squares(
        view_shifts.square() - frame_shifts.square(), scale_changes, min_weight=0
    )
    return VarianceInflation(
        min_quality=inflation.min_quality, shape_weights=shape_weights, scale_weights=scale_weights
    )


def _solve_least_squares(
    features: Tensor, values: Tensor, ridge: float = _RIDGE, min_weight: float = -math.inf
) -> tuple[float, ...]:
    """Return the weights of `features` [N, F] for `values` [N]. A feature that hardly varies gets a weight near 0."""
    count = features.shape[1]
    matrix = torch.cat([features, math.sqrt(ridge) * torch.eye(count)]).double().numpy()
    targets = F.pad(values, (0, count)).double().numpy()
    weights = optimize.lsq_linear(matrix, targets, (min_weight, math.inf), method="bvls").x
    return tuple(weights.clip(min=min_weight).tolist())


def _measure_errors(calibration: Calibration, images: ScoredImages) -> Tensor:
    """Return each image's log ratio of shape error to shape variance, and its squared scale error, [2, N]."""
    errors = (images.target / images.fused.depth).log()[:, 0]
    scale_errors = errors.mean(1)
    shape_sigma = (calibration.compute_shape_sigma(images.fused) / images.fused.depth)[:, 0]
    z_scores = (errors - scale_errors[:, None]).abs() / (shape_sigma + 1e-6)
    log_ratios = 2 * (z_scores.quantile(_QUANTILE, 1) + 1e-3).log()
    return torch.stack([log_ratios, scale_errors.square()]).double()
