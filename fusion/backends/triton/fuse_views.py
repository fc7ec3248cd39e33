# mypy: allow-untyped-defs, disable-error-code="assignment"
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ... import constants
from .camera import INFINITY, create_projection, is_valid_depth, project_points
from .pixels import locate_block
from .stencil import clamp, load_cell, store_cell

MAX_SURFACE_RATIO = tl.constexpr(constants.MAX_SURFACE_RATIO)
MIN_DEPTH_SLOPE = tl.constexpr(constants.MIN_DEPTH_SLOPE)
MAX_RELATIVE_WEIGHT = tl.constexpr(constants.MAX_RELATIVE_WEIGHT)
_BLOCK = 256


@triton.jit
def sample_square(first, width, right, below):
    """Return the bilinear, nearest, minimum and maximum value of the 2×2 pixels from `first`."""
    top_left = tl.load(first)
    top_right = tl.load(first + 1)
    bottom_left = tl.load(first + width)
    bottom_right = tl.load(first + width + 1)
    top = (1 - right) * top_left + right * top_right
    bottom = (1 - right) * bottom_left + right * bottom_right
    nearest = tl.where(
        below < 0.5,
        tl.where(right < 0.5, top_left, top_right),
        tl.where(right < 0.5, bottom_left, bottom_right),
    )
    low = tl.minimum(tl.minimum(top_left, top_right), tl.minimum(bottom_left, bottom_right))
    high = tl.maximum(tl.maximum(top_left, top_right), tl.maximum(bottom_left, bottom_right))
    return (1 - below) * top + below * bottom, nearest, low, high


@triton.jit
def sample_surface(depths, variances, u, v, height, width):
    column = clamp(u - 0.5, 0.0, width - 1.0)
    row = clamp(v - 0.5, 0.0, height - 1.0)
    left = tl.minimum(column.to(tl.int32), width - 2)
    top = tl.minimum(row.to(tl.int32), height - 2)
    index = top * width + left
    depth, nearest_depth, min_depth, max_depth = sample_square(
        depths + index, width, column - left, row - top
    )
    variance, nearest_variance, min_variance, _ = sample_square(
        variances + index, width, column - left, row - top
    )
    # A NaN or an infinity at any of the pixels propagates to the interpolated values.
    is_valid = (depth + variance < INFINITY) & (min_depth > 0) & (min_variance > 0)
    is_surface = is_valid & (max_depth <= MAX_SURFACE_RATIO * min_depth)
    return tl.where(is_surface, depth, nearest_depth), tl.where(is_surface, variance, nearest_variance)


@triton.jit(do_not_specialize=["source_count"])
def blend_views(
    source_depths, source_variances, poses, depths, variances, fused_depths, fused_variances,
    source_count, intrinsics, max_deviation, correlation, geometry, BLOCK: tl.constexpr,
):  # fmt: skip
    location = locate_block(geometry, BLOCK)
    image, _, _, row, column, height, width = location
    fx, fy, cx, cy = intrinsics
    z = load_cell(depths, 1, 0, location)
    target_variance = load_cell(variances, 1, 0, location)
    x = z * ((column - cx) / fx)
    y = z * ((row - cy) / fy)
    # Weights are relative to the target's, which is therefore 1.
    weight_sum = tl.full((BLOCK,), 1.0, tl.float32)
    root_sum = tl.full((BLOCK,), 1.0, tl.float32)
    difference_sum = tl.zeros((BLOCK,), tl.float32)
    source = image * source_count
    while source < (image + 1) * source_count:
        pose = poses + 16 * source
        projection = create_projection(pose, intrinsics, (0.0, 0.0, 0.0), 1.0)
        u, v, source_z, is_visible = project_points(projection, x, y, z, height, width)
        offset = source * height * width
        depth, variance = sample_surface(
            source_depths + offset, source_variances + offset, u, v, height, width
        )
        slope = (z - tl.load(pose + 11)) / source_z
        difference = slope * (depth - source_z)
        candidate_variance = variance * slope * slope
        tolerance = max_deviation * max_deviation * (target_variance + candidate_variance)
        is_used = is_visible & is_valid_depth(depth, variance) & (slope >= MIN_DEPTH_SLOPE)
        is_used &= (difference * difference <= tolerance) & (z + difference > 0)
        weight = tl.where(is_used, tl.minimum(target_variance / candidate_variance, MAX_RELATIVE_WEIGHT), 0.0)
        weight_sum += weight
        root_sum += tl.sqrt(weight)
        difference_sum += tl.where(is_used, weight * difference, 0.0)
        source += 1
    factor = (1 + correlation * (root_sum * root_sum / weight_sum - 1)) / weight_sum
    is_valid = is_valid_depth(z, target_variance)
    store_cell(fused_depths, 1, 0, location, tl.where(is_valid, z + difference_sum / weight_sum, z))
    store_cell(fused_variances, 1, 0, location, tl.where(is_valid, target_variance * factor, target_variance))


def fuse_views(inputs: Sequence[Tensor], outputs: Sequence[Tensor], settings: Sequence[float]) -> None:
    image_count, source_count, height, width = inputs[0].shape
    program_count = image_count * triton.cdiv(height * width, _BLOCK)
    blend_views[(program_count,)](
        *inputs, *outputs, source_count, tuple(settings[:4]), *settings[4:], (height, width), _BLOCK
    )
