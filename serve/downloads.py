"""The downloadable files, which are the outputs of `predict` at the photo's original resolution."""

import json
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from sigmadepth.data.formats.images import read_image_bytes
from sigmadepth.infer.files.clouds import PointCloudOptions
from sigmadepth.infer.files.output_directory import INFO_SUFFIX
from sigmadepth.infer.files.outputs import OutputFile, OutputOptions, build_photo_files, describe_result
from sigmadepth.infer.files.writers import PNG16_MAX_VALUE
from sigmadepth.infer.measured import describe_points
from sigmadepth.infer.result import Result
from sigmadepth.serve.responses import INTERVAL_PROBABILITY, has_interval
from sigmadepth.serve.uploads import Upload

ARCHIVE_SUFFIX = "all.zip"


def build_download_files(upload: Upload, result: Result) -> dict[str, OutputFile]:
    """Return the output files of `result` by file name suffix. The point cloud requires `result.camera`."""
    measured = result.measured
    max_depth = float(result.fused.depth.max())
    outputs = OutputOptions(
        png_scale=next((scale for scale in (1000, 100, 10) if max_depth * scale < PNG16_MAX_VALUE), 1),
        interval=INTERVAL_PROBABILITY if has_interval(result) else None,
        sigma_parts=True,
        weights=True,
        cloud=PointCloudOptions(),
    )
    photo = Path(upload.name)
    files = build_photo_files(result, outputs, photo.name, lambda: read_image_bytes(upload.data, upload.name))
    if measured is not None:
        files["points.csv"] = OutputFile(
            "your measured points, which the command sigmadepth predict takes with --points",
            lambda path: np.savetxt(path, measured.values, "%.7g", ",", header="x,y,metres", comments=""),
        )
    descriptions = {f"{upload.stem}_{suffix}": file.description for suffix, file in files.items()}

    def write_info(path: Path) -> None:
        info = {"photo": str(photo), "files": descriptions, "points": describe_points(result)}
        path.write_text(json.dumps(info | describe_result(result), indent=2))

    return files | {
        INFO_SUFFIX: OutputFile("the unit, the scale's sigma and the meaning of each file", write_info)
    }


def estimate_file_bytes(suffix: str, result: Result) -> int:
    """Return the approximate size of the file `suffix`, or 0 for a file that is small or is compressed."""
    if suffix.endswith(".ply"):  # x, y, z and the sigmas as floats, and the colour as bytes
        pixel_bytes = 4 * (4 + result.shape_calibrated) + 3
    elif suffix == "weights.npy":
        pixel_bytes = 4 * len(result.members)
    else:
        pixel_bytes = 4 * (suffix.endswith(".npy") and suffix != "rejected.npy")
    return pixel_bytes * result.size[0] * result.size[1]


def open_download(files: dict[str, OutputFile], stem: str, suffix: str) -> IO[bytes]:
    """Return the file `suffix` of `files`, or all of them for `ARCHIVE_SUFFIX`, as a temporary file."""
    download = tempfile.TemporaryFile()  # noqa: SIM115  (the response closes it)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, suffix)
        if suffix == ARCHIVE_SUFFIX:
            with zipfile.ZipFile(download, "w") as archive:
                for file_suffix, file in files.items():
                    file.write(path.with_name(file_suffix))
                    archive.write(path.with_name(file_suffix), f"{stem}_{file_suffix}")
        else:
            files[suffix].write(path)
            with path.open("rb") as content:
                shutil.copyfileobj(content, download)
    return download
