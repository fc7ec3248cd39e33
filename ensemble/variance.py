"""A variance model based on depth-map features, for members without a reliable variance."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sigmadepth.common.resize import resize_bilinear

# The features are computed on a grid with this many pixels on its long side, in windows of these sizes.
_GRID_SIDE = 160
_WINDOW_SIZES = (3, 15)
_MIN_VARIANCE = 1e-8


def compute_variance_features(depth: Tensor) -> Tensor:
    """Return feature maps [B, C, h, w] that correlate with the depth error.

    They are a constant, the variance and the standard deviation of log depth in a small and a large window,
    the squared distance from the image's mean log depth, and the proximity to the image border.
    """
    size = [int(side) for side in depth.shape[-2:]]  # torch.jit.trace gives tensors
    downscale_factor = max(1.0, max(size) / _GRID_SIDE)
    grid = [max(1, round(side / downscale_factor)) for side in size]
    centred = depth.log() - depth.log().mean((1, 2), keepdim=True)
    moments = resize_bilinear(torch.stack([centred, centred.square()], 1), grid, antialias=True)
    features = [torch.ones_like(moments[:, 0]), moments[:, 1]]
    for window in _WINDOW_SIZES:
        mean, mean_square = F.avg_pool2d(moments, window, 1, window // 2, count_include_pad=False).unbind(1)
        local_variance = (mean_square - mean.square()).clamp(min=0)
        features += [local_variance, local_variance.sqrt()]
    rows, columns = (torch.linspace(-1, 1, side, device=depth.device) ** 8 for side in grid)
    return torch.stack([*features, features[0] * (rows[:, None] + columns)], 1)


def predict_variance(depth: Tensor, predicted_variance: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Return `coefficients[0]` times `predicted_variance`, plus the other coefficients times the features."""
    features = compute_variance_features(depth).unbind(1)
    relative = torch.stack(
        [factor * feature for factor, feature in zip(coefficients[1:], features, strict=True)]
    ).sum(0)
    return (
        coefficients[0] * predicted_variance
        + (resize_bilinear(relative, depth.shape[-2:]) + _MIN_VARIANCE) * depth.square()
    )


def fit_factors(errors: Tensor, components: Tensor) -> Tensor:
    """Return the maximum-likelihood factors of `components` [C, P] as a variance model of `errors` [P].

    A component that is 0 everywhere gets the factor 0.
    """
    squared_errors = errors.double().square()
    components = components.double()
    factors = torch.where(
        components.mean(1) > 1e-12, squared_errors.mean() / components.mean(1) / len(components), 0
    ).clamp(max=1e6)
    for _ in range(200):
        # This multiplicative update keeps the factors positive, and never lowers the Gaussian likelihood.
        precision = (factors @ components + 1e-12).reciprocal()
        factors = (
            factors
            * ((components @ (squared_errors * precision.square())) / (components @ precision + 1e-30)).sqrt()
        )
    return factors
