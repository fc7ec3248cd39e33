"""The user's poses, matched to the frames of a clip."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation, Slerp

from sigmadepth.common.errors import InputError
from sigmadepth.common.paths import casefold_name
from sigmadepth.data.discovery.frames import MAX_SECONDS_APART, NUMBER, match_frames, parse_timestamps
from sigmadepth.data.formats.video_frames import count_frames
from sigmadepth.reconstruction.clip import Clip, FrameLabel
from sigmadepth.reconstruction.conventions import PoseConvention, convert_poses, has_pose
from sigmadepth.reconstruction.pose_files import PoseFile, read_pose_file, validate_matrices
from sigmadepth.reconstruction.triangulation import MIN_VIEW_COUNT

# Poses are not interpolated across a longer gap, in seconds. ARKitScenes has ten poses a second.
_MAX_INTERPOLATION_SECONDS = 0.25


@dataclass(frozen=True)
class Trajectory:
    """`matrices` [N, 4, 4] in `convention`, one for each frame and NaN if it has none. `name` is for messages."""

    name: str
    matrices: np.ndarray
    convention: PoseConvention

    @cached_property
    def poses(self) -> np.ndarray:
        return convert_poses(self.matrices, self.convention)


def load_poses(poses: Any) -> PoseFile:
    """Read and validate `poses`: a path, or camera-to-world matrices [N, 4, 4]."""
    if isinstance(poses, str | os.PathLike):
        return read_pose_file(Path(poses).expanduser())
    try:
        return PoseFile("poses", validate_matrices(np.array([np.asarray(pose) for pose in poses], float)))
    except (TypeError, ValueError) as error:
        raise InputError(f"poses: {error}") from error


def match_poses(file: PoseFile, clip: Clip, convention: PoseConvention | None) -> Trajectory:
    """Give each frame of `clip` its pose from `file`. `convention` overrides that of the file's format."""
    try:
        matrices = _match_matrices(file, clip)
    except InputError as error:
        raise InputError(f"{file.name}: {error}") from error
    if (count := int(has_pose(matrices).sum())) < min(MIN_VIEW_COUNT, len(clip)):
        raise InputError(
            f"{file.name}: only {count} of {len(clip)} frames match one of its {len(file.matrices)} poses"
        )
    return Trajectory(file.name, matrices, convention or file.convention)


def _match_matrices(file: PoseFile, clip: Clip) -> np.ndarray:
    labels = clip.labels
    indices = np.array([label.source_index for label in labels])
    has_paths = all(label.path for label in labels)
    numbers = [
        tuple(NUMBER.findall(label.path.stem)) if label.path else (str(label.source_index),)
        for label in labels
    ]
    if file.image_names is not None and has_paths:
        return _select_rows(file, _match_names(file.image_names, labels), len(labels))
    if file.frame_numbers is not None:
        if clip.video_path is not None and file.counts_hidden_frames:
            hidden_count = count_frames(clip.video_path) - clip.source_frame_count
            numbers = [(str(index + hidden_count),) for index in indices]
        elif all(numbers) and len(file.frame_numbers[0]) == 1:
            numbers = [frame[-1:] for frame in numbers]
        return _select_rows(
            file, dict(match_frames(numbers, file.frame_numbers, MAX_SECONDS_APART)), len(labels)
        )
    if file.timestamps is not None and has_paths and all(numbers):
        times = parse_timestamps([frame[-1:] for frame in numbers], None)
        if times is not None:
            return _interpolate_poses(file, times)
    if clip.video_path is not None:
        has_row_per_frame = len(file.matrices) == clip.source_frame_count
    else:  # up to `every` - 1 frames follow the last one that was read
        has_row_per_frame = 0 < len(file.matrices) - labels[-1].source_index <= clip.every
    if has_row_per_frame:
        return file.matrices[indices]
    if len(file.matrices) == len(labels):
        return file.matrices
    if file.timestamps is not None and clip.video_path is not None:
        return _interpolate_poses(file, np.array([label.timestamp for label in labels]))
    raise InputError(
        f"expected one pose for each frame, but got {len(file.matrices)} poses for {len(labels)} frames"
        + f" at a stride of {clip.every}" * (clip.every > 1)
    )


def _select_rows(file: PoseFile, row_by_frame: dict[int, int], count: int) -> np.ndarray:
    matrices = np.full((count, 4, 4), np.nan)
    matrices[list(row_by_frame)] = file.matrices[list(row_by_frame.values())]
    return matrices


def _match_names(names: Sequence[str], labels: Sequence[FrameLabel]) -> dict[int, int]:
    """Match by file stem, since tools copy, convert and downscale the images into other directories."""
    rows = {casefold_name(PurePosixPath(name.replace("\\", "/")).stem): row for row, name in enumerate(names)}
    if len(rows) < len(names):
        raise InputError("several of its images have one file name, as in a rig; keep only one camera's")
    stems = (casefold_name(label.path.stem) for label in labels if label.path)
    return {index: rows[stem] for index, stem in enumerate(stems) if stem in rows}


def _interpolate_poses(file: PoseFile, times: np.ndarray) -> np.ndarray:
    """Return the poses at `times`, and NaN outside the trajectory and in its gaps."""
    assert file.timestamps is not None
    is_known = has_pose(file.matrices)
    known_times, rows = np.unique(file.timestamps[is_known], return_index=True)
    known = file.matrices[is_known][rows]
    if len(known) < 2 or times.max() < known_times[0] or times.min() > known_times[-1]:
        raise InputError(
            f"its timestamps run from {file.timestamps.min():.2f} to {file.timestamps.max():.2f} s, but those of "
            f"the frames from {times.min():.2f} to {times.max():.2f} s"
        )
    later = np.searchsorted(known_times, times).clip(1, len(known) - 1)
    before = times - known_times[later - 1]
    after = known_times[later] - times
    is_between = (np.minimum(before, after) >= 0) & (before + after <= _MAX_INTERPOLATION_SECONDS)
    is_close = np.minimum(abs(before), abs(after)) <= MAX_SECONDS_APART
    poses = np.tile(np.eye(4), (len(times), 1, 1))
    interpolate_rotations = Slerp(known_times, Rotation.from_matrix(known[:, :3, :3]))
    poses[:, :3, :3] = interpolate_rotations(times.clip(known_times[0], known_times[-1])).as_matrix()
    poses[:, :3, 3] = np.stack([np.interp(times, known_times, axis) for axis in known[:, :3, 3].T], 1)
    poses[~(is_between | is_close)] = np.nan
    return poses
