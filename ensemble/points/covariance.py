"""The covariance kernel of the depth error, and the Gaussian process posterior given measured errors.

Errors are in log depth, divided by the geometric mean of the image's sigma. A pixel's features are six coordinates,
which determine correlation, and three covariates, which determine the error amplitude.
"""

import copy
import math
from typing import Annotated, NamedTuple

import cv2
import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from sigmadepth.common.resize import resize_bilinear
from sigmadepth.common.settings import Settings

# x, y, log depth, brightness and two hues.
COORDINATE_COUNT = 6
LOG_DEPTH_INDEX = 2
# Sigma, local depth-edge strength, and proximity to the image border.
COVARIATE_COUNT = 3
FIELD_COUNT = 4
# The blur sigma of the edge strength, as a fraction of the image's side.
_EDGE_SIGMA_FRACTION = 0.006
# Diagonal terms that keep the covariance of close points non-singular in float32: a fraction of a point's variance,
# and a fraction of the squares that cancel in a field's denominator.
_JITTER = 1e-4
_ROUNDING_JITTER = 1e-6
# A point with more noise variance than this has no effect.
MASKED_VARIANCE = 1e8
# The margin by which the posterior mean may exceed the range of the measured errors.
_MAX_OVERSHOOT = 1.0

_PerCoordinate = Annotated[tuple[float, ...], Field(min_length=COORDINATE_COUNT, max_length=COORDINATE_COUNT)]
_PerCovariate = Annotated[
    tuple[float, ...], Field(min_length=COVARIATE_COUNT + 1, max_length=COVARIATE_COUNT + 1)
]


class CovarianceConstants(Settings):
    """The natural logarithms of the constants of `Covariance`. The defaults were fitted to NYU Depth v2."""

    # Each field's inverse length scale per coordinate. The last row is for the local variance factor.
    rates: Annotated[
        tuple[_PerCoordinate, ...], Field(min_length=FIELD_COUNT + 1, max_length=FIELD_COUNT + 1)
    ] = (
        (0.62, 0.35, 0.95, -2.02, -2.23, -2.35),
        (2.42, 1.35, 1.94, -0.80, -0.78, -1.33),
        (1.90, 2.87, 2.06, 0.29, 0.19, 0.02),
        (4.11, 3.52, 3.42, 0.09, -0.12, -0.16),
        (1.49, 1.20, 3.23, 1.62, 0.48, 0.45),
    )
    # Each field's amplitude, and its exponent for each covariate. The last row is for uncorrelated error.
    amplitudes: Annotated[
        tuple[_PerCovariate, ...], Field(min_length=FIELD_COUNT + 1, max_length=FIELD_COUNT + 1)
    ] = (
        (-0.17, 0.18, -0.04, 0.05),
        (-1.01, 2.07, -0.03, -0.11),
        (-1.36, 0.72, 0.60, 0.14),
        (-1.78, 1.34, 0.24, -0.21),
        (-4.60, -0.23, 1.15, -0.18),
    )
    # The amplitudes of the global offset and slope of log depth.
    image: tuple[float, float] = (-0.65, -1.58)
    # The weights of the prior and of distant points in the local variance factor.
    pooling: tuple[float, float] = (-0.90, -5.47)


def compute_pixel_features(log_depth: Tensor, sigma: Tensor, photo: np.ndarray | None) -> Tensor:
    """Return [COORDINATE_COUNT + COVARIATE_COUNT, h, w] for maps [h, w]. `sigma` is divided by its geometric mean."""
    height, width = log_depth.shape
    y, x = ((2 * torch.arange(side) + 1) / side - 1 for side in (height, width))
    aspect = math.sqrt(width / height)
    features = torch.zeros(COORDINATE_COUNT + COVARIATE_COUNT, height, width)
    features[0] = x * aspect / 2
    features[1] = y[:, None] / aspect / 2
    features[LOG_DEPTH_INDEX] = log_depth
    if photo is not None:
        red, green, blue = _smooth_colours(photo, (height, width))
        grey = (red + green + blue) / 3
        features[3] = (grey + 0.05).log()
        features[4] = (red - green) / (grey + 0.1)
        features[5] = (blue - green) / (grey + 0.1)
    blur_sigma = _EDGE_SIGMA_FRACTION * math.sqrt(height * width)
    local_mean = _apply_gaussian_blur(log_depth, blur_sigma)
    edges = (_apply_gaussian_blur(log_depth.square(), blur_sigma) - local_mean.square()).clamp(min=0).sqrt()
    features[6] = sigma.log().clamp(-2, 2)
    features[7] = (edges + 0.005).log().clamp(max=-1) + 4
    features[8] = x**8 + y[:, None] ** 8
    return features


