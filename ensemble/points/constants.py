"""The stored parameters of point correction: covariance hyperparameters and the calibration of the corrected sigma."""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from sigmadepth.common.resize import resize_bilinear
from sigmadepth.common.settings import Settings
from sigmadepth.ensemble.points.covariance import CovarianceConstants

PROBABILITIES = (0.2, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999)
_Quantiles = Annotated[
    tuple[PositiveFloat, ...], Field(min_length=len(PROBABILITIES), max_length=len(PROBABILITIES))
]


class Density(Settings):
    """The calibration for one density of points, which `remaining` identifies as in `Correction`."""

    remaining: float
    # The ratio of the calibrated variance to the Gaussian process's variance.
    factor: PositiveFloat
    # The variances of the shape error and of the scale error, as fractions of the calibrated variance.
    shape_share: PositiveFloat
    scale_share: PositiveFloat
    # The quantiles of |error| / sigma at `PROBABILITIES`.
    quantiles: _Quantiles
    shape_quantiles: _Quantiles
    scale_quantiles: _Quantiles


# The fields of `Density` up to `quantiles`. A run that stored no constants has no shape or scale interval.
_DEFAULT_ROWS = (
    (-0.357, 0.691, 0.843, 0.272, (0.22, 0.594, 0.937, 1.19, 1.64, 2.17, 3.72, 12.1)),
    (-0.83, 0.737, 1, 0.19, (0.211, 0.592, 0.949, 1.21, 1.65, 2.14, 4.24, 19.1)),
    (-1.49, 0.821, 1, 0.0817, (0.202, 0.554, 0.897, 1.17, 1.67, 2.24, 4.67, 22.8)),
    (-2.55, 0.918, 1, 0.0338, (0.192, 0.541, 0.884, 1.15, 1.65, 2.25, 4.56, 34)),
    (-3.81, 1.03, 1, 0.0178, (0.184, 0.522, 0.863, 1.13, 1.58, 2.11, 4.16, 33.3)),
    (-5.5, 1.91, 1, 0.00659, (0.186, 0.56, 0.941, 1.23, 1.69, 2.16, 3.54, 30.6)),
)  # fmt: skip


class PointCalibration(Settings):
    """Point-correction parameters. The defaults, for runs that store none, were fitted to NYU Depth v2."""

    covariance: CovarianceConstants = CovarianceConstants()
    densities: Annotated[tuple[Density, ...], Field(min_length=1)] = tuple(
        Density.model_validate(dict(zip(Density.model_fields, (*row, row[-1], row[-1]), strict=True)))
        for row in _DEFAULT_ROWS
    )

    def interpolate_field(self, remaining: np.ndarray, name: str) -> np.ndarray:
        """Interpolate the `Density` field `name` geometrically at `remaining`, with constant extrapolation."""
        densities = sorted(self.densities, key=lambda density: density.remaining)
        knots = [density.remaining for density in densities]
        log_values = np.log([getattr(density, name) for density in densities])
        weights = np.stack([np.interp(remaining, knots, row) for row in np.eye(len(densities))], -1)
        return np.exp(weights @ log_values)

    def calibrate_variances(self, variance: Tensor, limit: Tensor, remaining: Tensor) -> tuple[Tensor, float]:
        """Calibrate the maps of a `Correction`. Return the variance of each pixel, and that of the scale."""
        local_factors = np.stack(
            [self.interpolate_field(remaining.numpy(), name) for name in ("factor", "scale_share")]
        )
        factor, scale_fraction = resize_bilinear(torch.from_numpy(local_factors).float(), variance.shape)
        variance = (factor * variance).minimum(limit)
        return variance, float((scale_fraction * variance).sqrt().mean().square())
