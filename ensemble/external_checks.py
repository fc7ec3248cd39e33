"""Validation of the field of view and the unit of external predictions."""

import math
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from sigmadepth.common.errors import InputError
from sigmadepth.data.validation.registration import correlate_edges
from sigmadepth.ensemble.members import disable_compilation
from sigmadepth.ensemble.meta import Fused
from sigmadepth.ensemble.scale_errors import ScaleError, measure_scale_errors

if TYPE_CHECKING:
    from sigmadepth.ensemble.model import Ensemble

# Networks round each side to a multiple of up to 32 pixels.
_ASPECT_TOLERANCE = 0.07
# A square map is classified as cropped or padded if that raises its edge correlation by this margin.
_MIN_CORRELATION_GAIN = 0.1
# A member's scale is rejected if it differs from another member's by this factor and this many scale sigmas.
_MIN_FACTOR = 2.2
_MIN_SIGMAS = 4
# The shape difference of two members exceeds the error of their fusion, so the sigma has this lower bound.
_MIN_SHAPE_SIGMA = 0.25
# Without a second metric member, a prediction must be within these factors below and above `depth_range`, provided
# that enough scenes were calibrated on. The lower margin is larger because close-ups are common.
_RANGE_MARGINS = (3.0, 1.6)
_MIN_RANGE_SCENES = 9


def validate_view(values: np.ndarray, image: np.ndarray, subject: str) -> None:
    """Raise an `InputError` unless a prediction covers the whole view of its image.

    Args:
        values: The prediction [h, w]. It must have the image's aspect ratio, or be a stretched square.
        image: The upright image, uint8 [H, W, 3].
        subject: The start of the message, which names the prediction.
    """
    rows, columns = values.shape
    height, width = image.shape[:2]
    if abs(math.log(rows * width / (columns * height))) <= max(_ASPECT_TOLERANCE, 1 / min(rows, columns)):
        return
    if rows != columns:
        relation = "lies across" if (rows > columns) != (height > width) else "has another aspect ratio than"
    elif _is_cropped_or_padded(values, image):
        relation = "is a centre crop or a padded copy of"
    else:
        return
    raise InputError(
        f"{subject} is {columns}×{rows}, which {relation} the {width}×{height} image. If it covers the "
        "whole image, resize it to the image's aspect ratio"
    )


def _is_cropped_or_padded(square: np.ndarray, image: np.ndarray) -> bool:
    def crop_centre(array: np.ndarray, height: int, width: int) -> np.ndarray:
        top = (array.shape[0] - height) // 2
        left = (array.shape[1] - width) // 2
        return array[top : top + height, left : left + width]

    square = np.nan_to_num(square, posinf=0)
    side = min(image.shape[:2])
    unpadded_size = [len(square) * length // max(image.shape[:2]) for length in image.shape[:2]]
    stretched_correlation = correlate_edges(image, square)
    cropped_correlation = correlate_edges(crop_centre(image, side, side), square) or 0
    padded_correlation = correlate_edges(image, crop_centre(square, *unpadded_size)) or 0
    return (
        stretched_correlation is not None
        and max(cropped_correlation, padded_correlation)
        > max(stretched_correlation, 0) * 2 + _MIN_CORRELATION_GAIN
    )


@disable_compilation
def validate_member_units(ensemble: "Ensemble", raw_depths: Tensor, depths: Tensor, fused: Fused) -> None:
    """Raise an `InputError` if the unit of an external metric member has changed since calibration.

    Args:
        ensemble: The model that computed the maps.
        raw_depths: Its members' depths [B, M, H, W].
        depths: The same after their fitted factors.
        fused: Its calibrated result.
    """
    members = ensemble.members.entries
    calibration = ensemble.calibration
    metric_indices = [index for index, member in enumerate(members) if not member.relative]
    # Only an external member has a range, and only after it has been calibrated.
    for index in (index for index in metric_indices if getattr(members[index], "depth_range", None)):
        other_index = next((other_index for other_index in metric_indices if other_index != index), None)
        if other_index is None:
            if (calibration.scenes or 0) >= _MIN_RANGE_SCENES:
                for depth in raw_depths[:, index]:
                    members[index].validate_range(depth, *_RANGE_MARGINS)
            continue
        # The disagreement is the quantity under test, so it is excluded from the sigma.
        reference = Fused.from_single_member(
            depths[:, other_index], fused.noise * (depths[:, other_index] / fused.depth).square()
        )
        for row in measure_scale_errors(reference, depths[:, index], calibration).tolist():
            error = ScaleError(*row)
            error = error._replace(sigma=max(error.sigma, _MIN_SHAPE_SIGMA))
            if error.is_ruled_out(_MIN_FACTOR, _MIN_SIGMAS):
                raise InputError(
                    f"A prediction of '{members[index].name}' is {math.exp(error.offset):.3g} times that of "
                    f"'{members[other_index].name}', which is inconsistent with the run's scale sigma of "
                    f"{error.scale_sigma:.2f}, so one of them is in another unit than during calibration"
                )
