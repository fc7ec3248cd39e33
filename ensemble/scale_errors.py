"""Detection of unit mismatches by comparing metric depth with a reference depth."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sigmadepth.ensemble.calibration import Calibration
from sigmadepth.ensemble.meta import Fused

# The default log-depth sigmas of an uncalibrated metric model.
NOMINAL_SCALE_SIGMA = 0.2
_NOMINAL_SIGMA = 0.2
# A shape error above this many sigmas indicates an out-of-distribution image, so the test is inconclusive.
_MAX_SHAPE_SIGMAS = 1.25
_SAMPLE_PIXELS = 4096


class ScaleError(NamedTuple):
    """The mean and the standard deviation of log(reference / depth), and the model's two sigmas in log depth."""

    offset: float
    shape_error: float
    scale_sigma: float
    sigma: float

    def is_ruled_out(self, min_factor: float, min_sigmas: float) -> bool:
        """Return whether the shapes agree, while the scales differ by both `min_factor` and `min_sigmas`."""
        threshold = max(math.log(min_factor), min_sigmas * self.scale_sigma)
        return abs(self.offset) > threshold and self.shape_error <= _MAX_SHAPE_SIGMAS * self.sigma


def measure_scale_errors(fused: Fused, reference: Tensor, calibration: Calibration | None) -> Tensor:
    """Return the fields of `ScaleError` for each image, [B, 4], without synchronising the device.

    Args:
        fused: The model's calibrated maps [B, ...].
        reference: The second depth, of the same shape, with 0 where it is invalid.
        calibration: The model's calibration, if it has one.
    """
    step = reference[0].numel() // _SAMPLE_PIXELS | 1
    depth, noise, disagreement, reference = (
        maps.flatten(1)[:, None, ::step] for maps in (*fused[:3], reference)
    )
    errors = (reference / depth).log().where(reference > 0, math.nan)
    offsets = errors.nanmean((1, 2))
    shape_errors = (errors - offsets[:, None, None]).square().nanmean((1, 2)).sqrt()
    if calibration is None or calibration.scenes == 0:
        sigmas = [torch.full_like(offsets, sigma) for sigma in (NOMINAL_SCALE_SIGMA, _NOMINAL_SIGMA)]
    else:
        sample = fused._replace(depth=depth, noise=noise, disagreement=disagreement)
        sigmas = [
            calibration.compute_scale_sigma(sample),
            (sample.sigma / depth).square().mean((1, 2)).sqrt(),
        ]
    return torch.stack([offsets, shape_errors, *sigmas], 1)
