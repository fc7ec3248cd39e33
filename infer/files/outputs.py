"""The files that `predict` writes for one result."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sigmadepth.common.colours import ColourScale
from sigmadepth.common.errors import InputError
from sigmadepth.common.output_files import validate_output_paths
from sigmadepth.common.previews import MAX_PANEL_SIDE, PointMarkers, draw_preview, encode_png
from sigmadepth.data.cameras.intrinsics import Camera
from sigmadepth.data.depth.units import validate_depth_scale
from sigmadepth.infer.files.clouds import PointCloudOptions
from sigmadepth.infer.files.output_directory import PREVIEW_IMAGE
from sigmadepth.infer.files.writers import PNG16_MAX_VALUE, write_png16
from sigmadepth.infer.frames import validate_frame_stride
from sigmadepth.infer.result import Result

OOD_WARNING = "Unlike the training images: trust it less."
RELATIVE_DEPTH_DESCRIPTION = (
    "relative depth, which has no unit and compares only within one image; larger is farther"
)


@dataclass(frozen=True)
class OutputOptions:
    """The options of `predict` that select the files to write in addition to depth and sigma."""

    previews: bool = True
    colour_range: tuple[float, float] | None = None
    png_scale: float | None = None  # units per metre of a 16-bit PNG
    interval: float | None = None
    sigma_parts: bool = False
    weights: bool = False
    cloud: PointCloudOptions | None = None
    camera: Camera | None = None  # by default, each photo's EXIF focal length
    kaggle: Path | None = None
    every: int = 1  # the frame stride for videos

    def __post_init__(self) -> None:
        if self.png_scale is not None:
            validate_depth_scale(self.png_scale)
        if self.interval is not None and not 0 < self.interval <= 0.999:
            raise InputError(
                f"interval (--interval) must be a probability up to 0.999, such as 0.9, but got {self.interval:g}"
            )
        if self.colour_range is not None and not 0 <= self.colour_range[0] < self.colour_range[1] < np.inf:
            raise InputError(
                f"colour_range (--colour-range) must satisfy 0 <= near < far, but got {self.colour_range}"
            )
        validate_frame_stride(self.every)
        validate_output_paths(self.kaggle)

    def estimate_memory_bytes(self, size: tuple[int, int], map_count: int = 1) -> int:
        """Estimate the peak memory for writing one photo's files, with `map_count` maps in memory at once."""
        has_extras = (
            self.interval is not None or self.sigma_parts or self.weights or self.png_scale is not None
        )
        floats_per_pixel = (
            map_count + 6 * has_extras + 16 * (self.cloud is not None or self.kaggle is not None)
        )
        return 4 * floats_per_pixel * size[0] * size[1]

    def require_metres_if_needed(self, relative: bool) -> None:
        for option, value in [("--interval", self.interval), ("--kaggle", self.kaggle)]:
            if relative and value is not None:
                raise InputError(
                    f"{option} needs calibrated depth in metres, so it needs a --model trained on them"
                )


class OutputFile(NamedTuple):
    description: str
    write: Callable[[Path], object]


class OutputMap(NamedTuple):
    description: str
    compute: Callable[[], np.ndarray]

    def save_map(self, path: Path) -> None:
        np.save(path, self.compute().astype(np.float32, copy=False))


def get_depth_and_sigma_suffixes(relative: bool) -> tuple[str, str]:
    return ("relative.npy", "relative_sigma.npy") if relative else ("depth.npy", "sigma.npy")


def build_photo_files(
    result: Result, outputs: OutputOptions, name: str, read_pixels: Callable[[], np.ndarray]
) -> dict[str, OutputFile]:
    """Return a photo's output files by suffix, such as "depth.npy". Each is computed when it is written.

    Args:
        result: The photo's prediction.
        outputs: Selects the files.
        name: The photo's name, for the preview's caption.
        read_pixels: Decodes the photo at full resolution, which only a point cloud needs.
    """
    maps = build_maps(result, outputs)
    files = {suffix: OutputFile(entry.description, entry.save_map) for suffix, entry in maps.items()}
    if (rejected := result.rejected) is not None:
        description = (
            "true for each measured point that was rejected, in the order or the shape that they came in"
        )
        files["rejected.npy"] = OutputFile(description, lambda path: np.save(path, rejected))
    files |= build_png_and_cloud_files(result, outputs, read_pixels)
    if outputs.previews:
        description = "for looking at; values beyond a colour bar take its end's colour"
        files[PREVIEW_IMAGE] = OutputFile(description, partial(_write_preview, result, outputs, name))
    return files


def build_maps(result: Result, outputs: OutputOptions, *, is_frame: bool = False) -> dict[str, OutputMap]:
    """Return the maps to save, by file suffix. `is_frame` is set for videos."""
    maps = {}

    def add_map(suffix: str, select: Callable[[Result], np.ndarray], description: str) -> None:
        # A result caches each map that is read, so a large map is read from a temporary copy.
        is_large = max(result.size) > MAX_PANEL_SIDE
        maps[suffix] = OutputMap(description, lambda: select(replace(result) if is_large else result))

    prefix = "relative_" if result.relative else ""
    unit = "the scale of the relative depth" if result.relative else "metres"
    depth_suffix, sigma_suffix = get_depth_and_sigma_suffixes(result.relative)
    description = "depth along the camera's axis, in metres"
    add_map(depth_suffix, attrgetter("depth"), RELATIVE_DEPTH_DESCRIPTION if result.relative else description)
    description = "one standard deviation of the depth's error, in metres"
    if not result.calibrated:
        description = f"its uncertainty, in {unit}; not calibrated"
    add_map(sigma_suffix, attrgetter("sigma"), description)
    # Video stacks are large, so they include shape_sigma only with `sigma_parts`.
    if not result.relative and (outputs.sigma_parts or (result.shape_calibrated and not is_frame)):
        description = "the sigma that is left once the scale of the whole image is known, in metres"
        description += "; not calibrated" * (not result.shape_calibrated)
        add_map("shape_sigma.npy", attrgetter("shape_sigma"), description)
    if outputs.sigma_parts:
        for part in ("noise", "disagreement"):
            description = (
                f"the part of sigma from the members' {part}, in {unit}; the two parts' squares add up"
            )
            add_map(f"{prefix}{part}_sigma.npy", attrgetter(f"{part}_sigma"), description)
    if outputs.weights:
        description = "each member's weight at each pixel, in the order of 'members'"
        add_map("weights.npy", attrgetter("weights"), description)
    if (probability := outputs.interval) is not None:
        description = f"end of the {100 * probability:g}% interval, in metres"
        add_map("low.npy", lambda result: result.interval(probability)[0], f"low {description}")
        add_map("high.npy", lambda result: result.interval(probability)[1], f"high {description}")
    return maps