def _smooth_colours(photo: np.ndarray, size: tuple[int, int]) -> Tensor:
    step = max(1, min(photo.shape[0] // size[0], photo.shape[1] // size[1]) // 2)
    pixels = torch.from_numpy(np.array(photo[step // 2 :: step, step // 2 :: step])).permute(2, 0, 1)
    resized = resize_bilinear(pixels[None], size, antialias=True)[0].permute(1, 2, 0)
    return _apply_gaussian_blur(resized / 255, 0.8).permute(2, 0, 1).contiguous()


def _apply_gaussian_blur(image: Tensor, sigma: float) -> Tensor:
    return torch.from_numpy(cv2.GaussianBlur(image.numpy(), (0, 0), sigma, borderType=cv2.BORDER_REPLICATE))


class PreparedPoints(NamedTuple):
    """B sets of K measured points, as returned by `Covariance.prepare_points`."""

    centre: Tensor
    # Multiplied by the powers of a pixel's coordinates, these yield each field's denominators.
    polynomials: Tensor
    # The basis values of the global offset and slope, [B, K, 2].
    image: Tensor
    # The covariance [B, K, K] of the points' true errors.
    covariance: Tensor


class Solution(NamedTuple):
    """The solved linear system. `residuals` and `variances` [B, K] are leave-one-out estimates."""

    whitening: Tensor
    whitened: Tensor
    residuals: Tensor
    variances: Tensor
    # The lower and upper bounds [B, 2] of the posterior mean.
    bounds: Tensor


class Posterior(NamedTuple):
    """The error's posterior mean and variance at pixels [B, P].

    `variance` depends only on the points' locations. `variance_factor` rescales it, and is estimated from the
    leave-one-out residuals of nearby points. `prior` is the prior variance.
    """

    mean: Tensor
    variance: Tensor
    variance_factor: Tensor
    prior: Tensor


class Covariance(torch.nn.Module):
    """The error is the sum of a global offset and slope in log depth, several random fields, and uncorrelated error.

    A field's covariance between two pixels is a · a′ / (1 + d²), where a is its amplitude at a pixel and d is
    the distance between their coordinates. With this form, one matrix product computes all the denominators.
    """

    def __init__(self, constants: CovarianceConstants) -> None:
        super().__init__()
        self.rates, self.amplitudes, self.image, self.pooling = (
            torch.nn.Parameter(torch.tensor(values), requires_grad=False) for _, values in constants
        )

    def export_constants(self) -> CovarianceConstants:
        rounded = {
            name: values.double().round(decimals=3).tolist() for name, values in self.named_parameters()
        }
        return CovarianceConstants.model_validate(rounded)

    def add_offset_variance(self, variance: float) -> "Covariance":
        """Return a copy whose global offset has this additional `variance`."""
        covariance = copy.deepcopy(self)
        covariance.image.data[0] = ((2 * self.image[0]).exp() + variance).log() / 2
        return covariance

    def prepare_points(self, features: Tensor, extents: Tensor) -> PreparedPoints:
        """Prepare points with `features` [B, F, K].

        `extents` [B, COORDINATE_COUNT, K] is the variance of the coordinates over the area that each point measures.
        Adding it to d² averages the covariance over that area, to first order.
        """
        # Coordinates near 0 keep the expanded squares exact in float32.
        centre = features[:, :COORDINATE_COUNT, :1]
        coordinates = (features[:, :COORDINATE_COUNT] - centre).mT
        rates = (2 * self.rates).exp()
        amplitudes = self._compute_amplitudes(features)
        image = self._compute_global_basis(features).mT
        constant = 1 + (coordinates.square() + extents.mT) @ rates.T
        inverse = torch.cat([amplitudes[:, :FIELD_COUNT].reciprocal(), torch.ones_like(amplitudes[:, :1])], 1)
        inverse = inverse.transpose(0, 1)[..., None]
        rates = rates[:, None, None]
        scaled_rates = inverse * rates
        polynomials = torch.cat(
            [inverse * constant.permute(2, 0, 1)[..., None], -2 * scaled_rates * coordinates, scaled_rates], 3
        )
        points = PreparedPoints(centre, polynomials, image, torch.empty(0))
        covariance = _compute_cross_covariance(
            points, _compute_monomials(coordinates.mT, extents), amplitudes, image.mT
        )
        rounding = _ROUNDING_JITTER * (constant.mT * amplitudes.square())[:, :FIELD_COUNT].sum(1)
        diagonal = (
            amplitudes[:, FIELD_COUNT].square() + rounding + _JITTER * covariance.diagonal(dim1=1, dim2=2)
        )
        return points._replace(covariance=covariance + torch.diag_embed(diagonal))

    def compute_posterior(
        self, points: PreparedPoints, solution: Solution, features: Tensor, default_factor: float = 1.0
    ) -> Posterior:
        """Return the posterior at pixels with `features` [B, F, P].

        `default_factor` is the `variance_factor` of a pixel that has no points nearby.
        """
        powers = _compute_monomials(features[:, :COORDINATE_COUNT] - points.centre)
        amplitudes = self._compute_amplitudes(features)
        image = self._compute_global_basis(features)
        whitened = solution.whitening @ _compute_cross_covariance(points, powers, amplitudes, image)
        mean = (solution.whitened.mT @ whitened)[:, 0].clamp(*solution.bounds.split(1, 1))
        prior = amplitudes.square().sum(1) + image.square().sum(1)
        variance = (prior - whitened.square().sum(1)).maximum(_JITTER * prior)
        # Rejected points are excluded from the variance factor.
        is_included = solution.variances < MASKED_VARIANCE
        squared_z_scores = solution.residuals.square() / solution.variances
        statistics = (
            torch.stack([squared_z_scores, torch.ones_like(squared_z_scores), solution.variances.log()], 1)
            * is_included[:, None]
        )
        prior_weight, far_weight = self.pooling.exp()
        sums = statistics @ (
            points.polynomials[FIELD_COUNT] @ powers
        ).reciprocal() + far_weight * statistics.sum(2, keepdim=True)
        squared_z_sum, weight, log_variance = sums.unbind(1)
        # Clustered points measure only the short-range error, so they are down-weighted for distant pixels.
        relevance = ((log_variance / (weight + 1e-12)).exp() / variance).clamp(max=1)
        return Posterior(
            mean,
            variance,
            (prior_weight * default_factor + relevance * squared_z_sum) / (prior_weight + relevance * weight),
            prior,
        )

    def _compute_amplitudes(self, features: Tensor) -> Tensor:
        exponents = self.amplitudes[:, 1:].expand(len(features), -1, -1)
        return torch.baddbmm(self.amplitudes[:, :1], exponents, features[:, COORDINATE_COUNT:]).exp()

    def _compute_global_basis(self, features: Tensor) -> Tensor:
        log_depth = features[:, LOG_DEPTH_INDEX]
        return torch.stack([torch.ones_like(log_depth), log_depth], 1) * self.image.exp()[:, None]


def solve_system(points: PreparedPoints, errors: Tensor, noise: Tensor) -> Solution:
    """Solve for the points' `errors` [B, K], which were measured with the variances `noise`."""
    factor = torch.linalg.cholesky(points.covariance + torch.diag_embed(noise))
    whitening = torch.linalg.solve_triangular(factor, torch.eye(errors.shape[1]), upper=False)
    whitened = whitening @ errors[..., None]
    variances = torch.linalg.vector_norm(whitening, dim=1) ** -2
    # Without bounds, the mean could diverge at a pixel far from all points in feature space, such as sky.
    low, high = (errors * (noise < MASKED_VARIANCE)).aminmax(dim=1)
    bounds = torch.stack([low.clamp(max=0) - _MAX_OVERSHOOT, high.clamp(min=0) + _MAX_OVERSHOOT], 1)
    return Solution(whitening, whitened, (whitened.mT @ whitening)[:, 0] * variances, variances, bounds)


def _compute_cross_covariance(
    points: PreparedPoints, powers: Tensor, amplitudes: Tensor, image: Tensor
) -> Tensor:
    """Return the covariance [B, K, P] of the points with pixels."""
    covariance = points.image @ image
    for field in range(FIELD_COUNT):
        covariance.addcdiv_(amplitudes[:, field, None], points.polynomials[field] @ powers)
    return covariance


def _compute_monomials(coordinates: Tensor, extents: Tensor | float = 0.0) -> Tensor:
    return torch.cat([torch.ones_like(coordinates[:, :1]), coordinates, coordinates.square() + extents], 1)
