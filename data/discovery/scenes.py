"""Group pairs into scenes, so that a split can keep each scene in one partition."""

import posixpath
import re
import sys
from functools import lru_cache

from sigmadepth.common.paths import casefold_name, get_natural_sort_key
from sigmadepth.data.discovery.layouts import Layout
from sigmadepth.data.discovery.listing import Listing, PairRow

FROM_COLUMN = "the scene column"
FROM_LAYOUT = "the layout's names"
FROM_DIRECTORIES = "each image's directory"
FROM_BLOCKS = "blocks of neighbouring files"
# Calibration needs many held-out scenes, but each block boundary can separate two frames of a video.
_MIN_BLOCKS = 20
_MAX_BLOCKS = 100
_BLOCK_IMAGES = 5


def assign_scenes(listing: Listing, layout: Layout) -> tuple[list[str], str]:
    """Return each row's scene, and a description of the scenes' source."""
    rows = listing.rows
    if any(row.scene for row in rows):
        lines = [row.line for row in rows if not row.scene]
        listing.problems += [f"{listing.source}, row {n}: has no scene, though other rows do" for n in lines]
        return [row.scene or "" for row in rows], FROM_COLUMN
    pattern = re.compile(layout.scene or "^(?!)")
    names = [match and sys.intern(match[1]) for match in (pattern.search(row.rgb) for row in rows)]
    scenes = [n or _derive_scene(r.rgb.rpartition("/")[0], r.split) for n, r in zip(names, rows, strict=True)]
    if len(set(scenes)) > 1:
        return scenes, FROM_LAYOUT if any(names) else FROM_DIRECTORIES
    return assign_blocks(rows), FROM_BLOCKS


def assign_blocks(rows: list[PairRow], count: int | None = None) -> list[str]:
    """Return each row's block of neighbouring file names. By default there are 20 to 100 blocks."""
    # Files are sorted by name, so that shuffling the list or repeating a row does not change the blocks.
    keys = [(row.rgb, row.frame or 0) for row in rows]
    files = sorted(set(keys), key=lambda file: (get_natural_sort_key(file[0]), file[1]))
    count = count or min(max(len(files) // _BLOCK_IMAGES, _MIN_BLOCKS), _MAX_BLOCKS)
    blocks = {file: sys.intern(f"block {rank * count // len(files) + 1}") for rank, file in enumerate(files)}
    return [blocks[key] for key in keys]


def is_same_or_adjacent(first: str, second: str, source: str) -> bool:
    """Return whether two scenes are the same, or are consecutive blocks."""
    if source != FROM_BLOCKS:
        return first == second
    return abs(int(first.removeprefix("block ")) - int(second.removeprefix("block "))) <= 1


@lru_cache(maxsize=1024)
def _derive_scene(directory: str, split: str | None) -> str:
    """Name a scene after its directory, without the split, so that train/hall and test/hall are one scene."""
    parts = posixpath.normpath(casefold_name(directory)).strip("/").split("/")
    split_names = [split + ending for ending in ("", "ing", "id", "idation", "set")] if split else []
    return "/".join(part for part in parts if part not in split_names) or "."
