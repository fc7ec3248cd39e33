# mypy: allow-untyped-defs, disable-error-code="assignment"
"""Primitives of the passes that read a pixel's neighbours, as in csrc/ops/stencil.h.

A pass reads and writes dense float32 [B, planes, H, W] tensors. Its `location` comes from `locate_block`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..views import as_view
from .pixels import load, load_weighted_target, locate_block

_BLOCK = 512


def run_pass(kernel: Any, like: Tensor, *arguments: Any) -> None:
    """Run `kernel` on each pixel of `like`. It takes `arguments`, then the geometry and the block size."""
    height, width = like.shape[-2:]
    kernel[(like.shape[0] * count_blocks(like),)](*arguments, (height, width), _BLOCK)


def count_blocks(like: Tensor) -> int:
    return triton.cdiv(like.shape[-2] * like.shape[-1], _BLOCK)


@triton.jit
def clamp(value, low, high):
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def load_at(planes, PLANE_COUNT: tl.constexpr, plane, image, y, x, height, width):
    """Read a plane, which repeats its border pixels."""
    first = planes + (image * PLANE_COUNT + plane) * height * width
    return tl.load(first + clamp(y, 0, height - 1) * width + clamp(x, 0, width - 1))


@triton.jit
def load_cell(planes, PLANE_COUNT: tl.constexpr, plane, location, dy=0, dx=0):
    image, _, _, y, x, height, width = location
    return load_at(planes, PLANE_COUNT, plane, image, y + dy, x + dx, height, width)


@triton.jit
def store_cell(planes, PLANE_COUNT: tl.constexpr, plane, location, value):
    image, index, in_bounds, _, _, height, width = location
    tl.store(planes + (image * PLANE_COUNT + plane) * height * width + index, value, mask=in_bounds)


@triton.jit
def load_extrapolated_row(plane, image, y, x, height, width):
    reflected = 2 * clamp(x, 0, width - 1) - x
    return 2 * load_at(plane, 1, 0, image, y, x, height, width) - load_at(
        plane, 1, 0, image, y, reflected, height, width
    )


@triton.jit
def load_extrapolated(plane, image, y, x, height, width):
    """Read a plane, which continues by odd reflection."""
    reflected = 2 * clamp(y, 0, height - 1) - y
    border = load_extrapolated_row(plane, image, y, x, height, width)
    return 2 * border - load_extrapolated_row(plane, image, reflected, x, height, width)


@triton.jit
def resample_axis(
    source, mask, planes, source_width, input_size, tap_count,
    IS_VERTICAL: tl.constexpr, IS_TARGET: tl.constexpr, geometry, BLOCK: tl.constexpr,
):  # fmt: skip
    """Resize three planes along one axis, with `AntialiasedAxis` of csrc/resize.h."""
    location = locate_block(geometry, BLOCK)
    image, _, _, y, x, height, width = location
    i = y if IS_VERTICAL else x
    output_size = height if IS_VERTICAL else width
    radius = 2 * tl.maximum(input_size, output_size)
    begin = tl.maximum((2 * i + 1) * input_size - radius + output_size, 0) // (2 * output_size)
    first = tl.zeros((BLOCK,), tl.float32)
    second = tl.zeros((BLOCK,), tl.float32)
    third = tl.zeros((BLOCK,), tl.float32)
    weight_sum = tl.zeros((BLOCK,), tl.float32)
    tap = 0
    while tap < tap_count:
        j = tl.minimum(begin + tap, input_size - 1)
        weight = (radius - tl.abs((2 * j + 1) * output_size - (2 * i + 1) * input_size)).to(tl.float32)
        is_read = (weight > 0) & (begin + tap < input_size)
        index = j * source_width + x if IS_VERTICAL else y * source_width + j
        source_location = (image, index.to(tl.int64), is_read)
        if IS_TARGET:
            target, valid, pixel_weight = load_weighted_target(source, mask, source_location)
            values = (
                tl.where(valid, pixel_weight * tl.log(target), 0.0),
                pixel_weight,
                tl.where(valid, 1.0, 0.0),
            )
        else:
            values = (
                load(source, source_location, 0),
                load(source, source_location, 1),
                load(source, source_location, 2),
            )
        weight = tl.where(is_read, weight, 0.0)
        first += weight * values[0]
        second += weight * values[1]
        third += weight * values[2]
        weight_sum += weight
        tap += 1
    store_cell(planes, 3, 0, location, first / weight_sum)
    store_cell(planes, 3, 1, location, second / weight_sum)
    store_cell(planes, 3, 2, location, third / weight_sum)


def resample(source: Tensor, mask: Tensor | None, size: tuple[int, ...], is_target: bool) -> Tensor:
    """Return [B, 3, *size]: an image's channels, or a target's Σ w ln target, Σ w and unweighted coverage."""
    for is_vertical in (True, False):
        height, width = source.shape[-2:]
        input_size, output_size = (height, size[0]) if is_vertical else (width, size[1])
        shape = (source.shape[0], 3, size[0], width if is_vertical else size[1])
        planes = source.new_empty(shape, dtype=torch.float32)
        tap_count = 2 * max(input_size, output_size) // output_size + 1
        views = (as_view(source), None if mask is None else as_view(mask))
        run_pass(
            resample_axis,
            planes,
            *views,
            planes,
            width,
            input_size,
            tap_count,
            is_vertical,
            is_target and is_vertical,
        )
        source = planes
        mask = None
    return source
