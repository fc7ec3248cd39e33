from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...constants import (
    DELTA,
    FIXED_POINT_ONE,
    HISTOGRAM_BIN_COUNT,
    MAX_LEVEL_COUNT,
    METRIC_DEPTH_FLOOR,
    METRIC_VARIANCE_FLOOR,
)
from .metrics import is_within_ratio, load_prediction


class PixelErrors(NamedTuple):
    """Maps [B, H × W]. At an invalid pixel, the errors are 0 and the variances 1."""

    relative: Tensor
    is_inaccurate: Tensor
    squared: Tensor
    absolute_log: Tensor
    valid: Tensor
    relative_variance: Tensor
    variance: Tensor


def compute_errors(
    depth: Tensor, variance: Tensor, target: Tensor, mask: Tensor | None, log_space: bool
) -> PixelErrors:
    valid, target, depth, variance = (
        maps.flatten(1) for maps in load_prediction(depth, variance, target, mask, log_space)
    )
    depth = depth.clamp_min(METRIC_DEPTH_FLOOR)
    variance = variance.clamp_min(METRIC_VARIANCE_FLOOR)
    return PixelErrors(
        (depth - target).abs() / target,
        ~is_within_ratio(depth, target, DELTA),
        (depth - target).square(),
        (depth / target).log().abs(),
        valid,
        variance / depth.square(),
        variance,
    )


def sum_errors(errors: PixelErrors, z_scores: Sequence[float]) -> Tensor:
    """Return each image's sums in float64, in the order of `Total` in csrc/ops/uncertainty.h."""
    relative_sigma = errors.relative_variance.sqrt()
    logs = [errors.relative_variance.log(), errors.variance.log()]
    terms = [
        *errors[:5],
        errors.squared / errors.variance,
        errors.valid * relative_sigma,
        *logs,
        *(log.square() for log in logs),
    ]
    distances = [(errors.absolute_log - z_score * relative_sigma).clamp_min(0) for z_score in z_scores]
    padding = [relative_sigma[:, :0]] * (MAX_LEVEL_COUNT - len(z_scores))
    terms += [*(distance > 0 for distance in distances), *padding, *distances, *padding]
    return torch.stack([term.sum(1, dtype=torch.float64) for term in terms], 1)


def build_histograms(errors: PixelErrors, binnings: Tensor, totals: Tensor) -> Tensor:
    """Return int64 [B, 6, bins, (count, sum)]. A sum is a fixed-point fraction of the error's entry in `totals`."""
    # Each histogram's pixels, its key, and the index in `errors` and `totals` of the error that it sums.
    definitions = [
        (errors.valid & ~errors.is_inaccurate, errors.relative_variance, 0),
        (errors.is_inaccurate, errors.relative_variance, 0),
        (errors.valid, errors.variance, 2),
        (errors.valid, errors.relative, 0),
        (errors.valid, errors.squared, 2),
        (errors.valid, errors.absolute_log, 3),
    ]
    histograms = []
    for (is_counted, key, error_index), binning in zip(definitions, binnings.unbind(1), strict=True):
        bins = ((key.float().view(torch.int32) - binning[:, :1]) >> binning[:, 1:]).clamp(
            0, HISTOGRAM_BIN_COUNT - 1
        )
        fractions = is_counted * errors[error_index] / totals[:, error_index, None]
        increments = [is_counted.long(), (fractions.nan_to_num() * FIXED_POINT_ONE).round().long()]
        zeros = bins.new_zeros((bins.shape[0], HISTOGRAM_BIN_COUNT))
        histograms.append(torch.stack([zeros.scatter_add(1, bins, values) for values in increments], 2))
    return torch.stack(histograms, 1)
