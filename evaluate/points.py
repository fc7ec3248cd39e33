"""Evaluates sparse depth completion: the model receives some ground-truth pixels, and is scored on the rest."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from scipy.interpolate import griddata
from scipy.spatial import QhullError
from torch import Tensor

from sigmadepth import fusion
from sigmadepth.common.errors import InputError
from sigmadepth.data.protocol import Protocol
from sigmadepth.ensemble.points.measurements import gather_points
from sigmadepth.evaluate.metrics.edges import count_edge_matches
from sigmadepth.evaluate.metrics.methods import MethodScores
from sigmadepth.evaluate.metrics.nested import copy_rows_to_host
from sigmadepth.evaluate.metrics.uncertainty import decompose_sigma, measure_uncertainty
from sigmadepth.infer.result import Result


class PointScores(NamedTuple):
    """One image's metrics by method, as in `ImageScores`. "meta" is the model after its correction."""

    methods: dict[str, MethodScores]
    rejected_fraction: float
    # If True, the correction raised an `InputError`, and "meta" equals "median_scaling".
    is_refused: bool


def score_points(
    result: Result,
    target: Tensor,
    measured_indices: np.ndarray,
    scored_indices: np.ndarray,
    protocol: Protocol,
) -> PointScores:
    """Correct `result` with points from `target`, and score it against the baselines.

    Args:
        result: The uncorrected prediction.
        target: The ground truth [H, W].
        measured_indices: The flat indices of the pixels that the model receives.
        scored_indices: The flat indices of the pixels to score.
        protocol: Defines the depth range to clamp to.
    """
    points = gather_points(target, measured_indices)
    held_out_target = torch.zeros(1, *target.shape)
    held_out_target.view(-1)[scored_indices] = target.flatten()[scored_indices]
    scaled = result.depth * np.median(points[:, 2] / result.depth.flat[measured_indices])
    corrected = None
    with suppress(InputError):
        corrected = result.with_points(points, depth_scale=1)  # `target` is in metres
    maps = {
        "none": None if result.relative else result.depth,
        "median_scaling": scaled,
        "interpolation": interpolate_points(points, result.size),
        "meta": scaled if corrected is None else corrected.depth,
    }
    methods = {}
    for name, values in maps.items():
        if values is None:
            continue
        depth = torch.tensor(values, dtype=torch.float32)[None].clamp(protocol.min_depth, protocol.max_depth)
        uncertainty = None
        if name == "meta" and corrected is not None and corrected.calibrated:
            sigma = torch.from_numpy(corrected.sigma)[None]
            split = decompose_sigma(corrected.fused, corrected.calibration)
            uncertainty = measure_uncertainty(depth, sigma, held_out_target, corrected.calibration, split)
        methods[name] = MethodScores(
            fusion.depth_metrics(depth, held_out_target), count_edge_matches(depth, target), uncertainty
        )
    rejected_fraction = 0.0 if corrected is None else 1 - corrected.points_used / len(points)
    return PointScores(copy_rows_to_host(methods)[0], rejected_fraction, corrected is None)


def interpolate_points(points: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Interpolate inverse depth linearly, which is exact on planes. Use the nearest point outside the hull."""
    pixels = np.indices(size).reshape(2, -1).T[:, ::-1]
    inverse = np.full(len(pixels), np.nan)
    with suppress(QhullError):  # fewer than three points, or collinear points
        inverse = griddata(points[:, :2], 1 / points[:, 2], pixels)
    outside = np.isnan(inverse)
    inverse[outside] = griddata(points[:, :2], 1 / points[:, 2], pixels[outside], "nearest")
    return 1 / inverse.reshape(size)
