"""The conventions in which a 4×4 pose can be stated, and their conversion."""

from typing import Literal, get_args

import numpy as np

# "opencv" has x right, y down and z forward, and "opengl" has x right, y up and z backward. A matrix maps the
# camera to the world, or with "-inverse" the world to the camera.
PoseConvention = Literal["opencv", "opengl", "opencv-inverse", "opengl-inverse"]
POSE_CONVENTIONS: tuple[PoseConvention, ...] = get_args(PoseConvention)
_FLIP_Y_AND_Z = np.diag([1.0, -1, -1, 1])


def invert_poses(poses: np.ndarray) -> np.ndarray:
    """Invert rigid transforms [..., 4, 4], which may be NaN."""
    inverse = poses.copy()
    inverse[..., :3, :3] = poses[..., :3, :3].mT
    inverse[..., :3, 3:] = -poses[..., :3, :3].mT @ poses[..., :3, 3:]
    return inverse


def convert_poses(matrices: np.ndarray, convention: PoseConvention) -> np.ndarray:
    """Return `matrices` [N, 4, 4] as camera-to-world poses with OpenCV's axes."""
    poses = invert_poses(matrices) if convention.endswith("inverse") else matrices
    return poses @ _FLIP_Y_AND_Z if convention.startswith("opengl") else poses


def has_pose(poses: np.ndarray) -> np.ndarray:
    """Return which of `poses` [..., 4, 4] are known."""
    return np.isfinite(poses).all((-2, -1))
