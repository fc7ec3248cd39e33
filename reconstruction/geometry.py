"""The poses of all frames and the triangulated points of each, from the user's poses or from pycolmap."""

import logging
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from sigmadepth.common.errors import InputError
from sigmadepth.data.cameras.intrinsics import Intrinsics
from sigmadepth.reconstruction.alignment import Alignment, align_poses, scale_poses
from sigmadepth.reconstruction.clip import Clip
from sigmadepth.reconstruction.colmap import SparseModel, estimate_poses
from sigmadepth.reconstruction.conventions import POSE_CONVENTIONS, convert_poses, has_pose
from sigmadepth.reconstruction.tracking import (
    MIN_TRACK_COUNT,
    Observations,
    match_observations,
    measure_parallax,
    select_keyframes,
)
from sigmadepth.reconstruction.trajectory import Trajectory
from sigmadepth.reconstruction.triangulation import (
    MAX_PIXEL_ERROR,
    MIN_VIEW_COUNT,
    FramePoints,
    locate_frame,
    predict_observations,
    project_landmarks,
    triangulate_tracks,
)

log = logging.getLogger(__name__)

_MIN_PARALLAX_PIXELS = 1.5
# Poses whose median reprojection error is larger are refined.
_MAX_POSE_ERROR_PIXELS = 1.2
_MAX_ALIGNMENT_RESIDUAL = 0.45
# The smallest fractions of the frames that have a pose, and of the keyframes that have points.
_MIN_LOCATED_FRACTION = 0.8
_MIN_TRIANGULATED_FRACTION = 0.5
# The camera jumps if it moves this many times as fast as it does between most keyframes.
_MAX_SPEED_RATIO = 4
_NO_POINTS = FramePoints(np.empty((0, 3)), np.empty(0), np.empty(0, int))


class TrackingError(Exception):
    """The frames do not determine one 3D scene. The message is a sentence that names the cause."""


@dataclass(frozen=True)
class Geometry:
    """A clip's geometry, in the unit of the user's poses, or else in an arbitrary one."""

    camera: Intrinsics  # at the working size
    poses: np.ndarray  # camera to world [N, 4, 4], and NaN for a frame that was not located
    keyframes: list[int]
    points: list[FramePoints]
    # The relative sigma of the unit, if the user's poses were refined.
    alignment_sigma: float | None = None


def solve_geometry(
    clip: Clip, tracks: Sequence[Observations], camera: Intrinsics | None, trajectory: Trajectory | None
) -> Geometry:
    """Locate the frames of `clip` and triangulate their points, or raise `TrackingError`.

    Args:
        clip: The frames.
        tracks: The tracked corners of each frame.
        camera: The intrinsics at the working size. They may be None only if `trajectory` is.
        trajectory: The user's poses, if any.
    """
    if len(clip) < MIN_VIEW_COUNT:
        raise TrackingError(f"Triangulation needs {MIN_VIEW_COUNT} frames, but there are only {len(clip)}.")
    candidates = np.arange(len(clip)) if trajectory is None else np.flatnonzero(has_pose(trajectory.poses))
    keyframes = candidates[
        select_keyframes([tracks[index] for index in candidates.tolist()], max(clip.working_size))
    ]
    keyframe_tracks = [tracks[index] for index in keyframes]
    if trajectory is None:
        _validate_motion(tracks, keyframe_tracks)
        return _estimate_geometry(clip, tracks, keyframes, camera, None)
    assert camera is not None

    def measure_pixel_error(poses: np.ndarray) -> float:
        errors = triangulate_tracks(keyframe_tracks, poses[keyframes], camera).pixel_errors
        return float(np.median(errors)) if len(errors) else np.inf

    pixel_error = measure_pixel_error(trajectory.poses)
    if pixel_error > _MAX_POSE_ERROR_PIXELS:
        _validate_motion(tracks, keyframe_tracks)
        _suggest_convention(
            trajectory, lambda poses: measure_pixel_error(poses) < min(pixel_error / 2, MAX_PIXEL_ERROR)
        )
        log.info("The poses miss the tracked corners by %.1f pixels, so they need refining.", pixel_error)
        try:
            return _estimate_geometry(clip, tracks, keyframes, camera, trajectory)
        except (ModuleNotFoundError, TrackingError):
            if pixel_error > MAX_PIXEL_ERROR:
                raise
            log.warning("pycolmap is not installed or found no model, so the poses are used as they are.")
    return _triangulate_frames(clip, tracks, keyframes.tolist(), trajectory.poses, camera)


