"""Triangulation of tracks from known poses, with each point's covariance, and the pose of a frame from points."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from sigmadepth.data.cameras.intrinsics import Intrinsics
from sigmadepth.reconstruction.tracking import MIN_TRACK_COUNT, Observations

MIN_VIEW_COUNT = 3
_ITERATION_COUNT = 3
# The tracker's error in pixels is at least the first value. A track or an observation beyond the second is an outlier.
_MIN_PIXEL_SIGMA = 0.3
MAX_PIXEL_ERROR = 2.5
# A point whose depth has a larger relative sigma has too little parallax to be linear in its errors.
_MAX_RELATIVE_SIGMA = 0.1


class Landmarks(NamedTuple):
    """The triangulated tracks, in increasing order of `track_ids` [P], with `positions` [P, 3] in the world.

    `covariances` is [P, 3, 3], and `pixel_errors` [P] holds the root mean square reprojection errors. A point behind
    a camera has a very large one.
    """

    track_ids: np.ndarray
    positions: np.ndarray
    covariances: np.ndarray
    pixel_errors: np.ndarray

    def find_visible(self, frame: Observations) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of the inlier points that `frame` shows, and their pixels."""
        rows = np.searchsorted(self.track_ids, frame.track_ids)
        is_known = rows < len(self.track_ids)
        is_known[is_known] = self.track_ids[rows[is_known]] == frame.track_ids[is_known]
        is_known[is_known] = self.pixel_errors[rows[is_known]] < MAX_PIXEL_ERROR
        return rows[is_known], frame.pixels[is_known]


class FramePoints(NamedTuple):
    """The `points` [K, 3] of one frame as x, y and depth, their relative `sigmas`, and their `rows` in `Landmarks`."""

    points: np.ndarray
    sigmas: np.ndarray
    rows: np.ndarray


