"""`reconstruct`: from frames to consistent depth, poses and a mesh."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sigmadepth.common.errors import InputError
from sigmadepth.common.progress import track_progress
from sigmadepth.common.threads import map_in_threads
from sigmadepth.data.cameras.intrinsics import Camera, Intrinsics, parse_camera
from sigmadepth.data.formats.video import validate_projection
from sigmadepth.data.points.measurements import MeasuredPoints, load_measurements
from sigmadepth.infer.frames import FrameSource
from sigmadepth.infer.predictor import Predictor
from sigmadepth.infer.result import Result
from sigmadepth.reconstruction import scale as scaling
from sigmadepth.reconstruction import views
from sigmadepth.reconstruction.alignment import scale_poses
from sigmadepth.reconstruction.clip import Clip
from sigmadepth.reconstruction.conventions import POSE_CONVENTIONS, PoseConvention, has_pose
from sigmadepth.reconstruction.geometry import Geometry, TrackingError, solve_geometry
from sigmadepth.reconstruction.mesh import MeshFrame, build_mesh
from sigmadepth.reconstruction.scene import Scene
from sigmadepth.reconstruction.tracking import track_corners
from sigmadepth.reconstruction.trajectory import Trajectory, load_poses, match_poses
from sigmadepth.reconstruction.uncertainty import calibrate_result

log = logging.getLogger(__name__)

DEFAULT_MAX_SIDE = 640
_MIN_SIDE = 64
# A keyframe is fused with this many others, and then every frame with this many fused keyframes.
KEYFRAME_SOURCE_COUNT = 12
FRAME_SOURCE_COUNT = 6


def reconstruct(
    frames: FrameSource,
    predictor: Predictor,
    poses: Any = None,
    intrinsics: Any = None,
    fov: float | None = None,
    *,
    every: int = 1,
    points: Mapping[int | str, Any] | None = None,
    metric_poses: bool | None = None,
    pose_convention: PoseConvention | None = None,
    voxel_size: float | None = None,
    max_side: int = DEFAULT_MAX_SIDE,
    scratch_directory: Path | None = None,
) -> Scene:
    """Fuse the views of one static scene into consistent depth and a mesh.

    If the frames determine no model, the scene has the predictor's own results, no mesh and a `message`.

    Args:
        frames: A video, a directory of images, or an iterable of images, from one camera and in order.
        predictor: The depth model.
        poses: Camera-to-world matrices [N, 4, 4] with x right, y down and z forward, or the path of a file or a
            directory of poses. Without them, pycolmap estimates the poses.
        intrinsics: (fx, fy, cx, cy) in pixels, a camera matrix, or a calibration file.
        fov: Instead of `intrinsics`: the horizontal field of view in degrees. The default is the camera in the
            pose file or in EXIF, or else pycolmap's estimate.
        every: Use only every Nth frame.
        points: Measured distances that set the scale, by frame index or file name, as in `Result.with_points`.
        metric_poses: Whether `poses` are in metres. By default they are, except from COLMAP and nerfstudio.
        pose_convention: The axes and direction of `poses`, if they differ from those of their format.
        voxel_size: The mesh's resolution in metres. The default is a hundredth of the median depth.
        max_side: Frames are tracked and fused with at most this many pixels on their long side.
        scratch_directory: Where the frames' results are kept while the scene exists. The default is the system's.

    Example:
        scene = sigmadepth.reconstruct("walk.mp4", predictor, fov=65)
        scene.save("room")
    """
    camera = parse_camera(fov, intrinsics)
    pose_file = None if poses is None else load_poses(poses)
    is_metric = pose_file is not None and (pose_file.is_metric if metric_poses is None else metric_poses)
    if pose_file is None and (metric_poses is not None or pose_convention is not None):
        raise InputError("metric_poses and pose_convention describe poses (--poses), which are not given")
    if pose_convention not in (None, *POSE_CONVENTIONS):
        raise InputError(f"pose_convention must be one of {POSE_CONVENTIONS}, but got {pose_convention!r}")
    if points and is_metric:
        raise InputError(
            "Both points and metric poses would set the scale; omit points, or set metric_poses to False"
        )
    if predictor.is_relative and not (points or is_metric):
        raise InputError("The model's depth is relative, so the scale needs metric poses or measured points")
    if voxel_size is not None and not 0 < voxel_size < math.inf:
        raise InputError(f"voxel_size (--voxel) must be above 0 metres, but got {voxel_size}")
    if max_side < _MIN_SIDE:
        raise InputError(f"max_side (--max-side) must be at least {_MIN_SIDE}, but got {max_side}")
    if camera is None and pose_file is not None:
        camera = parse_camera(None, pose_file.camera)

    clip = Clip(frames, every, max_side, scratch_directory)
    if clip.video_path is not None:
        validate_projection(clip.video_path)
    tracks = track_corners(track_progress(clip.read_images(predictor), "Tracking", clip.expected_count))
    lens = _resolve_camera(camera or clip.exif_camera, clip, has_poses=pose_file is not None)
    trajectory = pose_file and match_poses(pose_file, clip, pose_convention)
    measurements = _load_points(points or {}, clip)
    try:
        geometry = solve_geometry(
            clip, tracks, lens and lens.resize_to(clip.size, clip.working_size), trajectory
        )
    except TrackingError as error:
        _predict_frames(clip, predictor, lens, None)
        return _create_independent_scene(clip, lens, error)
    lens = lens or replace(geometry.camera.resize_to(clip.working_size, clip.size), source="estimated")
    comparisons = _predict_frames(clip, predictor, lens, geometry)
    try:
        keyframe_comparisons = [comparisons[index] for index in geometry.keyframes if index in comparisons]
        network_scale = _validate_scale(
            keyframe_comparisons, trajectory, is_metric and metric_poses is None, predictor
        )
    except TrackingError as error:
        return _create_independent_scene(clip, lens, error)

    fuse_frame = _fuse_keyframes(clip, geometry, comparisons, network_scale, predictor)
    scale = scaling.get_pose_scale(geometry.alignment_sigma) if is_metric else network_scale
    if measurements:
        if not predictor.is_relative:
            for index, measured in measurements.items():
                clip[index].with_measurements(measured)  # raises for distances in another unit
        results = {index: fuse_frame(index) for index in measurements if has_pose(geometry.poses[index])}
        prior = network_scale if clip[0].calibrated else None
        scale = scaling.estimate_measured_scale(results, measurements, clip.size, prior)

    def finish_frame(index: int) -> None:
        clip.store_result(index, calibrate_result(fuse_frame(index), scale, predictor.calibration))

    is_located = has_pose(geometry.poses)
    _run_for_frames(finish_frame, np.flatnonzero(is_located).tolist(), "Fusing frames")
    metric_matrices = scale_poses(geometry.poses, scale.factor)

    def load_mesh_frame(index: int) -> MeshFrame:
        result = clip.load_working_result(index)
        return MeshFrame(result.depth, result.shape_sigma, clip.load_image(index), metric_matrices[index])

    mesh = build_mesh(load_mesh_frame, geometry.keyframes, geometry.camera, voxel_size, predictor.device)
    message = None if mesh else "The frames agree on no surface, so there is no mesh."
    if not is_located.all():
        message = (
            f"{(~is_located).sum()} of {len(clip)} frames, starting at frame "
            f"{clip.labels[is_located.argmin()].source_index}, could not be located. They keep their independent "
            f"depth, and have no pose. {message or ''}"
        ).strip()
    if message:
        log.warning(message)
    return Scene(clip, metric_matrices, lens, geometry.keyframes, mesh, scale.source, scale.sigma, message)


def _resolve_camera(camera: Camera | None, clip: Clip, has_poses: bool) -> Intrinsics | None:
    if camera is None and has_poses:
        raise InputError(
            "The poses have no camera; set fov or intrinsics (pass --fov or --intrinsics to a command)"
        )
    lens = None if camera is None else camera.get_intrinsics(*clip.size)
    if lens is not None and any(lens.distortion):
        raise InputError(
            "The lens distorts rays by over 2%, and reconstruct needs a pinhole; undistort the frames"
        )
    return lens


def _load_points(points: Mapping[int | str, Any], clip: Clip) -> dict[int, MeasuredPoints]:
    indices: dict[int | str, int] = {label.source_index: index for index, label in enumerate(clip.labels)}
    indices |= {label.path.name: index for index, label in enumerate(clip.labels) if label.path}
    if not isinstance(points, Mapping):
        raise InputError(
            "points must map a frame's index or file name to its points, as in {0: [(x, y, metres)]}"
        )
    if unknown := [frame for frame in points if frame not in indices]:
        raise InputError(
            f"points: {unknown[0]!r} is neither the index nor the file name of a frame that was read"
        )
    measurements = {indices[frame]: load_measurements(clip.size, values) for frame, values in points.items()}
    return {index: measured for index, measured in measurements.items() if measured and measured.count}


def _predict_frames(
    clip: Clip, predictor: Predictor, lens: Intrinsics | None, geometry: Geometry | None
) -> dict[int, scaling.FrameComparison]:
    """Store the predictor's result for each frame, and compare it with the frame's points if it has enough."""
    comparisons = {}
    results = predictor.stream(clip.iterate_inputs(), intrinsics=lens)
    for index, result in enumerate(track_progress(results, "Predicting", len(clip))):
        clip.store_result(index, result)
        if geometry is not None:
            comparisons[index] = scaling.compare_with_points(
                replace(result, size=clip.working_size), geometry.points[index]
            )
    return {index: comparison for index, comparison in comparisons.items() if comparison}


def _validate_scale(
    comparisons: Sequence[scaling.FrameComparison],
    trajectory: Trajectory | None,
    assumes_metres: bool,
    predictor: Predictor,
) -> scaling.Scale:
    """Return the network's scale, after checking the geometry and the poses' unit against it."""
    if not comparisons:
        raise TrackingError("No triangulated point lies on a valid pixel.")
    scale = scaling.estimate_network_scale(comparisons)
    if trajectory is None:
        scaling.validate_estimated_geometry(comparisons, scale)
    elif assumes_metres and not predictor.is_relative:
        scaling.validate_pose_unit(trajectory.name, comparisons, scale)
    return scale


def _create_independent_scene(clip: Clip, lens: Intrinsics | None, error: TrackingError) -> Scene:
    message = f"{error} The frames keep their independent depth, and there is no mesh."
    log.warning(message)
    return Scene(clip, np.full((len(clip), 4, 4), np.nan), lens, message=message)


def _fuse_keyframes(
    clip: Clip,
    geometry: Geometry,
    comparisons: Mapping[int, scaling.FrameComparison],
    network_scale: scaling.Scale,
    predictor: Predictor,
) -> Callable[[int], Result]:
    """Correct and fuse the keyframes. Return a function that fuses any located frame with them."""

    def correct_frame(index: int) -> Result:
        comparison = comparisons.get(index)
        factor = math.exp(-comparison.log_ratio) if comparison else 1 / network_scale.factor
        result = views.rescale_result(clip.load_working_result(index), factor)
        return views.correct_result(result, comparison and geometry.points[index], clip.load_image(index))

    load_corrected = partial(clip.load_working_result, stage="corrected")
    load_fused = partial(clip.load_working_result, stage="fused")
    corrected_keyframes = views.ViewFuser(geometry, load_corrected, predictor.device)
    fused_keyframes = views.ViewFuser(geometry, load_fused, predictor.device)

    def fuse_keyframe(index: int) -> None:
        result = corrected_keyframes.fuse_frame(
            index, load_corrected(index), KEYFRAME_SOURCE_COUNT, views.VIEW_CORRELATION, spread=True
        )
        clip.store_result(index, result, "fused")

    def fuse_frame(index: int) -> Result:
        result = load_fused(index) if index in geometry.keyframes else correct_frame(index)
        # The fused keyframes share their sources, so blending them makes depth steadier but no more certain.
        return fused_keyframes.fuse_frame(index, result, FRAME_SOURCE_COUNT, 1.0, spread=False)

    _run_for_frames(
        lambda index: clip.store_result(index, correct_frame(index), "corrected"),
        geometry.keyframes,
        "Correcting keyframes",
    )
    _run_for_frames(fuse_keyframe, geometry.keyframes, "Fusing keyframes")
    return fuse_frame


def _run_for_frames(function: Callable[[int], None], indices: Sequence[int], title: str) -> None:
    for _ in track_progress(map_in_threads(function, indices), title, len(indices)):
        pass
