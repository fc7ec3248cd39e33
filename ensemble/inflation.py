"""Inflation of the variance for an image whose lens, brightness or sharpness differs from the calibration frames'."""

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from sigmadepth.common.settings import Settings
from sigmadepth.ensemble.lens import LensModel, compute_excess

SHIFT_NAMES = ("zoom", "wider", "taller", "darker", "blurrier")
# This bounds the logarithms of a black or constant image. It is a tenth of an 8-bit step.
_EPSILON = 4e-4
# Sharpness is the ratio of an image's detail to that of a copy that is this many times smaller.
_DOWNSAMPLING_FACTOR = 4
# These limit the extrapolation of the factor on the variance.
_FACTOR_RANGE = (0.4, 16.0)

_PER_SHIFT = Field(
    default=(0.0,) * len(SHIFT_NAMES), min_length=len(SHIFT_NAMES), max_length=len(SHIFT_NAMES)
)


class VarianceInflation(Settings):
    """Models of the added error, with one weight for each of `SHIFT_NAMES`."""

    # The values of `measure_image_quality` below which an image counts as darker or blurrier.
    min_quality: tuple[float, float]
    # The log of the factor on the predicted variance is linear in the shifts. A weight is negative if a network's
    # variance grows with a shift that causes only a scale error.
    shape_weights: tuple[float, ...] = _PER_SHIFT
    # The added variance of the log scale is linear in the squared shifts.
    scale_weights: tuple[NonNegativeFloat, ...] = _PER_SHIFT

    def compute_shifts(self, quality: Tensor, lenses: Tensor | None, lens_model: LensModel | None) -> Tensor:
        """Return each image's distances [B, 5] from the calibration frames, in the order of `SHIFT_NAMES`.

        Only the zoom's can be negative, for a wider lens.

        Args:
            quality: The output [B, 2] of `measure_image_quality`.
            lenses: The fields [B, 3] of each image's `Lens`, or None to assume that of the frames.
            lens_model: The frames' lenses.
        """
        deficits = [
            (limit - values).relu() for limit, values in zip(self.min_quality, quality.unbind(1), strict=True)
        ]
        if lenses is None or lens_model is None:
            return F.pad(torch.stack(deficits, 1), (3, 0))
        _, wider, taller = lens_model.compute_features(lenses).unbind(1)
        zoom = compute_excess(lenses[:, 0], lens_model.seen_ranges[0])
        return torch.stack([zoom, wider, taller, *deficits], 1)

    def compute_inflation(self, shifts: Tensor) -> tuple[Tensor, Tensor]:
        """Return the factor [B] on the predicted variance, and the added variance [B] of the log scale."""
        # No crop simulates a wider lens, so it never lowers the variance.
        log_factor = (
            _sum_weighted(shifts.relu(), self.shape_weights)
            + abs(self.shape_weights[0]) * (-shifts[:, 0]).relu()
        )
        return log_factor.exp().clamp(*_FACTOR_RANGE), _sum_weighted(shifts.square(), self.scale_weights)


def _sum_weighted(shifts: Tensor, weights: tuple[float, ...]) -> Tensor:
    # Python scalars, since copying a tensor of weights to a GPU would synchronise the host.
    return torch.stack([weight * shift for weight, shift in zip(weights, shifts.unbind(1), strict=True)]).sum(
        0
    )


def measure_image_quality(images: Tensor) -> Tensor:
    """Return the log brightness and the log sharpness [B, 2] of RGB `images` [B, 3, H, W] in [0, 1]."""
    grey = images.float().mean(1, keepdim=True)
    coarse = F.avg_pool2d(grey, _DOWNSAMPLING_FACTOR, ceil_mode=True, count_include_pad=False)
    sharpness = _measure_detail(grey) / _measure_detail(coarse)
    return torch.stack([grey.mean((1, 2, 3)) + _EPSILON, sharpness], 1).log()


def _measure_detail(grey: Tensor) -> Tensor:
    """Return the root mean square of each pixel's difference from the mean of its 3×3 neighbourhood."""
    detail = grey - F.avg_pool2d(grey, 3, 1, 1, count_include_pad=False)
    return (detail.square().mean((1, 2, 3)) + _EPSILON**2).sqrt()
