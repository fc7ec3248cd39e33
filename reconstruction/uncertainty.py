"""The error model of fused frames: a shape error for each pixel, and one scale error that all frames share."""

from dataclasses import replace

import numpy as np

from sigmadepth.ensemble.calibration import Calibration, ErrorModel
from sigmadepth.infer.result import Result
from sigmadepth.reconstruction.scale import Scale
from sigmadepth.reconstruction.views import rescale_result

# The best interval score among the factors that cover 88% of every walk in `python -m bench.pipeline fit-walks`.
# It allows for the errors that all views' points share, from the poses and the lens.
VARIANCE_FACTOR = 3.0


def calibrate_result(result: Result, scale: Scale, network: Calibration) -> Result:
    """Return a fused `result` in metres, with the sigma and the intervals of its whole error.

    Args:
        result: A frame after fusion, in the unit of the geometry. Its variance excludes the clip's scale error.
        scale: The clip's scale.
        network: The predictor's calibration.
    """
    result = rescale_result(result, scale.factor)
    fused = result.fused
    squared_depth = fused.depth.square()
    shape_variance = VARIANCE_FACTOR * (fused.noise + fused.disagreement) / squared_depth
    scale_model = network.scale if scale.source == "network" and network.scale else ErrorModel()
    shape_fraction = 1 / (1 + scale.sigma**2 / float(shape_variance[:, ::8, ::8].nan_to_num(1).median()))
    # The half-widths of independent errors add in quadrature.
    squared_quantiles = np.square([result.calibration.quantiles, scale_model.quantiles])
    calibration = Calibration(
        floor=scale.sigma**2,
        quantiles=tuple(np.sqrt([shape_fraction, 1 - shape_fraction] @ squared_quantiles).tolist()),
        scenes=result.calibration.scenes,
        shape=ErrorModel(quantiles=result.calibration.quantiles),
        scale=ErrorModel(noise=0, disagreement=0, floor=scale.sigma**2, quantiles=scale_model.quantiles),
        shape_fitted=result.calibration.shape_fitted,
        points=network.points,
    )
    noise = (shape_variance + scale.sigma**2) * squared_depth
    fused = fused._replace(noise=noise, disagreement=noise.new_zeros(noise.shape), scale_variance=None)
    return replace(result, fused=fused, calibration=calibration)
