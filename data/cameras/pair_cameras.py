"""Find the camera of a pair: in its list, in the options, through its layout, or in its image's EXIF tags."""

import math
import os
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from sigmadepth.common.errors import InputError
from sigmadepth.data.cameras.intrinsics import Camera, ExifLens, FieldOfView, Intrinsics
from sigmadepth.data.cameras.sources import CameraSource
from sigmadepth.data.discovery.names import PHOTO_SUFFIXES
from sigmadepth.data.formats.images import open_image
from sigmadepth.data.pairs import Pair

# The relative difference in focal length up to which a row's fov agrees with the option `intrinsics`.
_FOCAL_TOLERANCE = 0.01
_PNG_EXIF_KEYS = frozenset({"exif", "Raw profile type exif"})


class PairCamera(NamedTuple):
    intrinsics: Intrinsics
    origin: str  # a description of the source, for messages


def read_pair_camera(pair: Pair, size: tuple[int, int]) -> Intrinsics | None:
    """Return the camera of `pair` in pixels of its upright image, or None if the camera is unknown.

    The first source that applies is used: the list's `fov` column, the `fov` or `intrinsics` of `load_pairs`, the
    layout and its calibration files, and the image's EXIF tags.

    Args:
        pair: An item of a `PairList`.
        size: The height and width of the upright image, before any bars are cropped.

    Raises:
        InputError: If the `intrinsics` of `load_pairs` contradict `size` or the row's `fov`.
    """
    camera = resolve_pair_camera(pair, size)
    return camera.intrinsics if camera else None


def resolve_pair_camera(pair: Pair, size: tuple[int, int]) -> PairCamera | None:
    """Return the result of `read_pair_camera` with its origin."""
    size = (int(size[0]), int(size[1]))
    try:
        if stated := _fit_stated_camera(pair, size):
            return stated
    except InputError as error:
        raise InputError(": ".join(filter(None, [pair.origin, pair.name, str(error)]))) from error
    for source, camera in find_layout_cameras(pair):
        if intrinsics := source.fit_camera(camera, size):
            return PairCamera(intrinsics, source.origin)
    lens = _read_exif_lens(pair)
    return PairCamera(lens.get_intrinsics(*size), "EXIF") if lens else None


def find_layout_cameras(pair: Pair) -> list[tuple[CameraSource, Intrinsics]]:
    """Return the cameras that the layout declares for `pair`, in order of preference, whatever its image's size."""
    if pair.fov is not None or pair.camera is not None:
        return []
    image_path = os.path.normpath(pair.rgb.absolute()).replace(os.sep, "/")
    cameras = ((source, source.find_camera(image_path, pair.listed_focal)) for source in pair.camera_sources)
    return [(source, camera) for source, camera in cameras if camera]


def _fit_stated_camera(pair: Pair, size: tuple[int, int]) -> PairCamera | None:
    option = pair.camera.get_intrinsics(*size) if pair.camera else None
    if pair.fov is None:
        return PairCamera(option, "the option") if option else None
    listed = FieldOfView(pair.fov).get_intrinsics(*size)
    if option and not math.isclose(option.fx, listed.fx, rel_tol=_FOCAL_TOLERANCE):
        raise InputError(f"its fov is {pair.fov:g}, but intrinsics give {option.fov:.4g}; remove one of them")
    return PairCamera(listed, "the fov column")


def _read_exif_lens(pair: Pair) -> Camera | None:
    photo = pair.rgb if pair.arrays is None else pair.arrays[0]
    if isinstance(photo, Image.Image):
        context: AbstractContextManager[Image.Image] = nullcontext(photo)
    elif isinstance(photo, str | os.PathLike) and Path(photo).suffix.lower() in PHOTO_SUFFIXES:
        context = open_image(Path(photo), photo)
    else:
        return None
    with suppress(InputError), context as image:
        # Pillow would decode a PNG file to search for tags after its pixels.
        if image.format != "PNG" or not _PNG_EXIF_KEYS.isdisjoint(image.info):
            return ExifLens.find(image)
    return None
