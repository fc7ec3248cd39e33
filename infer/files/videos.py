"""`predict` for one video: stacks of maps, files for each frame, and a preview video."""

import logging
import math
import shutil
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sigmadepth.common.errors import InputError
from sigmadepth.common.previews import draw_preview
from sigmadepth.common.progress import track_progress
from sigmadepth.common.resources import format_bytes
from sigmadepth.common.threads import DEFAULT_WORKER_COUNT, consume_in_threads, map_in_threads, prefetch_items
from sigmadepth.data.discovery.listing import summarize_names
from sigmadepth.data.formats.video import Video, VideoFrame, validate_projection, write_video
from sigmadepth.infer.files.output_directory import FRAMES_SUFFIX, PREVIEW_VIDEO, StagedOutput
from sigmadepth.infer.files.outputs import (
    OOD_WARNING,
    OutputOptions,
    build_maps,
    build_png_and_cloud_files,
    create_colour_scales,
    describe_result,
    get_depth_and_sigma_suffixes,
)
from sigmadepth.infer.files.writers import append_to_stack
from sigmadepth.infer.predictor import Predictor
from sigmadepth.infer.result import Result
from sigmadepth.infer.stream import stream_results

log = logging.getLogger(__name__)

_COLOUR_SAMPLE_FRAMES = 64
_PREFETCH_COUNT = 4
_PER_FRAME_KEYS = ("frame_index", "timestamp", "scale_sigma", "unfamiliar", "valid_fraction")


class FrameOutput(NamedTuple):
    maps: dict[str, np.ndarray]
    info: dict[str, Any]  # the output of `describe_result`, the `_PER_FRAME_KEYS` and the file descriptions


def predict_video(predictor: Predictor, source: Path, staged: StagedOutput, outputs: OutputOptions) -> None:
    """Write the files that `outputs` selects for the video `source` into `staged`, and fill `staged.info`."""
    if outputs.cloud is not None and outputs.camera is None:
        raise InputError("a video's point clouds need either --fov or --intrinsics")
    video = Video(source, outputs.every)
    if outputs.camera is not None:
        validate_projection(source)
    staging = staged.directory
    (staging / FRAMES_SUFFIX).mkdir()

    frame_outputs = stream_results(
        predictor,
        prefetch_items(iter(video), _PREFETCH_COUNT),
        lambda frame: predictor.prepare_image(frame.pixels).with_camera(outputs.camera),
        partial(write_frame_files, staging=staging, outputs=outputs),
        weights=outputs.weights,
        read_bytes=lambda frame: frame.pixels.nbytes,
        finish_bytes=partial(outputs.estimate_memory_bytes, map_count=2),
        items_hold_pixels=True,
    )
    stack_frames(frame_outputs, video, staged)
    if outputs.previews:
        _write_preview(video, source.name, staged, outputs)
        staged.info["files"][PREVIEW_VIDEO] = "for looking at, with one colour range throughout"


def stack_frames(frame_outputs: Iterable[FrameOutput], video: Video, staged: StagedOutput) -> None:
    """Append each frame's maps to the stacks in `staged`, and fill `staged.info`."""
    staging = staged.directory
    source = video.path

    def append_maps(output: FrameOutput) -> dict[str, Any]:
        for suffix, values in output.maps.items():
            append_to_stack(staging / suffix, values)
        if output.info["frame_index"] == 0:
            first_files = [*staging.glob("*.npy"), *(staging / FRAMES_SUFFIX).glob("000000_*")]
            frame_bytes = sum(path.stat().st_size for path in first_files)
            validate_disk_space(staging, video.estimated_frame_count, frame_bytes)
        return output.info

    # One thread appends, which keeps the frames in order.
    frame_infos = consume_in_threads(
        append_maps,
        frame_outputs,
        DEFAULT_WORKER_COUNT,
        lambda output: sum(maps.nbytes for maps in output.maps.values()),
        workers=1,
    )
    series: dict[str, list[Any]] = {key: [] for key in _PER_FRAME_KEYS}
    with closing(frame_infos):
        for frame_info in track_progress(frame_infos, source.name, video.estimated_frame_count):
            for key, values in series.items():
                values.append(frame_info.pop(key))
    unfamiliar_indices = list(compress(series["frame_index"], series["unfamiliar"]))
    if unfamiliar_indices:
        log.info("%s: %s", source, summarize_names(list(map(str, unfamiliar_indices)), "unfamiliar frame(s)"))
    staged.info |= frame_info | {
        "ood_score": None,
        "unfamiliar": None if None in series["unfamiliar"] else bool(unfamiliar_indices),
        "scale_sigma": None if frame_info["unit"] == "relative" else series["scale_sigma"],
        "valid_fraction": series["valid_fraction"],
        "frames": len(series["frame_index"]),
        "frames_per_second": float(video.rate),
        "frame_indices": series["frame_index"],
        "timestamps": series["timestamp"],
        "unfamiliar_frames": len(unfamiliar_indices),
        "unfamiliar_frame_indices": unfamiliar_indices,
    }


