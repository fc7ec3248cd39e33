"""Decodes large JPEG files at a reduced size, since the networks' input is much smaller than a photo."""

import os
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image

from sigmadepth.common.errors import InputError
from sigmadepth.data.cameras.intrinsics import Camera, ExifLens
from sigmadepth.data.formats.images import decode_image, open_image
from sigmadepth.data.formats.orientation import apply_orientation
from sigmadepth.data.limits import MAX_PIXELS

_JPEG_FORMATS = ("JPEG", "MPO")
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)


class DecodedPhoto(NamedTuple):
    """RGB(A) `pixels`, which may be reduced, with the photo's original height and width, and its EXIF lens."""

    pixels: np.ndarray
    size: tuple[int, int]
    camera: Camera | None


def read_reduced(file: Path | IO[bytes], name: object, min_side: int) -> DecodedPhoto:
    """Decode a photo as `read_image` does with `keep_alpha`.

    Args:
        file: A path or a binary stream.
        name: The image's name in error messages.
        min_side: A JPEG is decoded at 1/2, 1/4 or 1/8 scale if each side keeps at least this many pixels,
            which saves time and memory.
    """
    with open_image(file, name) as image:
        size = image.height, image.width
        # The lens depends on the unreduced size. Reading the tags of another format may decode it.
        is_jpeg = image.format in _JPEG_FORMATS
        camera = ExifLens.find(image) if is_jpeg else None
        box = _request_reduction(image, min_side)
        is_reduced = (image.height, image.width) != size
        pixels, orientation = decode_image(name, image, keep_alpha=True)
        camera = camera if is_jpeg else ExifLens.find(image)
    if is_reduced and box != (0, 0, *image.size):  # the last row or column extends beyond the photo
        pixels = np.array(Image.fromarray(pixels).resize(image.size, Image.Resampling.BILINEAR, box))
    pixels = apply_orientation(pixels, orientation)
    if not is_reduced:
        return DecodedPhoto(pixels, pixels.shape[:2], camera)
    return DecodedPhoto(pixels, size[::-1] if orientation in _TRANSPOSING_ORIENTATIONS else size, camera)


def _request_reduction(image: Image.Image, min_side: int) -> tuple[float, float, float, float] | None:
    """Make a JPEG decode at a smaller size, and return the box that the photo then covers.

    Other formats are not reduced, since their decoders may return an embedded thumbnail.
    """
    draft = image.draft(None, (min_side, min_side)) if image.format in _JPEG_FORMATS else None
    return draft[1] if draft else None


def count_decoded_pixels(path: Path, min_side: int = MAX_PIXELS) -> int:
    """Return how many pixels `read_reduced` would decode, from the header, or 0 if `path` is no image."""
    with suppress(InputError):
        if os.path.isfile(path):  # noqa: PTH113 (never raises, and a pipe cannot be read twice)
            with open_image(path, path) as image:
                _request_reduction(image, min_side)
                return image.height * image.width
    return 0


def estimate_decoding_bytes(image: object, min_side: int) -> int:
    """Return the peak memory of `read_reduced` if `image` is a path, or else 0."""
    if not isinstance(image, str | os.PathLike):
        return 0
    # Pillow uses 4 bytes per decoded pixel, and the array and its reoriented copy use 3 each.
    return 10 * count_decoded_pixels(Path(image), min_side)
