"""A rendered walk through a room, for the multi-view operations."""

import torch
from torch import Tensor

from ..workload import Scenario

FRAME_SCENARIO = Scenario(1, member_count=8, height=240, width=320)  # the members are frames
ROOM_HALF_SIZE = (2.4, 1.2, 2.4)  # metres
SPHERES = (((0.3, 0.6, 1.0), 0.6), ((1.6, 0.2, 1.2), 0.4), ((-0.6, 0.8, 1.6), 0.4))  # centres and radii


def compute_intrinsics(height: int, width: int) -> tuple[float, float, float, float]:
    return 0.9 * width, 0.9 * width, (width - 1) / 2, (height - 1) / 2


def create_poses(frame_count: int) -> Tensor:
    """Return camera-to-world poses that advance by 6 cm and turn by 2° per frame."""
    steps = torch.arange(frame_count) - frame_count / 2
    angles = torch.tensor([-0.2, 0.3, 0.03]) + steps[:, None] * torch.tensor([0.005, 0.035, 0.004])
    poses = torch.eye(4).repeat(frame_count, 1, 1)
    poses[:, :3, :3] = torch.linalg.matrix_exp(torch.linalg.cross(torch.eye(3)[None], angles[:, None]))
    poses[:, :3, 3] = torch.tensor([-0.3, -0.1, -1.2]) + steps[:, None] * torch.tensor([0.05, 0.005, 0.03])
    return poses


def render_frames(poses: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    """Return depth with noise of 0.3% and a 3% scale error per frame, and a variance for 5% errors."""
    fx, fy, cx, cy = compute_intrinsics(height, width)
    y, x = torch.meshgrid((torch.arange(height) - cy) / fy, (torch.arange(width) - cx) / fx, indexing="ij")
    rays = torch.stack([x, y, torch.ones_like(x)], -1) @ poses[:, None, :3, :3].mT
    origins = poses[:, None, None, :3, 3]
    depth = ((torch.tensor(ROOM_HALF_SIZE).copysign(rays) - origins) / rays).amin(-1)
    for centre, radius in SPHERES:
        offsets = torch.tensor(centre) - origins
        squared_norms = rays.square().sum(-1)
        closest = (rays * offsets).sum(-1) / squared_norms
        hits = closest - (closest.square() - (offsets.square().sum(-1) - radius**2) / squared_norms).sqrt()
        depth = torch.where((hits > 0) & (hits < depth), hits, depth)
    depth = depth * (1 + 0.003 * torch.randn_like(depth) + 0.03 * torch.randn(len(poses), 1, 1))
    return depth, (0.05 * depth).square() * (0.8 + 0.4 * torch.rand_like(depth))
