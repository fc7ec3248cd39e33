"""Detects unit errors in the ground truth by comparing its scale with a metric model's."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from sigmadepth.common.errors import InputError
from sigmadepth.data.discovery.listing import summarize_names
from sigmadepth.data.pairs import PairList
from sigmadepth.data.validation.scene_units import UNIT_ADVICE, read_verified_scenes
from sigmadepth.ensemble.scale_errors import ScaleError

# The (factor, scale sigma count) thresholds for the whole dataset and for a single scene. The latter are higher,
# since a model may legitimately fail on one scene.
_DATASET_THRESHOLDS = (2.3, 3.0)
_SCENE_THRESHOLDS = (2.7, 4.0)
_MIN_SCENE_COUNT = 3


def validate_truth_units(pairs: PairList, errors: Mapping[int, ScaleError], model_name: str) -> None:
    """Raise an `InputError` if the depth of `pairs`, or of one scene, is not in metres according to a model.

    Args:
        pairs: The frames with ground truth.
        errors: The model's error against each frame, by index in `pairs`.
        model_name: The model's name in the error message.
    """
    verified = read_verified_scenes(pairs)
    errors_by_scene = defaultdict(list)
    for index, error in errors.items():
        if pairs.scenes[index] not in verified and np.isfinite(error).all():
            errors_by_scene[pairs.scenes[index]].append(error)
    medians = {scene: ScaleError(*np.median(rows, 0)) for scene, rows in errors_by_scene.items()}
    if not medians:
        return
    median_error = ScaleError(*np.median(list(medians.values()), 0))
    has_enough_scenes = len(medians) >= _MIN_SCENE_COUNT
    # On out-of-distribution data, a model is biased and its errors exceed the calibrated sigma.
    bias = median_error.offset if has_enough_scenes else 0
    robust_std = 1.48 * np.median([abs(error.offset - median_error.offset) for error in medians.values()])
    scale_sigma = max(median_error.scale_sigma, robust_std if has_enough_scenes else 0)
    outlier_scenes = [
        f"{scene} ({math.exp(error.offset):.3g} times)"
        for scene, error in medians.items()
        if ScaleError(
            error.offset - bias, max(error.shape_error, median_error.shape_error), scale_sigma, error.sigma
        ).is_ruled_out(*_SCENE_THRESHOLDS)
    ]
    if has_enough_scenes and median_error.is_ruled_out(*_DATASET_THRESHOLDS):
        subject = f"the depth is {math.exp(median_error.offset):.3g} times that of {model_name}"
    elif outlier_scenes:
        subject = summarize_names(outlier_scenes, f"scene(s) differ in scale from {model_name}")
    else:
        return
    raise InputError(
        f"{pairs.source}: {subject}. Its scale sigma of {median_error.scale_sigma:.2f} rules that out, so one of "
        f"the two is in another unit. {UNIT_ADVICE}"
    )
