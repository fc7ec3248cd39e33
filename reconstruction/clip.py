"""The frames of a reconstruction and their results, kept on disk so that memory does not grow with their number."""

import math
import os
import pickle
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, overload

import cv2
import numpy as np
from PIL import Image

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import wrap_write_errors
from sigmadepth.common.resize import resize_bilinear
from sigmadepth.common.threads import map_in_threads
from sigmadepth.data.cameras.intrinsics import Camera
from sigmadepth.data.formats.video import Video, is_video
from sigmadepth.infer.files.outputs import limit_size
from sigmadepth.infer.files.videos import validate_disk_space
from sigmadepth.infer.frames import Frame, FrameSource, open_frames
from sigmadepth.infer.inputs import PreparedImage
from sigmadepth.infer.predictor import Predictor
from sigmadepth.infer.result import Result

_FINAL_STAGE = "result"
_JPEG_QUALITY = 95
_PENDING_FRAME_COUNT = 4
# A stored result has three float32 maps, and its image is a JPEG.
_SCRATCH_BYTES_PER_PIXEL = 13


class FrameLabel(NamedTuple):
    source_index: int
    timestamp: float | None
    path: Path | None  # the frame's own file, if it has one


class Clip(Sequence[Result]):
    """A sequence of results, each read from a temporary directory that is deleted with this object.

    `read_images` sets `labels`, the frames' `size`, the `working_size` of the stored images and maps, and the
    first frame's `exif_camera`.
    """

    def __init__(
        self, source: FrameSource, every: int, max_side: int, scratch_directory: Path | None
    ) -> None:
        self._frames = open_frames(source, every)
        self.source_path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
        self.video_path = self.source_path if is_video(source) else None
        self.every = every
        # A video's number of displayed frames, at any stride. It is 0 for other sources.
        self.source_frame_count = Video(self.video_path).estimated_frame_count if self.video_path else 0
        self.expected_count = -(-self.source_frame_count // every)
        self.labels: list[FrameLabel] = []
        self.size = self.working_size = (0, 0)
        self.exif_camera: Camera | None = None
        self._max_side = max_side
        self.directory = Path(tempfile.mkdtemp(prefix="sigmadepth-", dir=scratch_directory))
        weakref.finalize(self, shutil.rmtree, self.directory, ignore_errors=True)

    def read_images(self, predictor: Predictor) -> Iterator[np.ndarray]:
        """Decode the source, and store and yield each frame as uint8 RGB at the working size. Call this once."""

        def decode_frame(frame: Frame) -> tuple[Frame, PreparedImage]:
            try:
                return frame, predictor.prepare_image(frame.image)
            except InputError as error:
                raise InputError(f"Frame {frame.source_index}: {error}") from error

        for index, (frame, image) in enumerate(
            map_in_threads(decode_frame, self._frames, _PENDING_FRAME_COUNT)
        ):
            path = Path(frame.image) if isinstance(frame.image, str | Path) else None
            if index == 0:
                self.size = image.size
                self.working_size = limit_size(image.thumbnail.shape, self._max_side)
                self.exif_camera = image.camera
                frame_bytes = _SCRATCH_BYTES_PER_PIXEL * math.prod(self.working_size)
                validate_disk_space(self.directory, self.expected_count, frame_bytes)
            elif image.size != self.size:
                raise InputError(
                    f"{path or f'Frame {frame.source_index}'}: expected the first frame's size of "
                    f"{self.size[1]}×{self.size[0]}, but got {image.size[1]}×{image.size[0]}; all frames must be "
                    "from one camera"
                )
            self.labels.append(FrameLabel(frame.source_index, frame.timestamp, path))
            pixels = cv2.resize(image.thumbnail, self.working_size[::-1], interpolation=cv2.INTER_AREA)
            with wrap_write_errors(self.directory):
                Image.fromarray(pixels).save(self.get_image_path(index), quality=_JPEG_QUALITY)
            if self.video_path is None:  # an iterator or a file object cannot be read twice
                self._store_object(f"{index}.input", frame.image)
            yield pixels
        if not self.labels:
            raise InputError("frames is empty")

    def iterate_inputs(self) -> Iterator[Any]:
        """Yield each frame at its original size, as an input of `Predictor`."""
        if self.video_path is not None:
            return (frame.image for frame in open_frames(self.video_path, self.every))
        return (self._load_object(f"{index}.input") for index in range(len(self)))

    def get_image_path(self, index: int) -> Path:
        return self.directory / f"{index:07}.jpg"

    def load_image(self, index: int) -> np.ndarray:
        with Image.open(self.get_image_path(index)) as image:
            return np.array(image)

    def store_result(self, index: int, result: Result, stage: str = _FINAL_STAGE) -> None:
        """Store `result` under `stage`, at no more than the working size, and without its photo and weights."""
        fused = result.fused
        size = self.working_size
        if result.region is not None:
            rows, columns = result.region.scale_box(size)
            size = rows.stop - rows.start, columns.stop - columns.start
        if fused.depth.shape[-1] > size[1]:
            depth, noise, disagreement = (resize_bilinear(maps, size) for maps in fused[:3])
            fused = fused._replace(depth=depth, noise=noise, disagreement=disagreement)
        label = self.labels[index]
        result = replace(
            result,
            fused=fused._replace(weights=fused.depth.new_empty(1, 0, *fused.depth.shape[1:])),
            size=self.size,
            photo=None,
            source=self.video_path or label.path,
            frame_index=label.source_index,
            timestamp=label.timestamp,
        )
        self._store_object(f"{index}.{stage}", result)

    def load_working_result(self, index: int, stage: str = _FINAL_STAGE) -> Result:
        """Return a result whose maps have the working size. It has no photo."""
        return replace(self._load_object(f"{index}.{stage}"), size=self.working_size)

    def __len__(self) -> int:
        return len(self.labels)

    @overload
    def __getitem__(self, index: int) -> Result: ...
    @overload
    def __getitem__(self, index: slice) -> list[Result]: ...
    def __getitem__(self, index: int | slice) -> Result | list[Result]:
        selection = range(len(self))[index]
        if isinstance(selection, range):
            return [self[item] for item in selection]
        return replace(self._load_object(f"{selection}.{_FINAL_STAGE}"), photo=self.load_image(selection))

    # Only this process writes to the directory, which `mkdtemp` makes private, so its pickles are trusted.
    def _store_object(self, name: str, value: object) -> None:
        with wrap_write_errors(self.directory), (self.directory / name).open("wb") as file:
            pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)

    def _load_object(self, name: str) -> Any:
        with (self.directory / name).open("rb") as file:
            return pickle.load(file)