def _estimate_geometry(
    clip: Clip,
    tracks: Sequence[Observations],
    keyframes: np.ndarray,
    camera: Intrinsics | None,
    trajectory: Trajectory | None,
) -> Geometry:
    """Estimate the poses with pycolmap, in the world of `trajectory` if there is one."""
    model = estimate_poses([clip.get_image_path(index) for index in keyframes], camera)
    if model is None:
        raise _create_tracking_error(clip, tracks, np.zeros(len(clip), bool))
    is_registered = has_pose(model.poses)
    if trajectory is None:
        is_registered[is_registered] = _select_longest_shot(
            tracks, keyframes[is_registered], model.poses[is_registered]
        )
    keyframes = keyframes[is_registered]
    model = model._replace(
        poses=model.poses[is_registered],
        observations=[model.observations[row] for row in is_registered.nonzero()[0]],
    )
    poses = model.poses
    alignment = None if trajectory is None else _align_model(model, trajectory, keyframes)
    if alignment is not None:
        poses = alignment.transform @ scale_poses(poses, alignment.scale)
    known_poses = np.full((len(clip), 4, 4), np.nan)
    known_poses[keyframes] = poses
    geometry = _triangulate_frames(
        clip, tracks, keyframes.tolist(), known_poses, model.camera, model.observations
    )
    return replace(geometry, alignment_sigma=alignment and alignment.scale_sigma)


def _select_longest_shot(
    tracks: Sequence[Observations], keyframes: np.ndarray, poses: np.ndarray
) -> np.ndarray:
    """Return which `keyframes` lie in the longest part without a cut, where the tracks break and the camera jumps.

    pycolmap would otherwise join two rooms that have the same floor or furniture.
    """
    speeds = np.linalg.norm(np.diff(poses[:, :3, 3], axis=0), axis=1) / np.diff(keyframes)
    has_break = np.diff(np.searchsorted(_find_breaks(tracks), keyframes, "right")) > 0
    shots = np.append(0, (has_break & (speeds > _MAX_SPEED_RATIO * np.quantile(speeds, 0.8))).cumsum())
    return shots == np.bincount(shots).argmax()


def _validate_motion(tracks: Sequence[Observations], keyframe_tracks: Sequence[Observations]) -> None:
    """Raise `TrackingError` for unbroken tracks without parallax, from which pycolmap may invent a model."""
    if not _find_breaks(tracks) and measure_parallax(keyframe_tracks) < _MIN_PARALLAX_PIXELS:
        raise TrackingError(
            "The camera only turns or stands still, or it shows one flat surface, so the frames have no parallax. "
            "Move the camera sideways while recording."
        )


def _suggest_convention(trajectory: Trajectory, fits_frames: Callable[[np.ndarray], bool]) -> None:
    """Raise `InputError` if the user's matrices fit the frames in another convention."""
    for convention in POSE_CONVENTIONS:
        if convention != trajectory.convention and fits_frames(
            convert_poses(trajectory.matrices, convention)
        ):
            raise InputError(
                f"{trajectory.name}: the poses do not fit the frames in the convention '{trajectory.convention}', "
                f"but do in '{convention}'; set pose_convention (--pose-convention {convention})"
            )