def build_png_and_cloud_files(
    result: Result, outputs: OutputOptions, read_pixels: Callable[[], np.ndarray]
) -> dict[str, OutputFile]:
    """Return the 16-bit PNG and the point cloud, if `outputs` selects them. A video has these for each frame."""
    files = {}
    scale = outputs.png_scale
    if scale is not None and result.relative:
        files["relative.png"] = OutputFile(
            f"{RELATIVE_DEPTH_DESCRIPTION}; scaled so that the farthest pixel is {PNG16_MAX_VALUE}; 0 is no value",
            lambda path: write_png16(path, result.depth, PNG16_MAX_VALUE / float(np.nanmax(result.depth))),
        )
    elif scale is not None:
        files["depth.png"] = OutputFile(
            f"16-bit depth; divide by {scale:g} for metres; 0 is no value",
            lambda path: write_png16(path, result.depth, scale),
        )
    if outputs.cloud is not None and result.camera is not None:
        files["relative_points.ply" if result.relative else "points.ply"] = OutputFile(
            outputs.cloud.describe(result),
            partial(outputs.cloud.write, result=result, camera=result.camera, read_pixels=read_pixels),
        )
    return files


def create_colour_scales(
    depth: np.ndarray,
    sigma: np.ndarray,
    relative: bool,
    colour_range: tuple[float, float] | None = None,
    calibrated: bool = True,
) -> tuple[ColourScale, ColourScale]:
    depth_scale = ColourScale.for_depth(depth, relative=relative)
    if colour_range is not None:
        depth_scale = ColourScale(depth_scale.label, *colour_range, depth_scale.colormap)
    sigma_scale = ColourScale.for_sigma(sigma, relative=relative)
    return depth_scale, replace(sigma_scale, label=sigma_scale.label + ", not calibrated" * (not calibrated))


def limit_size(size: tuple[int, ...], max_side: int) -> tuple[int, int]:
    """Return a height and width of at most `max_side`, at the aspect ratio of `size`."""
    factor = min(1, max_side / max(size[:2]))
    return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)


def downscale_result(result: Result, max_side: int) -> Result:
    """Return a copy whose maps have sides of at most `max_side`. `result` itself caches none of them."""
    return replace(result, size=limit_size(result.size, max_side))


def describe_result(result: Result) -> dict[str, Any]:
    """Return the JSON metadata of `result`. `valid_box` is the x, y, width and height of the valid pixels."""
    height, width = result.size
    info = {
        "unit": "relative" if result.relative else "metres",
        "calibrated": result.calibrated,
        "scale_sigma": None if result.relative else float(result.scale_sigma),
        "shape_calibrated": result.shape_calibrated,
        "fov": result.fov,
        "fov_source": result.fov_source,
        "fov_sets_scale": result.fov_sets_scale,
        "unknown_lens": result.unknown_lens,
        "height": height,
        "width": width,
        "no_value": "where the image shows no scene, maps are NaN, PNGs are 0 and clouds have no point",
        "members": list(result.members),
        "ood_score": result.ood_score,
        "unfamiliar": result.unfamiliar,
        "valid_fraction": 1.0,
        "valid_box": [0, 0, width, height],
    }
    if (region := result.region) is not None:  # otherwise the mask of a large photo need not be built
        info["valid_fraction"] = np.count_nonzero(result.valid) / result.valid.size
        info["valid_box"] = [region.columns.start, region.rows.start, *region.size[::-1]]
    return info


def _write_preview(result: Result, outputs: OutputOptions, caption: str, path: Path) -> None:
    assert result.photo is not None
    preview_result = (
        result if max(result.size) <= MAX_PANEL_SIDE else downscale_result(result, MAX_PANEL_SIDE)
    )
    depth_scale, sigma_scale = create_colour_scales(
        preview_result.depth, preview_result.sigma, result.relative, outputs.colour_range, result.calibrated
    )
    maps = [(preview_result.depth, depth_scale), (preview_result.sigma, sigma_scale)]
    if result.shape_calibrated:
        label = f"shape sigma (m); scale sigma {100 * result.scale_sigma:.2g}%"
        maps.append((preview_result.shape_sigma, replace(sigma_scale, label=label)))
    markers = None
    if result.measured is not None and result.rejected is not None:
        is_used = ~result.rejected & (result.measured.values > 0 if result.measured.is_map else True)
        point_sets = (
            result.measured.get_points(result.size, mask)[:, :2] for mask in (is_used, result.rejected)
        )
        markers = PointMarkers(*((xy + 0.5) / result.size[::-1] for xy in point_sets))
    preview = draw_preview(result.photo, maps, caption, OOD_WARNING if result.unfamiliar else "", markers)
    path.write_bytes(encode_png(np.asarray(preview)))
