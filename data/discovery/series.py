"""Group files into series, whose names differ only in their numbers, and series into recordings."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from pathlib import Path

from sigmadepth.common.paths import casefold_name
from sigmadepth.data.discovery.frames import NUMBER, Frames
from sigmadepth.data.discovery.layouts import AUXILIARY_STREAMS
from sigmadepth.data.discovery.names import DEPTH_SUFFIXES, get_pair_key, get_suffix, rank_name
from sigmadepth.data.formats.images import classify_image

type Recording = tuple[list[Series], list[Series]]  # the candidates for the image and the depth stream


@dataclass(eq=False)
class Series:
    directory: Path
    label: str  # the files' path below `directory`, with * for each number in the file name
    key: tuple[str, ...]  # the words of the path without the stream's name, which identify the recording
    names: list[str] = field(default_factory=list)
    frames: Frames = field(default_factory=list)

    @cached_property
    def is_image(self) -> bool:
        """Whether the files cannot hold depth, or one of the first three is an 8-bit image."""
        contents = (classify_image(self.directory / name) for name in self.names[:3])
        return get_suffix(self.label) not in DEPTH_SUFFIXES or not {"colour", "grey"}.isdisjoint(contents)


def find_series(directory: Path, names: Iterable[str], stream: str = "^", prefix: str = "") -> list[Series]:
    """Return the series among `names` whose path, after `prefix`, matches the pattern of a `stream`."""
    pattern = re.compile(stream)
    series: dict[str, Series] = {}
    for name in names:
        for match in list(pattern.finditer(path := casefold_name(prefix + name)))[-1:]:
            remainder = "".join([path[: match.start()], *match.groups(), path[match.end() :]])
            stem = remainder.rpartition("/")[2].rpartition(".")[0]
            if (label := _mask_numbers(name, "*")) not in series:
                series[label] = Series(directory, label, _build_key(remainder))
            series[label].names.append(name)
            series[label].frames.append(tuple(NUMBER.findall(stem)))
    return list(series.values())


def _mask_numbers(name: str, mask: str) -> str:
    directory, slash, file_name = name.rpartition("/")
    stem, _, extension = file_name.rpartition(".")
    return f"{directory}{slash}{NUMBER.sub(mask, stem)}.{extension}"


def _build_key(name: str) -> tuple[str, ...]:
    words = get_pair_key(_mask_numbers(name, " "))
    return tuple(word for word in words if word not in {"frame", "frames", "video", "raw", "rect"})


def find_recordings(
    images: Iterable[Series], depths: Iterable[Series], key: Callable[[Series], Hashable] = attrgetter("key")
) -> Iterator[Recording]:
    """Yield the series of `images` and of `depths` that have an equal `key`. Content decides among several."""
    groups: dict[Hashable, Recording] = defaultdict(lambda: ([], []))
    for side, candidates in enumerate((images, depths)):
        for series in candidates:
            groups[key(series)][side].append(series)
    for images, depths in groups.values():
        if len(images) + len(depths) > 2:
            images = [series for series in images if series.is_image]
            depths = [series for series in depths if not series.is_image]
            # An 8-bit image that is named as depth, next to one that is not, is a preview.
            images = [series for series in images if rank_name(series.names[0])[0] <= 0] or images
        if images and depths and images[0].label != depths[0].label:
            yield drop_singletons(images), drop_singletons(depths)


def drop_singletons(series: list[Series]) -> list[Series]:
    """Drop the series of one file, unless no series has more."""
    return [candidate for candidate in series if len(candidate.names) > 1] or series


def find_siblings(series: list[Series]) -> Iterator[Recording]:
    """Yield the series of several files whose paths differ in only one component, the innermost first."""
    paths = {item: casefold_name(item.label).split("/")[::-1] for item in series if len(item.names) > 1}
    for level in range(max(map(len, paths.values()), default=0)):
        keys = {}
        for item, parts in paths.items():
            if level < len(parts) and not AUXILIARY_STREAMS.search(parts[level]):
                components = (_build_key(parts[0].replace("*", "0")), *parts[1:])
                keys[item] = components[:level] + components[level + 1 :]
        yield from find_recordings(keys, keys, keys.get)
