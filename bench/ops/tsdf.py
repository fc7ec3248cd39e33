"""The baselines update only the bounding box of the frames' frusta."""

from collections.abc import Callable

import torch
from torch import Tensor

from sigmadepth import fusion

from ..workload import Inputs, Scenario, Workload
from .scene import FRAME_SCENARIO, compute_intrinsics, create_poses, render_frames

VOLUME_SIDE = 5.12  # metres, in x and z
ORIGIN = (-2.55, -1.27, -2.55)
TRUNCATION = 0.08


def create_inputs(scenario: Scenario) -> Inputs:
    poses = create_poses(scenario.member_count)
    depth, variance = render_frames(poses, scenario.height, scenario.width)
    side = scenario.width * 4 // 5
    return {
        "volume": torch.zeros(6, side, side // 2, side),
        "depth": depth,
        "variance": variance,
        "poses": poses,
        "attributes": torch.rand(len(poses), 4, 1, 1) + 0.1 * depth[:, None],
    }


def integrate_with_kernel(
    volume: Tensor, depth: Tensor, variance: Tensor, poses: Tensor, attributes: Tensor, backend: str
) -> tuple[Tensor, ...]:
    fusion.integrate_tsdf(
        volume,
        depth,
        variance,
        poses,
        compute_intrinsics(*depth.shape[1:]),
        origin=ORIGIN,
        voxel_size=VOLUME_SIDE / volume.shape[1],
        truncation=TRUNCATION,
        attributes=attributes,
        backend=backend,
    )
    return volume.split([1, 1, 4])


@torch.compiler.disable
def find_visible_box(volume: Tensor, depth: Tensor, poses: Tensor) -> tuple[tuple[slice, ...], list[Tensor]]:
    """Return the slices of the volume that contain all frusta, and the coordinates of their voxels."""
    height, width = depth.shape[1:]
    fx, fy, _, _ = compute_intrinsics(height, width)
    rays = [[0, 0, 0], *([x * width / fx, y * height / fy, 1] for x in (-0.5, 0.5) for y in (-0.5, 0.5))]
    corners = (depth.amax((1, 2)) + TRUNCATION).cpu()[:, None, None] * torch.tensor(rays)
    poses = poses.cpu()
    corners = corners @ poses[:, :3, :3].mT + poses[:, None, :3, 3]
    voxel_size = VOLUME_SIDE / volume.shape[1]
    low, high = ((corners.flatten(0, 1) - torch.tensor(ORIGIN)) / voxel_size).long().aminmax(dim=0)
    box = tuple(
        slice(max(start, 0), min(end + 1, size))
        for start, end, size in zip(low.tolist(), high.tolist(), volume.shape[1:], strict=True)
    )
    x, y, z = (
        first
        + voxel_size * torch.arange(indices.start, indices.stop, device=volume.device, dtype=volume.dtype)
        for first, indices in zip(ORIGIN, box, strict=True)
    )
    return box, [x[:, None, None], y[:, None], z]


def project_voxels(centres: list[Tensor], pose: Tensor, height: int, width: int) -> tuple[Tensor, ...]:
    """Return each voxel's u and v from the image's corner, its z, and its visibility."""
    fx, fy, cx, cy = compute_intrinsics(height, width)
    x, y, z = (sum(pose[row, axis] * (centres[row] - pose[row, 3]) for row in range(3)) for axis in range(3))
    u = fx * x / z + (cx + 0.5)
    v = fy * y / z + (cy + 0.5)
    return u, v, z, (z > 0) & (u >= 0) & (u < width) & (v >= 0) & (v < height)


def compute_dense_update(
    voxels: Tensor, centres: list[Tensor], depth: Tensor, variance: Tensor, poses: Tensor, attributes: Tensor
) -> Tensor:
    """Return the updated `voxels`. It has no data-dependent shapes, so that it compiles to a single pass."""
    height, width = depth.shape[1:]
    weights = 1 / variance
    weight_sum = voxels[1]
    surface_sum = weight_sum * (1 - voxels[0])
    attribute_sums = [surface_sum * channel for channel in voxels[2:]]
    for frame, pose in enumerate(poses):
        u, v, z, is_visible = project_voxels(centres, pose, height, width)
        index = torch.where(is_visible, v.floor() * width + u.floor(), 0).long()
        distance = (depth[frame].flatten()[index] - z) / TRUNCATION
        weight = torch.where(is_visible & (distance >= -1), weights[frame].flatten()[index], 0)
        surface_weight = weight * (1 - distance).clamp(min=0)
        weight_sum = weight_sum + weight
        surface_sum = surface_sum + surface_weight
        attribute_sums = [
            total + surface_weight * channel.flatten()[index]
            for total, channel in zip(attribute_sums, attributes[frame], strict=True)
        ]
    means = [total / surface_sum.clamp(min=1e-30) for total in attribute_sums]
    return torch.stack([torch.where(weight_sum > 0, 1 - surface_sum / weight_sum, 0), weight_sum, *means])


def integrate_dense(
    volume: Tensor, depth: Tensor, variance: Tensor, poses: Tensor, attributes: Tensor
) -> tuple[Tensor, ...]:
    box, centres = find_visible_box(volume, depth, poses)
    volume[:, *box] = compute_dense_update(volume[:, *box], centres, depth, variance, poses, attributes)
    return volume.split([1, 1, 4])


def observe_voxels(centres: list[Tensor], depth: Tensor, pose: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each voxel's pixel index and distance, and whether it is observed."""
    u, v, z, is_visible = project_voxels(centres, pose, *depth.shape)
    index = torch.where(is_visible, v.floor() * depth.shape[1] + u.floor(), 0).long()
    distance = (depth.flatten()[index] - z) / TRUNCATION
    return index, distance, is_visible & (distance >= -1)


def create_sparse_formula(wrap: Callable[[Callable], Callable]) -> Callable[..., tuple[Tensor, ...]]:
    """Return a formula that gathers attributes only near the surface, with `wrap` applied to its dense part."""

    @wrap
    def update_distances(
        sums: tuple[Tensor, Tensor], centres: list[Tensor], depth: Tensor, weights: Tensor, pose: Tensor
    ) -> tuple[Tensor, ...]:
        index, distance, is_observed = observe_voxels(centres, depth, pose)
        weight = torch.where(is_observed, weights.flatten()[index], 0)
        surface_weight = weight * (1 - distance).clamp(min=0)
        sums[0].add_(surface_weight)
        sums[1].add_(weight)
        return index, surface_weight, surface_weight > 0

    def formula(
        volume: Tensor, depth: Tensor, variance: Tensor, poses: Tensor, attributes: Tensor
    ) -> tuple[Tensor, ...]:
        box, centres = find_visible_box(volume, depth, poses)
        voxels = volume[:, *box]
        sums = (voxels[1] * (1 - voxels[0]), voxels[1].clone())
        for frame, pose in enumerate(poses):
            index, surface_weight, is_near = update_distances(
                sums, centres, depth[frame], 1 / variance[frame], pose
            )
            near = is_near.nonzero(as_tuple=True)
            values = attributes[frame].flatten(1)[:, index[near]]
            voxels[2:, *near] = voxels[2:, *near].lerp(values, surface_weight[near] / sums[0][near])
        voxels[0] = torch.where(sums[1] > 0, 1 - sums[0] / sums[1], 0)
        voxels[1] = sums[1]
        return volume.split([1, 1, 4])

    return formula


WORKLOADS = [
    Workload(
        "integrate_tsdf",
        integrate_with_kernel,
        integrate_dense,
        extra_baselines={
            "eager": create_sparse_formula(lambda function: function),
            "mixed": create_sparse_formula(torch.compile(fullgraph=True, dynamic=False)),
        },
        create_inputs=create_inputs,
        adapt_scenario=lambda _: FRAME_SCENARIO,
        accumulator="volume",
        is_single_graph=False,
        tolerance=1e-2,
    )
]
