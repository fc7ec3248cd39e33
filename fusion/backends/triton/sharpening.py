# mypy: allow-untyped-defs, disable-error-code="assignment"
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .pixels import clamp_min, load, locate_block, store
from .stencil import load_at, load_cell, load_extrapolated, resample, run_pass, store_cell

INVERSE_DEPTH, NEAREST, FARTHEST, IDENTITY_LOGIT, NEAREST_LOGIT, EDGE_MAP_COUNT = (
    tl.constexpr(index) for index in range(6)
)


@triton.jit
def blur_colours(image, colours, colour_distance, geometry, BLOCK: tl.constexpr):
    location = locate_block(geometry, BLOCK)
    _, _, _, y, x, height, width = location
    for channel in tl.static_range(3):
        total = 0.0
        count = 0.0
        for dy in tl.static_range(-1, 2):
            for dx in tl.static_range(-1, 2):
                is_inside = (y + dy >= 0) & (y + dy < height) & (x + dx >= 0) & (x + dx < width)
                total += tl.where(is_inside, load_cell(image, 3, channel, location, dy, dx), 0.0)
                count += tl.where(is_inside, 1.0, 0.0)
        store_cell(colours, 3, channel, location, total / (count * colour_distance))


@triton.jit
def filter_log_depth(
    colours, values, results, dilation, IS_LAST: tl.constexpr, geometry, BLOCK: tl.constexpr
):
    location = locate_block(geometry, BLOCK)
    image, _, _, y, x, height, width = location
    total = tl.zeros((BLOCK,), tl.float32)
    weight_sum = tl.zeros((BLOCK,), tl.float32)
    for neighbour in range(9):
        dy = (neighbour // 3 - 1) * dilation
        dx = (neighbour % 3 - 1) * dilation
        distance = 1.0
        for channel in tl.static_range(3):
            difference = load_cell(colours, 3, channel, location, dy, dx) - load_cell(
                colours, 3, channel, location
            )
            distance += difference * difference
        weight = 1 / (distance * distance)
        total += weight * load_extrapolated(values, image, y + dy, x + dx, height, width)
        weight_sum += weight
    store_cell(results, 1, 0, location, tl.exp(total / weight_sum) if IS_LAST else total / weight_sum)


def joint_bilateral_filter(image: Tensor, depth: Tensor, output: Tensor, settings: Sequence[float]) -> None:
    colour_distance, _, *dilations = settings
    image = resample(image, None, depth.shape[1:], is_target=False)
    colours = torch.empty_like(image)
    run_pass(blur_colours, depth, image, colours, colour_distance)
    values = depth.log()
    for index, dilation in enumerate(dilations):
        is_last = index + 1 == len(dilations)
        results = output if is_last else torch.empty_like(values)
        run_pass(filter_log_depth, depth, colours, values, results, int(dilation), is_last)
        values = results


@triton.jit
def find_row_extremes(inverse, extremes, radius, geometry, BLOCK: tl.constexpr):
    location = locate_block(geometry, BLOCK)
    image, _, _, y, x, padded_height, width = location
    height = padded_height - 2 * radius
    high = load_extrapolated(inverse, image, y - radius, x - radius, height, width)
    low = high
    step = 0
    while step < 2 * radius:
        step += 1
        value = load_extrapolated(inverse, image, y - radius, x - radius + step, height, width)
        high = tl.maximum(high, value)
        low = tl.minimum(low, value)
    store_cell(extremes, 2, 0, location, high)
    store_cell(extremes, 2, 1, location, low)


@triton.jit
def compute_edge_logits(
    inverse, extremes, max_depths, maps, radius, steepness, threshold, geometry, BLOCK: tl.constexpr
):
    location = locate_block(geometry, BLOCK)
    image, _, _, y, x, height, width = location
    nearest = load_at(extremes, 2, 0, image, y, x, height + 2 * radius, width)
    farthest = load_at(extremes, 2, 1, image, y, x, height + 2 * radius, width)
    step = 0
    while step < 2 * radius:
        step += 1
        nearest = tl.maximum(nearest, load_at(extremes, 2, 0, image, y + step, x, height + 2 * radius, width))
        farthest = tl.minimum(
            farthest, load_at(extremes, 2, 1, image, y + step, x, height + 2 * radius, width)
        )
    floor = 0.5 / tl.load(max_depths + image)
    farthest = tl.where(farthest > floor, farthest, floor)
    value = load_cell(inverse, 1, 0, location)
    flatness = 1 - tl.log(nearest / farthest) / threshold
    offset = (value - 0.5 * (nearest + farthest)) / (2 * (nearest - farthest) + 1e-6 * nearest)
    store_cell(maps, EDGE_MAP_COUNT, INVERSE_DEPTH, location, value)
    store_cell(maps, EDGE_MAP_COUNT, NEAREST, location, nearest)
    store_cell(maps, EDGE_MAP_COUNT, FARTHEST, location, farthest)
    store_cell(maps, EDGE_MAP_COUNT, IDENTITY_LOGIT, location, steepness * clamp_min(flatness, -1.0))
    store_cell(maps, EDGE_MAP_COUNT, NEAREST_LOGIT, location, steepness * offset)


def edge_candidates(max_depths: Tensor, depth: Tensor, maps: Tensor, settings: Sequence[float]) -> None:
    radius = int(settings[0])
    image_count, height, width = depth.shape
    inverse = depth.reciprocal()
    extremes = depth.new_empty((image_count, 2, height + 2 * radius, width))
    run_pass(find_row_extremes, extremes, inverse, extremes, radius)
    run_pass(compute_edge_logits, depth, inverse, extremes, max_depths, maps, radius, *settings[1:])


@triton.jit
def blend_edges(maps, out_depth, geometry, MEMBER_COUNT: tl.constexpr, BLOCK: tl.constexpr):
    location = locate_block(geometry, BLOCK)
    exponential = tl.exp(load(maps, location, NEAREST_LOGIT))
    identity_weight = tl.exp(load(maps, location, IDENTITY_LOGIT)) * exponential
    nearest_weight = exponential * exponential
    total = identity_weight * load(maps, location, INVERSE_DEPTH) + nearest_weight * load(
        maps, location, NEAREST
    )
    store(
        out_depth, location, (identity_weight + nearest_weight + 1) / (total + load(maps, location, FARTHEST))
    )
