"""The uncertainty metrics: likelihood, interval coverage and score, sparsification and PAvPU.

A back end returns sums and histograms. The few values that they leave are reduced here, for all back ends.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..backends import launch, select_backend
from ..backends.reference import uncertainty as reference
from ..checks import check_tensors, get_resize_size
from ..constants import (
    FIXED_POINT_ONE,
    HISTOGRAM_BIN_COUNT,
    LOG_ERROR_THRESHOLDS,
    MAX_LEVEL_COUNT,
    SPARSIFICATION_STEPS,
    BackendName,
)
from .pavpu import pavpu_counts

# The columns of the sums, which are `Total` in csrc/ops/uncertainty.h.
_RELATIVE, _INACCURATE, _SQUARED, _ABSOLUTE_LOG, _COUNT, _STANDARDISED_SQUARED, _RELATIVE_SIGMA = range(7)
_LOG_VARIANCES = slice(7, 9)  # of the variance divided by depth², and of the variance
_SQUARED_LOG_VARIANCES = slice(9, 11)
_MISS_COUNTS = 11
_MISS_DISTANCES = _MISS_COUNTS + MAX_LEVEL_COUNT
_TOTAL_COUNT = _MISS_DISTANCES + MAX_LEVEL_COUNT

# A key's bin is (its float32 bits − origin) >> shift. Errors have 32 bins per octave, up to 256 times their mean.
_ERROR_SHIFT = 18
_BINS_BELOW_MEAN_ERROR = 768
# The bins of a variance span at least 16 standard deviations of its logarithm. The minimum width keeps rounding
# errors from ranking a constant variance.
_BIN_WIDTH_PER_DEVIATION = 16 / math.log(2) * 2**23 / HISTOGRAM_BIN_COUNT
_MIN_VARIANCE_SHIFT = 11
_MAX_VARIANCE_SHIFT = 20
# Bin 0 of the log errors ends at the first of `LOG_ERROR_THRESHOLDS`.
_LOG_ERROR_ORIGIN = ((127 - 13) << 23) - (1 << _ERROR_SHIFT)


class UncertaintyResult(NamedTuple):
    """Each image's means over its valid pixels, which are NaN if it has none. L is the number of levels.

    Attributes:
        pixel_count: The number of valid pixels, [B].
        nll: The Gaussian negative log-likelihood in metres, including its constant, [B].
        coverage: The fraction of targets inside each interval, [B, L].
        interval_width: The intervals' width in log depth, [B, L].
        interval_score: The width plus 2 / (1 − level) times the target's distance from the interval, [B, L].
        curves: The sparsification curves [B, 3, 2, 51]. For each of `SPARSIFICATION_METRICS`, they are its value
            after 0%, 2%, ... 100% of the pixels are removed, in order of uncertainty and in order of true error.
        pavpu_counts: The results of `pavpu_counts`, [B, 4].
        log_error_cdf: The fraction of absolute log errors below each of `LOG_ERROR_THRESHOLDS`, [B, 513].
        log_error_excess: The mean amount by which they exceed each threshold, [B, 513]. These two score the
            intervals of constant width, as a baseline. They have 0 columns without `return_log_errors`.
    """

    pixel_count: Tensor
    nll: Tensor
    coverage: Tensor
    interval_width: Tensor
    interval_score: Tensor
    curves: Tensor
    pavpu_counts: Tensor
    log_error_cdf: Tensor
    log_error_excess: Tensor

    @property
    def ause(self) -> Tensor:
        """The area under the sparsification error, between the two curves, [B, 3]. Lower is better."""
        return torch.trapezoid(self.curves[..., 0, :] - self.curves[..., 1, :], dx=1 / SPARSIFICATION_STEPS)

    @property
    def aurg(self) -> Tensor:
        """The area under the gain over a random order, [B, 3]. Higher is better."""
        return torch.trapezoid(self.curves[..., 0, :1] - self.curves[..., 0, :], dx=1 / SPARSIFICATION_STEPS)


def uncertainty_metrics(
    depth: Tensor,
    variance: Tensor,
    target: Tensor,
    *,
    levels: Sequence[float] = (0.9,),
    z_scores: Sequence[float] | None = None,
    log_space: bool = False,
    return_log_errors: bool = False,
    mask: Tensor | None = None,
    backend: BackendName = "auto",
) -> UncertaintyResult:
    """Return each image's `UncertaintyResult`, with no gradient.

    With the relative sigma s = sqrt(variance) / depth, a pixel's interval is from depth exp(−z s) to depth exp(z s).
    The sparsification of `rmse` removes pixels in order of variance, and the others in order of s. Pixels are
    ordered by histograms of 1,024 bins, and those in one bin are tied.

    Args:
        depth, variance: The prediction in metres and m². Each may have any size, and is read through bilinear
            interpolation.
        target: The ground-truth depth.
        levels: The probabilities of 1 to 12 central intervals.
        z_scores: The half-width z of each interval, in sigmas. None takes a Gaussian's. NaN gives NaN results.
        log_space: Whether `depth` and `variance` hold the log depth and the log variance that `depth_loss` trains.
        return_log_errors: Whether to compute `log_error_cdf` and `log_error_excess`.
        mask: Excludes the pixels at which it is 0.
        backend: The implementation. "auto" selects the fastest that supports the inputs.
    """
    named_maps = {"depth": depth, "variance": variance, "target": target}
    depth, variance, target, mask = check_tensors({}, named_maps, mask, allow_resize=True)
    z_scores = resolve_z_scores(levels, z_scores)
    size = get_resize_size(target.shape, depth, variance)
    selected_backend = select_backend(backend, depth, variance, target, resized_to=size)
    maps = [depth.detach(), variance.detach()]
    if selected_backend == "reference":
        errors = reference.compute_errors(maps[0], maps[1], target, mask, log_space)
        totals = reference.sum_errors(errors, z_scores)
        histograms = reference.build_histograms(errors, _choose_binnings(totals), totals)
    else:
        totals = target.new_empty((target.shape[0], _TOTAL_COUNT), dtype=torch.float64)
        settings = [float(log_space), float(len(z_scores)), *z_scores]
        launch(selected_backend, "uncertainty_sums", target, mask, maps, [totals], settings)
        binnings = _choose_binnings(totals)
        histograms = binnings.new_zeros((*binnings.shape[:2], HISTOGRAM_BIN_COUNT, 2))
        settings = [float(log_space), float(return_log_errors)]
        inputs = [*maps, binnings.flatten(1), totals]
        outputs = [histograms.flatten(1)]
        launch(selected_backend, "uncertainty_histograms", target, mask, inputs, outputs, settings)

    dtype = torch.float64 if torch.float64 in (depth.dtype, variance.dtype, target.dtype) else torch.float32
    means = totals / totals[:, _COUNT, None]
    nll = 0.5 * (means[:, _STANDARDISED_SQUARED] + means[:, _LOG_VARIANCES][:, 1] + math.log(2 * math.pi))
    if return_log_errors:
        log_errors = _compute_log_error_distribution(histograms[:, 5].cumsum(1), totals)
    else:
        log_errors = totals.new_empty((2, totals.shape[0], 0))
    coverage, width, score = _compute_interval_metrics(means, levels, z_scores).to(dtype)
    cdf, excess = log_errors.to(dtype)
    return UncertaintyResult(
        totals[:, _COUNT].long(),
        nll.to(dtype),
        coverage,
        width,
        score,
        _compute_curves(histograms, totals).to(dtype),
        pavpu_counts(depth, variance, target, log_space=log_space, mask=mask, backend=backend),
        cdf,
        excess,
    )


def resolve_z_scores(levels: Sequence[float], z_scores: Sequence[float] | None) -> list[float]:
    """Check `levels` and `z_scores`, and return the latter or a Gaussian's."""
    if not 1 <= len(levels) <= MAX_LEVEL_COUNT or not all(0 < level < 1 for level in levels):
        raise ValueError(f"levels must be 1 to {MAX_LEVEL_COUNT} numbers between 0 and 1, not {levels}")
    if z_scores is None:
        return [_compute_gaussian_z_score(level) for level in levels]
    if len(z_scores) != len(levels) or any(z_score < 0 for z_score in z_scores):
        raise ValueError(
            f"z_scores must be {len(levels)} numbers of at least 0, one per level, not {z_scores}"
        )
    return [float(z_score) for z_score in z_scores]


