"""Calibration of the fused variance into a sigma and into prediction intervals for unseen scenes."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt
from torch import Tensor

from sigmadepth.common.errors import InputError
from sigmadepth.common.settings import Settings
from sigmadepth.ensemble.inflation import VarianceInflation, measure_image_quality
from sigmadepth.ensemble.lens import LensModel
from sigmadepth.ensemble.meta import Fused
from sigmadepth.ensemble.points.constants import PointCalibration
from sigmadepth.ensemble.variance import fit_factors

LEVELS = (*(percent / 100 for percent in range(100)), 0.995, 0.998, 0.999)
_NORMAL = NormalDist()
# The half-width of a Gaussian's 90% interval, in sigmas.
GAUSSIAN_90 = _NORMAL.inv_cdf(0.95)
# On NYU Depth v2, one factor for each image explains a third of the squared error in log depth.
_SCALE_VARIANCE_FRACTION = 1 / 3

type ErrorComponent = Literal["whole", "shape", "scale"]


class ErrorModel(Settings):
    """Variance model of the log-depth error: noise · N + disagreement · D + floor.

    N and D are the two components of a fused variance, divided by depth². `quantiles` are those of |error| / sigma
    at `LEVELS`. The default leaves the fused variance unchanged and assumes a Gaussian error.
    """

    noise: NonNegativeFloat = 1.0
    disagreement: NonNegativeFloat = 1.0
    floor: NonNegativeFloat = 0.0
    quantiles: Annotated[
        tuple[NonNegativeFloat, ...], Field(min_length=len(LEVELS), max_length=len(LEVELS))
    ] = tuple(_NORMAL.inv_cdf((1 + level) / 2) for level in LEVELS)

    def compute_variance(self, noise: Tensor, disagreement: Tensor) -> Tensor:
        return self.noise * noise + self.disagreement * disagreement + self.floor


class Calibration(ErrorModel):
    """Error models of the total error and of its scale and shape components.

    The scale error is an image's mean log-depth error, and the shape error is the residual. Their models take the
    output of `apply` minus `floor`; the scale model takes its per-image means.
    """

    # The number of held-out scenes used for the quantiles: 0 if uncalibrated, None if unknown.
    scenes: NonNegativeInt | None = None
    # If these are None, the scale component gets `_SCALE_VARIANCE_FRACTION` of the variance.
    shape: ErrorModel | None = None
    scale: ErrorModel | None = None
    # Whether `shape` and `scale` were fitted to the held-out scenes too.
    shape_fitted: bool = False
    points: PointCalibration | None = None
    # The part of `floor` that the members' variances contain already.
    included_floor: NonNegativeFloat = 0.0
    # If these are None, the prediction depends on neither the camera nor the image quality.
    lens: LensModel | None = None
    inflation: VarianceInflation | None = None

    def apply(self, fused: Fused) -> Fused:
        return fused._replace(
            noise=self.noise * fused.noise + (self.floor - self.included_floor) * fused.depth.square(),
            disagreement=self.disagreement * fused.disagreement,
        )

    def inflate_variance(self, fused: Fused, images: Tensor, lenses: Tensor | None) -> Fused:
        """Add the error that a lens or an image quality causes if the calibration frames did not have it.

        Args:
            fused: The output of `apply`.
            images: RGB in [0, 1], [B, 3, H, W].
            lenses: The fields [B, 3] of each image's `Lens`, or None to assume that of the frames.
        """
        if self.lens is None or self.inflation is None:
            return fused
        shifts = self.inflation.compute_shifts(measure_image_quality(images), lenses, self.lens)
        factor, scale_variance = self.inflation.compute_inflation(shifts)
        if lenses is not None:
            scale_variance = scale_variance + self.lens.compute_scale_variance(lenses)
        scale_variance = scale_variance * self._get_gaussian_correction()
        # The factor does not apply to the part of the floor that is the scale error.
        scale_floor = min(self.floor, self.scale.floor) if self.scale else self.floor
        constant = (scale_variance - (factor - 1) * scale_floor)[:, None, None]
        return fused._replace(
            noise=factor[:, None, None] * fused.noise + constant * fused.depth.square(),
            disagreement=factor[:, None, None] * fused.disagreement,
            scale_variance=scale_variance,
        )

    def _get_gaussian_correction(self) -> float:
        """Return the factor on the variance of an added Gaussian error that makes the 90% interval cover it.

        The fitted errors have heavy tails, so that interval may span fewer sigmas than a Gaussian's.
        """
        return (GAUSSIAN_90 / min(max(self.quantiles[90], GAUSSIAN_90 / 2), GAUSSIAN_90)) ** 2

    def compute_shape_sigma(self, fused: Fused) -> Tensor:
        """Return the sigma [B, H, W] in metres of calibrated maps, conditional on the true scale."""
        if self.shape is None:
            return math.sqrt(1 - _SCALE_VARIANCE_FRACTION) * fused.sigma
        return (
            self.shape.compute_variance(*self._get_relative_variances(fused)).sqrt() * fused.depth
        ).minimum(fused.sigma)

    def compute_scale_sigma(self, fused: Fused) -> Tensor:
        """Return the sigma [B] of each image's log scale, for calibrated maps."""
        noise, disagreement = self._get_relative_variances(fused).flatten(2).mean(2)
        if self.scale is None:
            variance = _SCALE_VARIANCE_FRACTION * (noise + disagreement + self.floor)
        else:
            variance = self.scale.compute_variance(noise, disagreement)
        if fused.scale_variance is not None:
            variance = variance + fused.scale_variance / self._get_gaussian_correction()
        return variance.sqrt()

    def _get_relative_variances(self, fused: Fused) -> Tensor:
        noise, disagreement = (part / fused.depth.square() for part in (fused.noise, fused.disagreement))
        floor = (
            self.floor if fused.scale_variance is None else self.floor + fused.scale_variance[:, None, None]
        )
        return torch.stack([(noise - floor).clamp(min=0), disagreement])

    def add_scale_variance(self, variance: float) -> Self:
        """Return the calibration of a predictor whose log scale has this additional `variance`."""
        scale = self.scale and self.scale.model_copy(update={"floor": self.scale.floor + variance})
        return self.model_copy(update={"floor": self.floor + variance, "scale": scale})

    def supports_probability(self, probability: float) -> bool:
        """Return whether the held-out scene count suffices for an interval of this `probability`."""
        return self.scenes is None or self.scenes >= get_min_scene_count(probability)

    def get_half_width(self, probability: float, part: ErrorComponent = "whole") -> float:
        """Return the half-width of a prediction interval in log depth, in units of sigma.

        Args:
            probability: The nominal coverage, above 0 and at most 0.999.
            part: The error component that the interval covers.
        """
        if not 0 < probability <= LEVELS[-1]:
            raise InputError(f"probability must be above 0 and at most {LEVELS[-1]}, not {probability}")
        if self.scenes == 0:
            raise InputError(
                "This model's sigma is not calibrated, so it has no interval. "
                "`sigmadepth calibrate` calibrates a metric model on measured frames."
            )
        if self.scenes is not None and not self.supports_probability(probability):
            raise InputError(
                f"A {100 * probability:g}% interval needs {get_min_scene_count(probability)} held-out scenes, and this "
                f"run has {self.scenes}, which is enough for {100 * self.scenes // (self.scenes + 1)}% at most. "
                "Request a lower probability, or train or calibrate on more scenes."
            )
        model = self if part == "whole" else getattr(self, part)
        if part != "whole" and (model is None or not self.shape_fitted):
            raise InputError(
                f"This run did not calibrate scale and shape separately, so it has no {part} interval. "
                "`sigmadepth calibrate` creates a run that does, from this run and measured frames."
            )
        return float(np.interp(probability, LEVELS, model.quantiles))


