"""Scan a data set: read every pair, identify it by its content, and validate all pairs together."""

import hashlib
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import ConfigDict, TypeAdapter

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import wrap_read_errors, write_atomically
from sigmadepth.common.progress import track_progress
from sigmadepth.common.scene_region import find_scene_region
from sigmadepth.common.threads import map_in_threads
from sigmadepth.data.cameras.pair_cameras import find_layout_cameras, read_pair_camera
from sigmadepth.data.depth.ray_distance import is_hypersim
from sigmadepth.data.depth.units import find_sidecar_files
from sigmadepth.data.discovery.listing import raise_problems
from sigmadepth.data.pairs import Pair, PairList, read_unresized
from sigmadepth.data.validation.duplicates import compute_signature
from sigmadepth.data.validation.frames import FrameSummary, describe_sky, find_problems, summarize_frame

log = logging.getLogger(__name__)

# FAT timestamps have a resolution of two seconds, so a newer file could change again with the same ctime.
MIN_AGE_SECONDS = 3
# Reproducible archives and disk images give every file the same early timestamp, regardless of its content.
_MIN_TIMESTAMP = 1e9


class PairContent(NamedTuple):
    """The identity of a pair, independent of its paths. `image` and `depth` are hashes."""

    image: str
    depth: str
    category: str
    signature: bytes
    has_depth: bool
    size: tuple[int, int]
    scene_size: tuple[int, int]  # without black bars and transparent borders
    focal: tuple[float, float] | None  # fx and fy in pixels of the upright image, if its camera is known


type PairRecord = tuple[PairContent, FrameSummary]
type ReadResult = PairRecord | InputError
type Reader = Callable[[Pair], ReadResult]
_RECORDS = TypeAdapter(dict[str, PairRecord], config=ConfigDict(ser_json_bytes="hex", val_json_bytes="hex"))


def read_record(pair: Pair, on_depth: Callable[[np.ndarray], None] = lambda _: None) -> ReadResult:
    """Read `pair`, and pass its depth to `on_depth`. An error is returned, so that a scan can list them all."""
    try:
        frame = read_unresized(pair, keep_alpha=True)
        region = find_scene_region(frame.image)
        frame = frame._replace(image=np.ascontiguousarray(frame.image[..., :3]))
        size = frame.image.shape[:2]
        camera = read_pair_camera(pair, size)
        # A file's bytes are hashed where possible, since JPEG decoders differ in the last bit.
        with wrap_read_errors(pair.rgb):
            is_file = pair.frame is None and pair.arrays is None
            identity = pair.rgb.read_bytes() if is_file else frame.image.tobytes()
    except InputError as error:
        return error
    on_depth(frame.depth)
    summary = summarize_frame(frame)
    parts = (identity, np.ascontiguousarray(frame.depth).data)
    image, depth = (hashlib.sha256(part).hexdigest()[:16] for part in parts)
    details = (compute_signature(frame.image), summary.valid_count > 0, size, region.size if region else size)
    focal = (float(camera.fx), float(camera.fy)) if camera else None
    return PairContent(image, depth, pair.category or "", *details, focal), summary


class ScanCache:
    """A cache of records in `file`, keyed by each input file's path, size, inode, mtime and ctime."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self._version = version("sigmadepth")
        self._stored: dict[str, PairRecord] = {}
        self._current: dict[str, PairRecord] = {}
        with suppress(OSError, ValueError):  # without a cache, the files are read
            self._stored = _RECORDS.validate_json(file.read_bytes())

    def read(self, pair: Pair) -> ReadResult:
        # The key is computed first, so that a file that changes while it is read never has this key again.
        key = self._compute_key(pair)
        record = self._stored.get(key) or read_record(pair)
        if key and not isinstance(record, InputError):
            self._current[key] = record
        return record

    def save(self) -> None:
        if self._current != self._stored or not self.file.exists():
            with write_atomically(self.file) as partial:
                partial.write_bytes(_RECORDS.dump_json(self._current))

    def _compute_key(self, pair: Pair) -> str:
        """Return a hash of all that the pair's record depends on, or "" if the pair must be read."""
        # Windows has no ctime. LiDAR scans and Hypersim depend on calibration files elsewhere.
        if os.name != "posix" or pair.depth.suffix.lower() == ".bin" or is_hypersim(pair.depth):
            return ""
        try:
            files = [pair.rgb, pair.depth, *find_sidecar_files(pair.depth, pair.encoding)]
            stats = [file.stat() for file in files]
        except (OSError, ValueError):
            return ""
        if not all(_MIN_TIMESTAMP < stat.st_ctime < time.time() - MIN_AGE_SECONDS for stat in stats):
            return ""
        # A camera's repr omits its size. The image's EXIF tags are covered by its file's status.
        cameras = [(source, vars(camera)) for source, camera in find_layout_cameras(pair)]
        inputs = (
            (pair.fov, pair.camera and vars(pair.camera), cameras),
            (self._version, astuple(pair.encoding), pair.category, pair.depth_orientation, pair.frame),
            [str(file.absolute()) for file in files],
            [(stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats],
        )
        return hashlib.sha256(ascii(inputs).encode()).hexdigest()[:32]


def read_records(pairs: PairList, read: Reader) -> tuple[dict[int, PairRecord], list[str]]:
    """Return the record that `read` gives for each readable pair, by index, and every problem of `pairs`."""
    results = list(track_progress(map_in_threads(read, pairs), "Reading the data", len(pairs)))
    records = {index: result for index, result in enumerate(results) if not isinstance(result, InputError)}
    errors = [str(result) for result in results if isinstance(result, InputError)]
    return records, errors + find_problems(pairs, {index: frame for index, (_, frame) in records.items()})


def scan_dataset(pairs: PairList, cache: ScanCache | None = None) -> list[PairContent]:
    """Return each pair's content, or raise one `InputError` that lists the problems. `cache` avoids reads."""
    records, problems = read_records(pairs, cache.read if cache else read_record)
    raise_problems(problems)
    for note in pairs.notes:
        log.info("%s", note)
    if sky := describe_sky([frame for _, frame in records.values()]):
        log.info("%s: %s, and are ignored.", pairs.source, sky)
    return [content for content, _ in records.values()]
