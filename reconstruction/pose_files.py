"""Readers for the files in which trackers and structure-from-motion tools store camera poses."""

import json
import re
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import read_text, wrap_read_errors
from sigmadepth.common.paths import get_natural_sort_key
from sigmadepth.data.discovery.frames import NUMBER, Frames
from sigmadepth.data.formats.tables import Schema, TableReader, parse_number
from sigmadepth.reconstruction.colmap import describe_camera, get_pose, import_pycolmap
from sigmadepth.reconstruction.conventions import PoseConvention, has_pose, invert_poses

_MAX_FILE_BYTES = 64 * 2**20
# Rotations that were integrated in float32, or printed with few digits, are this far from orthonormal.
_ROTATION_TOLERANCE = 0.02
_VALUE = re.compile(r"(?i)[-+]?(?:(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?|nan|inf)")
_POSE_COLUMNS = ("timestamp", "x", "y", "z", "qx", "qy", "qz", "qw")
_CAMERA_COLUMNS = ("fx", "fy", "cx", "cy")
_TRAJECTORY_SCHEMA = Schema(
    {"timestamp": "timestamp|time|t"}
    | {axis: f"[tp]?{axis}" for axis in "xyz"}
    | {name: name for name in ("qx", "qy", "qz", "qw", "frame", *_CAMERA_COLUMNS)},
    [_POSE_COLUMNS],
    _VALUE,
    is_numeric=True,
)
_COLMAP_DIRECTORIES = (".", "0", "sparse", "sparse/0")
_COLMAP_FILES = ("images.bin", "images.txt")
_FORMATS = (
    "a TUM trajectory, Stray Scanner's odometry.csv, ARKitScenes' .traj, a COLMAP model, transforms.json, "
    "or 4×4 matrices"
)


class PoseFile(NamedTuple):
    """`matrices` [M, 4, 4] in `convention`, NaN where the tracker was lost, and what identifies the frame of each.

    `camera` is a value for `Intrinsics.parse`, if the format has one. `counts_hidden_frames` is set if
    `frame_numbers` include the frames that a video's edit list hides.
    """

    name: str
    matrices: np.ndarray
    convention: PoseConvention = "opencv"
    is_metric: bool = True
    timestamps: np.ndarray | None = None
    image_names: list[str] | None = None
    frame_numbers: Frames | None = None
    counts_hidden_frames: bool = False
    camera: Any = None


def read_pose_file(path: Path) -> PoseFile:
    """Read the poses at `path`, which is a file or a directory in one of `_FORMATS`."""
    try:
        with wrap_read_errors(path):
            file = _read_directory(path) if path.is_dir() else _read_file(path)
        return file._replace(matrices=validate_matrices(file.matrices))
    except InputError as error:
        raise InputError(str(error) if str(error).startswith(str(path)) else f"{path}: {error}") from error


def validate_matrices(matrices: np.ndarray) -> np.ndarray:
    """Return rigid transforms [M, 3 or 4, 4] as [M, 4, 4] with exact rotations, and NaN for any that is not finite."""
    if matrices.shape[1:] not in ((3, 4), (4, 4)):
        raise InputError(f"expected matrices of shape [N, 4, 4], but got {list(matrices.shape)}")
    is_known = has_pose(matrices) & matrices.any((1, 2))
    if not is_known.any():
        raise InputError("has no valid pose")
    known = matrices[is_known]
    rotations = known[:, :3, :3]
    is_rigid = (abs(rotations @ rotations.mT - np.eye(3)) < _ROTATION_TOLERANCE).all((1, 2))
    is_rigid &= (np.linalg.det(rotations) > 0) & (abs(known[:, 3:] - (0, 0, 0, 1)) < 1e-4).all((1, 2))
    if not is_rigid.all():
        raise InputError(
            f"pose {np.flatnonzero(is_known)[is_rigid.argmin()]} is not a rotation and a translation with the last "
            "row 0 0 0 1; it may be transposed, mirrored, scaled or a projection matrix"
        )
    poses = np.full((len(matrices), 4, 4), np.nan)
    poses[is_known] = _compose_poses(Rotation.from_matrix(rotations), known[:, :3, 3])
    return poses


