# mypy: allow-untyped-defs, disable-error-code="assignment"
import triton
import triton.language as tl

from .blend import backpropagate_scores, compute_scores, load_members, softmax, store_gradients, sum_weighted
from .oracle import find_closest_member
from .pixels import (
    create_zero_blocks,
    load,
    load_scalar_or_one,
    load_weighted_target,
    locate_row,
    store,
    store_totals,
    to_divisor,
)


@triton.jit
def meta_loss(
    targets, mask, logits, depths, variances, upstream_map, upstream, divisor, speculated_upstream, normaliser,
    out_logits, out_depths, out_variances, out_loss,
    partials, geometry, inverse_tau, SCALED: tl.constexpr, LOG_SPACE: tl.constexpr, alpha, beta, gamma,
    MEMBER_COUNT: tl.constexpr, BLOCK: tl.constexpr, ROW_COUNT: tl.constexpr,
):  # fmt: skip
    factor = load_scalar_or_one(upstream, 0)
    if speculated_upstream is not None:  # noqa: SIM102 (the outer condition is evaluated at compile time)
        if factor == tl.load(speculated_upstream[0]):
            return
    batch_scale = factor / to_divisor(load_scalar_or_one(divisor, 0))

    losses, weight_sum = create_zero_blocks(2, BLOCK)
    row_sums = create_zero_blocks(6 * MEMBER_COUNT, BLOCK)
    for row in range(ROW_COUNT):
        location = locate_row(geometry, row, BLOCK)
        z, d, v = load_members(logits, depths, variances, location, MEMBER_COUNT, LOG_SPACE)
        target, valid, pixel_weight = load_weighted_target(targets, mask, location)
        scores = compute_scores(z, v, inverse_tau, SCALED)
        weights, shifts, exp_sum = softmax(scores)
        depth = sum_weighted(weights, d)
        mean_shift = sum_weighted(weights, shifts)
        oracle, oracle_shift = find_closest_member(d, tl.log(target) if LOG_SPACE != 0 else target, shifts)
        metres = tl.exp(depth) if LOG_SPACE != 0 else depth
        error = metres - target
        log_exp_sum = tl.log(exp_sum)
        loss = (
            alpha * error * error + beta * (log_exp_sum - oracle_shift) + gamma * (log_exp_sum - mean_shift)
        )
        loss = tl.where(valid, pixel_weight * loss, 0.0)
        store(out_loss, location, loss)
        losses += loss
        weight_sum += pixel_weight

        scale = batch_scale * pixel_weight
        if upstream_map is not None:
            scale *= load(upstream_map, location)
        grad_depth = 2 * alpha * scale * (error * metres if LOG_SPACE != 0 else error)
        grad_scores = ()
        for k in tl.static_range(MEMBER_COUNT):
            grad_score = weights[k] * (grad_depth * (d[k] - depth) - gamma * scale * (shifts[k] - mean_shift))
            grad_scores += (grad_score + beta * scale * (weights[k] - tl.where(oracle == k, 1.0, 0.0)),)
        grad_logits, grad_variances = backpropagate_scores(
            grad_scores, weights, scores, v, inverse_tau, SCALED, LOG_SPACE
        )
        row_sums = store_gradients(
            out_logits,
            out_depths,
            out_variances,
            location,
            [tl.where(valid, gradient, 0.0) for gradient in grad_logits],
            [tl.where(valid, weight * grad_depth, 0.0) for weight in weights],
            [tl.where(valid, gradient, 0.0) for gradient in grad_variances],
            row_sums,
        )
    store_totals(partials, tl.program_id(0), (losses, weight_sum))
