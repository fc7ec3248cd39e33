"""Applies measured distances to results, and reports which were used or rejected."""

import os
from typing import Any

import numpy as np

from sigmadepth.common.errors import InputError
from sigmadepth.data.points.measurements import MeasuredPoints
from sigmadepth.infer.result import Result

_MAX_LISTED_COUNT = 1000


def split_measurements(
    image_count: int, points: Any, sensor_depth: Any, sensor_noise: Any
) -> list[tuple[Any, Any, Any]]:
    """Split per-list `points`, `sensor_depth` and `sensor_noise` into one tuple for each image."""
    if not isinstance(sensor_noise, list | tuple) and not getattr(sensor_noise, "ndim", 0):
        sensor_noise = [sensor_noise] * image_count
    points = _split_by_image(image_count, points, "points")
    sensor_depth = _split_by_image(image_count, sensor_depth, "sensor_depth")
    sensor_noise = _split_by_image(image_count, sensor_noise, "sensor_noise")
    if image_count > 1 and any(map(_is_single_point, points)):
        raise InputError("For a list of images, points must be a list with an array [N, 3] for each image")
    return list(zip(points, sensor_depth, sensor_noise, strict=True))


def apply_measurements(result: Result, measured: MeasuredPoints | None) -> Result:
    """Return `result` corrected by `measured`, or unchanged if there are no measurements."""
    return result.with_measurements(measured) if measured is not None and measured.count else result


def describe_points(result: Result) -> dict[str, Any] | None:
    """Return the point counts and the first rejected points with their predicted depth, or None without points."""
    measured = result.measured
    if measured is None or result.rejected is None:
        return None
    rejected = measured.get_points(result.size, result.rejected)[:_MAX_LISTED_COUNT]
    columns, rows = np.rint(rejected[:, :2]).clip(0, np.subtract(result.size[::-1], 1)).astype(int).T
    rejected_points = [
        {"x": x, "y": y, "metres": metres, "depth": float(depth) if np.isfinite(depth) else None}
        for (x, y, metres), depth in zip(rejected.tolist(), result.depth[rows, columns], strict=True)
    ]
    if measured.lines:
        for entry, index in zip(rejected_points, np.flatnonzero(result.rejected).tolist(), strict=False):
            entry["row"] = measured.lines[index]
    return {
        "given": measured.count,
        "used": int(result.points_used),
        "rejected": int(result.rejected.sum()),
        "sensor_noise": measured.noise if isinstance(measured.noise, float) else None,
        "warning": result.points_warning,
        "rejected_points": rejected_points,
    }


def _split_by_image(image_count: int, values: Any, name: str) -> list[Any]:
    if values is None:
        return [None] * image_count
    if (
        isinstance(values, str | os.PathLike | dict)
        or not hasattr(values, "__len__")
        or len(values) != image_count
    ):
        raise InputError(
            f"For a list of {image_count} images, {name} must be a list with an entry for each, which may be None"
        )
    return list(values)


def _is_single_point(points: Any) -> bool:
    if isinstance(points, list | tuple):
        return len(points) == 3 and np.isscalar(points[0])
    return getattr(points, "shape", None) == (3,)
