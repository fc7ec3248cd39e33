# mypy: allow-untyped-defs, disable-error-code="assignment"
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import constants
from ..reference.pixels import divide_sum
from ..views import Tensors
from .pixels import locate_block, sign, store_totals, to_divisor
from .stencil import count_blocks, load_at, load_cell, resample, run_pass, store_cell

MIN_COVERAGE = tl.constexpr(constants.MIN_COVERAGE)
# The planes of a level.
ERROR, MASS, WEIGHT = (tl.constexpr(index) for index in range(3))


@triton.jit
def store_level(level, location, error, mass, weight):
    store_cell(level, 3, ERROR, location, tl.where(mass > 0, error, 0.0))
    store_cell(level, 3, MASS, location, mass)
    store_cell(level, 3, WEIGHT, location, tl.where(mass > 0, weight, 0.0))


@triton.jit
def compute_errors(log_depth, sums, level, geometry, BLOCK: tl.constexpr):
    location = locate_block(geometry, BLOCK)
    coverage = load_cell(sums, 3, 2, location)
    mass = tl.where(coverage > MIN_COVERAGE, load_cell(sums, 3, 1, location), 0.0)
    error = load_cell(log_depth, 1, 0, location) - load_cell(sums, 3, 0, location) / mass
    store_level(level, location, error, mass, mass / coverage)


@triton.jit
def pool_level(fine, fine_height, fine_width, level, geometry, BLOCK: tl.constexpr):
    location = locate_block(geometry, BLOCK)
    mass = 0.0
    error = 0.0
    weight = 0.0
    for child in tl.static_range(4):
        y = 2 * location[3] + child // 2
        x = 2 * location[4] + child % 2
        child_mass = load_at(fine, 3, MASS, location[0], y, x, fine_height, fine_width)
        mass += child_mass
        error += child_mass * load_at(fine, 3, ERROR, location[0], y, x, fine_height, fine_width)
        weight += child_mass * load_at(fine, 3, WEIGHT, location[0], y, x, fine_height, fine_width)
    store_level(level, location, error / mass, 0.25 * mass, weight / mass)


@triton.jit
def load_pair(level, location, dy, dx):
    """Return the weight of each cell's pair with a neighbour, and the difference of their errors."""
    weight = tl.minimum(load_cell(level, 3, WEIGHT, location), load_cell(level, 3, WEIGHT, location, dy, dx))
    return weight, load_cell(level, 3, ERROR, location) - load_cell(level, 3, ERROR, location, dy, dx)


@triton.jit
def sum_pairs(level, partials, geometry, BLOCK: tl.constexpr):
    location = locate_block(geometry, BLOCK)
    _, _, in_bounds, y, x, height, width = location
    vertical_weight, vertical = load_pair(level, location, 1, 0)
    horizontal_weight, horizontal = load_pair(level, location, 0, 1)
    vertical_weight = tl.where(in_bounds & (y + 1 < height), vertical_weight, 0.0)
    horizontal_weight = tl.where(in_bounds & (x + 1 < width), horizontal_weight, 0.0)
    terms = (
        vertical_weight * tl.abs(vertical),
        horizontal_weight * tl.abs(horizontal),
        vertical_weight,
        horizontal_weight,
    )
    store_totals(partials, tl.program_id(0), terms)


@triton.jit
def compute_slope(level, location, dy, dx):
    weight, difference = load_pair(level, location, dy, dx)
    return weight * sign(difference)


@triton.jit
def backpropagate_level(
    level, totals, factor, coarse_gradient, gradient, IS_FINEST: tl.constexpr, geometry, BLOCK: tl.constexpr
):
    location = locate_block(geometry, BLOCK)
    image, _, _, y, x, height, width = location
    mass = load_cell(level, 3, MASS, location)
    vertical = compute_slope(level, location, -1, 0) + compute_slope(level, location, 1, 0)
    horizontal = compute_slope(level, location, 0, -1) + compute_slope(level, location, 0, 1)
    total = factor * vertical / to_divisor(tl.load(totals + 4 * image + 2).to(tl.float32))
    total += factor * horizontal / to_divisor(tl.load(totals + 4 * image + 3).to(tl.float32))
    if coarse_gradient is not None:
        fraction = tl.where((y | 1) < height, 0.5, 1.0) * tl.where((x | 1) < width, 0.5, 1.0)
        total += (
            fraction
            * mass
            * load_at(coarse_gradient, 1, 0, image, y // 2, x // 2, (height + 1) // 2, (width + 1) // 2)
        )
    store_cell(gradient, 1, 0, location, total if IS_FINEST else tl.where(mass > 0, total / mass, 0.0))


def gradient_loss(
    target: Tensor, mask: Tensor | None, inputs: Tensors, outputs: Tensors, settings: Sequence[float]
) -> None:
    log_depth, normaliser = inputs
    assert log_depth is not None
    scale_count = int(settings[0])
    factor = settings[1] / scale_count
    sums = resample(target, mask, log_depth.shape[1:], is_target=True)
    levels = [torch.empty_like(sums)]
    run_pass(compute_errors, sums, log_depth, sums, levels[0])
    for _ in range(scale_count - 1):
        image_count, _, height, width = levels[-1].shape
        level = sums.new_empty((image_count, 3, (height + 1) // 2, (width + 1) // 2))
        run_pass(pool_level, level, levels[-1], height, width, level)
        levels.append(level)

    totals = torch.stack([_sum_level(level) for level in levels])
    losses = factor * divide_sum(totals[..., :2], totals[..., 2:]).sum((0, 2))
    divisor = (levels[-1][:, MASS.value].sum((1, 2)).sign() if normaliser is None else normaliser).sum()
    divisor = torch.where(divisor == 0, 1.0, divisor)
    for output, value in zip(outputs[1:], (losses, losses.sum() / divisor, divisor), strict=True):
        if output is not None:
            output.copy_(value)

    coarse_gradient = None
    for scale in reversed(range(0 if outputs[0] is None else scale_count)):
        level = levels[scale]
        gradient = outputs[0] if scale == 0 else level.new_empty(level[:, 0].shape)
        run_pass(
            backpropagate_level, level, level, totals[scale], factor, coarse_gradient, gradient, scale == 0
        )
        coarse_gradient = gradient


def _sum_level(level: Tensor) -> Tensor:
    """Return [B, 4]: the vertical and the horizontal pairs' weighted differences, and then their weights."""
    partials = level.new_empty((level.shape[0], count_blocks(level), 4), dtype=torch.float64)
    run_pass(sum_pairs, level, level, partials)
    return partials.sum(1)