def _compose_poses(rotations: Rotation, translations: np.ndarray) -> np.ndarray:
    poses = np.tile(np.eye(4), (len(translations), 1, 1))
    poses[:, :3, :3] = rotations.as_matrix()
    poses[:, :3, 3] = translations
    return poses


def _read_directory(directory: Path) -> PoseFile:
    colmap_files = (f"{parent}/{name}" for parent in _COLMAP_DIRECTORIES for name in _COLMAP_FILES)
    for name in ("odometry.csv", "transforms.json", "groundtruth.txt", *colmap_files):
        if (directory / name).is_file():
            return _read_file(directory / name)
    paths = [
        path
        for path in sorted(directory.glob("[!.]*"))
        if path.suffix.lower() in (".txt", ".npy", ".csv") and NUMBER.search(path.stem)
    ]
    paths = [path for path in paths if "pose" in path.stem.lower()] or paths
    if not paths:
        raise InputError(f"holds no poses; expected {_FORMATS}")
    matrices = [_read_matrices(path) for path in paths]
    for path, matrix in zip(paths, matrices, strict=True):
        if len(matrix) != 1:
            raise InputError(f"{path}: expected one matrix, but got {len(matrix)}")
    numbers = [tuple(NUMBER.findall(path.stem)) for path in paths]
    return PoseFile(str(directory), np.concatenate(matrices), frame_numbers=numbers)


def _read_file(path: Path) -> PoseFile:
    suffix = path.suffix.lower()
    if path.name in _COLMAP_FILES:
        return _read_colmap_model(path.parent)
    if suffix == ".json":
        return _read_transforms(path)
    if suffix == ".traj":
        return _read_arkitscenes(path)
    if suffix != ".npy":
        text = read_text(path, _MAX_FILE_BYTES)
        rows = _split_rows(text)
        if "qw" in text[:10_000].lower() or (rows and len(rows[-1]) == len(_POSE_COLUMNS)):
            return _read_table(path, text)
    return PoseFile(str(path), _read_matrices(path))


def _split_rows(text: str) -> list[list[str]]:
    """Return the cells of each row that is no comment. Commas separate cells only if nothing else does."""
    # A spreadsheet's error value is no comment, or its row would vanish and shift the later poses.
    lines = [
        re.sub(r'#(?![A-Z/0]+[!?]|N/A).*|^sep=.*|["\[\]]', "", line).strip() for line in text.splitlines()
    ]
    has_separating_commas = "." in "".join(lines) or not any(re.search(r"\d[\s;]", line) for line in lines)
    separator = r"[\s;,]+" if has_separating_commas else r"[\s;]+"
    return [cells for line in lines if (cells := list(filter(None, re.split(separator, line))))]


def _read_numbers(path: Path, column_counts: tuple[int, ...]) -> np.ndarray:
    rows = _split_rows(read_text(path, _MAX_FILE_BYTES))
    if not rows:
        raise InputError(f"{path}: has no poses")
    for row in rows:
        if len(row) not in column_counts or len(row) != len(rows[0]):
            raise InputError(
                f"{path}: has a row of {len(row)} values, '{' '.join(row)[:60]}'; expected {_FORMATS}"
            )
    return np.array([[parse_number(cell, f"{path}: the value") for cell in row] for row in rows])


def _read_matrices(path: Path) -> np.ndarray:
    """Read matrices as an array, as one row of 12 or 16 numbers each, or as rows of 4."""
    if path.suffix.lower() == ".npy":
        with wrap_read_errors(path):
            matrices = np.load(path).astype(float)
        matrices = matrices[None] if matrices.ndim == 2 else matrices
    else:
        numbers = _read_numbers(path, (4, 12, 16))
        row_count = 3 if numbers.shape[1] == 12 or numbers.size == 12 else 4
        if numbers.size % (4 * row_count):
            raise InputError(
                f"{path}: has {len(numbers)} rows of 4 numbers, which are not whole 4×4 matrices"
            )
        matrices = numbers.reshape(-1, row_count, 4)
    if matrices.shape[1:] == (3, 4):
        return np.concatenate([matrices, np.tile([0, 0, 0, 1], (len(matrices), 1, 1))], 1)
    return matrices


