"""Find image files and decode them as upright 8-bit RGB."""

import glob
import io
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, Literal

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import wrap_read_errors
from sigmadepth.common.paths import get_natural_sort_key, walk_files
from sigmadepth.data.discovery.names import DEPTH_SUFFIXES, PHOTO_SUFFIXES, get_suffix
from sigmadepth.data.formats.arrays import ARRAY_SUFFIXES, convert_to_array, read_array
from sigmadepth.data.formats.bit_depth import convert_to_8_bits
from sigmadepth.data.formats.orientation import FLIP_AXES, apply_orientation
from sigmadepth.data.formats.tone_mapping import HDR_TRANSFERS, tone_map
from sigmadepth.data.formats.video import VIDEO_SUFFIXES
from sigmadepth.data.formats.video_frames import read_frame
from sigmadepth.data.limits import MAX_PIXELS, validate_size

log = logging.getLogger(__name__)

type ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray

# The formats are listed, because some of Pillow's other formats pass the file to an external program.
_FORMATS = sorted({name for end, name in Image.registered_extensions().items() if end in PHOTO_SUFFIXES})
# A HEIC file names its brands in its first bytes. Phones also send such files under a .jpg name.
_HEIC_START = re.compile(rb".{4}ftyp(.{4})*?he[iv][cxms]", re.DOTALL)
_ARRAY_NAMES = ("rgb", "image", "images", "color", "colour", "img")
# The H.273 primaries and transfer of an AVIF or a PNG file, which Pillow does not report.
_COLOUR_CODES = re.compile(rb"(?:colrnclx\0|cICP)(.)\0?(.)", re.DOTALL)
_MAP_WORDS = {"depth", "depths", "depthmap", "depthmaps", "confidence", "conf", "disparity", "disp"}
_COLOUR_WORDS = {"rgb", "color", "colour"}
_NEUTRAL_WORDS = {"image", "images", "img", "map", "maps", "raw", "sync", "gt"}


def read_image(image: ImageLike, *, keep_alpha: bool = False) -> np.ndarray:
    """Return a path, a PIL image or an RGB(A) array as upright uint8 RGB [H, W, 3].

    With `keep_alpha`, an image that has transparent pixels is RGBA, with an alpha of 0 or 255.
    """
    if isinstance(image, str | os.PathLike):
        return apply_orientation(*read_stored_image(Path(image), keep_alpha=keep_alpha))
    if isinstance(image, Image.Image):
        name = getattr(image, "filename", "") or "the image"
        validate_size(name, image.height, image.width)
        with wrap_read_errors(name):
            return apply_orientation(*decode_image(name, image, keep_alpha))
    return convert_to_8_bits("the image", convert_to_array(image), keep_alpha)


def read_image_bytes(data: bytes, name: str) -> np.ndarray:
    with open_image(io.BytesIO(data), name) as image:
        return apply_orientation(*decode_image(name, image))


def read_stored_image(
    path: Path, frame: int | None = None, *, keep_alpha: bool = False
) -> tuple[np.ndarray, int]:
    """Return the pixels in their stored orientation, and the EXIF orientation code."""
    if frame is not None and path.suffix.lower() in VIDEO_SUFFIXES:
        return read_frame(path, frame)
    if frame is not None or path.suffix.lower() in ARRAY_SUFFIXES:
        return convert_to_8_bits(path, read_array(path, _ARRAY_NAMES, frame), keep_alpha), 1
    with open_image(path, path) as image:
        pixels, orientation = decode_image(path, image, keep_alpha)
    # The HEIC decoder applies the orientation itself, and a depth map may need the same rotation.
    if (applied := image.info.get("original_orientation")) in FLIP_AXES:
        return apply_orientation(pixels, {6: 8, 8: 6}.get(applied, applied)), applied
    return pixels, orientation


def read_orientation(image: Image.Image) -> int:
    image.load()  # Pillow applies a TIFF's orientation on loading, and drops the tag
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return orientation if orientation in FLIP_AXES else 1


@contextmanager
def open_image(file: Path | IO[bytes], name: object) -> Iterator[Image.Image]:
    """Open the file with Pillow and check its size, without decoding it."""
    with wrap_read_errors(name):
        try:
            image = Image.open(file, formats=_detect_formats(file, name))
        except Image.DecompressionBombError as error:
            raise InputError(f"{name}: over the limit of {MAX_PIXELS // 10**6} megapixels") from error
        except UnidentifiedImageError as error:
            raise InputError(
                f"{name}: damaged, or not an image in a format that can be read ({', '.join(_FORMATS)}, HEIC)"
            ) from error
        with image:
            validate_size(name, image.height, image.width)
            yield image


def _detect_formats(file: Path | IO[bytes], name: object) -> list[str]:
    with file.open("rb") if isinstance(file, Path) else nullcontext(file) as stream:
        if not _HEIC_START.match(stream.read(40)):
            return _FORMATS
    try:
        import pillow_heif
    except ModuleNotFoundError as error:
        raise InputError(f"{name}: is a HEIC photo, which needs `pip install pillow-heif`") from error
    pillow_heif.register_heif_opener()
    return ["HEIF"]


def classify_image(path: Path) -> Literal["colour", "grey", "measured", "other"]:
    """Classify a file by its header. "measured" is a single channel of more than 8 bits."""
    if path.suffix.lower() in {".heic", ".heif", ".hif"}:
        return "colour"
    try:
        with open_image(path, path) as image:
            return "measured" if image.mode[0] in "IF" else "grey" if image.mode in ("1", "L") else "colour"
    except InputError:
        return "other"


