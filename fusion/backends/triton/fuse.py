# mypy: allow-untyped-defs, disable-error-code="assignment"
import triton
import triton.language as tl

from .blend import backpropagate_scores, compute_scores, load_members, softmax, store_gradients, sum_weighted
from .pixels import create_zero_blocks, load, locate_row, store


@triton.jit
def fuse(
    logits, depths, variances, out_weights, out_depth, out_noise, out_disagreement,
    geometry, inverse_tau, SCALED: tl.constexpr, LOG_SPACE: tl.constexpr,
    MEMBER_COUNT: tl.constexpr, BLOCK: tl.constexpr, ROW_COUNT: tl.constexpr,
):  # fmt: skip
    for row in range(ROW_COUNT):
        location = locate_row(geometry, row, BLOCK)
        z, d, v = load_members(logits, depths, variances, location, MEMBER_COUNT, LOG_SPACE)
        weights = softmax(compute_scores(z, v, inverse_tau, SCALED))[0]
        depth = sum_weighted(weights, d)
        noise = sum_weighted(weights, v)
        disagreement = sum_weighted(weights, [(member - depth) * (member - depth) for member in d])
        if LOG_SPACE != 0:
            depth = tl.exp(depth)
            noise *= depth * depth
            disagreement *= depth * depth
        for k in tl.static_range(MEMBER_COUNT):
            store(out_weights, location, weights[k], k)
        store(out_depth, location, depth)
        store(out_noise, location, noise + disagreement if out_disagreement is None else noise)
        store(out_disagreement, location, disagreement)


@triton.jit
def load_or_zero(view, location):
    values = 0.0
    if view is not None:
        values = load(view, location)
    return values


@triton.jit
def fuse_backward(
    logits, depths, variances, upstream_weights, upstream_depth, upstream_noise, upstream_disagreement,
    out_logits, out_depths, out_variances,
    geometry, inverse_tau, SCALED: tl.constexpr, LOG_SPACE: tl.constexpr,
    MEMBER_COUNT: tl.constexpr, BLOCK: tl.constexpr, ROW_COUNT: tl.constexpr,
):  # fmt: skip
    row_sums = create_zero_blocks(6 * MEMBER_COUNT, BLOCK)
    for row in range(ROW_COUNT):
        location = locate_row(geometry, row, BLOCK)
        z, d, v = load_members(logits, depths, variances, location, MEMBER_COUNT, LOG_SPACE)
        grad_depth = load_or_zero(upstream_depth, location)
        grad_noise = load_or_zero(upstream_noise, location)
        grad_disagreement = load_or_zero(upstream_disagreement, location)
        scores = compute_scores(z, v, inverse_tau, SCALED)
        weights = softmax(scores)[0]
        depth = sum_weighted(weights, d)
        if LOG_SPACE != 0:
            metres = tl.exp(depth)
            disagreement = sum_weighted(weights, [(member - depth) * (member - depth) for member in d])
            grad_noise *= metres * metres
            grad_disagreement *= metres * metres
            grad_depth = grad_depth * metres + 2 * (
                grad_noise * sum_weighted(weights, v) + grad_disagreement * disagreement
            )
        grad_weights = ()
        for k in tl.static_range(MEMBER_COUNT):
            grad_weight = (grad_depth + grad_disagreement * (d[k] - depth)) * (d[k] - depth)
            if upstream_weights is not None:
                grad_weight += load(upstream_weights, location, k)
            if upstream_noise is not None:
                grad_weight += grad_noise * v[k]
            grad_weights += (grad_weight,)

        mean_grad_weight = sum_weighted(weights, grad_weights)
        grad_scores = ()
        for k in tl.static_range(MEMBER_COUNT):
            grad_scores += (weights[k] * (grad_weights[k] - mean_grad_weight),)
        grad_logits, through_scores = backpropagate_scores(
            grad_scores, weights, scores, v, inverse_tau, SCALED, LOG_SPACE
        )
        grad_depths = ()
        grad_variances = ()
        for k in tl.static_range(MEMBER_COUNT):
            grad_depths += (weights[k] * (grad_depth + 2 * grad_disagreement * (d[k] - depth)),)
            through_noise = grad_noise * weights[k]
            if LOG_SPACE != 0:
                through_noise *= v[k]
            grad_variances += (through_scores[k] + through_noise,)
        row_sums = store_gradients(
            out_logits,
            out_depths,
            out_variances,
            location,
            grad_logits,
            grad_depths,
            grad_variances,
            row_sums,
        )
