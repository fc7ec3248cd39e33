"""The files of a reconstruction.

The files of the whole scene are replaced together, and only if they match their checksums in `scene.json`. The
frames' maps are those of `predict`, with its records.
"""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import compute_file_digest, wrap_write_errors
from sigmadepth.common.output_files import Checksums, replace_files, validate_output_paths
from sigmadepth.common.progress import track_progress
from sigmadepth.common.staging import create_staging_directory
from sigmadepth.common.threads import map_in_threads
from sigmadepth.data.formats.video import Video, VideoFrame, is_video, open_video
from sigmadepth.infer.files.output_directory import OutputDirectory, encode_record, read_info
from sigmadepth.infer.files.outputs import OutputOptions
from sigmadepth.infer.files.saving import save_result
from sigmadepth.infer.files.videos import FrameOutput, stack_frames, validate_disk_space, write_frame_files
from sigmadepth.reconstruction.conventions import has_pose
from sigmadepth.reconstruction.scene import Scene
from sigmadepth.reconstruction.splatting import write_colmap_model

_RECORD_NAME = "scene.json"
_COLMAP_NAME = "colmap"
_DESCRIPTIONS = {
    "mesh.ply": "the surface in metres, in the world of the poses; a vertex's sigma excludes the error of the scale",
    "mesh.glb": "the same surface, rotated so that +y is up",
    "poses.npy": "camera to world [frames, 4, 4] in metres; x right, y down, z forward; NaN if a frame was not located",
    _COLMAP_NAME: "the keyframes as a COLMAP model, with inverse depth maps for Gaussian splatting",
}
_PENDING_FRAME_COUNT = 4


def validate_output_directory(directory: Path, source: Path | None) -> None:
    """Raise `InputError` if the scene of the video or directory `source` cannot be saved in `directory`."""
    validate_output_paths(directory / f".{_RECORD_NAME}")  # this file never exists
    if source is not None and directory.resolve().is_relative_to(source.resolve()):
        raise InputError(
            f"{directory}: is inside {source}, so its images would be read as frames; choose another"
        )
    record = read_info(directory / _RECORD_NAME)
    if record and record["source"] != _describe_source(source, directory):
        raise InputError(
            f"{directory}: holds the reconstruction of {record['source']}; choose another directory"
        )
    for path, checksum in _read_checksums(directory, [*_DESCRIPTIONS.keys() - {_COLMAP_NAME}]).items():
        if not path.is_file() or compute_file_digest(path) != checksum:
            raise InputError(
                f"{path}: exists, and sigmadepth did not write it or it was changed; move or delete it"
            )


def validate_stack_space(source: Path, directory: Path, options: OutputOptions) -> None:
    """Raise `InputError` if `source` is a video whose maps do not fit in `directory`, before they are computed."""
    if is_video(source):
        with open_video(source) as stream:
            map_bytes = 4 * stream.codec_context.height * stream.codec_context.width
        map_count = 2 if options.interval is None else 4
        try:
            validate_disk_space(
                directory, Video(source, options.every).estimated_frame_count, map_count * map_bytes
            )
        except InputError as error:
            raise InputError(f"{source}: {error}, or pass --no-depth-maps") from error


def _describe_source(source: Path | None, directory: Path) -> str:
    return (
        "images in memory"
        if source is None
        else Path(os.path.relpath(source.resolve(), directory.resolve())).as_posix()
    )


def _read_checksums(directory: Path, names: Iterable[str]) -> Checksums:
    """Return the recorded checksum of each existing file that is recorded or among `names`, or "" if it has none."""
    record = read_info(directory / _RECORD_NAME)
    is_unedited = record and (directory / _RECORD_NAME).read_bytes() == encode_record(record)
    recorded = record["sha256"] if record and is_unedited else {_RECORD_NAME: ""}
    paths = {directory / name: recorded.get(name, "") for name in (*recorded, *names)}
    return {
        path: checksum
        for path, checksum in paths.items()
        if os.path.lexists(path)
        and Path(os.path.normpath(path.absolute())).is_relative_to(os.path.normpath(directory.absolute()))
    }


def save_scene(scene: Scene, directory: Path, frame_options: OutputOptions | None, colmap: bool) -> None:
    """Implement `Scene.save`. `frame_options` is None if the frames' maps are not written."""
    validate_output_directory(directory, scene.clip.source_path)
    if scene.mesh is None and (directory / "mesh.ply").exists():
        raise InputError(
            f"{directory}: holds a mesh, and this scene has none to replace it; choose another directory"
        )
    if frame_options is not None and frame_options.interval is not None:
        scene.results[0].calibration.get_half_width(
            frame_options.interval
        )  # raises for an uncalibrated level
    with wrap_write_errors(directory), create_staging_directory(directory) as staging:
        _save_model(scene, directory, staging / "model", colmap)
        if frame_options is None:
            return
        if scene.clip.video_path is not None:
            _save_stacks(scene, scene.clip.video_path, directory, staging, frame_options)
            return
        saved = map_in_threads(
            lambda index: save_result(scene.results[index], directory, None, frame_options),
            range(len(scene.results)),
            _PENDING_FRAME_COUNT,
        )
        for _ in track_progress(saved, "Writing depth maps", len(scene.results)):
            pass


def _save_model(scene: Scene, directory: Path, staging: Path, colmap: bool) -> None:
    staging.mkdir()
    is_located = has_pose(scene.poses)
    if is_located.any():
        np.save(staging / "poses.npy", scene.poses)
    if scene.mesh is not None:
        for name in ("mesh.ply", "mesh.glb"):
            scene.mesh.write_file(staging / name, up=-scene.poses[is_located, :3, 1].sum(0))
        if colmap:
            write_colmap_model(staging / _COLMAP_NAME, scene)
    files = {
        path.relative_to(staging).as_posix(): path for path in sorted(staging.rglob("*")) if path.is_file()
    }
    labels = scene.clip.labels
    record = {
        "source": _describe_source(scene.clip.source_path, directory),
        "message": scene.message,
        "scale_source": scene.scale_source,
        "scale_sigma": scene.scale_sigma,
        "voxel_size": scene.mesh and scene.mesh.voxel_size,
        "camera": scene.intrinsics and scene.intrinsics.to_dict(),
        "frame_indices": [label.source_index for label in labels],
        "timestamps": [label.timestamp for label in labels],
        "names": [label.path and label.path.name for label in labels],
        "keyframe_indices": [labels[index].source_index for index in scene.keyframes],
        "files": {name: text for name, text in _DESCRIPTIONS.items() if (staging / name).exists()},
        "sha256": {name: compute_file_digest(path) for name, path in files.items()},
    }
    (staging / _RECORD_NAME).write_bytes(encode_record(record))
    replace_files(
        {directory / name: path for name, path in files.items()},
        {directory / _RECORD_NAME: staging / _RECORD_NAME},
        lambda: _read_checksums(directory, files),
    )


def _save_stacks(
    scene: Scene, video_path: Path, directory: Path, staging: Path, options: OutputOptions
) -> None:
    with OutputDirectory(directory, staging, [video_path]).stage_output(video_path) as staged:

        def compute_maps(index: int) -> FrameOutput:
            result = scene.results[index]
            assert (
                result.frame_index is not None and result.timestamp is not None and result.photo is not None
            )
            frame = VideoFrame(result.frame_index, result.timestamp, result.photo)
            return write_frame_files(frame, result, staged.directory, options)

        outputs = map_in_threads(compute_maps, range(len(scene.results)), _PENDING_FRAME_COUNT)
        stack_frames(outputs, Video(video_path, scene.clip.every), staged)
