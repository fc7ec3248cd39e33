# mypy: allow-untyped-defs
"""Pinhole cameras, as in csrc/ops/camera.h. An affine function a x + b y + c z + d is a tuple (a, b, c, d)."""

import triton
import triton.language as tl

INFINITY = tl.constexpr(float("inf"))


@triton.jit
def evaluate(function, x, y, z):
    return function[2] * z + (function[1] * y + (function[0] * x + function[3]))


@triton.jit
def combine(first_factor, first, second_factor, second):
    return (
        first_factor * first[0] + second_factor * second[0],
        first_factor * first[1] + second_factor * second[1],
        first_factor * first[2] + second_factor * second[2],
        first_factor * first[3] + second_factor * second[3],
    )


@triton.jit
def load_camera_axis(pose, axis, origin, scale):
    x = tl.load(pose + axis)
    y = tl.load(pose + 4 + axis)
    z = tl.load(pose + 8 + axis)
    offset = x * (origin[0] - tl.load(pose + 3)) + y * (origin[1] - tl.load(pose + 7))
    return scale * x, scale * y, scale * z, offset + z * (origin[2] - tl.load(pose + 11))


@triton.jit
def create_projection(pose, intrinsics, origin, scale):
    """Return the functions of p that give u z, v z and z at the point `origin` + `scale` p."""
    fx, fy, cx, cy = intrinsics
    z = load_camera_axis(pose, 2, origin, scale)
    scaled_u = combine(fx, load_camera_axis(pose, 0, origin, scale), cx + 0.5, z)
    scaled_v = combine(fy, load_camera_axis(pose, 1, origin, scale), cy + 0.5, z)
    return scaled_u, scaled_v, z


@triton.jit
def project_points(projection, x, y, z, height, width):
    """Return u and v from the image's corner, which are 0 where the point is not visible, z, and the visibility."""
    depth = evaluate(projection[2], x, y, z)
    inverse = 1 / depth
    u = evaluate(projection[0], x, y, z) * inverse
    v = evaluate(projection[1], x, y, z) * inverse
    is_visible = (depth > 0) & (u >= 0) & (u < width) & (v >= 0) & (v < height)
    return tl.where(is_visible, u, 0.0), tl.where(is_visible, v, 0.0), depth, is_visible


@triton.jit
def is_valid_depth(depth, variance):
    return (depth > 0) & (depth < INFINITY) & (variance > 0) & (variance < INFINITY)
