"""Classify files as images or depth by their names, and group them into pairs."""

import re
from collections.abc import Iterable, Iterator
from itertools import filterfalse
from pathlib import PurePath

from sigmadepth.common.paths import casefold_name
from sigmadepth.data.formats.arrays import ARRAY_SUFFIXES

PHOTO_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif", ".ppm", ".pgm", ".avif"}
    | {".heic", ".heif", ".hif"}
)
DEPTH_SUFFIXES = ARRAY_SUFFIXES | {".png", ".tif", ".tiff", ".pfm", ".exr", ".pgm"}
DATA_SUFFIXES = PHOTO_SUFFIXES | DEPTH_SUFFIXES
SPREADSHEET_SUFFIXES = frozenset({".xlsx", ".xls", ".ods", ".numbers"})

DEPTH_WORDS = frozenset({"depth", "depths", "depthmap", "depthmaps", "gt", "groundtruth"})
_COLOUR_WORDS = frozenset({"rgb", "rgbs", "color", "colors", "colour", "colours"})
# These words occur in the names of both images and depth: depth/IMG_0001.png, sync_depth_00045.png, depth_maps/.
_NEUTRAL_WORDS = frozenset({"image", "images", "img", "imgs", "photo", "photos", "map", "maps", "sync"})
ROLE_WORDS = DEPTH_WORDS | _COLOUR_WORDS | _NEUTRAL_WORDS
# Each kind of map without a unit, with the pattern of its other names.
_UNITLESS = {
    "inverse": re.compile(r"(?<![a-z])(disp(arity|arities)?(?![a-z])|inv(erse)?[ _-]?depth)"),
    "relative": re.compile(r"(?<![a-z])relative[ _-]?depth"),
}
# Arrays rank above images. A PGM file can hold depth, but beside a PNG file it is the grey photo.
_FORMAT_RANKS = {end: (end in DEPTH_SUFFIXES - {".pgm"}) - (end in PHOTO_SUFFIXES) for end in DATA_SUFFIXES}
_WORD = re.compile(r"\d+|[^\d\s_./-]+")


def get_suffix(name: str) -> str:
    """Return the suffix in lower case. `Path.get_suffix` would be too slow for long lists."""
    return name[name.rfind(".") :].lower() if "." in name else ""


def split_words(name: str) -> list[str]:
    """Return the words and numbers of a path, without its suffix."""
    return _WORD.findall(casefold_name(name.rpartition(".")[0]))


def get_unitless_kind(path: PurePath) -> str | None:
    """Return "inverse" or "relative" if the file or, unless its name says depth, its directory is named so."""
    words = split_words(path.name)
    directory = path.parent.name.lower()
    texts = [path.name.lower(), *([directory] if DEPTH_WORDS.isdisjoint(words) else [])]
    for kind, phrase in _UNITLESS.items():
        if kind in {*words, directory} or phrase.fullmatch(directory) or any(map(phrase.search, texts)):
            return kind
    return None


def get_pair_key(name: str) -> tuple[str, ...]:
    """Return a path's words without those such as `rgb` and `depth`. Both files of a pair have the same."""
    return tuple(filterfalse(ROLE_WORDS.__contains__, split_words(name)))


def rank_name(name: str) -> tuple[int, int]:
    """Return a sort key that puts a depth file after its image, by the words in its path and then its format."""
    words = split_words(name)
    by_words = sum(map(DEPTH_WORDS.__contains__, words)) - sum(map(_COLOUR_WORDS.__contains__, words))
    return by_words, _FORMAT_RANKS.get(get_suffix(name), 0)


def group_by_key(names: Iterable[str]) -> Iterator[tuple[tuple[str, ...], bool]]:
    """Yield each image with the other files of its pairing key, and whether they are an unambiguous pair."""
    by_key: dict[tuple[str, ...], list[str]] = {}
    for name in names:
        by_key.setdefault(get_pair_key(name), []).append(name)
    for group in filter(lambda group: len(group) > 1, by_key.values()):
        ranks, files = zip(*sorted((rank_name(name), name) for name in group), strict=True)
        if ranks[0][0] <= 0 or rank_name(files[0].rpartition("/")[2])[0] <= 0:  # or else all are depth
            yield files, len(files) == 2 and ranks[0] < ranks[1]
