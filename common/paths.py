"""Compare, sort and find file names, independently of case and Unicode normalisation."""

import os
import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from sigmadepth.common.errors import InputError


def casefold_name(name: str) -> str:
    """Return a key that is equal for names that Windows or macOS treat as the same file."""
    return unicodedata.normalize("NFC", name).casefold()


def get_natural_sort_key(name: str) -> str:
    """Return a key that sorts `frame2` before `frame10`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def walk_files(directory: Path) -> Iterator[str]:
    """Yield the non-hidden files below `directory` as relative paths in natural order. Symlinks are followed."""

    def raise_read_error(error: OSError) -> None:
        raise InputError(f"{error.filename}: cannot be read ({error.strerror})")

    def sort_visible_names(names: list[str]) -> list[str]:
        return sorted(
            (name for name in names if not name.startswith(".") and name != "__MACOSX"),
            key=get_natural_sort_key,
        )

    visited_paths = set()
    for parent, directories, names in os.walk(directory, onerror=raise_read_error, followlinks=True):
        real_path = os.path.realpath(parent)
        directories[:] = [] if real_path in visited_paths else sort_visible_names(directories)
        if real_path not in visited_paths:
            visited_paths.add(real_path)
            prefix = "".join(f"{part}/" for part in Path(parent).relative_to(directory).parts)
            yield from (prefix + name for name in sort_visible_names(names))


def locate_path(path: Path) -> Path | None:
    """Return `path` if it exists, else the unique path that differs only in case or Unicode normalisation."""
    try:
        if path.exists():
            return path
        directory = locate_path(path.parent) if path.parent != path else None
        if directory is None:
            return None
        names = _group_names_by_casefold(directory.absolute(), directory.stat().st_mtime_ns).get(
            casefold_name(path.name), []
        )
    except (OSError, RecursionError):
        return None
    return directory / names[0] if len(names) == 1 else None


@lru_cache(maxsize=32)
def _group_names_by_casefold(directory: Path, _mtime_ns: int) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for path in directory.iterdir():
        names.setdefault(casefold_name(path.name), []).append(path.name)
    return names
