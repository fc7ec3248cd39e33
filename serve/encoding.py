"""Encodes a result as the body of an API response."""

import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy
from pydantic_core import to_json

from sigmadepth.common.errors import InputError
from sigmadepth.infer.files.outputs import (
    OutputMap,
    OutputOptions,
    build_maps,
    describe_result,
    downscale_result,
    get_depth_and_sigma_suffixes,
)
from sigmadepth.infer.files.writers import PNG16_MAX_VALUE, write_png16
from sigmadepth.infer.measured import describe_points
from sigmadepth.infer.result import Result
from sigmadepth.serve.schemas import JSON_TYPE, PNG_TYPE, PredictionInfo, PredictQuery

# A larger body waits for its client in a temporary file.
_MAX_IN_MEMORY_BYTES = 8 << 20
_MILLIMETRES_PER_METRE = 1000


class EncodedResult(NamedTuple):
    body: IO[bytes]
    file_name: str
    info: PredictionInfo


def encode_result(
    result: Result, query: PredictQuery, outputs: OutputOptions, media_type: str
) -> EncodedResult:
    """Encode the maps that `outputs` selects as `media_type`. They are computed one at a time, to save memory."""
    info = PredictionInfo.model_validate(
        describe_result(result) | {"points": describe_points(replace(result))}
    )
    if query.max_side is not None:
        result = downscale_result(result, query.max_side)
    # As for a video frame, shape_sigma is included only with `sigma_parts`.
    maps = {Path(suffix).stem: entry for suffix, entry in build_maps(result, outputs, is_frame=True).items()}
    depth_name, sigma_name = (Path(suffix).stem for suffix in get_depth_and_sigma_suffixes(result.relative))
    body = tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES)  # noqa: SIM115  (the response closes it)
    if media_type == PNG_TYPE:
        name = {"depth": depth_name, "sigma": sigma_name}.get(query.map, query.map)
        info.png_scale = _write_png(body, name, maps[name].compute(), query.png_scale, result.relative)
        return EncodedResult(body, f"{name}.png", info)
    if media_type == JSON_TYPE:
        _write_json(body, maps, info)
        return EncodedResult(body, f"{depth_name}.json", info)
    _write_npz(body, maps, info)
    return EncodedResult(body, f"{depth_name}.npz", info)


def _write_npz(body: IO[bytes], maps: dict[str, OutputMap], info: PredictionInfo) -> None:
    with zipfile.ZipFile(body, "w") as archive:

        def write_array(name: str, array: np.ndarray) -> None:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                # `npy.write_array` would copy the array, since `member` is not a real file.
                npy.write_array_header_1_0(member, npy.header_data_from_array_1_0(array))
                member.write(array.reshape(-1).view(np.uint8).data)

        for name, entry in maps.items():
            write_array(name, np.ascontiguousarray(entry.compute(), np.float32))
        write_array("info", np.array(info.model_dump_json()))


def _write_png(body: IO[bytes], name: str, values: np.ndarray, scale: float | None, relative: bool) -> float:
    """Write the map `name` as a 16-bit PNG, and return the factor that its `values` were multiplied by."""
    max_value = float(np.nanmax(values, initial=0))
    if scale is None:
        scale = PNG16_MAX_VALUE / (max_value or 1) if relative else _MILLIMETRES_PER_METRE
    if max_value * scale > PNG16_MAX_VALUE + 0.5:
        raise InputError(
            f"{name} reaches {max_value:.4g}, which overflows 16 bits at a png_scale of {scale:g}; "
            f"use a png_scale below {PNG16_MAX_VALUE / max_value:.4g}"
        )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "map.png")
        write_png16(path, values, scale)
        body.write(path.read_bytes())
    return scale


def _write_json(body: IO[bytes], maps: dict[str, OutputMap], info: PredictionInfo) -> None:
    body.write(to_json(info).removesuffix(b"}"))
    for name, entry in maps.items():
        body.write(b"," + to_json(name) + b":")
        _write_json_array(body, entry.compute())
    body.write(b"}")


def _write_json_array(body: IO[bytes], values: np.ndarray) -> None:
    """Write `values` row by row, since Python floats take eight times the memory of an array."""
    if values.ndim == 1:
        body.write(to_json(values.tolist(), inf_nan_mode="null"))
        return
    for index, row in enumerate(values):
        body.write(b"," if index else b"[")
        _write_json_array(body, row)
    body.write(b"]")
