# mypy: allow-untyped-defs
import triton
import triton.language as tl

from .pixels import (
    clamp_min,
    create_zero_blocks,
    get_image_pointer,
    load,
    load_scalar_or_one,
    load_weighted_target,
    locate_block,
    locate_row,
    reduce_rows,
    store_gradient,
    store_image_value,
    store_sums,
    to_divisor,
)


@triton.jit
def compute_log_error(depth, target, floor):
    depth = clamp_min(depth, floor)
    return tl.where(depth == target, 0.0, tl.log(depth / target))  # the division is approximate


@triton.jit
def compute_silog(error_sum, squared_error_sum, count, lam):
    mean = error_sum / count
    return tl.sqrt(clamp_min(squared_error_sum / count - lam * mean * mean, 0.0))


@triton.jit
def silog(
    targets, mask, depths, normaliser, partials, geometry, eps, alpha, lam,
    MEMBER_COUNT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    location = locate_block(geometry, BLOCK)
    depth = load(depths, location)
    target, valid, weight = load_weighted_target(targets, mask, location)
    error = compute_log_error(depth, target, eps).to(tl.float64)
    weight = weight.to(tl.float64)
    store_sums(partials, location, geometry, valid, (weight, weight * error, weight * error * error))


@triton.jit
def finalize_image_loss(weight, error_sum, squared_error_sum, alpha, lam, out_statistics, pair):
    """Return the loss of this program's image, and store it in `pair` with its weight."""
    divisor = to_divisor(weight)
    spread = compute_silog(error_sum, squared_error_sum, divisor, lam)
    if out_statistics is not None:
        statistics = get_image_pointer(out_statistics, tl.program_id(0).to(tl.int64))
        tl.store(statistics, (lam * error_sum / divisor).to(tl.float32))
        tl.store(statistics + 1, tl.where(spread == 0, 0.0, alpha / (divisor * spread)).to(tl.float32))
        tl.store(statistics + 2, divisor.to(tl.float32))
    tl.store(pair, alpha * spread)
    tl.store(pair + 1, (weight > 0).to(tl.float64))
    return alpha * spread


@triton.jit
def finalize_silog(partials, chunk_count, pairs, out_per_image, out_statistics, eps, alpha, lam):
    image = tl.program_id(0).to(tl.int64)
    weight, error_sum, squared_error_sum = reduce_rows(partials, chunk_count, 3, 256)
    loss = finalize_image_loss(
        weight, error_sum, squared_error_sum, alpha, lam, out_statistics, pairs + 2 * image
    )
    store_image_value(out_per_image, image, loss)


@triton.jit
def silog_backward(
    targets, mask, depths, statistics, upstream, divisor, out_depth, geometry, eps, alpha, lam,
    MEMBER_COUNT: tl.constexpr, BLOCK: tl.constexpr, ROW_COUNT: tl.constexpr,
):  # fmt: skip
    image = locate_row(geometry, 0, BLOCK)[0]
    centre = tl.load(get_image_pointer(statistics, image))
    slope = tl.load(get_image_pointer(statistics, image) + 1)
    slope = slope * load_scalar_or_one(upstream, image) / load_scalar_or_one(divisor, 0)
    row_sums = create_zero_blocks(2, BLOCK)
    for row in range(ROW_COUNT):
        location = locate_row(geometry, row, BLOCK)
        depth = load(depths, location)
        target, valid, weight = load_weighted_target(targets, mask, location)
        gradient = slope * weight * (compute_log_error(depth, target, eps) - centre) / depth
        gradient = tl.where(valid, tl.where(depth < eps, 0.0, gradient), 0.0)
        row_sums = store_gradient(out_depth, location, (gradient,), row_sums)
