# mypy: allow-untyped-defs
import math

import triton
import triton.language as tl

from ... import constants
from .blend import compute_precision, compute_scores, load_members, softmax, sum_blocks, sum_weighted
from .oracle import find_closest_member
from .pixels import get_image_pointer, load, load_target, locate_block, reduce_rows, store_sums
from .silog import compute_log_error, compute_silog

DELTA = tl.constexpr(constants.DELTA)
DEPTH_FLOOR = tl.constexpr(constants.METRIC_DEPTH_FLOOR)
RULE_COUNT = tl.constexpr(len(constants.RULE_NAMES))
TOTAL_COUNT = tl.constexpr(11)
LN10 = tl.constexpr(math.log(10))


@triton.jit
def is_within_ratio(depth, target, factor):
    return (depth < target * factor) & (target < depth * factor)


@triton.jit
def load_prediction(depths, variances, location, LOG_SPACE: tl.constexpr):
    depth = load(depths, location)
    variance = load(variances, location)
    if LOG_SPACE != 0:
        variance = tl.exp(variance + 2 * depth)
        depth = tl.exp(depth)
    return depth, variance


@triton.jit
def compute_metric_terms(depth, target):
    error = tl.abs(depth - target)
    log_ratio = compute_log_error(depth, target, DEPTH_FLOOR)
    relative = error / target
    log_ratio_float64 = log_ratio.to(tl.float64)
    terms = (
        1.0,
        log_ratio_float64,
        log_ratio_float64 * log_ratio_float64,
        error * error,
        error,
        relative,
        relative * error,
        tl.abs(log_ratio),
    )
    for power in tl.static_range(1, 4):
        terms += (tl.where(is_within_ratio(depth, target, DELTA**power), 1.0, 0.0),)
    return terms


@triton.jit
def finalize_metrics(partials, chunk_count, pairs, out_metrics, setting0=0.0, setting1=0.0, setting2=0.0):
    sums = reduce_rows(partials, chunk_count, TOTAL_COUNT, 64)
    (
        count,
        log_sum,
        squared_log_sum,
        squared,
        absolute,
        relative,
        squared_relative,
        absolute_log,
        delta1_count,
        delta2_count,
        delta3_count,
    ) = sums
    metrics = (
        compute_silog(log_sum, squared_log_sum, count, 1.0),
        tl.sqrt(squared / count),
        absolute / count,
        relative / count,
        squared_relative / count,
        tl.sqrt(squared_log_sum / count),
        absolute_log / count / LN10,
        delta1_count / count,
        delta2_count / count,
        delta3_count / count,
    )
    row = out_metrics[0] + tl.program_id(0).to(tl.int64) * len(metrics)
    for j in tl.static_range(len(metrics)):
        tl.store(row + j, metrics[j].to(tl.float32))


@triton.jit
def depth_metrics(
    targets,
    mask,
    depths,
    partials,
    geometry,
    LOG_SPACE: tl.constexpr,
    MEMBER_COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    location = locate_block(geometry, BLOCK)
    depth = load(depths, location)
    if LOG_SPACE != 0:
        depth = tl.exp(depth)
    target, valid = load_target(targets, mask, location)
    store_sums(partials, location, geometry, valid, compute_metric_terms(depth, target))


@triton.jit
def compare_rules(
    targets, mask, logits, depths, variances, categories,
    partials, geometry, inverse_tau, SCALED: tl.constexpr, LOG_SPACE: tl.constexpr,
    MEMBER_COUNT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    location = locate_block(geometry, BLOCK)
    z, d, v = load_members(logits, depths, variances, location, MEMBER_COUNT, LOG_SPACE)
    target, valid = load_target(targets, mask, location)
    category = tl.load(get_image_pointer(categories, location[0]))
    expert = tl.full((BLOCK,), float("nan"), tl.float32)
    for k in tl.static_range(MEMBER_COUNT):
        expert = tl.where(category == k, d[k], expert)
    precisions = [compute_precision(variance) for variance in v]
    predictions = (
        sum_weighted(softmax(compute_scores(z, v, inverse_tau, SCALED))[0], d),
        d[0],
        sum_blocks(d) / MEMBER_COUNT,
        sum_weighted(softmax(precisions)[0], d),
        sum_weighted(precisions, d) / sum_blocks(precisions),
        expert,
        find_closest_member(d, target, d)[1],
    )
    for rule in tl.static_range(RULE_COUNT):
        store_sums(
            partials,
            location,
            geometry,
            valid,
            compute_metric_terms(predictions[rule], target),
            rule,
            RULE_COUNT,
        )
