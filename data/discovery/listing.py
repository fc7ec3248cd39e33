"""The rows of a list or a directory, before any image is opened."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from sigmadepth.common.errors import InputError
from sigmadepth.common.paths import locate_path

_MAX_NAME_COUNT = 4


class PairRow(NamedTuple):
    """One pair as it was listed. Paths are strings, which take far less time and memory than `Path` objects."""

    rgb: str
    depth: str
    line: int | None = None
    category: str | None = None
    scene: str | None = None
    split: str | None = None
    depth_scale: float | None = None
    depth_orientation: str | None = None
    frame: int | None = None
    arrays: Any = None
    fov: float | None = None
    listed_focal: float | None = None


@dataclass
class Listing:
    source: Path
    roots: list[Path]
    rows: list[PairRow] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # the skipped items, with the reason

    def find(self, name: str) -> Path | None:
        """Return the file of a row's path, or None. BTS lists start relative paths with a slash."""
        candidates = [Path(name)] if Path(name).is_absolute() else []
        candidates += [root / name.lstrip("/") for root in self.roots]
        return next(filter(None, map(locate_path, candidates)), None)

    def path(self, name: str) -> Path:
        return self.find(name) or self.roots[0] / name

    def note_skipped(self, names: list[str], reason: str) -> None:
        if names:
            self.notes.append(f"{self.source}: skipped {summarize_names(names, reason)}")


def summarize_names(names: list[str], noun: str) -> str:
    ellipsis = ", …" if len(names) > _MAX_NAME_COUNT else ""
    return f"{len(names)} {noun}: {', '.join(names[:_MAX_NAME_COUNT])}{ellipsis}"


def raise_problems(problems: list[str], hint: str = "`sigmadepth data check` lists them all") -> None:
    """Raise one `InputError` that shows up to 3 `problems` of each cause, and `hint` if it omits any."""
    by_cause = defaultdict(list)
    for problem in problems[:1000]:
        by_cause[re.sub(r"\S*[\d/\\]\S*", "", problem)].append(problem)
    lines = [problem for similar in by_cause.values() for problem in similar[:3]][:10]
    if len(problems) > 1:
        lines = [f"{len(problems)} problems in the data:", *lines, *[hint] * (len(problems) > len(lines))]
    if lines:
        raise InputError("\n  ".join(lines))
