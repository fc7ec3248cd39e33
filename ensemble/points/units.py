"""Scale validation of measured distances, and conversion of relative depth to metres."""

import logging
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sigmadepth.common.errors import InputError
from sigmadepth.ensemble.alignment import fit_line
from sigmadepth.ensemble.points.measurements import Measurements
from sigmadepth.ensemble.points.screening import MIN_SCREENING_POINTS

log = logging.getLogger(__name__)

# Out-of-distribution scale errors can reach a factor of 10, but never exceed these ratios.
_MIN_RATIO = 1 / 50
_MAX_RATIO = 22
# For a calibrated model, a scale is rejected beyond this many standard deviations.
_MAX_SIGMA_COUNT = 4
# Smaller ratios are accepted for any `scale_sigma`: they can result from another lens, but not another unit.
_MIN_REJECTED_RATIO = 1.5
_MIN_WARNING_RATIO = 2.5
# The name of each unit, and its count per metre.
_UNITS = {"feet": 3.28, "inches": 39.4, "centimetres": 100, "millimetres": 1000}
# The minimum ratio of the largest to the smallest distance that determines both a scale and a shift.
_MIN_DISTANCE_RATIO = 1.2
# A shift can make inverse depth non-positive, so depth is clamped to this multiple of the largest distance.
_MAX_DEPTH_FACTOR = 20
_MAX_FITTED_POINTS = 1000
_RANSAC_SAMPLE_COUNT = 200


def validate_scale(
    sensor: Measurements, depth: Tensor, scale_sigma: float | None, shape_sigma: Tensor
) -> str | None:
    """Raise an `InputError` if the scale of the measurements is inconsistent with the prediction.

    Args:
        sensor: The measurements.
        depth: The predicted depth [H, W] in metres.
        scale_sigma: The standard deviation of the prediction's log scale, or None if it does not hold for
            this photo. Then, as for a stated unit, only ratios outside the fixed limits are rejected.
        shape_sigma: The standard deviation [h, w] of log depth once the scale is known.

    Returns:
        A warning if the scale is accepted although it is far from the prediction's.
    """
    log_ratios = (sensor.metres / sensor.sample_maps(depth[None])[0]).log().numpy()
    median = float(np.median(log_ratios))
    # With fewer points, outliers cannot be rejected later, so each point is validated individually.
    for log_ratio in log_ratios.tolist() if len(log_ratios) < MIN_SCREENING_POINTS else [median]:
        if not math.log(_MIN_RATIO) <= log_ratio < math.log(_MAX_RATIO):
            raise InputError(f"{_describe_ratio(log_ratio)}. Correct the distances or their unit.")
    if scale_sigma is not None and not sensor.is_unit_stated:
        variances = sensor.sample_maps(shape_sigma[None])[0].square() + sensor.noise.square()
        # The shape errors of a photo are correlated, so N points average like the square root of N.
        variance = scale_sigma**2 + float(variances.median()) / math.sqrt(len(log_ratios))
        limit = max(_MAX_SIGMA_COUNT * math.sqrt(variance), math.log(_MIN_REJECTED_RATIO))
        if abs(median) > limit:
            raise InputError(
                f"{_describe_ratio(median)}. The model's scale_sigma of {scale_sigma:.2f} rules that out. "
                "State their unit, also if it is metres: with depth_scale or --depth-scale (1 for metres), in a "
                'header such as x,y,metres or x,y,ft, or after each distance, as in "2.5 m".'
            )
    if abs(median) < math.log(_MIN_WARNING_RATIO):
        return None
    warning = f"{_describe_ratio(median)}. They were used as given."
    log.warning(warning)
    return warning


def _describe_ratio(log_ratio: float) -> str:
    distances = {name: abs(log_ratio - math.log(count)) for name, count in _UNITS.items()}
    unit = min(distances, key=distances.__getitem__)
    return (
        f"The measured distances are {math.exp(log_ratio):.3g} times the predicted depth, "
        f"so they may be in {unit if distances[unit] < 0.5 else 'another unit'}"
    )


def convert_to_metres(depth: Tensor, sensors: Sequence[Measurements]) -> Tensor:
    """Fit a scale and a shift of the inverse of relative `depth` [H, W] to the measurements, and apply them.

    Relative networks predict inverse depth up to these two parameters. A scale alone would distort planes.
    """
    inverse = depth.reciprocal()
    predicted_inverse = torch.cat([sensor.sample_maps(inverse[None])[0] for sensor in sensors]).numpy()
    metres = torch.cat([sensor.metres for sensor in sensors]).numpy()
    if metres.max() < _MIN_DISTANCE_RATIO * metres.min():
        reason = "there is only one" if len(metres) == 1 else "these are all at about the same distance"
        raise InputError(
            f"This model's depth is relative, so it needs at least 2 measured points to give metres, one of them "
            f"at least {_MIN_DISTANCE_RATIO - 1:.0%} farther than the other, but {reason}. Five or more are better."
        )
    rng = np.random.default_rng(0)
    indices = rng.choice(len(metres), min(len(metres), _MAX_FITTED_POINTS), replace=False)
    slope, shift = _fit_ransac_line(
        predicted_inverse[indices].astype(float), 1 / metres[indices].astype(float), rng
    )
    return (slope * inverse + shift).clamp(min=1 / (_MAX_DEPTH_FACTOR * float(metres.max()))).reciprocal()


def _fit_ransac_line(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> tuple[float, float]:
    """Fit a line with positive slope by RANSAC, and refine it by iteratively reweighted least squares."""
    first, second = rng.integers(len(x), size=(2, _RANSAC_SAMPLE_COUNT))
    has_positive_slope = (x[first] - x[second]) * (y[first] - y[second]) > 0
    if not has_positive_slope.any():
        raise InputError(
            "The predicted depths of the measured points are in another order than their distances, so "
            "they cannot convert relative depth to metres. Check them, or add more points."
        )
    first = first[has_positive_slope]
    second = second[has_positive_slope]
    slopes = (y[first] - y[second]) / (x[first] - x[second])
    lines = np.stack([slopes, y[first] - slopes * x[first]], 1)
    design = np.stack([x, np.ones_like(x)], 1)

    def compute_residuals(line: np.ndarray) -> np.ndarray:
        return np.abs(np.log((line @ design.T / y).clip(1e-3)))

    line = lines[compute_residuals(lines).clip(max=0.25).sum(1).argmin()]
    for _ in range(5):
        residuals = compute_residuals(line)
        weights = 1 / (1 + np.square(residuals / max(4 * np.median(residuals), 0.1))) / y
        refined = torch.cat(fit_line(*torch.from_numpy(np.stack([x, y, weights**2]))[:, None]))[:, 0].numpy()
        line = refined if refined[0] > 0 else line
    return float(line[0]), float(line[1])
