"""Find the pairs of image and depth in a directory, by the streams of a layout or by equal names."""

import re
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import read_text
from sigmadepth.common.paths import casefold_name, walk_files
from sigmadepth.data.depth.units import Encoding
from sigmadepth.data.discovery import layouts
from sigmadepth.data.discovery.frames import MAX_SECONDS_APART, match_frames
from sigmadepth.data.discovery.listing import Listing, PairRow, summarize_names
from sigmadepth.data.discovery.names import DATA_SUFFIXES, ROLE_WORDS, get_suffix, group_by_key, rank_name
from sigmadepth.data.discovery.series import Recording, Series, find_recordings, find_series, find_siblings
from sigmadepth.data.formats.arrays import CONTAINER_SUFFIXES as _CONTAINERS
from sigmadepth.data.formats.video import VIDEO_SUFFIXES
from sigmadepth.data.formats.video_frames import count_frames
from sigmadepth.data.limits import MAX_PAIRS

_SUFFIXES = DATA_SUFFIXES | VIDEO_SUFFIXES
_SPLIT_DIRECTORY = re.compile(r"(?:^|/)(?:nyu2_)?(train|val|test)(?:ing|id|idation)?/", re.IGNORECASE)
_AMBIGUITY = (
    "cannot determine which of {} are the images and which their depth; pass a list, or set layout (--layout)"
)


def read_directory(directory: Path, layout: layouts.Layout) -> Listing:
    """List the pairs below `directory` as `layout` declares them."""
    names = list(islice((n for n in walk_files(directory) if get_suffix(n) in _SUFFIXES), 2 * MAX_PAIRS + 1))
    if len(names) > 2 * MAX_PAIRS:
        raise InputError(f"{directory}: over the limit of {MAX_PAIRS:,} pairs")
    pairing = _Pairing(directory, layout)
    for streams in layout.streams or ():  # a pattern may name the directory itself
        pairing.add_recordings(pairing.find_streams(names, streams, f"/{directory.resolve().name}/"))
    problems = [] if layout.streams else pairing.pair_files(names)
    paired = {name for row in pairing.rows.values() for name in row[:2]}
    problems += [error for files, error in pairing.errors.items() if paired.isdisjoint(files)]
    if not paired and not problems:
        summary = summarize_names([s.label for s in find_series(directory, names)], "series of files")
        expected = "layout declares" if layout.streams else "rgb/001.jpg and depth/001.png, or as an export"
        raise InputError(
            f"{directory}: no pairs among {summary}. Expected images and depth that is registered to them, "
            f"named as {expected}. Pass a list of pairs, or change or omit layout (--layout)"
        )
    listing = Listing(directory, [directory.absolute()], [], [f"{directory}: {p}" for p in problems])
    order = {name: index for index, name in enumerate(names if pairing.claimed else ())}
    for row in sorted(pairing.rows.values(), key=lambda row: order.get(row.rgb, 0)):
        split = _SPLIT_DIRECTORY.search(row.rgb)  # KITTI's train/ and val/ hold only depth, and are no splits
        if layout.category_file and (path := (directory / row.rgb).parent / layout.category_file).is_file():
            row = row._replace(category=casefold_name(read_text(path).strip()) or None)
        listing.rows.append(row._replace(split=split[1].lower()) if split else row)
    listing.note_skipped([name for name in names if name not in paired], "file(s) in no pair")
    return listing


def detect_encoding(listing: Listing) -> Encoding:
    """Return the encoding of the layout whose signature every depth file of `listing` has, if there is one."""
    paths = [listing.roots[0] / name for name in {row.depth.rpartition("/")[0] for row in listing.rows}]
    for layout in layouts.LAYOUTS.values():
        depth, sibling = layout.signature or ("", "")
        if depth and all(path.match(depth) and (path.parent / sibling).exists() for path in paths):
            return layout.encoding
    return Encoding()