def get_min_scene_count(probability: float) -> int:
    """Return the minimum scene count for `probability`: n exchangeable scenes support a coverage of n / (n + 1)."""
    return max(1, math.ceil(probability / (1 - probability) - 1e-9))


def compute_scene_quantiles(values: np.ndarray, scenes: Sequence[int], probabilities: Any) -> np.ndarray:
    """Return upper bounds that cover the values of an unseen scene with `probabilities`.

    Errors within a scene are correlated, so the effective sample size is the scene count n. The k-th order statistic
    exceeds a new value with probability k / (n + 1), and is the quantile at level (k − ½) / n. The level for a
    probability p is therefore p + (p − ½) / n.

    Args:
        values: The scores [images, K].
        scenes: The scene ID of each image.
        probabilities: One coverage probability, or an array of them.
    """
    _, scene_indices, scene_sizes = np.unique(scenes, return_inverse=True, return_counts=True)
    levels = np.asarray(probabilities) + (np.asarray(probabilities) - 0.5) / len(scene_sizes)
    order = values.argsort(None)
    bounds = []
    # Scenes differ in size, so the bound must hold both with scenes and with images weighted equally.
    for weight in (1 / scene_sizes[scene_indices], np.ones(len(values))):
        weights = np.repeat(weight, values.shape[1])[order]
        bounds.append(np.interp(levels, (weights.cumsum() - weights / 2) / weights.sum(), values.flat[order]))
    return np.maximum(*bounds)


def fit_calibration(fused: Fused, target: Tensor, scenes: Sequence[int]) -> Calibration:
    """Calibrate on pixels [images, ...] of scenes that the predictor was not fitted to. All must be valid."""
    errors = (target / fused.depth).log().flatten(1)
    components = (torch.stack([fused.noise, fused.disagreement]) / fused.depth.square()).flatten(2)
    total_model = _fit_error_model(errors, components, scenes)
    components = (
        components * components.new_tensor([total_model.noise, total_model.disagreement])[:, None, None]
    )
    scale = errors.mean(1, keepdim=True)
    return Calibration(
        **dict(total_model),
        scenes=len(set(scenes)),
        shape=_fit_error_model(
            errors - scale, components, scenes, max_variance=components.sum(0) + total_model.floor
        ),
        # Neither variance component predicts the scale error, so its sigma is constant.
        scale=_fit_error_model(scale, scale.new_zeros(2, *scale.shape), scenes),
        shape_fitted=True,
    )


def _fit_error_model(
    errors: Tensor, components: Tensor, scenes: Sequence[int], max_variance: Tensor | None = None
) -> ErrorModel:
    """Fit to `errors` [images, K] and `components` [2, images, K], with the variance clamped to `max_variance`."""
    components = torch.cat([components, torch.ones_like(errors)[None]]).flatten(1)
    noise, disagreement, floor = factors = fit_factors(errors.flatten(), components)
    variance = (factors @ components.double()).view_as(errors)
    variance = variance if max_variance is None else variance.minimum(max_variance)
    quantiles = compute_scene_quantiles((errors.abs() / (variance + 1e-12).sqrt()).numpy(), scenes, LEVELS)
    return ErrorModel(
        noise=float(noise),
        disagreement=float(disagreement),
        floor=float(floor),
        quantiles=tuple(quantiles.tolist()),
    )
