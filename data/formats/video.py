"""Decode and encode videos, one frame at a time."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import wrap_read_errors
from sigmadepth.data.formats.orientation import apply_orientation
from sigmadepth.data.formats.tone_mapping import HDR_TRANSFERS, tone_map
from sigmadepth.data.limits import validate_size

VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mts", ".mpg", ".mpeg"})
# FFmpeg detects the format by content, and would follow a playlist to other files or hosts.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg"
# Colour codes of ITU-T H.273, which FFmpeg uses too.
_BT709 = 1
_UNSPECIFIED = 2
_TIME_BASE = Fraction(1, 90_000)


def is_video(source: object) -> bool:
    """Return whether `source` is a path with the suffix of a video, and not a directory."""
    return (
        isinstance(source, str | os.PathLike)
        and Path(source).suffix.lower() in VIDEO_SUFFIXES
        and not Path(source).is_dir()
    )


class VideoFrame(NamedTuple):
    source_index: int  # among all displayed frames of the file
    timestamp: float  # seconds since the first displayed frame
    pixels: np.ndarray  # uint8 RGB [H, W, 3]: upright, with square pixels, tone-mapped if HDR


class Video:
    """Iterate over every `step`th `VideoFrame` of the file at `path`. A truncated file is refused on opening."""

    def __init__(self, path: Path, step: int = 1) -> None:
        self.path = path
        self._step = step
        with open_video(path) as stream:
            rate = Fraction(stream.average_rate or stream.guessed_rate or 25)
            self.rate = rate / step
            self.estimated_frame_count = -(-self._count_frames(stream, rate) // step)

    def __iter__(self) -> Iterator[VideoFrame]:
        with open_video(self.path) as stream:
            start = time = None
            for index, frame in enumerate(stream.container.decode(stream)):
                # AVI stores only decoding times, and those of an MPEG stream may be absent or restart.
                ticks = frame.dts if stream.container.format.name == "avi" else frame.pts
                stated = (ticks or 0) * stream.time_base
                time = stated if time is None or stated > time else time + 1 / (self.rate * self._step)
                if start is None:
                    start = time
                    orientation = get_orientation(frame)
                if index % self._step == 0:
                    pixels = convert_to_rgb(self.path, frame, stream.sample_aspect_ratio or 1)
                    yield VideoFrame(index, float(time - start), apply_orientation(pixels, orientation))
            if start is None:
                raise InputError(f"{self.path}: has no frames")

    def _count_frames(self, stream: Any, rate: Fraction) -> int:
        """Count the frames that an edit list does not hide, without decoding, and check that none is lost."""
        container = stream.container
        frame_count = 0
        seconds = stated_seconds = 0.0
        for packet in container.demux():  # all streams, since the audio may outlast the video
            frame_count += packet.stream.index == stream.index and packet.size > 0 and not packet.is_discard
            end = max(packet.pts or 0, packet.dts or 0) + (packet.duration or 0)
            seconds = max(seconds, end * (packet.time_base or 0))
        if container.format.name == "avi" and stream.frames < 2**30:  # a streamed AVI states 2**30 frames
            stated_seconds = stream.frames * stream.time_base
        elif "matroska" in container.format.name and stream.duration is None:  # else FFmpeg estimated it
            stated_seconds = (container.duration or 0) / 10**6
        ends_early = stated_seconds - seconds > max(1.5 / rate, min(0.5, stated_seconds / 10))
        if ends_early or any(entry.pos + entry.size > container.size for entry in stream.index_entries):
            raise InputError(f"{self.path}: truncated; the file ends after {seconds:.1f} s of video")
        return frame_count


@contextmanager
def open_video(path: Path, options: dict[str, str] | None = None) -> Iterator[Any]:
    """Yield the file's first video stream. `options` are those of FFmpeg's container formats."""
    import av

    options = {"format_whitelist": _CONTAINERS, **(options or {})}
    with wrap_read_errors(path), av.open(str(path.absolute()), container_options=options) as container:
        if not container.streams.video:
            raise InputError(f"{path}: has no video stream")
        stream = container.streams.video[0]
        validate_size(path, stream.codec_context.height, stream.codec_context.width)
        yield stream


def validate_projection(path: Path) -> None:
    """Raise `InputError` if the video's metadata declares a spherical projection."""
    with open_video(path) as stream:
        frame = next(stream.container.decode(stream), None)
        if frame is not None and frame.side_data.get("SPHERICAL") is not None:
            raise InputError(f"{path}: is a spherical video, which no pinhole camera describes")


def convert_to_rgb(path: Path, frame: Any, pixel_aspect: Fraction | int = 1) -> np.ndarray:
    """Return a PyAV `frame` of the file at `path` as uint8 RGB, with its width scaled by `pixel_aspect`."""
    width = max(1, round(frame.width * pixel_aspect))
    validate_size(path, frame.height, width)
    if frame.color_trc in HDR_TRANSFERS:
        signal = frame.to_ndarray(width=width, format="rgb48le", threads=1)
        return tone_map(signal, frame.color_trc, frame.color_primaries)
    # FFmpeg assumes BT.601 for every untagged video, while cameras and players use BT.709 from 720p up.
    if frame.colorspace == _UNSPECIFIED and (frame.width >= 1280 or frame.height > 576):
        frame.colorspace = _BT709
    return np.ascontiguousarray(frame.to_ndarray(width=width, format="rgb24", threads=1))


def get_orientation(frame: Any) -> int:
    """Return the EXIF orientation that equals the frame's display matrix."""
    if (stored := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    # The matrix maps a stored row vector (x, y) to its screen position.
    matrix = np.frombuffer(stored, np.int32).reshape(3, 3)[:2, :2].astype(float)
    transposed = bool(abs(matrix[0, 1]) > abs(matrix[0, 0]))
    mirrored, flipped = (np.diag(matrix[::-1] if transposed else matrix) < 0).tolist()
    return 4 * transposed + ((1, 2), (4, 3))[flipped][mirrored]


def write_video(
    path: Path, frames: Iterable[np.ndarray], rate: Fraction, timestamps: Sequence[float] = ()
) -> None:
    """Write RGB `frames` as H.264 (BT.709, 4:2:0, even sides), at `timestamps` in seconds or else at `rate`."""
    import av

    with av.open(str(path.absolute()), "w") as container:
        # With B-frames and a variable frame rate, an MP4 states a wrong duration.
        options = {"crf": "18", "preset": "veryfast", "bf": "0"}
        stream = container.add_stream("libx264", rate.limit_denominator(1001), options=options)
        codec = stream.codec_context
        codec.pix_fmt = "yuv420p"
        codec.time_base = _TIME_BASE
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        for index, pixels in enumerate(frames):
            even = np.pad(pixels, [(0, pixels.shape[0] % 2), (0, pixels.shape[1] % 2), (0, 0)], mode="edge")
            if index == 0:
                codec.height, codec.width = even.shape[:2]
            frame = av.VideoFrame.from_ndarray(even, format="rgb24")
            frame.pts = round((timestamps[index] if timestamps else index / rate) / _TIME_BASE)
            container.mux(stream.encode(frame.reformat(format="yuv420p", dst_colorspace="ITU709")))
        container.mux(stream.encode())