def _align_model(model: SparseModel, trajectory: Trajectory, keyframes: np.ndarray) -> Alignment:
    landmarks = triangulate_tracks(model.observations, model.poses, model.camera)
    rows = [
        project_landmarks(landmarks, frame, pose, model.camera).rows
        for frame, pose in zip(model.observations, model.poses, strict=True)
    ]
    if sum(map(len, rows)) < MIN_TRACK_COUNT * len(rows):
        raise TrackingError("The frames have too little parallax to triangulate points.")

    def align_with(poses: np.ndarray) -> Alignment:
        return align_poses(model.poses, poses[keyframes], landmarks.positions, rows)

    alignment = align_with(trajectory.poses)
    if alignment.residual > _MAX_ALIGNMENT_RESIDUAL:
        _suggest_convention(trajectory, lambda poses: align_with(poses).residual < _MAX_ALIGNMENT_RESIDUAL)
        raise InputError(
            f"{trajectory.name}: the poses do not describe the motion that the frames show. Check that they are "
            "for these frames, their orientation and this camera, or omit them."
        )
    return alignment


def _triangulate_frames(
    clip: Clip,
    tracks: Sequence[Observations],
    keyframes: list[int],
    known_poses: np.ndarray,
    camera: Intrinsics,
    sift_tracks: Sequence[Observations] = (),
) -> Geometry:
    """Triangulate from the keyframes, and locate each other frame whose entry in `known_poses` is NaN."""
    poses = known_poses.copy()
    keyframe_poses = poses[keyframes]
    landmarks = triangulate_tracks([tracks[index] for index in keyframes], keyframe_poses, camera)
    for index in np.flatnonzero(~has_pose(poses)).tolist():
        poses[index] = locate_frame(landmarks, tracks[index], camera)
    is_located = has_pose(poses)
    if is_located.mean() < _MIN_LOCATED_FRACTION:
        raise _create_tracking_error(clip, tracks, is_located)
    sift_landmarks = triangulate_tracks(sift_tracks, keyframe_poses, camera) if sift_tracks else None
    points = [_NO_POINTS] * len(clip)
    for index in np.flatnonzero(is_located).tolist():
        points[index] = project_landmarks(landmarks, tracks[index], poses[index], camera)
        if sift_landmarks is not None:
            # A frame takes the SIFT points of the keyframes on both sides, and a keyframe its own.
            first = max(0, bisect_right(keyframes, index) - 1)
            adjacent = sift_tracks[first : bisect_left(keyframes, index) + 1]
            frame = predict_observations(sift_landmarks, adjacent, poses[index], camera)
            sift_points = project_landmarks(sift_landmarks, frame, poses[index], camera)
            points[index] = FramePoints(*map(np.concatenate, zip(points[index], sift_points, strict=True)))
    if (
        np.mean([len(points[index].sigmas) >= MIN_TRACK_COUNT for index in keyframes])
        < _MIN_TRIANGULATED_FRACTION
    ):
        raise TrackingError(
            "Too few points can be triangulated: the camera mostly turns or stands still, or the scene has too "
            "little texture. Move the camera sideways while recording."
        )
    return Geometry(camera, poses, keyframes, points)


def _find_breaks(tracks: Sequence[Observations]) -> list[int]:
    """Return the indices of the frames that share almost no track with the previous frame."""
    return [
        index
        for index, (previous, current) in enumerate(pairwise(tracks), 1)
        if len(match_observations(previous, current)[0]) < max(MIN_TRACK_COUNT, len(previous.track_ids) / 10)
    ]


def _create_tracking_error(
    clip: Clip, tracks: Sequence[Observations], is_located: np.ndarray
) -> TrackingError:
    summary = f"Only {is_located.sum()} of {len(clip)} frames fit one model"
    if breaks := _find_breaks(tracks):
        return TrackingError(
            f"{summary}: there is a cut or a lost track at frame {clip.labels[breaks[0]].source_index}"
            + f" and {len(breaks) - 1} more" * (len(breaks) > 1)
            + ". Reconstruct each continuous part separately."
        )
    return TrackingError(
        f"{summary}: the track is lost where the frames are blurred, have little texture, or only turn. "
        "Record more slowly and while moving sideways, or pass poses."
    )
