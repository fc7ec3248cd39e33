from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from sigmadepth import fusion

from ..workload import Inputs, Scenario, Workload
from .scene import FRAME_SCENARIO, compute_intrinsics, create_poses, render_frames

CORRELATION = 0.3


def create_inputs(scenario: Scenario) -> Inputs:
    poses = create_poses(scenario.member_count + 1)
    poses = poses.roll(len(poses) // 2, 0)  # the target is the middle frame
    depths, variances = render_frames(poses, scenario.height, scenario.width)
    return {
        "depth": depths[-1],
        "variance": variances[-1],
        "source_depths": depths[:-1],
        "source_variances": variances[:-1],
        "poses": poses[-1].inverse() @ poses[:-1],
    }


def fuse_with_kernel(
    depth: Tensor,
    variance: Tensor,
    source_depths: Tensor,
    source_variances: Tensor,
    poses: Tensor,
    backend: str,
) -> tuple[Tensor, Tensor]:
    intrinsics = compute_intrinsics(*depth.shape)
    return fusion.fuse_views(
        depth,
        variance,
        source_depths,
        source_variances,
        poses,
        intrinsics,
        correlation=CORRELATION,
        backend=backend,
    )


def project_pixels(depth: Tensor, poses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each pixel's column, row and z in each source."""
    height, width = depth.shape
    fx, fy, cx, cy = compute_intrinsics(height, width)
    columns = torch.arange(width, device=depth.device, dtype=depth.dtype)
    rows = torch.arange(height, device=depth.device, dtype=depth.dtype)
    point = (depth * ((columns - cx) / fx), depth * ((rows[:, None] - cy) / fy), depth)
    rotations = poses[:, :3, :3, None, None]
    offsets = (rotations * poses[:, :3, 3:, None, None]).sum(1)
    x, y, z = (
        sum(rotations[:, row, axis] * point[row] for row in range(3)) - offsets[:, axis] for axis in range(3)
    )
    return fx * x / z + cx, fy * y / z + cy, z


def blend_samples(
    depth: Tensor, variance: Tensor, poses: Tensor, projection: tuple[Tensor, ...], samples: list[Tensor]
) -> tuple[Tensor, Tensor]:
    height, width = depth.shape
    column, row, z = projection
    slope = (depth - poses[:, 2, 3, None, None]) / z
    difference = slope * (samples[0] - z)
    candidate_variance = samples[1] * slope.square()
    is_used = (z > 0) & (column >= -0.5) & (column < width - 0.5) & (row >= -0.5) & (row < height - 0.5)
    is_used = is_used & (slope >= 0.5) & (difference.square() <= 9 * (variance + candidate_variance))
    roots = torch.where(is_used, candidate_variance.rsqrt(), 0)
    weights = roots.square()
    weight_sum = 1 / variance + weights.sum(0)
    root_sum = variance.rsqrt() + roots.sum(0)
    fused_variance = ((1 - CORRELATION) * weight_sum + CORRELATION * root_sum.square()) / weight_sum.square()
    return depth + (weights * difference).sum(0) / weight_sum, fused_variance


def locate_samples(source_depths: Tensor, column: Tensor, row: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the index of the top left of 2×2 pixels, and the distances from it."""
    source_count, height, width = source_depths.shape
    column = column.clamp(0, width - 1)
    row = row.clamp(0, height - 1)
    left = column.floor().clamp(max=width - 2)
    top = row.floor().clamp(max=height - 2)
    first_indices = torch.arange(source_count, device=row.device)[:, None, None] * (height * width)
    return first_indices + (top * width + left).long(), column - left, row - top


def fuse_by_indexing(
    depth: Tensor, variance: Tensor, source_depths: Tensor, source_variances: Tensor, poses: Tensor
) -> tuple[Tensor, Tensor]:
    width = depth.shape[1]
    projection = project_pixels(depth, poses)
    index, right, below = locate_samples(source_depths, *projection[:2])
    depths, variances = (
        [maps.flatten()[index + step] for step in (0, 1, width, width + 1)]
        for maps in (source_depths, source_variances)
    )
    high = depths[0].maximum(depths[1]).maximum(depths[2].maximum(depths[3]))
    low = depths[0].minimum(depths[1]).minimum(depths[2].minimum(depths[3]))
    right, below = (
        torch.where(high <= 1.05 * low, fraction, (fraction + 0.5).floor()) for fraction in (right, below)
    )
    samples = [
        values[0].lerp(values[1], right).lerp(values[2].lerp(values[3], right), below)
        for values in (depths, variances)
    ]
    return blend_samples(depth, variance, poses, projection, samples)


def create_grid(depth: Tensor, source_depths: Tensor, poses: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Return the coordinates for `grid_sample`, which are rounded at depth edges, and the projection."""
    height, width = depth.shape
    projection = project_pixels(depth, poses)
    padded = functional.pad(source_depths, (0, 1, 0, 1))
    high = padded[:, 1:].maximum(padded[:, :-1])
    low = padded[:, 1:].minimum(padded[:, :-1])
    is_edge = high[..., 1:].maximum(high[..., :-1]) > 1.05 * low[..., 1:].minimum(low[..., :-1])
    is_edge = is_edge.flatten()[locate_samples(source_depths, *projection[:2])[0]]
    coordinates = [
        torch.where(is_edge, (values + 0.5).floor(), values) * (2 / (size - 1)) - 1
        for values, size in zip(projection[:2], (width, height), strict=True)
    ]
    return torch.stack(coordinates, -1), projection


def create_grid_sample_formula(wrap: Callable[[Callable], Callable]) -> Callable[..., tuple[Tensor, Tensor]]:
    """Return the formula, with `wrap` applied to its parts before and after `grid_sample`."""
    prepare = wrap(create_grid)
    blend = wrap(blend_samples)

    def formula(
        depth: Tensor, variance: Tensor, source_depths: Tensor, source_variances: Tensor, poses: Tensor
    ) -> tuple[Tensor, Tensor]:
        grid, projection = prepare(depth, source_depths, poses)
        sources = torch.stack([source_depths, source_variances], 1)
        samples = functional.grid_sample(sources, grid, padding_mode="border", align_corners=True)
        return blend(depth, variance, poses, projection, [samples[:, 0], samples[:, 1]])

    return formula


WORKLOADS = [
    Workload(
        "fuse_views",
        fuse_with_kernel,
        fuse_by_indexing,
        extra_baselines={
            "eager": create_grid_sample_formula(lambda function: function),
            "mixed": create_grid_sample_formula(torch.compile(fullgraph=True, dynamic=False)),
        },
        create_inputs=create_inputs,
        adapt_scenario=lambda _: FRAME_SCENARIO,
        tolerance=2e-3,
    )
]
