"""Read single frames of a video by index, for recordings that store their colour images in one."""

import os
import threading
from bisect import bisect
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import wrap_read_errors
from sigmadepth.data.formats.video import convert_to_rgb, get_orientation, open_video

# Stray Scanner gives its first frame a negative time. An edit list hides that frame, but it has a depth map.
_OPTIONS = {suffix: {"ignore_editlist": "1"} for suffix in (".mp4", ".m4v", ".mov")}
# Each thread keeps its decoder open, so that reading frames in order decodes each of them once.
_thread_state = threading.local()


def count_frames(path: Path) -> int:
    return len(_get_times(path))


def read_frame(path: Path, index: int) -> tuple[np.ndarray, int]:
    """Return the stored RGB pixels of frame `index`, and the EXIF orientation that is still to be applied."""
    times = _get_times(path)
    with wrap_read_errors(path):
        time, seek_time = times[index]
        process_id, open_times, next_index, frames = vars(_thread_state).pop("decoder", (None, None, 0, None))
        is_open = process_id == os.getpid() and open_times is times
        if not (is_open and next_index <= index and times[next_index][1] == seek_time):
            frames = _decode_frames(path, seek_time)
        frame = next((frame for frame in frames if frame.pts >= time), None)
        if frame is None or frame.pts != time:
            raise InputError(f"{path}: frame {index + 1} cannot be decoded")
        _thread_state.decoder = (os.getpid(), times, index + 1, frames)
        return convert_to_rgb(path, frame), get_orientation(frame)


def _decode_frames(path: Path, seek_time: int) -> Iterator[Any]:
    with open_video(path, _OPTIONS.get(path.suffix.lower())) as stream:
        # A data loader forks, and its workers would deadlock on a decoder's threads.
        stream.codec_context.thread_count = 1
        stream.container.seek(seek_time, stream=stream)
        yield from stream.container.decode(stream)


def _get_times(path: Path) -> list[tuple[int, int]]:
    with wrap_read_errors(path):
        status = path.stat()
    return _read_times(path.absolute(), status.st_size, status.st_mtime_ns)


@lru_cache(maxsize=1024)
def _read_times(path: Path, _size: int, _mtime_ns: int) -> list[tuple[int, int]]:
    """Return each frame's presentation time, and the decoding time of the key frame that precedes it."""
    with open_video(path, _OPTIONS.get(path.suffix.lower())) as stream:
        packets = [(p.pts, p.dts, p.is_keyframe) for p in stream.container.demux(stream) if p.size]
        if not packets or any(pts is None for pts, _, _ in packets):
            raise InputError(f"{path}: its frames have no timestamps; save it as MP4 or as image files")
        keys = sorted((pts, pts if dts is None else dts) for pts, dts, is_key in packets if is_key)
        return sorted((pts, keys[max(bisect(keys, (pts + 1,)) - 1, 0)][1]) for pts, _, _ in packets)
