"""Correction of a prediction with measured distances, including the calibration of the result."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import halfnorm
from torch import Tensor

from sigmadepth.common.resize import MAX_WORKING_PIXELS, limit_pixel_count, resize_bilinear
from sigmadepth.ensemble.calibration import LEVELS, Calibration, ErrorModel
from sigmadepth.ensemble.meta import Fused
from sigmadepth.ensemble.points.constants import PROBABILITIES, PointCalibration
from sigmadepth.ensemble.points.covariance import Covariance
from sigmadepth.ensemble.points.field import DepthPrior, condition_depth
from sigmadepth.ensemble.points.measurements import Measurements
from sigmadepth.ensemble.points.units import convert_to_metres, validate_scale

# An uncalibrated sigma may be 0, or very large in the sky, so it is limited to this range.
_UNCALIBRATED_SIGMA_RANGE = (0.1, 0.4)
_DEFAULTS = PointCalibration()
_STORED_QUANTILES = halfnorm.ppf((0, *PROBABILITIES))
_LEVEL_QUANTILES = halfnorm.ppf(LEVELS)


class CorrectedPrediction(NamedTuple):
    fused: Fused
    calibration: Calibration
    rejected: Tensor  # one bool for each measurement of each sensor
    warning: str | None


def correct_prediction(
    fused: Fused,
    calibration: Calibration,
    sensors: Sequence[Measurements],
    *,
    size: tuple[int, int],
    photo: np.ndarray | None = None,
    relative: bool = False,
    unfamiliar: bool = False,
) -> CorrectedPrediction:
    """Correct a prediction with measured distances.

    Args:
        fused: The calibrated maps [1, h, w].
        calibration: The calibration of `fused`.
        sensors: The measurements of each sensor. Only the last sensor's scale is validated.
        size: The photo's height and width.
        photo: The photo as uint8 RGB, if available.
        relative: Whether `fused` is relative depth.
        unfamiliar: Whether the photo is out of distribution. If so, the scale sigma is not used for validation.
    """
    warning = None
    size = max(
        limit_pixel_count(size, MAX_WORKING_PIXELS), (fused.depth.shape[1], fused.depth.shape[2]), key=np.prod
    )
    total_variance = fused.noise + fused.disagreement
    lens_variance = 0.0 if fused.scale_variance is None else float(fused.scale_variance)
    sigma = (total_variance / fused.depth.square() - lens_variance).clamp(min=0).sqrt()
    scene_count = 0 if relative else calibration.scenes
    if scene_count == 0:
        sigma = sigma.hypot(torch.tensor(_UNCALIBRATED_SIGMA_RANGE[0])).clamp(
            max=_UNCALIBRATED_SIGMA_RANGE[1]
        )
    if relative:
        depth = convert_to_metres(resize_bilinear(fused.depth.reciprocal(), size)[0].reciprocal(), sensors)
    else:
        depth = resize_bilinear(fused.depth, size)[0]
        scale_sigma = (
            None if scene_count == 0 or unfamiliar else float(calibration.compute_scale_sigma(fused))
        )
        shape_sigma = (calibration.compute_shape_sigma(fused) / fused.depth)[0]
        warning = validate_scale(sensors[-1], depth, scale_sigma, shape_sigma)
    constants = calibration.points or _DEFAULTS
    prior = DepthPrior.from_maps(
        depth, resize_bilinear(sigma, size)[0], photo, sum(len(sensor.metres) for sensor in sensors)
    )
    correction = condition_depth(prior, sensors, Covariance(constants.covariance), lens_variance)
    variance, scale_variance = constants.calibrate_variances(
        correction.variance, correction.limit, correction.remaining
    )
    variance = variance * correction.depth.square()
    disagreement = variance * resize_bilinear(fused.disagreement / total_variance.clamp(min=1e-30), size)
    mean_remaining = correction.remaining.mean().numpy()
    shape_fraction = float(constants.interpolate_field(mean_remaining, "shape_share"))

    def interpolate_quantiles(name: str) -> tuple[float, ...]:
        # The stored quantiles are a smooth function of the half-normal quantiles, so interpolate in those.
        return tuple(
            np.interp(
                _LEVEL_QUANTILES, _STORED_QUANTILES, (0, *constants.interpolate_field(mean_remaining, name))
            ).tolist()
        )

    return CorrectedPrediction(
        Fused(correction.depth[None], (variance - disagreement).clamp(min=0), disagreement, fused.weights),
        Calibration(
            quantiles=interpolate_quantiles("quantiles"),
            scenes=scene_count,
            shape=ErrorModel(
                noise=shape_fraction,
                disagreement=shape_fraction,
                quantiles=interpolate_quantiles("shape_quantiles"),
            ),
            scale=ErrorModel(
                noise=0,
                disagreement=0,
                floor=scale_variance,
                quantiles=interpolate_quantiles("scale_quantiles"),
            ),
            shape_fitted=calibration.shape_fitted and calibration.points is not None,
        ),
        correction.rejected,
        warning,
    )
