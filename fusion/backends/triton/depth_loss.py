# mypy: allow-untyped-defs
import triton
import triton.language as tl

from .pixels import (
    create_zero_blocks,
    get_image_pointer,
    load,
    load_scalar_or_one,
    load_weighted_target,
    locate_row,
    reduce_rows,
    store_gradient,
    store_image_value,
    store_totals,
    to_divisor,
)
from .silog import finalize_image_loss


@triton.jit
def load_factors(targets, mask, log_depths, log_variances, location, beta):
    log_depth = load(log_depths, location)
    log_variance = load(log_variances, location)
    target, valid, weight = load_weighted_target(targets, mask, location)
    beta_weight = tl.exp(beta * log_variance)
    precision = tl.exp((beta - 1) * log_variance)
    return valid, weight, log_depth - tl.log(target), log_variance, beta_weight, precision


@triton.jit
def depth_loss(
    targets, mask, log_depths, log_variances, normaliser, partials, geometry, beta, nll_weight, sirmse_weight,
    MEMBER_COUNT: tl.constexpr, BLOCK: tl.constexpr, ROW_COUNT: tl.constexpr,
):  # fmt: skip
    nll = tl.zeros((BLOCK,), tl.float32)
    weight_sum = tl.zeros((BLOCK,), tl.float64)
    error_sum = tl.zeros((BLOCK,), tl.float64)
    squared_error_sum = tl.zeros((BLOCK,), tl.float64)
    for row in range(ROW_COUNT):
        location = locate_row(geometry, row, BLOCK)
        valid, weight, error, log_variance, beta_weight, precision = load_factors(
            targets, mask, log_depths, log_variances, location, beta
        )
        nll += tl.where(valid, weight * (error * error * precision + log_variance * beta_weight), 0.0)
        error_float64 = tl.where(valid, error, 0.0).to(tl.float64)
        weight_float64 = weight.to(tl.float64)
        weight_sum += weight_float64
        error_sum += weight_float64 * error_float64
        squared_error_sum += weight_float64 * error_float64 * error_float64
    store_totals(partials, tl.program_id(0), (weight_sum, nll, error_sum, squared_error_sum))


@triton.jit
def finalize_depth_loss(
    partials, chunk_count, pairs, out_statistics, out_per_image, out_per_image_sirmse, beta, nll_weight, sirmse_weight
):  # fmt: skip
    image = tl.program_id(0).to(tl.int64)
    weight, nll, error_sum, squared_error_sum = reduce_rows(partials, chunk_count, 4, 256)
    terms = pairs + 4 * image
    tl.store(terms, 0.5 * nll_weight * nll)
    tl.store(terms + 1, weight)
    sirmse = finalize_image_loss(
        weight, error_sum, squared_error_sum, sirmse_weight, 1.0, out_statistics, terms + 2
    )
    mean_nll = 0.5 * nll_weight * nll / to_divisor(weight)
    store_image_value(out_per_image, image, mean_nll + sirmse if out_per_image_sirmse is None else mean_nll)
    store_image_value(out_per_image_sirmse, image, sirmse)


@triton.jit
def depth_loss_backward(
    targets, mask, log_depths, log_variances, statistics, upstream_nll, upstream_sirmse, divisors,
    out_depth, out_variance, geometry, beta, nll_weight, sirmse_weight,
    MEMBER_COUNT: tl.constexpr, BLOCK: tl.constexpr, ROW_COUNT: tl.constexpr,
):  # fmt: skip
    image = locate_row(geometry, 0, BLOCK)[0]
    image_statistics = get_image_pointer(statistics, image)
    pixel_divisor = tl.load(image_statistics + 2) if divisors is None else load_scalar_or_one(divisors, 0)
    grad_nll = nll_weight * load_scalar_or_one(upstream_nll, image) / pixel_divisor
    centre = tl.load(image_statistics)
    slope = (
        tl.load(image_statistics + 1)
        * load_scalar_or_one(upstream_sirmse, image)
        / load_scalar_or_one(divisors, 1)
    )
    depth_row_sums = create_zero_blocks(2, BLOCK)
    variance_row_sums = create_zero_blocks(2, BLOCK)
    for row in range(ROW_COUNT):
        location = locate_row(geometry, row, BLOCK)
        valid, weight, error, _, beta_weight, precision = load_factors(
            targets, mask, log_depths, log_variances, location, beta
        )
        scaled_error = error * precision
        grad_depth = tl.where(valid, weight * (grad_nll * scaled_error + slope * (error - centre)), 0.0)
        grad_variance = tl.where(valid, 0.5 * grad_nll * weight * (beta_weight - error * scaled_error), 0.0)
        depth_row_sums = store_gradient(out_depth, location, (grad_depth,), depth_row_sums)
        variance_row_sums = store_gradient(out_variance, location, (grad_variance,), variance_row_sums)
