"""Validate measured distances for every entry point: points of x, y and metres, or a sensor's depth map."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from sigmadepth.common.errors import InputError
from sigmadepth.data.cameras.intrinsics import Camera
from sigmadepth.data.depth.units import PLAUSIBLE_IF_ASSUMED, PLAUSIBLE_IF_STATED, Encoding, convert_to_metres
from sigmadepth.data.discovery.names import SPREADSHEET_SUFFIXES
from sigmadepth.data.formats.arrays import ARRAY_SUFFIXES, to_channels_last
from sigmadepth.data.formats.depth import read_stored_depth
from sigmadepth.data.formats.images import read_stored_image
from sigmadepth.data.formats.orientation import apply_orientation
from sigmadepth.data.points.tables import TABLE_SUFFIXES, read_point_table
from sigmadepth.data.resize import is_same_aspect

type Size = tuple[int, ...]


@dataclass(frozen=True)
class MeasuredPoints:
    """Validated distances for one photo: points [N, 3] of x, y and metres, or a map [h, w] with 0 for none."""

    values: np.ndarray
    is_map: bool = False
    is_unit_stated: bool = False
    noise: float | np.ndarray | None = None
    source: Path | None = None
    lines: Sequence[int] = ()  # the line of each point in `source`, if that is a table

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self.values)) if self.is_map else len(self.values)

    def get_points(self, size: Size, mask: np.ndarray | None = None) -> np.ndarray:
        """Return x, y and metres [N, 3] in a photo of this size. `mask` is shaped like `Result.rejected`."""
        if not self.is_map:
            return self.values if mask is None else self.values[mask]
        rows, columns = np.nonzero(self.values if mask is None else mask)
        x = (columns + 0.5) * size[1] / self.values.shape[1] - 0.5
        y = (rows + 0.5) * size[0] / self.values.shape[0] - 0.5
        return np.stack([x, y, self.values[rows, columns]], axis=1)

    def convert_to_axial_depth(self, size: Size, camera: Camera) -> "MeasuredPoints":
        """Convert distances that were measured along each pixel's ray to depth along the optical axis."""
        x, y, metres = self.get_points(size).T
        lens = camera.get_intrinsics(*size[:2])
        depth = metres / np.hypot(1, np.hypot(*lens.compute_rays(x, y)))
        values = self.values.copy()
        values[values > 0 if self.is_map else np.s_[:, 2]] = depth
        return replace(self, values=values)


def load_measurements(
    size: Size,
    points: Any = None,
    sensor_depth: Any = None,
    sensor_noise: Any = None,
    encoding: Encoding | None = None,
    photo: Path | None = None,
) -> MeasuredPoints | None:
    """Validate `points` or `sensor_depth`, each an array or a path, for an upright photo of `size`.

    Returns None if neither is given. `photo` is the photo's file, whose EXIF rotation a depth file may share.
    """
    encoding = encoding or Encoding()
    if points is not None and sensor_depth is not None:
        raise InputError("Expected either points or sensor_depth for an image, not both")
    if (value := sensor_depth if points is None else points) is None:
        return None
    if isinstance(value, str | os.PathLike):
        path = Path(value).expanduser()
        try:
            measured = replace(_read_file(path, size, encoding, photo), source=path)
        except InputError as error:
            raise InputError(f"{path}: {str(error).removeprefix(f'{path}: ')}") from error
    elif points is None:
        measured = _validate_map(Path("sensor_depth"), _to_array(value, "sensor_depth"), size, encoding)
    else:
        measured = _validate_points(_to_array(value, "points"), size, encoding)
    shape = measured.values.shape if measured.is_map else (measured.count,)
    return replace(measured, noise=validate_sensor_noise(sensor_noise, shape))


def validate_sensor_noise(noise: Any, shape: Size = ()) -> float | np.ndarray | None:
    """Return None, one fraction of depth, or an array of `shape` with one for each measurement."""
    if noise is None:
        return None
    values = _to_array(noise, "sensor_noise").astype(np.float64)
    if values.shape not in ((), shape):
        raise InputError(f"sensor_noise must be a scalar or have the shape {shape}, but got {values.shape}")
    if (invalid := values[~((values >= 0) & (values <= 0.5))]).size:
        raise InputError(f"sensor_noise is a share of depth from 0 to 0.5, such as 0.01, not {invalid[0]:g}")
    return values if values.ndim else float(values)


def _read_file(path: Path, size: Size, encoding: Encoding, photo: Path | None) -> MeasuredPoints:
    if path.suffix.lower() in SPREADSHEET_SUFFIXES:
        raise InputError("is a spreadsheet; save it as CSV")
    if path.suffix.lower() in TABLE_SUFFIXES:
        points, lines, is_stated = read_point_table(path, encoding.stated_scale)
        return _validate_points(points, size, replace(encoding, stated_scale=1 if is_stated else None), lines)
    stored, orientation = read_stored_depth(path)
    if path.suffix.lower() in ARRAY_SUFFIXES and stored.shape[1] == 3:
        if len(stored) == 3 and stored[:, :2].max() < 10:
            raise InputError("could be a 3×3 depth map or three points; save it as TIFF or as CSV")
        return _validate_points(stored, size, encoding)
    # Phones store the map as they store the photo, whose EXIF orientation then applies to both.
    orientation = read_stored_image(photo)[1] if orientation == 1 and photo and photo.is_file() else 1
    rotated = apply_orientation(stored, orientation)
    if orientation != 1 and rotated.shape == stored.shape:
        raise InputError(
            "has an ambiguous orientation, since the photo has an EXIF rotation; save both upright"
        )
    return _validate_map(path, rotated if is_same_aspect(rotated.shape, size) else stored, size, encoding)


