"""Camera poses from pycolmap's structure from motion, and from the models that COLMAP stores."""

import signal
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sigmadepth.common.progress import show_progress
from sigmadepth.data.cameras.intrinsics import Intrinsics
from sigmadepth.reconstruction.tracking import Observations

# COLMAP puts the first pixel's centre at (0.5, 0.5).
PIXEL_CENTRE = 0.5
_MAX_FEATURE_COUNT = 3000
# Each image is matched with those 1, 2, 4 and so on after it, up to this many.
_MATCHED_IMAGE_COUNT = 6
# The model grows by this factor between two global bundle adjustments, as in COLMAP's settings for video.
_GLOBAL_ADJUSTMENT_RATIO = 1.4
_FATAL_LOG_LEVEL = 3


class SparseModel(NamedTuple):
    """The camera-to-world `poses` [N, 4, 4] of N images, NaN if unregistered, and each image's SIFT tracks."""

    poses: np.ndarray
    observations: list[Observations]
    camera: Intrinsics


def import_pycolmap() -> Any:
    """Import pycolmap and undo its handler of SIGTERM, which would exit without removing temporary files."""
    handler = signal.getsignal(signal.SIGTERM)
    import pycolmap

    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)
    return pycolmap


def estimate_poses(image_paths: Sequence[Path], camera: Intrinsics | None) -> SparseModel | None:
    """Return the largest model that pycolmap finds, or None if it finds none.

    Args:
        image_paths: Images in one directory, whose names sort in the order of capture.
        camera: Their intrinsics, or None to estimate the focal length.
    """
    pycolmap = import_pycolmap()
    directory = image_paths[0].parent
    names = [path.name for path in image_paths]
    reader = {"camera_model": "SIMPLE_PINHOLE"}
    if camera is not None:
        parameters = (camera.fx, camera.fy, camera.cx + PIXEL_CENTRE, camera.cy + PIXEL_CENTRE)
        reader = {"camera_model": "PINHOLE", "camera_params": ",".join(map(str, parameters))}
    mapping = {
        "random_seed": 0,
        "extract_colors": False,
        "ba_refine_focal_length": camera is None,
        "ba_global_frames_ratio": _GLOBAL_ADJUSTMENT_RATIO,
        "ba_global_points_ratio": _GLOBAL_ADJUSTMENT_RATIO,
        "mapper": {"abs_pose_refine_focal_length": camera is None},
    }
    log_level = pycolmap.logging.minloglevel
    pycolmap.logging.minloglevel = _FATAL_LOG_LEVEL
    try:
        with tempfile.TemporaryDirectory(dir=directory) as workspace:
            database = Path(workspace, "database.db")
            with show_progress("Matching keyframes"):
                extraction = {"sift": {"max_num_features": _MAX_FEATURE_COUNT}}
                pycolmap.extract_features(
                    database, directory, names, pycolmap.CameraMode.SINGLE, reader, extraction
                )
                pycolmap.match_sequential(
                    database,
                    pairing_options={"overlap": _MATCHED_IMAGE_COUNT},
                    verification_options={"ransac": {"random_seed": 0}},
                )
            with show_progress("Estimating poses", len(names)) as advance:
                models = pycolmap.incremental_mapping(
                    database, directory, workspace, mapping, next_image_callback=advance
                )
    finally:
        pycolmap.logging.minloglevel = log_level
    if not models:
        return None
    model = max(models.values(), key=lambda model: model.num_reg_images())
    images = {image.name: image for image in model.images.values() if image.has_pose}
    return SparseModel(
        np.stack([get_pose(images[name]) if name in images else np.full((4, 4), np.nan) for name in names]),
        [_get_observations(images.get(name)) for name in names],
        camera or Intrinsics.parse(describe_camera(next(iter(model.cameras.values())))),
    )


def get_pose(image: Any) -> np.ndarray:
    """Return the camera-to-world matrix of a `pycolmap.Image`."""
    return np.vstack([image.cam_from_world().inverse().matrix(), [0, 0, 0, 1]])


def describe_camera(camera: Any) -> dict[str, Any]:
    """Return a `pycolmap.Camera` as a calibration that `Intrinsics.parse` reads."""
    names = [
        {"fx": "fl_x", "fy": "fl_y", "k": "k1"}.get(name, name) for name in camera.params_info.split(", ")
    ]
    fields = dict(zip(names, camera.params.tolist(), strict=True))
    return fields | {"model": camera.model.name, "width": camera.width, "height": camera.height}


def _get_observations(image: Any) -> Observations:
    points = [] if image is None else image.get_observation_points2D()
    track_ids, rows = np.unique(np.array([point.point3D_id for point in points], int), return_index=True)
    pixels = np.array([point.xy for point in points], np.float32).reshape(-1, 2)
    return Observations(track_ids, pixels[rows] - PIXEL_CENTRE)
