"""The metric scale of a clip, from the user's poses, from measured points or from the network."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch

from sigmadepth.common.errors import InputError
from sigmadepth.data.points.measurements import MeasuredPoints
from sigmadepth.ensemble.points.measurements import DEFAULT_NOISE
from sigmadepth.infer.result import Result
from sigmadepth.reconstruction.geometry import TrackingError
from sigmadepth.reconstruction.tracking import MIN_TRACK_COUNT
from sigmadepth.reconstruction.triangulation import FramePoints

# Even poses that fit the frames leave this relative error, through the focal length and the tracker's own scale.
_MIN_POSE_SCALE_SIGMA = 0.02
# A scale contradicts a calibrated network beyond this many sigmas and the first ratio, and any other beyond the second.
_MAX_SIGMA_COUNT = 4
_MIN_REJECTED_RATIO = 1.5
_MAX_UNCALIBRATED_RATIO = 10
_MAX_DRIFTED_FRACTION = 0.2
_MIN_DEPTH_CORRELATION = 0.2


class Scale(NamedTuple):
    """The metres per unit of a `Geometry`, and their relative `sigma`, which all frames share."""

    factor: float
    sigma: float
    source: Literal["poses", "points", "network"]


class FrameComparison(NamedTuple):
    """One frame's predicted depth against its triangulated points."""

    log_ratio: float  # the median of log(predicted / triangulated)
    correlation: float  # of the two log depths
    scale_sigma: float  # the network's
    is_reliable: bool  # whether `scale_sigma` is calibrated for this frame


def sample_map(values: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Return `values` [H, W] at the nearest pixel to each x and y in `pixels` [K, 2]."""
    columns, rows = np.rint(pixels).astype(int).clip(0, np.subtract(values.shape[::-1], 1)).T
    return values[rows, columns]


def compare_with_points(result: Result, frame: FramePoints) -> FrameComparison | None:
    """Compare `result`, at the working size, with `frame`. Return None if too few points lie on valid pixels."""
    logs = np.log([sample_map(result.depth, frame.points[:, :2]), frame.points[:, 2]])
    logs = logs[:, np.isfinite(logs).all(0)]
    if logs.shape[1] < MIN_TRACK_COUNT:
        return None
    correlation = float(torch.from_numpy(logs).corrcoef()[0, 1].nan_to_num())
    is_reliable = result.calibrated and not result.unfamiliar
    return FrameComparison(float(np.median(logs[0] - logs[1])), correlation, result.scale_sigma, is_reliable)


def estimate_network_scale(comparisons: Sequence[FrameComparison]) -> Scale:
    """Return the network's mean scale over the keyframes.

    Its sigma stays that of one frame: the network errs alike in all views of a room.
    """
    log_ratios, _, sigmas, _ = np.array(comparisons, float).T
    low, high = np.quantile(log_ratios, [0.1, 0.9])
    return Scale(math.exp(log_ratios.clip(low, high).mean()), float(np.median(sigmas)), "network")


def _get_log_ratio_limit(comparisons: Sequence[FrameComparison], network: Scale) -> float:
    if np.mean([comparison.is_reliable for comparison in comparisons]) < 0.5:
        return math.log(_MAX_UNCALIBRATED_RATIO)
    return max(_MAX_SIGMA_COUNT * network.sigma, math.log(_MIN_REJECTED_RATIO))


def validate_estimated_geometry(comparisons: Sequence[FrameComparison], network: Scale) -> None:
    """Raise `TrackingError` if the network contradicts the geometry that pycolmap estimated."""
    log_ratios, correlations, _, _ = np.array(comparisons, float).T
    if np.median(correlations) < _MIN_DEPTH_CORRELATION:
        raise TrackingError(
            "The triangulated points do not resemble the network's depth, so the estimated poses may be wrong. "
            "Record with more sideways motion, or pass poses."
        )
    has_drifted = abs(log_ratios - math.log(network.factor)) > _get_log_ratio_limit(comparisons, network)
    if has_drifted.mean() > _MAX_DRIFTED_FRACTION:
        raise TrackingError(
            "The scale of the estimated poses changes along the clip, as after a cut or a turn on the spot. "
            "Reconstruct each part separately, or pass poses."
        )


def validate_pose_unit(name: str, comparisons: Sequence[FrameComparison], network: Scale) -> None:
    """Raise `InputError` if the network rules out that the poses called `name` are in metres."""
    if abs(math.log(network.factor)) > _get_log_ratio_limit(comparisons, network):
        raise InputError(
            f"{name}: with these poses the scene is {1 / network.factor:.3g} times as large as the model predicts, "
            "so they may not be in metres. Set metric_poses to True (--metric-poses) if they are, or to False "
            "(--no-metric-poses) to use the model's scale."
        )


def get_pose_scale(alignment_sigma: float | None) -> Scale:
    return Scale(1.0, math.hypot(_MIN_POSE_SCALE_SIGMA, alignment_sigma or 0), "poses")


def estimate_measured_scale(
    results: Mapping[int, Result],
    measurements: Mapping[int, MeasuredPoints],
    size: tuple[int, int],
    prior: Scale | None,
) -> Scale:
    """Return the scale that `measurements` give, combined with `prior`.

    Args:
        results: The fused result of each measured frame at the working size, in the unit of the geometry.
        measurements: The measured points by frame, in pixels of frames of `size`.
        size: The frames' original height and width.
        prior: The network's scale, if it is calibrated.
    """
    samples = [np.empty((2, 0))]
    for index, result in results.items():
        points = measurements[index].get_points(size)
        pixels = (points[:, :2] + 0.5) * np.divide(result.size, size)[::-1] - 0.5
        depth = sample_map(result.depth, pixels)
        sigmas = np.hypot(sample_map(result.sigma, pixels) / depth, DEFAULT_NOISE)
        samples.append(np.stack([np.log(points[:, 2] / depth), sigmas])[:, np.isfinite(depth)])
    log_ratios, sigmas = np.concatenate(samples, 1)
    if not len(log_ratios):
        raise InputError("points: none lies on a valid pixel of a frame that has a pose")
    # Among three or more points, one that is far from the median is a mistake.
    deviations = (log_ratios - np.median(log_ratios)) / sigmas
    weights = 1 / (sigmas**2 * (1 + np.square(deviations / 3) * (len(log_ratios) > 2)))
    # The points' errors are correlated, so N points average like the square root of N.
    variance = len(log_ratios) ** 0.5 / weights.sum()
    log_factor = float(np.average(log_ratios, weights=weights))
    if prior is not None and (log_factor - math.log(prior.factor)) ** 2 < 4 * (variance + prior.sigma**2):
        gain = variance / (variance + prior.sigma**2)
        log_factor += gain * (math.log(prior.factor) - log_factor)
        variance *= 1 - gain
    return Scale(math.exp(log_factor), math.sqrt(variance), "points")
