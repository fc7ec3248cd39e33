"""Scores a calibrated sigma, and its shape and scale components, with `fusion.uncertainty_metrics`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sigmadepth import fusion
from sigmadepth.common.resize import resize_bilinear
from sigmadepth.ensemble.calibration import Calibration, ErrorComponent
from sigmadepth.ensemble.meta import Fused
from sigmadepth.evaluate.metrics.intervals import SCORED_LEVEL, IntervalScores, score_constant_interval
from sigmadepth.evaluate.metrics.nested import copy_rows_to_host

SPARSIFICATION_METRICS = fusion.SPARSIFICATION_METRICS
COVERAGE_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_COMPONENT_LEVELS = (SCORED_LEVEL,)
_COMPONENT_METRICS = (
    "coverage90",
    "width90",
    "width90_constant",
    "interval_score",
    "interval_score_constant",
    "ranking",
)
_MIN_SIGMA = 1e-12


class SigmaComponents(NamedTuple):
    """Each image's shape sigma [B, h, w] as a fraction of its total sigma, and its scale sigma [B]."""

    shape_fraction: Tensor
    scale: Tensor


class UncertaintyScores(NamedTuple):
    """A batch's tensors or one image's arrays."""

    # At `COVERAGE_LEVELS`. The interval scores are NaN at the levels that the calibration does not support.
    whole: Any
    # Set only with `SigmaComponents`. `scale` contains the scale's error, sigma and half-width.
    shape: Any = None
    scale: Any = None

    @property
    def curves(self) -> Any:
        """The sparsification curves [metric, (by sigma, by true error), fraction removed]."""
        return self.whole.curves

    @property
    def interval(self) -> IntervalScores:
        """One image's scores of the 90% interval."""
        return IntervalScores.from_image(self.whole, COVERAGE_LEVELS)


def decompose_sigma(fused: Fused, calibration: Calibration) -> SigmaComponents:
    """Decompose the calibrated sigma [B, h, w] of `fused` into its shape and scale components."""
    shape_fraction = calibration.compute_shape_sigma(fused) / fused.sigma.clamp(min=_MIN_SIGMA)
    return SigmaComponents(shape_fraction, calibration.compute_scale_sigma(fused))


def measure_uncertainty(
    depth: Tensor,
    sigma: Tensor,
    target: Tensor,
    calibration: Calibration,
    components: SigmaComponents | None = None,
) -> UncertaintyScores:
    """Compute the uncertainty metrics of a batch on its device, without synchronisation.

    Args:
        depth, sigma: The predicted maps [B, H, W].
        target: The ground truth [B, H, W], with 0 at invalid pixels.
        calibration: Provides the interval half-widths.
        components: If set, the shape and scale components are scored too.
    """
    z_scores = [_get_z_score(calibration, level) for level in COVERAGE_LEVELS]
    whole = _score_sigma(depth, sigma, target, COVERAGE_LEVELS, z_scores)
    if components is None:
        return UncertaintyScores(whole)
    scale_error = (depth / target).where(target > 0, 1).log().sum((1, 2)) / whole.pixel_count
    correction = (-scale_error).exp()[:, None, None]
    shape_sigma = sigma * resize_bilinear(components.shape_fraction, target.shape[1:])
    shape_z_scores = [_get_z_score(calibration, SCORED_LEVEL, "shape")]
    shape = _score_sigma(
        depth * correction, shape_sigma * correction, target, _COMPONENT_LEVELS, shape_z_scores
    )
    half_width = _get_z_score(calibration, SCORED_LEVEL, "scale") * components.scale
    return UncertaintyScores(whole, shape, torch.stack([scale_error.abs(), components.scale, half_width], 1))


def _score_sigma(
    depth: Tensor, sigma: Tensor, target: Tensor, levels: Sequence[float], z_scores: Sequence[float]
) -> fusion.UncertaintyResult:
    return fusion.uncertainty_metrics(
        depth, sigma.square(), target, levels=levels, z_scores=z_scores, return_log_errors=True
    )


def _measure_scale(scales: Sequence[np.ndarray]) -> dict[str, float]:
    """Score the scale sigma. Each image has one scale error, so the images are treated as one image's pixels."""
    errors, sigmas, half_widths = torch.from_numpy(np.stack(scales)).T[:, None]
    target = torch.ones_like(errors)
    # The intervals are scored on the log error of a depth, and the ranking on its relative error.
    intervals = _score_sigma(errors.exp(), half_widths * errors.exp(), target, _COMPONENT_LEVELS, [1])
    ranking = _score_sigma(1 + errors, sigmas * (1 + errors), target, _COMPONENT_LEVELS, [1])
    metrics = _summarise_component("scale_", copy_rows_to_host(intervals._replace(curves=ranking.curves)))
    return metrics | ({} if np.ptp(sigmas.numpy()) else {"scale_ranking": 0.0})


def _get_z_score(calibration: Calibration, level: float, part: ErrorComponent = "whole") -> float:
    """Return the half-width of the `level` interval in sigmas, or NaN if it is not calibrated."""
    is_calibrated = calibration.supports_probability(level) and (part == "whole" or calibration.shape_fitted)
    return calibration.get_half_width(level, part) if is_calibrated else math.nan


def summarise_uncertainty(images: Sequence[UncertaintyScores]) -> dict[str, Any]:
    """Pool the counts, the coverage and the interval scores over pixels, and average the rest over images."""
    wholes, shapes, scales = zip(*images, strict=True)
    metrics = _pool_images(wholes, COVERAGE_LEVELS)
    if all(shapes):
        metrics |= _summarise_component("shape_", shapes)
        metrics |= _measure_scale(scales)
    return metrics


def _pool_images(images: Sequence[Any], levels: Sequence[float]) -> dict[str, float]:
    """Pool rows of a `fusion.UncertaintyResult`. "ranking" is 1 for an oracle sigma and about 0 for a random one."""
    accumulator = fusion.UncertaintyMetrics(levels=levels, sync_on_compute=False)
    columns = (torch.from_numpy(np.stack(column)) for column in zip(*images, strict=True))
    accumulator.add_scores(fusion.UncertaintyResult(*columns))
    pooled = {name: float(value) for name, value in accumulator.compute().items()}
    metrics = {
        name: value for name, value in pooled.items() if not name.startswith(("width", "interval_score"))
    }
    total_area = pooled["aurg"] + pooled["ause"]
    metrics["ranking"] = pooled["aurg"] / total_area if total_area else math.nan
    metrics["width90"] = pooled["width90"]
    metrics["interval_score"] = pooled["interval_score90"]
    return metrics | score_constant_interval([IntervalScores.from_image(image, levels) for image in images])


def _summarise_component(prefix: str, images: Sequence[Any]) -> dict[str, float]:
    metrics = _pool_images(images, _COMPONENT_LEVELS)
    return {prefix + name: metrics[name] for name in _COMPONENT_METRICS}
