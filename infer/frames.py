"""Iterates over the frames of a video, a directory of images or an iterable of inputs."""

import os
from collections.abc import Generator, Iterable, Sequence
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from sigmadepth.common.errors import InputError
from sigmadepth.common.threads import prefetch_items
from sigmadepth.data.formats.images import find_images
from sigmadepth.data.formats.video import Video, is_video
from sigmadepth.infer.files.output_directory import is_output
from sigmadepth.infer.inputs import ImageInput, is_batch, load_into_memory

_PREFETCH_COUNT = 4

type FrameSource = str | os.PathLike[str] | Iterable[Any]


class Frame(NamedTuple):
    source_index: int  # among all frames of the source, including the skipped ones
    timestamp: float | None  # seconds since a video's first frame
    image: ImageInput
    video_path: Path | None = None

    @property
    def byte_count(self) -> int:
        """The memory that `image` holds."""
        if isinstance(self.image, Image.Image):
            return 4 * self.image.height * self.image.width
        return len(self.image) if isinstance(self.image, bytes) else getattr(self.image, "nbytes", 0)


def validate_frame_stride(every: int) -> None:
    if not isinstance(every, Integral) or every < 1:
        raise InputError(f"every (--every) must be an integer of at least 1, but got {every!r}")


def open_frames(source: FrameSource, every: int = 1) -> Generator[Frame, None, None]:
    """Validate `source`, and return a generator of every `every`th frame. See `Predictor.stream`."""
    validate_frame_stride(every)
    if is_video(source):
        return _iterate_video_frames(Video(Path(str(source)).expanduser(), every))
    if isinstance(source, str | os.PathLike):
        paths = [path for path in find_images([Path(source)]) if not is_output(path)]
        if not paths:
            raise InputError(f"{source}: contains only the results of an earlier run")
        return _iterate_images(paths, every)
    is_single_image = isinstance(source, bytes | bytearray | memoryview) or hasattr(source, "read")
    is_iterable = isinstance(source, Iterable) or hasattr(source, "__getitem__")
    if is_single_image or not is_iterable or (hasattr(source, "ndim") and not is_batch(source)):
        raise InputError(
            "stream expects the path of a video or a directory, an iterable of images or an array [N, H, W, C], "
            f"but got one {type(source).__name__}; for a single image, call the predictor"
        )
    return _iterate_images(source, every)


def _iterate_video_frames(video: Video) -> Generator[Frame, None, None]:
    """Yield the frames of `video`, which a thread decodes in advance."""
    for frame in prefetch_items(iter(video), _PREFETCH_COUNT):
        yield Frame(frame.source_index, frame.timestamp, frame.pixels, video.path)


def _iterate_images(images: Iterable[Any], every: int) -> Generator[Frame, None, None]:
    unbatched = (image for item in images for image in (item if is_batch(item) else [item]))
    for index, image in islice(enumerate(unbatched), 0, None, every):
        image = load_into_memory(image)
        # A thread reads the image later. By then a generator may have reused its buffer or closed its file.
        if isinstance(image, np.ndarray | Image.Image) and not isinstance(images, Sequence):
            image = image.copy()
        yield Frame(index, None, image)