def _compute_gaussian_z_score(level: float) -> float:
    """Invert the error function by bisection, since `torch.compile` cannot trace `statistics.NormalDist`."""
    z_score = 0.0
    for exponent in range(3, -40, -1):
        if math.erf((z_score + 2.0**exponent) / math.sqrt(2)) <= level:
            z_score += 2.0**exponent
    return z_score


def _choose_binnings(totals: Tensor) -> Tensor:
    """Return the origin and the shift of each image's six histograms, as int64 [B, 6, 2]."""
    means = totals / totals[:, _COUNT, None]
    mean_logs = means[:, _LOG_VARIANCES]
    bin_widths = _BIN_WIDTH_PER_DEVIATION * (means[:, _SQUARED_LOG_VARIANCES] - mean_logs.square()).sqrt()
    shifts = bin_widths.log2().ceil().nan_to_num().clamp(_MIN_VARIANCE_SHIFT, _MAX_VARIANCE_SHIFT).long()
    # A round number is at the centre of a bin.
    origins = _round_down_bits(mean_logs.exp(), shifts) - ((HISTOGRAM_BIN_COUNT + 1) << (shifts - 1))
    variance_binnings = torch.stack([origins.clamp_min(0), shifts], 2)
    error_origins = _round_down_bits(means[:, _RELATIVE : _SQUARED + 1 : 2], _ERROR_SHIFT)
    error_origins = (error_origins - (_BINS_BELOW_MEAN_ERROR << _ERROR_SHIFT)).clamp_min(0)
    error_origins = functional.pad(error_origins, (0, 1), value=_LOG_ERROR_ORIGIN)
    error_binnings = functional.pad(error_origins[:, :, None], (0, 1), value=_ERROR_SHIFT)
    return torch.cat([variance_binnings[:, :1], variance_binnings, error_binnings], 1)


