"""Cameras and analytic scenes for the multi-view operations."""

import torch

INVALID_VALUES = (0.0, -1.0, torch.nan, torch.inf, -torch.inf)


def make_intrinsics(height, width):
    return 0.9 * width, 0.8 * width, 0.48 * (width - 1), 0.53 * (height - 1)


def make_pose(translation=(0, 0, 0), rotation_vector=(0, 0, 0)):
    x, y, z = rotation_vector
    pose = torch.eye(4)
    pose[:3, :3] = torch.linalg.matrix_exp(torch.tensor([[0.0, -z, y], [z, 0, -x], [-y, x, 0]]))
    pose[:3, 3] = torch.tensor(translation)
    return pose


def make_random_poses(count, scale, seed=0):
    values = scale * torch.randn(count, 2, 3, generator=torch.Generator().manual_seed(seed))
    return torch.stack([make_pose(*pair) for pair in values.tolist()])


def render_plane(pose, height, width, normal=(0, 0, 1), offset=2.0):
    """Return the depth of the plane `normal` · p = `offset`, for the camera-to-world `pose`."""
    fx, fy, cx, cy = make_intrinsics(height, width)
    y, x = torch.meshgrid((torch.arange(height) - cy) / fy, (torch.arange(width) - cx) / fx, indexing="ij")
    rays = torch.stack([x, y, torch.ones_like(x)], -1) @ pose[:3, :3].T
    normal = torch.tensor(normal, dtype=torch.float32)
    return (offset - pose[:3, 3] @ normal) / (rays @ normal)


def render_noisy_frames(poses, height, width, seed=0):
    """Return the depth and variance of a slanted plane, with noise, outliers and 10% invalid pixels."""
    generator = torch.Generator().manual_seed(seed)
    depth = torch.stack([render_plane(pose, height, width, (0.2, -0.1, 1)) for pose in poses])
    noise, spread, draw = torch.rand(3, *depth.shape, generator=generator)
    depth = depth * (1 + 0.03 * noise) * torch.where(draw > 0.95, 0.7, 1.0)
    variance = 0.0001 + 0.002 * spread
    for index, value in enumerate(INVALID_VALUES):
        depth[(draw * 100).long() == index] = value
        variance[(draw * 100).long() == index + len(INVALID_VALUES)] = value
    return depth, variance


def assert_mostly_close(actual, expected, max_fraction=0.002):
    """Assert equality to 1e-4, except for the few elements whose nearest pixel or threshold rounding changes."""
    assert actual.shape == expected.shape and actual.dtype == torch.float32
    tolerance = 1e-4 * expected.nan_to_num(0, 0, 0).abs().max().item()
    is_close = torch.isclose(actual.double(), expected, rtol=1e-4, atol=tolerance, equal_nan=True)
    assert (~is_close).sum() <= max_fraction * is_close.numel()