class _Pairing:
    def __init__(self, directory: Path, layout: layouts.Layout) -> None:
        self.directory = directory
        self.layout = layout
        self.rows: dict[tuple[str, int | None], PairRow] = {}  # by image and frame
        self.errors: dict[tuple[str, ...], str] = {}  # by the depth files that matched no images
        self.keys: set[tuple[str, ...]] = set()  # of the paired recordings
        self.claimed: set[str] = set()  # their files, paired or not

    def pair_files(self, names: list[str]) -> list[str]:
        """Pair exports with a registered stream, then equal names, then other series. Returns the problems."""
        if keys := self._detect_exports(names, layouts.DETECTED_BEFORE_NAMES):
            self.claimed.update(*(s.names for s in find_series(self.directory, names) if s.key in keys))
        names = [n for n in names if n not in self.claimed and not layouts.RESERVED_STREAMS.search(n.lower())]
        groups = dict(group_by_key(name for name in names if get_suffix(name) in DATA_SUFFIXES))
        pairs = [group for group, is_pair in groups.items() if is_pair]
        self.rows |= {(rgb, None): PairRow(rgb, depth) for rgb, depth in pairs}
        if not (unpaired := set(names).difference(*pairs)):
            return []
        series = find_series(self.directory, names)
        incomplete = {s.key for s in series if not unpaired.isdisjoint(s.names)}
        stills = [s for s in series if s.key in incomplete and get_suffix(s.label) in DATA_SUFFIXES]
        if self.layout.streams is None:
            named = [s for s in stills if rank_name(s.names[0])[0]]  # as colour or as depth
            self.add_recordings(find_recordings(named, named))
            unmatched = [name for s in series if unpaired.issuperset(s.names) for name in s.names]
            self._detect_exports(unmatched, layouts.DETECTED_AFTER_NAMES)
        self.add_recordings(find_recordings(stills, stills))
        if self.layout.streams is None and not self.rows and not self.errors:
            self.add_recordings(find_siblings([s for s in stills if get_suffix(s.label) not in _CONTAINERS]))
        if not self.rows:  # each file may hold an image and its depth, as fast-depth's files do
            self.rows = {(n, None): PairRow(n, n) for n in names if get_suffix(n) in _CONTAINERS}
        unpaired -= self.claimed
        problems = [_AMBIGUITY.format(", ".join(group[:6])) for group in groups if group[0] in unpaired]
        return problems + _find_missing_files(series, unpaired.difference(*groups), pairs)

    def find_streams(self, names: list[str], streams: Iterable[str], prefix: str = "") -> Iterable[Recording]:
        images, depths = (find_series(self.directory, names, pattern, prefix) for pattern in streams)
        return find_recordings(images, depths)

    def add_recordings(self, recordings: Iterable[Recording]) -> None:
        for images, depths in recordings:
            files = {name for series in images + depths for name in series.names}
            if images[0].key not in self.keys and self.claimed.isdisjoint(files):
                try:
                    self.rows |= {(row.rgb, row.frame): row for row in self._match_series(images, depths)}
                    self.keys.add(images[0].key)
                    self.claimed |= files
                except InputError as error:
                    if len(depths[0].names) > 1:  # a single file is unrelated to the recording
                        self.errors.setdefault(tuple(n for s in depths for n in s.names), str(error))

    def _detect_exports(self, names: list[str], layout_names: Iterable[str]) -> dict[tuple[str, ...], str]:
        """Pair each recording that is in exactly one of these layouts, and return the layouts by its key."""
        text = casefold_name("\n".join(names))
        detected: dict[tuple[str, ...], str] = {}
        for streams, name in {s: n for n in layout_names for s in layouts.LAYOUTS[n].streams or ()}.items():
            if all(re.search(pattern, text, re.MULTILINE) for pattern in streams):
                for images, depths in self.find_streams(names, streams):
                    choices = " or ".join(sorted({name, detected.setdefault(images[0].key, name)}))
                    if choices != name or self.layout.streams is not None:
                        advice = f"set layout to {choices} (--layout {choices})"
                        raise InputError(f"{self.directory}: for {images[0].label}, {advice}")
                    self.add_recordings([(images, depths)])
        return detected

    def _match_series(self, images: list[Series], depths: list[Series]) -> list[PairRow]:
        if len(images + depths) > 2:
            raise InputError(_AMBIGUITY.format(", ".join(series.label for series in (images + depths)[:6])))
        color, depth = images + depths
        if get_suffix(color.label) in VIDEO_SUFFIXES:
            count = count_frames(self.directory / color.names[0])
            start = int(min(tuple(n.lstrip("0") for n in frame) for frame in depth.frames) == ("1",))
            matches = match_frames([(str(start + index),) for index in range(count)], depth.frames)
            # Both must end at the same frame, or they may be unsynchronised.
            if len(color.names) > 1 or len(matches) < len(depth.names) or matches[-1][0] != count - 1:
                raise InputError(f"{color.label} has {count} frames, but {depth.label} has other numbers")
            return [PairRow(color.names[0], depth.names[second], frame=first) for first, second in matches]
        tolerance = self.layout.max_seconds_apart
        matches = match_frames(color.frames, depth.frames, tolerance, self.layout.clock_rate)
        if not matches and tolerance is None:
            raise InputError(
                f"{color.label} and {depth.label} have neither the same numbers nor timestamps within "
                f"{MAX_SECONDS_APART} s. Pass a list of pairs or, for timestamps in milliseconds, "
                'set layout="milliseconds" (--layout milliseconds)'
            )
        return [PairRow(color.names[first], depth.names[second]) for first, second in matches]


def _find_missing_files(series: list[Series], unpaired: set[str], pairs: list[tuple[str, ...]]) -> list[str]:
    """Report the `unpaired` files that are named like paired ones. Others are labels, previews or unrelated."""
    roles = dict(chain(*(zip(pair, ("depth", "image"), strict=True) for pair in pairs)))
    paired = {s: roles[name] for s in series for name in s.names if name in roles}
    missing_roles = {_get_stream_name(s): role for s, role in paired.items()}
    keys = {s.key for s in paired if s.key or len(s.names) > 1}
    problems = []
    for s in series:
        # A companion is named like pairs with more words, as depth_vis/001.png and rgb/sheet.png are.
        is_companion = any(keys & {s.key[:i], s.key[:i] + s.key[i + 1 :]} for i in range(len(s.key)))
        if (role := missing_roles.get(_get_stream_name(s))) and (s in paired or not is_companion):
            problems += [f"{name}: has no {role} file of its name" for name in s.names if name in unpaired]
    return problems


def _get_stream_name(series: Series) -> tuple[str, ...]:
    words = re.findall(r"[^\W\d_]+", casefold_name(series.label))
    return get_suffix(series.label), *([word for word in words if word in ROLE_WORDS] or words)
