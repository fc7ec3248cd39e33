"""Saves one result in an output directory, for `predict` and `Result.save`."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import wrap_write_errors
from sigmadepth.common.staging import create_staging_directory
from sigmadepth.data.formats.images import read_image
from sigmadepth.data.validation.duplicates import compute_signature
from sigmadepth.infer.files.output_directory import INFO_SUFFIX, OutputDirectory, StagedOutput
from sigmadepth.infer.files.outputs import OutputOptions, build_photo_files, describe_result
from sigmadepth.infer.measured import describe_points
from sigmadepth.infer.result import Result


def write_photo_files(
    result: Result,
    directory: OutputDirectory,
    staged: StagedOutput,
    outputs: OutputOptions,
    caption: str,
    read_pixels: Callable[[], np.ndarray],
) -> None:
    """Write the files of `result` into `staged`, and fill its record. The other arguments are `build_photo_files`'s."""
    assert result.photo is not None
    points = describe_points(result)
    if points and result.measured and result.measured.source:
        points = directory.identify_source(result.measured.source) | points
    staged.info |= describe_result(result)
    staged.info |= {"points": points, "source_signature": compute_signature(result.photo).hex()}
    if result.frame_index is not None:
        staged.info |= {"frame_index": result.frame_index, "timestamp": result.timestamp}
    for suffix, file in build_photo_files(result, outputs, caption, read_pixels).items():
        file.write(staged.directory / suffix)
        staged.info["files"][suffix] = file.description


def save_result(
    result: Result, output_directory: Path, name: str | None, outputs: OutputOptions
) -> dict[str, Path]:
    """Implement `Result.save`."""
    outputs.require_metres_if_needed(result.relative)
    if outputs.cloud is not None and result.camera is None:
        raise InputError("ply needs the photo's camera; pass fov or intrinsics when predicting")
    if name is not None and (not name.strip() or name.startswith(".") or not set(name).isdisjoint("/\\\0")):
        raise InputError(f"name must be a file stem without a directory or a leading dot, but got {name!r}")
    if (photo := result.photo) is None:
        raise InputError("This result has no photo, which its record needs")
    source = result.source
    image_file = source if source and result.timestamp is None and source.is_file() else None
    name = name or _derive_stem(result)
    virtual_input = Path(f"{name}.image")  # `OutputDirectory` removes one suffix

    def read_pixels() -> np.ndarray:
        return read_image(image_file) if image_file else cv2.resize(photo, result.size[::-1])

    with wrap_write_errors(output_directory), create_staging_directory(output_directory) as staging:
        directory = OutputDirectory(output_directory, staging, [virtual_input], [source] if source else [])
        if image_file:
            identity = directory.identify_source(image_file)
        else:
            identity = {"source": name, "source_sha256": hashlib.sha256(photo.tobytes()).hexdigest()}
        with directory.stage_output(virtual_input, identity) as staged:
            caption = image_file.name if image_file else name
            write_photo_files(result, directory, staged, outputs, caption, read_pixels)
    suffixes = [*staged.info["files"], INFO_SUFFIX]
    return {suffix: output_directory / f"{staged.stem}_{suffix}" for suffix in suffixes}


def _derive_stem(result: Result) -> str:
    if result.source is not None and result.timestamp is None:
        return result.source.stem
    if result.frame_index is None:
        return "image"
    return f"{result.source.stem if result.source else 'frame'}_{result.frame_index:06}"
