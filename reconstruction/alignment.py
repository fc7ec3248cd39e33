"""Alignment of estimated poses with the user's, which sets their scale and their world coordinates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

# Pose errors vary smoothly along a path, so the fit has only about this many independent residuals.
_INDEPENDENT_RESIDUAL_COUNT = 9


class Alignment(NamedTuple):
    """A similarity transform: multiply positions by `scale`, then apply the rigid `transform` [4, 4].

    `residual` is the unexplained fraction of the cameras' motion, from 0 to 1.
    """

    scale: float
    transform: np.ndarray
    residual: float

    @property
    def scale_sigma(self) -> float:
        return self.residual / _INDEPENDENT_RESIDUAL_COUNT**0.5


def align_poses(
    poses: np.ndarray, given_poses: np.ndarray, positions: np.ndarray, rows_by_frame: Sequence[np.ndarray]
) -> Alignment:
    """Find the scale at which `given_poses` put each point at one place, from whichever frame it is seen.

    A tracker confuses small rotations with sideways motion, but places the scene well. This fit is therefore more
    accurate than one of the camera centres.

    Args:
        poses: The estimated camera-to-world matrices [N, 4, 4].
        given_poses: The user's matrices for the same frames.
        positions: The points [P, 3], in the world of `poses`.
        rows_by_frame: The rows of `positions` that each frame shows.
    """
    rows = np.concatenate(rows_by_frame)
    frame_indices = np.repeat(np.arange(len(poses)), list(map(len, rows_by_frame)))
    rotations = given_poses[:, :3, :3] @ poses[:, :3, :3].mT
    offsets = np.einsum("nij,nj->ni", rotations[frame_indices], positions[rows] - poses[frame_indices, :3, 3])
    centres = given_poses[frame_indices, :3, 3]
    counts = np.bincount(rows)[rows]

    def subtract_point_means(vectors: np.ndarray) -> np.ndarray:
        return vectors - np.stack([np.bincount(rows, column)[rows] / counts for column in vectors.T], 1)

    # Distant points would dominate, since their offsets magnify the errors of the rotations.
    weights = 1 / np.linalg.norm(offsets, axis=1)[:, None]
    point_motion, camera_motion = (weights * subtract_point_means(part) for part in (-offsets, centres))
    point_norm, camera_norm = (np.linalg.norm(part) + 1e-30 for part in (point_motion, camera_motion))
    correlation = np.clip((point_motion * camera_motion).sum() / (point_norm * camera_norm), 0, 1)
    scale = float(camera_norm / point_norm)
    transform = np.eye(4)
    transform[:3, :3] = Rotation.from_matrix(rotations).mean().as_matrix()
    transform[:3, 3] = np.median(centres + scale * (offsets - positions[rows] @ transform[:3, :3].T), axis=0)
    return Alignment(scale, transform, float(np.sqrt(1 - correlation**2)))


def scale_poses(poses: np.ndarray, factor: float) -> np.ndarray:
    """Return `poses` [N, 4, 4] in a world that is `factor` times as large."""
    scaled = poses.copy()
    scaled[:, :3, 3] *= factor
    return scaled
