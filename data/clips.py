"""Load video clips for self-supervised training. A clip is a directory of frames with the camera's intrinsics."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import compute_file_digest, wrap_read_errors
from sigmadepth.common.threads import map_in_threads
from sigmadepth.data.cameras.intrinsics import Intrinsics
from sigmadepth.data.formats.images import find_images, open_image, read_image

_INTRINSICS_NAMES = ("intrinsics.txt", "camera-intrinsics.txt")


@dataclass(frozen=True)
class Clip:
    directory: Path
    frames: tuple[Path, ...]
    size: tuple[int, int]
    intrinsics: Intrinsics

    def resize_intrinsics(self, size: tuple[int, int]) -> Intrinsics:
        """Return the intrinsics of the frames after they are resized to `size` (height, width)."""
        return self.intrinsics.resize_to(self.size, size)


class Triplet(NamedTuple):
    """Three frames of a clip. Training reconstructs the middle one from the other two."""

    clip: Clip
    frames: tuple[Path, ...]


def load_clips(sources: Sequence[Path]) -> list[Clip]:
    """Load every directory of frames in or below `sources`. Frames are sorted by name, with 2 before 10."""
    if file := next(filter(Path.is_file, sources), None):
        raise InputError(f"{file}: is a file; expected a directory of frames")
    directories: dict[Path, list[Path]] = {}
    for frame in find_images(source.resolve() for source in sources):
        directories.setdefault(frame.parent, []).append(frame)
    return [_load_clip(directory, tuple(frames)) for directory, frames in directories.items()]


def _load_clip(directory: Path, frames: tuple[Path, ...]) -> Clip:
    file = next(filter(Path.is_file, map(directory.joinpath, _INTRINSICS_NAMES)), None)
    if file is None:
        raise InputError(f"{directory}: has frames but no intrinsics.txt with fx, fy, cx and cy in pixels")
    sizes = list(map_in_threads(_read_stored_size, frames))
    for frame, size in zip(frames, sizes, strict=True):
        if size != sizes[0]:
            raise InputError(f"{frame}: is {size}, but {frames[0].name} of the same clip is {sizes[0]}")
    height, width, _ = read_image(frames[0]).shape
    intrinsics = Intrinsics.parse(file)
    try:
        if intrinsics.distortion:
            raise InputError("has lens distortion, which training does not model; rectify the frames")
        return Clip(directory, frames, (height, width), intrinsics.get_intrinsics(height, width))
    except InputError as error:
        raise InputError(f"{file}: {error}") from error


def _read_stored_size(frame: Path) -> str:
    with open_image(frame, frame) as image:
        return f"{image.width}×{image.height}"


def create_triplets(clips: Iterable[Clip], gap: int) -> list[Triplet]:
    """Return a triplet for every frame that has a neighbour `gap` frames before it and after it."""
    return [
        Triplet(clip, clip.frames[start : start + 2 * gap + 1 : gap])
        for clip in clips
        for start in range(len(clip.frames) - 2 * gap)
    ]


def split_clips(clips: Sequence[Clip], fraction: float, gap: int) -> tuple[list[Clip], list[Clip]]:
    """Return the clips to train on and the clips to hold out, with no frame in both.

    The last `fraction` of a long clip's frames is held out. Clips that are too short to split stay whole,
    and the last `fraction` of them is held out.
    """
    span = 2 * gap + 1
    train_clips = []
    held_out = []
    short_clips = []
    for clip in clips:
        if len(clip.frames) < span:
            raise InputError(f"{clip.directory}: has {len(clip.frames)} frames; gap={gap} needs {span}")
        split_index = len(clip.frames) - max(round(fraction * len(clip.frames)), span)
        if split_index >= max(span, (1 - 2 * fraction) * len(clip.frames)):
            train_clips.append(replace(clip, frames=clip.frames[:split_index]))
            held_out.append(replace(clip, frames=clip.frames[split_index:]))
        else:
            short_clips.append(clip)
    train_count = max(len(short_clips) - math.ceil(fraction * len(short_clips)), 1)
    train_clips += short_clips[:train_count]
    held_out += short_clips[train_count:]
    if not held_out:
        min_count = max(2 * span, math.ceil(span / (2 * fraction)))
        raise InputError(
            f"{clips[0].directory}: has {len(clips[0].frames)} frames, too few for a held-out split; "
            f"expected at least {min_count}, or a second clip"
        )
    return train_clips, held_out


def compute_fingerprint(clips: Iterable[Clip]) -> str:
    """Return a hash of the frames' contents and order and of the intrinsics, independent of the files' paths."""
    digest = hashlib.sha256()
    for clip in clips:
        with wrap_read_errors(clip.directory):
            frame_digests = bytes.fromhex("".join(map_in_threads(compute_file_digest, clip.frames)))
        digest.update(repr(clip.intrinsics).encode() + frame_digests)
    return digest.hexdigest()
