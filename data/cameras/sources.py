"""The sources from which a layout takes an image's camera. `discovery/layouts.py` declares them for each layout.

A source is applied in two steps. `find_camera` needs only the image's path, so that a cache can include its result
in a key without decoding the image. `fit_camera` adapts that result to the image's size (height, width), or returns
None if it is not certain to describe an image of that size.
"""

import logging
import re
import stat
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import ClassVar

from sigmadepth.common.errors import InputError
from sigmadepth.data.cameras.intrinsics import Intrinsics

log = logging.getLogger(__name__)

# Copies at other scales are often crops too, such as NYU's 304×228, which has the aspect ratio of its 640×480.
_REDUCTION_FACTORS = (1, 2, 4)
# The distance of the principal point from the centre, as a fraction of the side, for a file without an image size.
_MAX_CENTRE_OFFSET = 0.05


@dataclass(frozen=True)
class PublishedCamera:
    """The `intrinsics` of a data set's images whose path matches `pattern`. They must include a size."""

    intrinsics: Intrinsics
    pattern: str = ""
    origin: ClassVar[str] = "the layout"

    def find_camera(self, image_path: str, listed_focal: float | None) -> Intrinsics | None:
        return self.intrinsics if re.search(self.pattern, image_path) else None

    def fit_camera(self, camera: Intrinsics, size: tuple[int, int]) -> Intrinsics | None:
        is_copy = any(camera.size == (size[0] * factor, size[1] * factor) for factor in _REDUCTION_FACTORS)
        return camera.get_intrinsics(*size) if is_copy else None


@dataclass(frozen=True)
class ListedFocal:
    """The focal length in pixels in the third column of a BTS list. It applies to images of one of `sizes`."""

    sizes: tuple[tuple[int, int], ...]
    origin: ClassVar[str] = "the list's focal length"

    def find_camera(self, image_path: str, listed_focal: float | None) -> Intrinsics | None:
        return Intrinsics(listed_focal, listed_focal, 0, 0) if listed_focal else None

    def fit_camera(self, camera: Intrinsics, size: tuple[int, int]) -> Intrinsics | None:
        centred = replace(camera, cx=(size[1] - 1) / 2, cy=(size[0] - 1) / 2, size=size)
        return _resize_camera(centred, size) if size in self.sizes else None


@dataclass(frozen=True)
class CalibrationFile:
    """A file whose path is the image's, with the match of `pattern` replaced by `template`.

    `size` is the size of the calibrated image, for a format that omits it. With `has_rounded_time`, the timestamp
    in the file's name may differ from the image's by a millisecond.
    """

    pattern: str
    template: str
    size: tuple[int, int] | None = None
    has_rounded_time: bool = False
    origin: ClassVar[str] = "calibration files"

    def find_camera(self, image_path: str, listed_focal: float | None) -> Intrinsics | None:
        name, match_count = re.subn(self.pattern, self.template, image_path)
        if not match_count:
            return None
        names = [name, *_list_adjacent_times(name)] if self.has_rounded_time else [name]
        camera = next(filter(None, map(_read_calibration, names)), None)
        return camera and replace(camera, size=camera.size or self.size)

    def fit_camera(self, camera: Intrinsics, size: tuple[int, int]) -> Intrinsics | None:
        offset = max(abs((camera.cy + 0.5) / size[0] - 0.5), abs((camera.cx + 0.5) / size[1] - 0.5))
        return _resize_camera(camera, size) if camera.size or offset <= _MAX_CENTRE_OFFSET else None


type CameraSource = PublishedCamera | ListedFocal | CalibrationFile


def _resize_camera(camera: Intrinsics, size: tuple[int, int]) -> Intrinsics | None:
    with suppress(InputError):
        return camera.get_intrinsics(*size)
    return None


def _list_adjacent_times(name: str) -> list[str]:
    """Return `name` with the seconds before its suffix changed by a millisecond in each direction."""
    match = re.fullmatch(r"(.*_)(\d+\.\d{3})(\.\w+)", name)
    return [f"{match[1]}{float(match[2]) + step:.3f}{match[3]}" for step in (-0.001, 0.001)] if match else []


def _read_calibration(name: str) -> Intrinsics | None:
    try:
        status = Path(name).stat()
    except (OSError, ValueError):
        return None
    version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return _parse_calibration(name, version) if stat.S_ISREG(status.st_mode) else None


@lru_cache(maxsize=4096)
def _parse_calibration(name: str, _version: tuple[int, ...]) -> Intrinsics | None:
    try:
        return Intrinsics.parse(Path(name))
    except InputError as error:  # the user did not name this file, and the pairs are valid without it
        log.warning("Ignored a calibration file: %s", error)
        return None