def _validate_points(
    array: np.ndarray, size: Size, encoding: Encoding, lines: Sequence[int] = ()
) -> MeasuredPoints:
    array = array.reshape(-1, 3) if array.shape == (3,) or not array.size else array
    if array.shape[1:] != (3,):
        raise InputError(f"expected points [N, 3], not {array.shape}; transpose them, or pass sensor_depth")
    array = array.astype(np.float64) / [1, 1, encoding.stated_scale or 1]
    height, width = size[:2]
    xy = array[:, :2]
    if (np.abs(xy) <= 1).all() and (xy != xy.round()).any():
        raise InputError(f"x and y appear to be normalised; expected pixels of the {width}×{height} photo")
    if len(xy) >= 16 and ((xy >= 0) & (xy < [width / 16, height / 16])).all():
        raise InputError(f"x and y appear to be cells of a coarser grid; expected pixels of {width}×{height}")
    # A photo spans -0.5 to width - 0.5 here, and 0 to width in some tools, so both are accepted.
    outside = f"lies outside the {width}×{height} photo; x and y may be swapped, or for another resolution"
    for cause, is_valid in {
        "is not finite; omit what was not measured": np.isfinite(array).all(1),
        "has no distance from 0.0001 to 100,000 m": (array[:, 2] >= 1e-4) & (array[:, 2] <= 1e5),
        outside: ((xy >= -0.5) & (xy < [width, height])).all(1),
    }.items():
        for index in np.flatnonzero(~is_valid)[:1].tolist():
            name = f"row {lines[index]}" if lines else f"point {index}"
            raise InputError(f"{name} ({', '.join(f'{value:g}' for value in array[index])}) {cause}")
    is_stated = encoding.stated_scale is not None
    low, high = PLAUSIBLE_IF_STATED if is_stated else PLAUSIBLE_IF_ASSUMED
    if len(array) and not low <= (median := np.median(array[:, 2])) <= high:
        raise InputError(
            f"the median distance is {median:.4g} m, but expected {low:g} to {high:g} m. Set depth_scale "
            "(--depth-scale) to 1 for metres or 1000 for millimetres, or use a header such as x,y,mm"
        )
    array[:, :2] = xy.clip(0, [width - 1, height - 1])
    is_near = array[:, 2] < (encoding.max_depth or np.inf)
    return MeasuredPoints(array[is_near], is_unit_stated=is_stated, lines=list(compress(lines, is_near)))


def _validate_map(path: Path, stored: np.ndarray, size: Size, encoding: Encoding) -> MeasuredPoints:
    channels = to_channels_last(path, stored)
    if channels.shape[2] != 1 or (channels.shape[1] == 3 and len(channels) > 8):
        raise InputError(f"{path}: expected a map [h, w], not {stored.shape}; pass x, y and metres as points")
    depth, sky_count = convert_to_metres(path, channels[..., 0], encoding)
    if sky_count and not (depth.any() or encoding.max_depth or np.isinf(stored).any() or 65535 in stored):
        raise InputError(f"{path}: all its values are classified as sky; for millimetres, set depth_scale")
    # The zones of a time-of-flight chip are not square, so such a grid needs only the photo's orientation.
    is_grid = max(depth.shape) <= 64 and (size[0] - size[1]) * (len(depth) - depth.shape[1]) >= 0
    if not (is_grid or is_same_aspect(depth.shape, size)):
        raise InputError(
            f"{path}: is {depth.shape[1]}×{len(depth)}, another aspect ratio or orientation than the upright "
            f"photo's {size[1]}×{size[0]}; crop or rotate it to the same view"
        )
    is_stated = stored.dtype.kind != "f" or bool(encoding.stated_scale or encoding.float_scale)
    return MeasuredPoints(depth, is_map=True, is_unit_stated=is_stated)


def _to_array(values: Any, name: str) -> np.ndarray:
    if hasattr(values, "detach"):  # a tensor, which may be on a GPU, or of a dtype that NumPy lacks
        values = values.detach().cpu().double() if values.is_floating_point() else values.cpu()
    try:
        array = np.ma.filled(values, 0) if np.ma.isMaskedArray(values) else np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} must be an array of numbers with rows of equal length") from error
    if array.dtype.kind not in "uif":
        raise InputError(f"{name} must hold plain numbers, not {array.dtype} values")
    return array.astype(np.float64) if isinstance(values, list | tuple) else array