def triangulate_tracks(frames: Sequence[Observations], poses: np.ndarray, camera: Intrinsics) -> Landmarks:
    """Triangulate each track that enough of `frames` show, by least squares on the angles of its rays.

    Args:
        frames: The observations of N frames.
        poses: Their camera-to-world matrices [N, 4, 4].
        camera: The intrinsics of the observations' pixels.
    """
    all_ids = np.concatenate([frame.track_ids for frame in frames])
    frame_indices = np.repeat(np.arange(len(frames)), [len(frame.track_ids) for frame in frames])
    is_used = np.bincount(all_ids)[all_ids] >= MIN_VIEW_COUNT
    track_ids, rows, view_counts = np.unique(all_ids[is_used], return_inverse=True, return_counts=True)
    pixels = np.concatenate([frame.pixels for frame in frames])[is_used].astype(float)
    frame_indices = frame_indices[is_used]
    rays = np.column_stack([*camera.compute_rays(*pixels.T), np.ones(len(pixels))])
    rays = np.einsum("nij,nj->ni", poses[frame_indices, :3, :3], rays / np.linalg.norm(rays, axis=1)[:, None])
    # Georeferenced poses are far from the origin, which would cost precision.
    origin = poses[0, :3, 3]
    centres = poses[frame_indices, :3, 3] - origin
    projectors = np.eye(3) - rays[:, :, None] * rays[:, None]
    projected_centres = np.einsum("nij,nj->ni", projectors, centres)

    def sum_by_track(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        columns = values.reshape(len(rows), np.prod(values.shape[1:], dtype=int)).T
        sums = np.stack([np.bincount(rows, weights * column, len(track_ids)) for column in columns], 1)
        return sums.reshape(len(track_ids), *values.shape[1:]).astype(float)  # empty sums are integers

    weights = np.ones(len(rows))
    for _ in range(_ITERATION_COUNT):
        information = sum_by_track(projectors, weights)
        information += 1e-12 * np.trace(information, axis1=1, axis2=2)[:, None, None] * np.eye(3)
        inverse = np.linalg.inv(information)
        positions = np.einsum("pij,pj->pi", inverse, sum_by_track(projected_centres, weights))
        offsets = positions[rows] - centres
        distances = np.linalg.norm(offsets, axis=1).clip(min=1e-9)
        errors = camera.fx * np.linalg.norm(offsets / distances[:, None] - rays, axis=1)
        weights = 1 / (distances**2 * (1 + np.square(errors / MAX_PIXEL_ERROR)))
    # Each view gives two coordinates, and the point takes up three.
    pixel_errors = np.sqrt(sum_by_track(errors, errors) / (view_counts - 1.5))
    # A track's error is a drift, which further views do not average out.
    angle_variances = (_MIN_PIXEL_SIGMA**2 + pixel_errors**2) / camera.fx**2 * view_counts / 2
    return Landmarks(track_ids, positions + origin, inverse * angle_variances[:, None, None], pixel_errors)


def project_landmarks(
    landmarks: Landmarks, frame: Observations, pose: np.ndarray, camera: Intrinsics
) -> FramePoints:
    """Return the well-determined points of `frame`, whose camera-to-world matrix is `pose`."""
    rows, pixels = landmarks.find_visible(frame)
    x, y, depth = ((landmarks.positions[rows] - pose[:3, 3]) @ pose[:3, :3]).T
    depth = depth.clip(min=1e-12)
    ray_x, ray_y = camera.compute_rays(*pixels.T)
    errors = camera.fx * np.hypot(x / depth - ray_x, y / depth - ray_y)
    axis = pose[:3, 2]
    sigmas = np.sqrt(np.abs(landmarks.covariances[rows] @ axis @ axis)) / depth
    is_used = (sigmas < _MAX_RELATIVE_SIGMA) & (errors < 2 * MAX_PIXEL_ERROR)
    return FramePoints(np.column_stack([pixels, depth])[is_used], sigmas[is_used], rows[is_used])


def predict_observations(
    landmarks: Landmarks, frames: Sequence[Observations], pose: np.ndarray, camera: Intrinsics
) -> Observations:
    """Return where the points that `frames` show would appear to a nearby camera at `pose`."""
    rows = np.unique(np.concatenate([landmarks.find_visible(frame)[0] for frame in frames]))
    pixels, is_inside = project_points((landmarks.positions[rows] - pose[:3, 3]) @ pose[:3, :3], camera)
    return Observations(landmarks.track_ids[rows[is_inside]], pixels[is_inside])


def project_points(points: np.ndarray, camera: Intrinsics) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels [..., 2] of `points` [..., 3] in camera coordinates, and which lie inside the image."""
    assert camera.size is not None
    depth = points[..., 2:]
    pixels = points[..., :2] / depth.clip(min=1e-12) * (camera.fx, camera.fy) + (camera.cx, camera.cy)
    return pixels, ((pixels >= 0) & (pixels <= np.subtract(camera.size[::-1], 1)) & (depth > 0)).all(-1)


def locate_frame(landmarks: Landmarks, frame: Observations, camera: Intrinsics) -> np.ndarray:
    """Return the camera-to-world matrix of `frame` from the points that it shows, or NaN if they do not fix it."""
    rows, pixels = landmarks.find_visible(frame)
    pose = np.full((4, 4), np.nan)
    if len(rows) < MIN_TRACK_COUNT:
        return pose
    origin = np.median(landmarks.positions[rows], axis=0)
    rays = np.column_stack(camera.compute_rays(*pixels.astype(float).T))
    is_found, rotation, translation, inliers = cv2.solvePnPRansac(
        landmarks.positions[rows] - origin,
        rays,
        np.eye(3),
        np.zeros(4),
        reprojectionError=MAX_PIXEL_ERROR / camera.fx,
    )
    if is_found and len(inliers) >= max(MIN_TRACK_COUNT, len(rows) / 2):
        pose = np.eye(4)
        pose[:3, :3] = cv2.Rodrigues(rotation)[0].T
        pose[:3, 3] = origin - pose[:3, :3] @ translation.ravel()
    return pose