def write_frame_files(
    frame: VideoFrame, result: Result, staging: Path, outputs: OutputOptions
) -> FrameOutput:
    """Write the per-frame files, and return the maps to append to the stacks."""
    maps = {}
    descriptions: dict[str, Any] = {}
    for suffix, output_map in build_maps(result, outputs, is_frame=True).items():
        maps[suffix] = output_map.compute()
        descriptions[suffix] = f"{output_map.description}; the first axis is the frame"
    for suffix, file in build_png_and_cloud_files(result, outputs, lambda: frame.pixels).items():
        file.write(staging / FRAMES_SUFFIX / f"{frame.source_index:06}_{suffix}")
        descriptions.setdefault(FRAMES_SUFFIX, {})[f"<frame>_{suffix}"] = file.description
    info = describe_result(result) | {
        "frame_index": frame.source_index,
        "timestamp": round(frame.timestamp, 6),
        "files": descriptions,
    }
    del info["valid_box"]  # it can differ between frames
    return FrameOutput(maps, info)


def validate_disk_space(directory: Path, frame_count: int, frame_bytes: int) -> None:
    """Raise `InputError` if `frame_count` frames of `frame_bytes` exceed the free space in `directory`."""
    required_bytes = frame_count * frame_bytes
    if required_bytes > (free_bytes := shutil.disk_usage(directory).free):
        raise InputError(
            f"its {frame_count} frames need {format_bytes(required_bytes)}, and {format_bytes(free_bytes)} are free; "
            "increase the frame stride with --every"
        )


def _write_preview(video: Video, name: str, staged: StagedOutput, outputs: OutputOptions) -> None:
    """Decode `video` a second time, since the colour range is known only once every frame is predicted."""
    is_relative = staged.info["unit"] == "relative"
    unfamiliar_indices = set(staged.info["unfamiliar_frame_indices"])
    files = [staged.directory / suffix for suffix in get_depth_and_sigma_suffixes(is_relative)]

    def map_stacks() -> list[np.ndarray]:
        # Mapped again for each frame, since the pages that were read count as memory until the map is closed.
        return [np.load(file, mmap_mode="r") for file in files]

    frame_count, *size = map_stacks()[0].shape
    stride = max(1, round(math.sqrt(math.prod(size) / 2**12)))
    samples = [
        [np.array(stack[row, ::stride, ::stride]) for stack in map_stacks()]
        for row in range(0, frame_count, frame_count // _COLOUR_SAMPLE_FRAMES + 1)
    ]
    depths, sigmas = np.stack(samples, 1)
    scales = create_colour_scales(
        depths, sigmas, is_relative, outputs.colour_range, staged.info["calibrated"]
    )

    def draw_frame(frame: VideoFrame) -> np.ndarray:
        row = frame.source_index // outputs.every
        maps = [(stack[row], scale) for stack, scale in zip(map_stacks(), scales, strict=True)]
        warning = OOD_WARNING if frame.source_index in unfamiliar_indices else ""
        return np.asarray(draw_preview(frame.pixels, maps, name, warning))

    frames = prefetch_items(iter(video), _PREFETCH_COUNT)
    with closing(
        map_in_threads(draw_frame, frames, 2 * DEFAULT_WORKER_COUNT, lambda frame: 4 * frame.pixels.nbytes)
    ) as previews:
        tracked = track_progress(previews, "Drawing the preview", frame_count)
        write_video(staged.directory / PREVIEW_VIDEO, tracked, video.rate, staged.info["timestamps"])
