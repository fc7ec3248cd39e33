# mypy: allow-untyped-defs, disable-error-code="assignment, annotation-unchecked"
"""The softmax over members, and the backward pass from scores to their inputs."""

import triton
import triton.language as tl

from ... import constants
from .pixels import clamp_min, load_stack, store_gradient

VARIANCE_FLOOR = tl.constexpr(constants.VARIANCE_FLOOR)


@triton.jit
def load_members(logits, depths, variances, location, MEMBER_COUNT: tl.constexpr, LOG_SPACE: tl.constexpr):
    """Return the three stacks. In log space, the variances are exponentiated, and the depths are not."""
    variance_blocks = load_stack(variances, location, MEMBER_COUNT)
    if LOG_SPACE != 0:
        variance_blocks = [tl.exp(block) for block in variance_blocks]
    return (
        load_stack(logits, location, MEMBER_COUNT),
        load_stack(depths, location, MEMBER_COUNT),
        variance_blocks,
    )


@triton.jit
def compute_precision(variance):
    return 1.0 / clamp_min(variance, VARIANCE_FLOOR)


@triton.jit
def compute_scores(logits, variances, inverse_tau, SCALED: tl.constexpr):
    scores = ()
    for k in tl.static_range(len(logits)):
        if SCALED != 0:
            scores += (logits[k] * inverse_tau * compute_precision(variances[k]),)
        else:
            scores += (logits[k] * inverse_tau - tl.log(clamp_min(variances[k], VARIANCE_FLOOR)),)
    return scores


@triton.jit
def sum_blocks(blocks):
    result = blocks[0]
    for k in tl.static_range(1, len(blocks)):
        result += blocks[k]
    return result


@triton.jit
def sum_weighted(weights, blocks):
    result = weights[0] * blocks[0]
    for k in tl.static_range(1, len(blocks)):
        result += weights[k] * blocks[k]
    return result


@triton.jit
def softmax(scores):
    """Return the weights, the scores minus their maximum, and the sum of the exponentials."""
    max_score = scores[0]
    for k in tl.static_range(1, len(scores)):
        max_score = tl.maximum(max_score, scores[k])
    shifts = [score - max_score for score in scores]
    exponentials = [tl.exp(shift) for shift in shifts]
    normaliser = sum_blocks(exponentials)
    inverse = 1.0 / normaliser
    return [exponential * inverse for exponential in exponentials], shifts, normaliser


@triton.jit
def backpropagate_scores(
    grad_scores, weights, scores, variances, inverse_tau, SCALED: tl.constexpr, LOG_SPACE: tl.constexpr
):
    """Return the gradients of the logits and of the variance inputs, from those of the scores."""
    residual = sum_blocks(grad_scores)  # see `centre_gradients` in csrc/ops/blend.h
    grad_logits = ()
    grad_variances = ()
    for k in tl.static_range(len(scores)):
        grad_logit = grad_scores[k] * inverse_tau
        grad_variance = weights[k] * residual - grad_scores[k]
        if SCALED != 0:
            grad_logit *= compute_precision(variances[k])
            grad_variance *= scores[k]
        if LOG_SPACE == 0:
            grad_variance *= compute_precision(variances[k])
        grad_logits += (grad_logit,)
        grad_variances += (tl.where(variances[k] < VARIANCE_FLOOR, 0.0, grad_variance),)
    return grad_logits, grad_variances


@triton.jit
def store_gradients(
    out_logits, out_depths, out_variances, location, grad_logits, grad_depths, grad_variances, row_sums
):
    """Call `store_gradient` for the three stacks, each with a third of `row_sums`."""
    BLOCKS_PER_STACK: tl.constexpr = 2 * len(grad_logits)
    return (
        store_gradient(out_logits, location, grad_logits, row_sums[:BLOCKS_PER_STACK])
        + store_gradient(out_depths, location, grad_depths, row_sums[BLOCKS_PER_STACK : 2 * BLOCKS_PER_STACK])
        + store_gradient(out_variances, location, grad_variances, row_sums[2 * BLOCKS_PER_STACK :])
    )