def _read_table(path: Path, text: str) -> PoseFile:
    """Read a TUM trajectory or Stray Scanner's odometry. Both give the camera in the world, with OpenCV's axes."""
    table = TableReader(text, _TRAJECTORY_SCHEMA)
    rows = list(table.read_rows())
    if not rows:
        raise InputError("has no poses")

    def read_column(name: str, index: int) -> np.ndarray:
        return np.array([parse_number(cells[index], f"row {line}: {name}") for line, cells in rows])

    values = np.stack(list(map(read_column, _POSE_COLUMNS, table.required)), 1)
    norms = np.linalg.norm(values[:, 4:], axis=1)
    is_known = np.isfinite(values).all(1) & (norms > 0)
    if (is_invalid := is_known & (abs(norms - 1) > _ROTATION_TOLERANCE)).any():
        raise InputError(
            f"row {rows[is_invalid.argmax()][0]} has no unit quaternion; expected {' '.join(_POSE_COLUMNS)}"
        )
    matrices = np.full((len(rows), 4, 4), np.nan)
    matrices[is_known] = _compose_poses(Rotation.from_quat(values[is_known, 4:]), values[is_known, 1:4])
    file = PoseFile(str(path), matrices, timestamps=values[:, 0])
    if "frame" not in table.columns:
        return file
    camera: Any = calibration if (calibration := path.with_name("camera_matrix.csv")).is_file() else None
    if table.columns.keys() >= set(_CAMERA_COLUMNS):  # autofocus changes the focal length slightly
        camera = [float(np.median(read_column(name, table.columns[name]))) for name in _CAMERA_COLUMNS]
    numbers = [(f"{number:.0f}",) for number in read_column("frame", table.columns["frame"])]
    return file._replace(frame_numbers=list(numbers), counts_hidden_frames=True, camera=camera)


def _read_arkitscenes(path: Path) -> PoseFile:
    """Read rows of a timestamp, a rotation vector and a translation, which map the world to the camera."""
    values = _read_numbers(path, (7,))
    extrinsics = _compose_poses(Rotation.from_rotvec(values[:, 1:4]), values[:, 4:])
    return PoseFile(str(path), invert_poses(extrinsics), timestamps=values[:, 0])


def _read_transforms(path: Path) -> PoseFile:
    try:
        document = json.loads(read_text(path, _MAX_FILE_BYTES))
        names = [str(frame["file_path"]) for frame in document["frames"]]
        matrices = np.array([frame["transform_matrix"] for frame in document["frames"]], float)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"expected JSON with a file_path and a transform_matrix for each of its frames ({error})"
        ) from error
    has_camera = "fl_x" in document or any("fl_x" in frame for frame in document["frames"])
    return _create_named_poses(path, matrices, names, path if has_camera else None)._replace(
        convention="opengl"
    )


def _read_colmap_model(directory: Path) -> PoseFile:
    model = import_pycolmap().Reconstruction(directory)
    images = [image for image in model.images.values() if image.has_pose]
    cameras = {"frames": [describe_camera(camera) for camera in model.cameras.values()]}
    matrices = np.array([get_pose(image) for image in images]).reshape(-1, 4, 4)
    return _create_named_poses(directory, matrices, [image.name for image in images], cameras)


def _create_named_poses(path: Path, matrices: np.ndarray, names: list[str], camera: Any) -> PoseFile:
    """Return poses from structure from motion, whose unit is arbitrary, in the order of their images' names."""
    order = sorted(range(len(names)), key=lambda row: get_natural_sort_key(PurePosixPath(names[row]).name))
    names = [names[row] for row in order]
    return PoseFile(str(path), matrices[order], is_metric=False, image_names=names, camera=camera)
