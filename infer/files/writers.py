"""Writes results as 16-bit PNG, as PLY point clouds, as stacks of frames and as Kaggle rows."""

import base64
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from sigmadepth.common.errors import InputError
from sigmadepth.common.previews import encode_png

# 0 and 65535 both mean "no measurement" to readers.
PNG16_MAX_VALUE = 65534
KAGGLE_HEADER = ("id", "Depths")


def write_png16(path: Path, depth: np.ndarray, units_per_metre: float) -> None:
    valid = np.isfinite(depth) & (depth > 0)
    units = depth * np.float64(units_per_metre)
    np.rint(units, out=units).clip(min=1, out=units)[~valid] = 0
    if units.max() > PNG16_MAX_VALUE:
        max_depth = float(depth[valid].max())
        raise InputError(
            f"depth reaches {max_depth:.4g} m, but 16 bits hold only {PNG16_MAX_VALUE / units_per_metre:.4g} m "
            f"at {units_per_metre:g} units per metre; use a --png-scale below {PNG16_MAX_VALUE / max_depth:.4g}"
        )
    path.write_bytes(encode_png(units.astype(np.uint16)))


def write_ply(
    path: Path, chunks: Iterable[list[np.ndarray]], extra_names: list[str], point_count: int, unit: str
) -> None:
    """Write a binary PLY file.

    Args:
        path: The file to write.
        chunks: Lists of columns [N]: x, y, z, red, green, blue, and one for each of `extra_names`.
        extra_names: The names of further float properties.
        point_count: The total row count of `chunks`.
        unit: The coordinates' unit, for the header comment.
    """
    colours = ["red", "green", "blue"]
    properties = {name: "uchar" if name in colours else "float" for name in [*"xyz", *colours, *extra_names]}
    dtype = np.dtype([(name, "<f4" if kind == "float" else "u1") for name, kind in properties.items()])
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"comment unit: {unit}; x right, y down, z forward",
        f"element vertex {point_count}",
        *(f"property {kind} {name}" for name, kind in properties.items()),
        "end_header\n",
    ]
    with path.open("wb") as file:
        file.write("\n".join(header).encode("ascii"))
        for columns in chunks:
            np.rec.fromarrays(columns, dtype=dtype).tofile(file)


def append_to_stack(path: Path, frame: np.ndarray) -> None:
    """Append `frame` to the float32 `.npy` at `path`, so that a video's results never have to fit in memory."""
    if not path.exists():
        np.save(path, np.empty((0, *frame.shape), np.float32))
    with path.open("r+b") as file:
        npy.read_magic(file)
        (frame_count, *shape), _, dtype = npy.read_array_header_1_0(file)
        if tuple(shape) != frame.shape:
            raise InputError(f"its frames change size: expected shape {tuple(shape)}, but got {frame.shape}")
        # NumPy pads its header so that the first axis can grow in place.
        file.seek(0)
        npy.write_array_header_1_0(
            file, {"descr": dtype.str, "fortran_order": False, "shape": (frame_count + 1, *shape)}
        )
        file.seek(0, 2)
        file.write(np.ascontiguousarray(frame, dtype).data)


def get_kaggle_id(image: Path) -> str:
    """Return the id of `image` in an ETHZ CIL submission, which is the stem of its depth file."""
    name = image.stem.removesuffix("_rgb").removesuffix("_depth") + "_depth"
    # Spreadsheets would evaluate such a name as a formula.
    return f"'{name}" if name.lstrip(" ")[0] in "=+-@\t\r\n" else name


def encode_kaggle_row(image: Path, depth: np.ndarray) -> tuple[str, str]:
    """Return the row of `image` in an ETHZ CIL submission: its id, and `depth` as compressed text.

    The format needs a number for every pixel, so invalid pixels get the median depth.
    """
    if np.isnan(depth).any():
        depth = np.nan_to_num(depth, nan=np.nanmedian(depth))
    values = ",".join(map("{:.2f}".format, depth.ravel().tolist()))
    return get_kaggle_id(image), base64.b64encode(zlib.compress(values.encode())).decode()
