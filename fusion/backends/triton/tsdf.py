# mypy: allow-untyped-defs, disable-error-code="assignment"
"""As csrc/ops/tsdf.h, but a program updates one brick, and culls the frames itself."""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ... import constants
from .camera import combine, create_projection, evaluate, is_valid_depth, project_points

VARIANCE_FLOOR = tl.constexpr(constants.VARIANCE_FLOOR)
MAX_ATTRIBUTE_COUNT = tl.constexpr(constants.MAX_ATTRIBUTE_COUNT)
BRICK_SIDE = tl.constexpr(4)  # in x and y
BRICK_LENGTH = tl.constexpr(32)  # in z
BRICK_SIZE = tl.constexpr(BRICK_SIDE.value**2 * BRICK_LENGTH.value)
FRAMES_PER_MASK = tl.constexpr(32)


@triton.jit
def is_positive_in_brick(plane, corner):
    # The brick extends half a voxel past its voxels' centres, which covers rounding errors.
    radius = 0.5 * (BRICK_SIDE * (tl.abs(plane[0]) + tl.abs(plane[1])) + BRICK_LENGTH * tl.abs(plane[2]))
    x = corner[0] + (BRICK_SIDE - 1) / 2
    y = corner[1] + (BRICK_SIDE - 1) / 2
    return evaluate(plane, x, y, corner[2] + (BRICK_LENGTH - 1) / 2) > -radius


@triton.jit
def is_brick_visible(projection, corner, max_z, height, width):
    scaled_u, scaled_v, z = projection
    return (
        is_positive_in_brick(scaled_u, corner)
        & is_positive_in_brick(scaled_v, corner)
        & is_positive_in_brick(combine(width, z, -1.0, scaled_u), corner)
        & is_positive_in_brick(combine(height, z, -1.0, scaled_v), corner)
        & is_positive_in_brick(z, corner)
        & is_positive_in_brick((-z[0], -z[1], -z[2], max_z - z[3]), corner)
    )


@triton.jit
def update_attribute(address, new_sum, old_surface_weight, surface_weight, is_near_surface):
    old_sum = old_surface_weight * tl.load(address, is_near_surface, 0.0)
    tl.store(address, (old_sum + new_sum) / surface_weight, is_near_surface)


@triton.jit(do_not_specialize=["frame_count"])
def update_bricks(
    attributes, poses, depths, variances, max_depths, volume, frame_count, geometry, shape, intrinsics, origin,
    voxel_size, truncation, ATTRIBUTE_COUNT: tl.constexpr,
):  # fmt: skip
    height, width = geometry
    y_count = (shape[1] - 1) // BRICK_SIDE + 1
    z_count = (shape[2] - 1) // BRICK_LENGTH + 1
    brick = tl.program_id(0)
    corner = (
        brick // (y_count * z_count) * BRICK_SIDE,
        brick // z_count % y_count * BRICK_SIDE,
        brick % z_count * BRICK_LENGTH,
    )
    lane = tl.arange(0, BRICK_SIZE)
    x = corner[0] + lane // (BRICK_SIDE * BRICK_LENGTH)
    y = corner[1] + lane // BRICK_LENGTH % BRICK_SIDE
    z = corner[2] + lane % BRICK_LENGTH
    in_bounds = (x < shape[0]) & (y < shape[1]) & (z < shape[2])
    weight_sum = tl.zeros((BRICK_SIZE,), tl.float32)
    surface_sum = tl.zeros((BRICK_SIZE,), tl.float32)
    attribute_sums = (surface_sum, surface_sum, surface_sum, surface_sum)

    first_frame = 0
    while first_frame < frame_count:
        # The frames are culled in parallel, into a mask with a bit for each.
        bits = tl.arange(0, FRAMES_PER_MASK)
        frames = tl.minimum(first_frame + bits, frame_count - 1)
        projections = create_projection(poses + 16 * frames, intrinsics, origin, voxel_size)
        max_z = tl.load(max_depths + frames) + truncation
        is_needed = is_brick_visible(projections, corner, max_z, height, width) & (
            first_frame + bits < frame_count
        )
        mask = tl.sum(is_needed.to(tl.int64) << bits)
        frame = tl.full((), first_frame, tl.int64)
        while mask != 0:
            if mask & 1 != 0:
                projection = create_projection(poses + 16 * frame, intrinsics, origin, voxel_size)
                u, v, voxel_z, is_visible = project_points(projection, x, y, z, height, width)
                pixel = v.to(tl.int32) * width + u.to(tl.int32)
                depth = tl.load(depths + frame * height * width + pixel)
                variance = tl.load(variances + frame * height * width + pixel)
                distance = (depth - voxel_z) / truncation
                is_observed = in_bounds & is_visible & is_valid_depth(depth, variance) & (distance >= -1)
                is_near = is_observed & (distance < 1)
                weight = 1 / tl.maximum(variance, VARIANCE_FLOOR)
                surface_weight = tl.where(is_near, weight * (1 - distance), 0.0)
                weight_sum += tl.where(is_observed, weight, 0.0)
                surface_sum += surface_weight
                sums = ()
                for j in tl.static_range(MAX_ATTRIBUTE_COUNT):
                    total = attribute_sums[j]
                    if j < ATTRIBUTE_COUNT:
                        plane = attributes + (frame * ATTRIBUTE_COUNT + j) * height * width
                        total += surface_weight * tl.load(plane + pixel, is_near, 0.0)
                    sums += (total,)
                attribute_sums = sums
            mask >>= 1
            frame += 1
        first_frame += FRAMES_PER_MASK

    # The stored distance and weight determine the previous sum of the surface weights.
    voxels = volume + (x.to(tl.int64) * shape[1] + y) * shape[2] + z
    channel_stride = tl.full((), shape[0], tl.int64) * shape[1] * shape[2]
    is_updated = weight_sum > 0
    old_weight = tl.load(voxels + channel_stride, is_updated, 0.0)
    old_surface_sum = old_weight * (1 - tl.load(voxels, is_updated, 0.0))
    is_near_surface = surface_sum > 0
    weight_sum += old_weight
    surface_sum += old_surface_sum
    tl.store(voxels, 1 - surface_sum / weight_sum, is_updated)
    tl.store(voxels + channel_stride, weight_sum, is_updated)
    for j in tl.static_range(ATTRIBUTE_COUNT):
        address = voxels + (2 + j) * channel_stride
        update_attribute(address, attribute_sums[j], old_surface_sum, surface_sum, is_near_surface)


def integrate_tsdf(inputs: Sequence[Tensor], volume: Tensor, settings: Sequence[float]) -> None:
    attributes, _, depths, _ = inputs
    frame_count, attribute_count, height, width = attributes.shape
    max_depths = depths.nan_to_num(0, 0, 0).amax((1, 2))
    shape = tuple(volume.shape[1:])
    brick = (BRICK_SIDE.value, BRICK_SIDE.value, BRICK_LENGTH.value)
    program_count = math.prod(map(triton.cdiv, shape, brick))
    update_bricks[(program_count,)](
        *inputs, max_depths, volume, frame_count, (height, width), shape,
        tuple(settings[:4]), tuple(settings[4:7]), *settings[7:9], attribute_count,
    )  # fmt: skip
