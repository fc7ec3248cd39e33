# mypy: allow-untyped-defs, disable-error-code="assignment"
import triton
import triton.language as tl

from ... import constants
from .metrics import DELTA, DEPTH_FLOOR, is_within_ratio, load_prediction
from .pixels import clamp_min, get_image_pointer, load_target, locate_block, reduce_rows, store_sums
from .silog import compute_log_error

VARIANCE_FLOOR = tl.constexpr(constants.METRIC_VARIANCE_FLOOR)
BIN_COUNT = tl.constexpr(constants.HISTOGRAM_BIN_COUNT)
FIXED_POINT_ONE = tl.constexpr(float(constants.FIXED_POINT_ONE))
MAX_LEVEL_COUNT = tl.constexpr(constants.MAX_LEVEL_COUNT)
TOTAL_COUNT = tl.constexpr(11 + 2 * constants.MAX_LEVEL_COUNT)


@triton.jit
def load_errors(targets, mask, depths, variances, location, LOG_SPACE: tl.constexpr):
    """Return the validity mask, the variance divided by depth², the variance, and the four errors."""
    depth, variance = load_prediction(depths, variances, location, LOG_SPACE)
    target, valid = load_target(targets, mask, location)
    depth = clamp_min(depth, DEPTH_FLOOR)
    variance = clamp_min(variance, VARIANCE_FLOOR)
    errors = (
        tl.abs(depth - target) / target,
        tl.where(is_within_ratio(depth, target, DELTA), 0.0, 1.0),
        (depth - target) * (depth - target),
        tl.abs(compute_log_error(depth, target, DEPTH_FLOOR)),
    )
    return valid, variance / (depth * depth), variance, errors


@triton.jit
def uncertainty_sums(
    targets, mask, depths, variances, partials, geometry, LOG_SPACE: tl.constexpr, level_count, z_scores,
    MEMBER_COUNT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    location = locate_block(geometry, BLOCK)
    valid, relative_variance, variance, errors = load_errors(
        targets, mask, depths, variances, location, LOG_SPACE
    )
    relative_sigma = tl.sqrt(relative_variance)
    log_relative_variance = tl.log(relative_variance)
    log_variance = tl.log(variance)
    terms = errors
    terms += (1.0, errors[2] / variance, relative_sigma, log_relative_variance, log_variance)
    terms += (log_relative_variance * log_relative_variance, log_variance * log_variance)
    miss_counts = ()
    miss_distances = ()
    for level in tl.static_range(MAX_LEVEL_COUNT):
        distance = 0.0
        if level < len(z_scores):
            distance = clamp_min(errors[3] - z_scores[level] * relative_sigma, 0.0)
        miss_counts += (tl.where(distance > 0, 1.0, 0.0),)
        miss_distances += (distance,)
    store_sums(partials, location, geometry, valid, terms + miss_counts + miss_distances)


@triton.jit
def finalize_uncertainty_sums(partials, chunk_count, pairs, out_totals, log_space, level_count, z_scores):
    totals = reduce_rows(partials, chunk_count, TOTAL_COUNT, 16)
    for j in tl.static_range(TOTAL_COUNT):
        tl.store(get_image_pointer(out_totals, tl.program_id(0).to(tl.int64)) + j, totals[j])


@triton.jit
def add_to_histogram(histograms, binnings, HISTOGRAM: tl.constexpr, key, error, total, valid):
    origin = tl.load(binnings + 2 * HISTOGRAM).to(tl.int32)
    shift = tl.load(binnings + 2 * HISTOGRAM + 1).to(tl.int32)
    bins = tl.minimum(tl.maximum((key.to(tl.int32, bitcast=True) - origin) >> shift, 0), BIN_COUNT - 1)
    fraction = error / tl.load(total).to(tl.float32)
    increment = (tl.where(fraction < 2, fraction, 0.0) * FIXED_POINT_ONE).to(tl.int64)
    counts = histograms + 2 * (HISTOGRAM * BIN_COUNT + bins)
    tl.atomic_add(counts, valid.to(tl.int64), mask=valid, sem="relaxed")
    tl.atomic_add(counts + 1, increment, mask=valid & (increment > 0), sem="relaxed")


@triton.jit
def uncertainty_histograms(
    targets, mask, depths, variances, image_binnings, image_totals, out_histograms,
    geometry, LOG_SPACE: tl.constexpr, HAS_LOG_ERRORS: tl.constexpr, MEMBER_COUNT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    location = locate_block(geometry, BLOCK)
    valid, relative_variance, variance, errors = load_errors(
        targets, mask, depths, variances, location, LOG_SPACE
    )
    relative, is_inaccurate, squared, absolute_log = errors
    histograms = get_image_pointer(out_histograms, location[0])
    binnings = get_image_pointer(image_binnings, location[0])
    totals = get_image_pointer(image_totals, location[0])
    add_to_histogram(
        histograms, binnings, 0, relative_variance, relative, totals, valid & (is_inaccurate == 0)
    )
    add_to_histogram(
        histograms, binnings, 1, relative_variance, relative, totals, valid & (is_inaccurate != 0)
    )
    add_to_histogram(histograms, binnings, 2, variance, squared, totals + 2, valid)
    add_to_histogram(histograms, binnings, 3, relative, relative, totals, valid)
    add_to_histogram(histograms, binnings, 4, squared, squared, totals + 2, valid)
    if HAS_LOG_ERRORS != 0:
        add_to_histogram(histograms, binnings, 5, absolute_log, absolute_log, totals + 3, valid)