def _round_down_bits(values: Tensor, shift: Tensor | int) -> Tensor:
    return values.float().view(torch.int32).long() >> shift << shift


def _compute_interval_metrics(means: Tensor, levels: Sequence[float], z_scores: Sequence[float]) -> Tensor:
    """Return the coverage, the width and the score, [3, B, L]."""
    # Copying a list to a GPU would synchronise with it.
    widths = torch.stack([2 * z_score * means[:, _RELATIVE_SIGMA] for z_score in z_scores], 1)
    distances = means[:, _MISS_DISTANCES:][:, : len(levels)]
    penalties = torch.stack([2 / (1 - level) * distances[:, index] for index, level in enumerate(levels)], 1)
    coverage = (1 - means[:, _MISS_COUNTS:][:, : len(levels)]).masked_fill(distances.isnan(), math.nan)
    return torch.stack([coverage, widths, widths + penalties])


def _compute_curves(histograms: Tensor, totals: Tensor) -> Tensor:
    """Return `UncertaintyResult.curves`."""
    count = totals[:, _COUNT, None].long()
    steps = torch.arange(SPARSIFICATION_STEPS, 0, -1, device=totals.device)
    retained = ((count * steps + SPARSIFICATION_STEPS // 2) // SPARSIFICATION_STEPS).clamp_min(1)

    # The rows are `rel` and then `rmse`, by uncertainty and by error, and then `delta1` by uncertainty.
    by_relative_sigma = histograms[:, 0] + histograms[:, 1]
    inaccurate = torch.stack([by_relative_sigma[..., 0], histograms[:, 1, :, 0]], 2)
    rows = [by_relative_sigma, histograms[:, 3], histograms[:, 2], histograms[:, 4], inaccurate]
    sums = _sum_first_pixels(torch.stack([row.mT for row in rows], 1), retained)
    units = totals[:, _RELATIVE : _SQUARED + 1 : 2, None, None] / FIXED_POINT_ONE
    inaccurate_by_error = (totals[:, _INACCURATE, None] - (count - retained)).clamp_min(0)
    inaccurate_sums = torch.stack([sums[:, 4], inaccurate_by_error], 1)
    curves = torch.cat([sums[:, :4].unflatten(1, (2, 2)) * units, inaccurate_sums[:, None]], 1)
    curves = curves / retained[:, None, None]
    has_order = (totals[:, _RELATIVE_SIGMA] / count[:, 0]).isfinite()
    curves = curves.where(has_order[:, None, None, None], math.nan)
    curves[:, 1].sqrt_()
    return functional.pad(curves, (0, 1))


def _sum_first_pixels(histograms: Tensor, pixel_counts: Tensor) -> Tensor:
    """Return the sums [B, R, S] over the first `pixel_counts` [B, S] of `histograms` [B, R, (count, sum), bins]."""
    cumulative = histograms.cumsum(3)
    searched = pixel_counts[:, None].repeat(1, histograms.shape[1], 1)
    last_bins = torch.searchsorted(cumulative[:, :, 0].contiguous(), searched).clamp_max(
        HISTOGRAM_BIN_COUNT - 1
    )
    indices = last_bins[:, :, None].expand(-1, -1, 2, -1)
    counts, sums = cumulative.gather(3, indices).double().unbind(2)
    last_counts, last_sums = histograms.gather(3, indices).unbind(2)
    # Only a part of the last bin is among them.
    return sums - (counts - searched) / last_counts * last_sums


def _compute_log_error_distribution(cumulative: Tensor, totals: Tensor) -> Tensor:
    """Return `log_error_cdf` and `log_error_excess` of `UncertaintyResult`, [2, B, 513]."""
    threshold_count = len(LOG_ERROR_THRESHOLDS)
    indices = torch.arange(1, threshold_count + 1, dtype=torch.int32, device=totals.device)
    thresholds = (_LOG_ERROR_ORIGIN + (indices << _ERROR_SHIFT)).view(torch.float32)
    count = totals[:, _COUNT, None]
    cdf = cumulative[:, :threshold_count, 0] / count
    sums_above = (cumulative[:, -1:, 1] - cumulative[:, :threshold_count, 1]) * totals[:, _ABSOLUTE_LOG, None]
    excess = (sums_above / (count * FIXED_POINT_ONE) - thresholds * (1 - cdf)).clamp_min(0)
    return torch.stack([cdf.masked_fill(excess.isnan(), math.nan), excess])
