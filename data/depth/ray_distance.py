"""Convert Hypersim's distances from the camera's centre into depth along its axis."""

import csv
import math
import re
from functools import lru_cache
from pathlib import Path

import numpy as np

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import read_text

_CAMERA_FILE = "metadata_camera_parameters.csv"
_DEFAULT_FOV = math.radians(60)
# The names that Taskonomy, Isaac Sim and others give to distance along the ray.
_RAY_DISTANCE_NAME = re.compile(r"euclidean|distance_to_camera|ray_?(distance|length)", re.IGNORECASE)


def is_hypersim(path: Path) -> bool:
    return path.name.endswith(".depth_meters.hdf5")


def convert_ray_distance(path: Path, depth: np.ndarray) -> np.ndarray:
    """Return `depth` along the camera's axis, or refuse a file that is named as distance along the ray."""
    if _RAY_DISTANCE_NAME.search(f"{path.parent.name}/{path.name}"):
        raise InputError(
            f"{path}: is named as distance from the camera's centre, but depth is measured along its axis; "
            "use the renderer's z-depth or, if it is that, rename it"
        )
    if not is_hypersim(path):
        return depth
    height, width = depth.shape
    u, v = (2 * (np.arange(side) + 0.5) / side - 1 for side in (width, height))
    x, y, z = (a * u - b * v[:, None] + c for a, b, c in _get_ray_matrix(path, height / width))
    return depth * (abs(z) / np.sqrt(x**2 + y**2 + z**2)).astype(np.float32)


def _get_ray_matrix(path: Path, aspect: float) -> np.ndarray:
    """Return the matrix that maps (u, v, 1), with u and v from -1 to 1 and v upwards, to a pixel's ray."""
    path = path.absolute()
    scenes = re.findall(r"ai_\d{3}_\d{3}", path.as_posix())
    table = next((file for directory in path.parents if (file := directory / _CAMERA_FILE).is_file()), None)
    if table is None or not scenes:
        half_width = math.tan(_DEFAULT_FOV / 2)
        return np.diag([half_width, half_width * aspect, -1])
    cameras = _read_cameras(table, table.stat().st_mtime_ns)
    if scenes[-1] not in cameras:
        raise InputError(f"{table}: has no row for the scene {scenes[-1]}")
    return cameras[scenes[-1]]


@lru_cache(maxsize=4)
def _read_cameras(table: Path, _mtime_ns: int) -> dict[str, np.ndarray]:
    rows = csv.DictReader(read_text(table, 2**24).strip().splitlines())
    keys = [f"M_cam_from_uv_{i}{j}" for i in "012" for j in "012"]
    try:
        values = {row["scene_name"]: [float(row[key]) for key in keys] for row in rows if row["scene_name"]}
        return {scene: np.asarray_chkfinite(matrix).reshape(3, 3) for scene, matrix in values.items()}
    except (KeyError, TypeError, ValueError, csv.Error) as error:
        raise InputError(
            f"{table}: lacks the columns scene_name and M_cam_from_uv_00 to M_cam_from_uv_22, or a number in "
            f"them ({error}); use the file as Hypersim publishes it"
        ) from error
