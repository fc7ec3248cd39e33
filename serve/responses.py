"""Serialises a result as the images and values of the JSON responses."""

import base64
from dataclasses import replace
from typing import Any

import cv2
import numpy as np

from sigmadepth.common.colours import ColourScale, find_dominant_members, get_member_colours
from sigmadepth.common.previews import encode_png
from sigmadepth.infer.files.outputs import OOD_WARNING, create_colour_scales, downscale_result, limit_size
from sigmadepth.infer.measured import describe_points
from sigmadepth.infer.result import Result

INTERVAL_PROBABILITY = 0.9
# The maximum side length of the preview images, and of the value maps that the readout shows until
# `serialise_pixel` has answered.
_MAX_PREVIEW_SIDE = 1280
_MAX_VALUE_MAP_SIDE = 640


def has_interval(result: Result) -> bool:
    return result.calibrated and result.calibration.supports_probability(INTERVAL_PROBABILITY)


def serialise_photo(result: Result) -> dict[str, Any]:
    """Return the data that is independent of measured points: the photo and the dominant member per pixel."""
    photo = result.photo
    assert photo is not None
    preview = downscale_result(result, _MAX_PREVIEW_SIDE)
    weights = preview.weights
    dominant_members = find_dominant_members(weights)
    valid_count = max(int(np.count_nonzero(preview.valid)), 1)
    pixels = cv2.resize(photo, limit_size(photo.shape, _MAX_PREVIEW_SIDE)[::-1], interpolation=cv2.INTER_AREA)
    return {
        "height": result.size[0],
        "width": result.size[1],
        "has_invalid": not preview.valid.all(),
        "warning": OOD_WARNING if result.unfamiliar else None,
        "pictures": {
            "photo": _encode_data_url(pixels),
            "winner": _encode_data_url(get_member_colours(dominant_members)),
        },
        "values": _encode_maps(
            {"winner": np.where(preview.valid, dominant_members, np.nan), "weight": weights.max(0)}
        ),
        "members": [
            {
                "name": name,
                "colour": get_member_colours(np.array(index)).tolist(),
                "won": np.count_nonzero(dominant_members == index) / valid_count,
                "mean_weight": float(weights[index].sum(where=preview.valid, dtype=np.float64)) / valid_count,
            }
            for index, name in enumerate(result.members)
        ],
    }


def serialise_maps(result: Result, uncorrected: Result) -> dict[str, Any]:
    """Return the depth and sigma maps. `uncorrected` is the same result without measured points."""
    preview = downscale_result(result, _MAX_PREVIEW_SIDE)
    uncorrected_sample = downscale_result(uncorrected, _MAX_VALUE_MAP_SIDE // 4)
    # Fit the colour scales to both results, so that a global change in depth or sigma stays visible.
    samples = [
        downscale_result(result, _MAX_VALUE_MAP_SIDE // 4),
        *[uncorrected_sample] * (uncorrected_sample.relative == result.relative),
    ]
    depth_scale, sigma_scale = create_colour_scales(
        np.stack([sample.depth for sample in samples]),
        np.stack([sample.sigma for sample in samples]),
        result.relative,
    )
    maps = {"depth": (preview.depth, depth_scale), "sigma": (preview.sigma, sigma_scale)}
    if result.shape_calibrated:
        maps["shape"] = preview.shape_sigma, sigma_scale
    values = {name: array for name, (array, _) in maps.items()}
    if has_interval(result):
        values["low"], values["high"] = preview.interval(INTERVAL_PROBABILITY)
    return {
        "relative": result.relative,
        "calibrated": result.calibrated,
        "fov": result.fov,
        "fov_source": result.fov_source,
        "probability": INTERVAL_PROBABILITY,
        "scale_sigma": float(result.scale_sigma) if result.shape_calibrated else None,
        # The median of sigma / depth, before and after point correction.
        "typical_sigma": [
            _compute_median_relative_sigma(uncorrected_sample),
            _compute_median_relative_sigma(samples[0]),
        ],
        "pictures": {
            name: _encode_data_url(scale.apply_colormap(array)) for name, (array, scale) in maps.items()
        },
        "scales": {name: _build_legend(scale) for name, (_, scale) in maps.items()},
        "values": _encode_maps(values),
    }


def serialise_points(result: Result) -> dict[str, Any]:
    """Return each measured point's depth and whether it was rejected, and the rejected points' predicted depth."""
    if result.measured is None or result.rejected is None:
        return {"metres": [], "rejected": [], "predicted": {}, "warning": None}
    description = describe_points(result) if result.rejected.any() else None
    depths = [point["depth"] for point in description["rejected_points"]] if description else []
    return {
        "metres": result.measured.values[:, 2].tolist(),
        "rejected": result.rejected.tolist(),
        "predicted": dict(zip(np.flatnonzero(result.rejected).tolist(), depths, strict=True)),
        "warning": result.points_warning,
    }


def serialise_pixel(result: Result, x: int, y: int) -> dict[str, float | None]:
    """Return the values of one pixel of the full-resolution maps, which are None if it shows no scene."""
    # Each map is read from a copy of `result`, which frees it at once.
    pixel = replace(result, size=(1, 1))
    pixel.depth = replace(result).depth[y, x].reshape(1, 1)
    pixel.sigma = replace(result).sigma[y, x].reshape(1, 1)
    values = {"depth": pixel.depth, "sigma": pixel.sigma}
    if result.shape_calibrated:
        values["shape"] = replace(result).shape_sigma[y, x]
    if has_interval(result):
        values["low"], values["high"] = pixel.interval(INTERVAL_PROBABILITY)
    return {name: value.item() if np.isfinite(value) else None for name, value in values.items()}


def _compute_median_relative_sigma(result: Result) -> float:
    ratios = (result.sigma / result.depth)[result.valid]
    return float(np.median(ratios)) if ratios.size else 0.0


def _encode_maps(maps: dict[str, np.ndarray]) -> dict[str, dict[str, Any]]:
    encoded = {}
    for name, array in maps.items():
        height, width = limit_size(array.shape, _MAX_VALUE_MAP_SIDE)
        resized = cv2.resize(array.astype("<f4"), (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
        encoded[name] = {
            "height": height,
            "width": width,
            "data": base64.b64encode(resized.tobytes()).decode(),
        }
    return encoded


def _build_legend(scale: ColourScale) -> dict[str, Any]:
    return {
        "ticks": scale.sample_values(3).tolist(),
        "bar": _encode_data_url(scale.apply_colormap(scale.sample_values(256)[None])),
    }


def _encode_data_url(pixels: np.ndarray) -> str:
    return f"data:image/png;base64,{base64.b64encode(encode_png(pixels)).decode()}"