def _find_depth_maps(directory: Path, names: list[str]) -> set[str]:
    """Return those of `names`, relative to `directory`, that are depth or confidence maps of the others."""
    # In `aligned_depth_to_color`, `color` names another stream.
    stems = {name: re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name.rpartition(".")[0]).lower() for name in names}
    words = {name: set(re.findall(r"[^\W\d_]+", re.sub(r"_to_[a-z]+", "", stems[name]))) for name in names}
    candidates = {n for n in names if get_suffix(n) in DEPTH_SUFFIXES and not words[n] & _COLOUR_WORDS}
    labelled = {name for name in candidates if words[name] & _MAP_WORDS}
    photo_words = set().union(*(words[name] for name in names if name not in labelled))
    # Any further word makes a name that of a photo, as in depth_of_field/1.png.
    maps = {name for name in labelled if words[name] <= photo_words | _MAP_WORDS | _NEUTRAL_WORDS}
    stem_counts = Counter(stem.rpartition("/")[2] for stem in stems.values())
    ambiguous = labelled | {name for name in candidates if stem_counts[stems[name].rpartition("/")[2]] > 1}
    measured = {name for name in ambiguous - maps if classify_image(directory / name) == "measured"}
    # If nothing else is left, the files are 16-bit grey photos.
    return next((subset for subset in (maps | measured, maps, measured) if len(subset) < len(names)), set())


def find_images(inputs: Iterable[str | Path], suffixes: frozenset[str] = PHOTO_SUFFIXES) -> list[Path]:
    """Return the images among files, directories and glob patterns, each once and in order.

    Directories are searched recursively. Hidden files, depth maps and confidence maps in them are skipped.
    """
    unique: dict[str, Path] = {}
    for item in inputs:
        paths = _expand_path(Path(item).expanduser(), suffixes)
        if not paths:
            cause = "holds no images" if Path(item).is_dir() else "no such file, directory or matching images"
            raise InputError(f"{item}: {cause}")
        for path in paths:
            unique.setdefault(os.path.normpath(path.absolute()), path)
    return list(unique.values())


def _expand_path(path: Path, suffixes: frozenset[str]) -> list[Path]:
    if path.is_dir():
        names = [name for name in walk_files(path) if get_suffix(name) in suffixes | VIDEO_SUFFIXES]
        if maps := _find_depth_maps(path, names):
            log.info("%s: skipped %d depth or confidence map(s), such as %s", path, len(maps), min(maps))
        return [path / name for name in names if name not in maps and get_suffix(name) in suffixes]
    if path.exists():
        return [path]
    matches = sorted(glob.glob(str(path), recursive=True), key=get_natural_sort_key)  # noqa: PTH207 (absolute patterns)
    paths = [Path(name) for name in matches if get_suffix(name) in suffixes or Path(name).is_dir()]
    return [image for match in paths if match.exists() for image in _expand_path(match, suffixes)]


def decode_image(name: object, image: Image.Image, keep_alpha: bool = False) -> tuple[np.ndarray, int]:
    """Return the pixels as `convert_to_8_bits` does, and the EXIF orientation that is still to be applied."""
    file = getattr(image, "fp", None) if image.mode.startswith("RGB") else None  # None once it is loaded
    primaries, transfer = _read_colour_codes(image) if file else (0, 0)
    is_hdr = transfer in HDR_TRANSFERS
    # Pillow keeps only the 8 high bits of colour images, so a second decoder may need the file's content.
    encoded = b""
    if file and (is_hdr or re.search(r";16|'ppm'.*65535", str(getattr(image, "tile", "")))):
        file.seek(0)
        encoded = file.read()
    orientation = read_orientation(image)
    if image.mode == "F":
        values = np.asarray(image)
    elif image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255
        values = np.asarray(image).clip(0, 65535).astype(np.uint16)
    else:
        mode = "RGBA" if image.has_transparency_data else "RGB"
        values = np.asarray(image if image.mode == mode else image.convert(mode))
    if encoded and (is_hdr or values[..., :3].max() <= 2**14 >> 8):
        colours = _decode_16_bits(encoded, image.format)
        colours = tone_map(colours, transfer, primaries) if is_hdr else convert_to_8_bits(name, colours)
        values = np.dstack([colours, values[..., 3:]])
    return convert_to_8_bits(name, values, keep_alpha), orientation


def _read_colour_codes(image: Any) -> tuple[int, int]:
    if profile := image.info.get("nclx_profile"):  # HEIC
        return profile["color_primaries"], profile["transfer_characteristics"]
    image.fp.seek(0)
    match = _COLOUR_CODES.search(image.fp.read(4096)) if image.format in ("AVIF", "PNG") else None
    return (ord(match[1]), ord(match[2])) if match else (0, 0)


def _decode_16_bits(encoded: bytes, file_format: str | None) -> np.ndarray:
    """Return uint16 RGB [H, W, 3], in the orientation in which Pillow decodes the file."""
    if file_format == "HEIF":
        import pillow_heif

        values = np.asarray(pillow_heif.open_heif(encoded, convert_hdr_to_8bit=False))[..., :3]
    elif file_format == "AVIF":  # OpenCV does not scale 10 or 12 bits to 16
        values = np.asarray(Image.open(io.BytesIO(encoded)).convert("RGB"))
    else:
        values = np.asarray(cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_UNCHANGED))[..., 2::-1]
    return np.ascontiguousarray(values * np.uint16(257) if values.dtype == np.uint8 else values)
