# mypy: allow-untyped-defs
from typing import get_args

import triton
import triton.language as tl

from ...constants import Likelihood
from .pixels import (
    clamp_min,
    create_zero_blocks,
    load,
    load_scalar_or_one,
    load_weighted_target,
    locate_row,
    sign,
    store,
    store_gradient,
    store_totals,
    to_divisor,
)

LOG_VARIANCE, LAPLACE, TORCH = (
    tl.constexpr(get_args(Likelihood).index(name)) for name in ("log_variance", "laplace", "torch")
)


@triton.jit
def nll(
    targets, mask, depths, spreads, upstream_map, unused_input, upstream, divisor, speculated_upstream, normaliser,
    out_depth, out_spread, out_loss, unused_output,
    partials, geometry, KIND: tl.constexpr, eps, floor, beta, base_weight, constant,
    MEMBER_COUNT: tl.constexpr, BLOCK: tl.constexpr, ROW_COUNT: tl.constexpr,
):  # fmt: skip
    factor = load_scalar_or_one(upstream, 0)
    if speculated_upstream is not None:  # noqa: SIM102 (the outer condition is evaluated at compile time)
        if factor == tl.load(speculated_upstream[0]):
            return
    batch_scale = factor / to_divisor(load_scalar_or_one(divisor, 0))

    losses, weight_sum = create_zero_blocks(2, BLOCK)
    depth_row_sums = create_zero_blocks(2, BLOCK)
    spread_row_sums = create_zero_blocks(2, BLOCK)
    for row in range(ROW_COUNT):
        location = locate_row(geometry, row, BLOCK)
        depth = load(depths, location)
        raw_spread = load(spreads, location)
        target, valid, pixel_weight = load_weighted_target(targets, mask, location)
        scale = batch_scale if upstream_map is None else batch_scale * load(upstream_map, location)
        error = depth - target
        clamped = clamp_min(raw_spread, floor)
        if KIND == TORCH:
            valid = location[2]
            pixel_weight = tl.where(valid, 1.0, 0.0)
            clamped = tl.where(raw_spread < 0, float("nan"), clamped)
        if KIND == LOG_VARIANCE:
            inverse = tl.exp(-clamped)
            log_spread = clamped
            grad_log_spread = tl.where(raw_spread < floor, tl.exp(raw_spread - floor), 1.0)
        else:
            inverse = 1.0 / clamped
            log_spread = tl.log(clamped)
            grad_log_spread = inverse
        if KIND == LAPLACE:
            error_term = tl.abs(error)
            slope = sign(error)
        else:
            error_term = error * error
            slope = 2 * error
        weight = base_weight * pixel_weight * tl.where(beta == 0, 1.0, tl.exp(beta * log_spread))

        loss = tl.where(valid, weight * (error_term * inverse + log_spread) + constant, 0.0)
        grad_spread = scale * weight * grad_log_spread * (1 - error_term * inverse)
        if KIND != TORCH:
            grad_spread = tl.where((raw_spread < floor) & (error_term <= eps), 0.0, grad_spread)
        grad_depth = tl.where(valid, scale * weight * inverse * slope, 0.0)
        depth_row_sums = store_gradient(out_depth, location, (grad_depth,), depth_row_sums)
        spread_row_sums = store_gradient(
            out_spread, location, (tl.where(valid, grad_spread, 0.0),), spread_row_sums
        )
        store(out_loss, location, loss)
        losses += loss
        weight_sum += pixel_weight
    store_totals(partials, tl.program_id(0), (losses, weight_sum))
