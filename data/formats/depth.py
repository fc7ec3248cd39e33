"""Decode the values in a depth file. `data/depth/units.py` converts them to metres."""

from pathlib import Path

import cv2
import numpy as np
from PIL import TiffImagePlugin

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import wrap_read_errors
from sigmadepth.data.discovery.names import DEPTH_SUFFIXES
from sigmadepth.data.formats.arrays import ARRAY_SUFFIXES, read_array, to_channels_last
from sigmadepth.data.formats.exr import read_exr
from sigmadepth.data.formats.images import open_image, read_orientation
from sigmadepth.data.formats.kitti_lidar import project_scan
from sigmadepth.data.formats.orientation import apply_orientation
from sigmadepth.data.limits import validate_size

# Measured depth comes before the in-painted `depths` of NYU's labelled file.
_ARRAY_NAMES = ("depth", "rawdepths", "depths", "depth_map", "depthmap")


def read_stored_depth(path: Path, frame: int | None = None) -> tuple[np.ndarray, int]:
    """Return the upright values [H, W] in their stored dtype, and the file's EXIF orientation."""
    suffix = path.suffix.lower()
    orientation = 1
    if frame is not None or suffix in ARRAY_SUFFIXES:
        values = read_array(path, _ARRAY_NAMES, frame)
    elif suffix == ".exr":
        values = read_exr(path)
    elif suffix == ".bin" and path.parent.parent.name == "velodyne_points":
        values = project_scan(path)
    elif suffix in {".tif", ".tiff"}:
        values = _read_tiff(path)
    elif suffix in DEPTH_SUFFIXES:
        values, orientation = _read_raster(path)
    else:
        raise InputError(
            f"{path}: not a format that holds depth ({', '.join(sorted(DEPTH_SUFFIXES))}); "
            "it may be a preview, or image and depth may be swapped"
        )
    return apply_orientation(select_depth_channel(path, values), orientation), orientation


def select_depth_channel(path: Path, values: np.ndarray) -> np.ndarray:
    channels = to_channels_last(path, values)[..., :3]
    if channels.shape[2] > 1 and not np.array_equal(channels[..., 1:], channels[..., :-1], equal_nan=True):
        raise InputError(
            f"{path}: is in colour, so it is a colourised preview or a photo; "
            "use the depth file that it was made from"
        )
    return channels[..., 0]


def _read_raster(path: Path) -> tuple[np.ndarray, int]:
    with open_image(path, path) as image:
        orientation = read_orientation(image)
        # Pillow keeps only 8 bits of a PNG with several channels, and stretches a PGM by its stated maximum.
        # OpenCV would apply a PFM's scale.
        is_exact = image.mode == "F" or (image.mode[0] == "I" and image.format != "PPM")
        return np.asarray(image) if is_exact else _decode_with_opencv(path), orientation


def _read_tiff(path: Path) -> np.ndarray:
    """Decode with OpenCV, since Pillow cannot open the float64 files that NumPy users write."""
    with wrap_read_errors(path), path.open("rb") as file:
        header = file.read(16)
        is_bigtiff = header[2:3] == b"+"
        tags = TiffImagePlugin.ImageFileDirectory_v2(header if is_bigtiff else header[:8])
        file.seek(tags.next)
        tags.load(file)
        validate_size(path, tags[TiffImagePlugin.IMAGELENGTH], tags[TiffImagePlugin.IMAGEWIDTH])
        return _decode_with_opencv(path)


def _decode_with_opencv(path: Path) -> np.ndarray:
    values = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise InputError(f"{path}: damaged or truncated")
    return values
