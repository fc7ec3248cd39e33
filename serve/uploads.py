"""Caches the page's uploads and their results, so that adding a measured point needs no forward pass."""

import re
import secrets
import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from pydantic import BaseModel, Field

from sigmadepth.common.errors import InputError
from sigmadepth.data.cameras.intrinsics import FieldOfView
from sigmadepth.data.depth.units import Encoding
from sigmadepth.data.limits import MAX_UPLOAD_BYTES
from sigmadepth.data.points.measurements import MeasuredPoints, Size, load_measurements
from sigmadepth.data.points.tables import parse_distance, validate_separators
from sigmadepth.infer.inputs import read_camera
from sigmadepth.infer.measured import apply_measurements
from sigmadepth.infer.result import Result
from sigmadepth.serve.scheduler import Scheduler

# An evicted result is computed again from its upload, whereas only the client can restore an evicted upload.
MAX_CACHED_UPLOAD_BYTES = 16 * MAX_UPLOAD_BYTES
MAX_CACHED_RESULT_BYTES = 512 << 20
# This bounds the number of entries, whose Python objects are not counted.
_MIN_ENTRY_BYTES = 1 << 20


class InsufficientPointsError(InputError):
    """The points are insufficient to convert relative depth to metres. The client retains them."""


class ClickedPoint(BaseModel):
    x: int = Field(ge=0, lt=2**31)
    y: int = Field(ge=0, lt=2**31)
    distance: str = Field(max_length=100)  # unparsed user input


class Edits(BaseModel):
    """The user's input for a photo. The client sends the complete state with each request."""

    points: list[ClickedPoint] = Field(default=[], max_length=1000)
    fov: float | None = None  # None selects the EXIF lens, if there is one
    along_ray: bool = False


def _validate_clicked_points(points: list[ClickedPoint], size: Size) -> MeasuredPoints | None:
    """Parse the distances of `points`. The unit counts as explicit if every distance has one, as in "2.5 m"."""
    rows = []
    scales = []
    for point in points:
        text = point.distance.strip()
        try:
            metres, scale = parse_distance(text)
        except InputError as error:
            raise InputError(f"'{text[:40]}' is not a distance, such as 2.5 or 250 cm") from error
        if scale is not None and scale >= 100:
            validate_separators([text])
        rows.append((point.x, point.y, metres))
        scales.append(scale)
    return load_measurements(size, rows, encoding=Encoding(1 if all(scales) else None))


def _apply_points(result: Result, edits: Edits) -> Result:
    measured = _validate_clicked_points(edits.points, result.size)
    if measured is not None and edits.along_ray:
        if result.camera is None:
            raise InputError("Straight-line distances need the camera's field of view")
        measured = measured.convert_to_axial_depth(result.size, result.camera)
    try:
        return apply_measurements(result, measured)
    except InputError as error:
        if result.relative:
            raise InsufficientPointsError(str(error)) from error
        raise


@dataclass(frozen=True)
class Upload:
    """A photo's encoded bytes, which are smaller than its pixels, under a random, unguessable key."""

    name: str
    data: bytes
    key: str = field(default_factory=lambda: secrets.token_hex(16))

    @property
    def stem(self) -> str:
        """The sanitised prefix of the output file names."""
        return re.sub(r"[^\w .-]", "_", PurePosixPath(self.name).stem)[:100].lstrip(".") or "photo"


class _LruCache[Value]:
    """A thread-safe cache of at most `max_bytes`. It always holds its newest entry."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: Value, byte_count: int) -> None:
        with self._lock:
            self._entries[key] = value, max(byte_count, _MIN_ENTRY_BYTES)
            total_bytes = sum(entry_bytes for _, entry_bytes in self._entries.values())
            while total_bytes > self._max_bytes and len(self._entries) > 1:
                _, (_, evicted_bytes) = self._entries.popitem(last=False)
                total_bytes -= evicted_bytes


class UploadStore:
    """Holds the recent uploads, and their results at network resolution. It is thread-safe."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._uploads: _LruCache[Upload] = _LruCache(MAX_CACHED_UPLOAD_BYTES)
        self._results: _LruCache[Result] = _LruCache(MAX_CACHED_RESULT_BYTES)

    def add_upload(self, upload: Upload) -> Result:
        """Return the result for `upload`, and store it if it is a valid photo."""
        result = self.get_result(upload, Edits())
        self._uploads.put(upload.key, upload, len(upload.data))
        return result

    def get_upload(self, key: str) -> Upload | None:
        return self._uploads.get(key)

    def get_result(self, upload: Upload, edits: Edits) -> Result:
        """Return the result with the camera and the measured points of `edits`."""
        key = upload.key, edits.model_dump_json()
        if (result := self._results.get(key)) is None:
            result = self._compute_result(upload, edits)
            arrays = (*result.fused, result.photo)
            self._results.put(key, result, sum(array.nbytes for array in arrays if array is not None))
        return replace(result)  # a copy, since a result retains each full-resolution map that is read

    def _compute_result(self, upload: Upload, edits: Edits) -> Result:
        if edits != Edits(fov=edits.fov):
            result = self.get_result(upload, Edits(fov=edits.fov))
            if not edits.points:
                return result
            return replace(
                self._scheduler.compute_output(lambda: _apply_points(result, edits), upload.name, 0)
            )
        camera = None if edits.fov is None else FieldOfView(edits.fov)
        if camera is None or self._scheduler.predictor.model.uses_camera:
            return self._scheduler.predict_image(upload.data, upload.name, camera, weights=True)
        return replace(self.get_result(upload, Edits()), camera=read_camera(upload.data, camera))
