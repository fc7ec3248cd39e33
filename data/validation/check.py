"""The report of `data check`: the problems that the scan finds, statistics, and warnings about splits."""

import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sigmadepth.common.errors import InputError
from sigmadepth.data.cameras.pair_cameras import resolve_pair_camera
from sigmadepth.data.discovery.listing import summarize_names
from sigmadepth.data.discovery.scenes import FROM_BLOCKS
from sigmadepth.data.pairs import Pair, scan_pairs
from sigmadepth.data.splits import group_scenes
from sigmadepth.data.validation.duplicates import find_copies
from sigmadepth.data.validation.frames import describe_sky
from sigmadepth.data.validation.survey import PairContent, read_record, read_records


class DepthHistogram:
    """Count depths by their leading 25 bits, which gives the median to five digits in fixed memory."""

    _SHIFT = 7
    _FIRST, _LAST = (np.array([2.0**-14, 2.0**16], np.float32).view(np.uint32) >> _SHIFT).tolist()

    def __init__(self) -> None:
        self._counts = np.zeros(self._LAST - self._FIRST + 1, np.int64)
        self._lock = threading.Lock()

    def add_depth(self, depth: np.ndarray) -> None:
        bins = (depth[depth > 0].view(np.uint32) >> self._SHIFT).clip(self._FIRST, self._LAST) - self._FIRST
        with self._lock:
            np.add.at(self._counts, bins, 1)

    def compute_statistics(self) -> dict[str, float | None]:
        total = int(self._counts.sum())
        bins = np.searchsorted(self._counts.cumsum(), [0, (total - 1) // 2, total // 2, total - 1], "right")
        centres = np.uint32(((bins + self._FIRST) << self._SHIFT) + 2 ** (self._SHIFT - 1)).view(np.float32)
        values = {"median_depth_m": centres[1:3].mean(), "min_depth_m": centres[0], "max_depth_m": centres[3]}
        return {name: float(f"{value:.5g}") if total else None for name, value in values.items()}


def check_data(sources: Sequence[Path], **options: Any) -> tuple[dict[str, Any], list[Pair]]:
    """Return the report that `data check --json` writes, and the readable pairs.

    Each of `sources` is a split, and so is each `train/` or `test/` in one. `options` are those of `load_pairs`.
    """
    histogram = DepthHistogram()
    pair_lists = []
    rows = []
    problems = []
    warnings: list[str] = []
    splits_by_scene = defaultdict(set)
    for source in sources:
        try:
            pairs, listing_problems = scan_pairs(source, **options)
        except InputError as error:
            problems.append(str(error))
            continue
        records, scan_problems = read_records(pairs, partial(read_record, on_depth=histogram.add_depth))
        pair_lists.append(pairs)
        problems += listing_problems + scan_problems
        signatures = [content.signature for content, _ in records.values()]
        warnings += filter(None, [*pairs.notes, group_scenes(pairs.subset(records), signatures).warning])
        for index, (content, frame) in records.items():
            pair = pairs[index]
            split = f"{source}: {pair.split}"
            rows.append((pair, split, content, frame))
            # Block 1 of one list is unrelated to block 1 of another.
            scene = f"{split}: {pair.scene}" if pairs.scene_source == FROM_BLOCKS else pair.scene
            splits_by_scene[scene].add(split)
    readable, splits, contents, frames = zip(*rows, strict=True) if rows else [()] * 4
    shared_scenes = sorted(scene for scene, names in splits_by_scene.items() if len(names) > 1)
    issues = defaultdict(list, {"scene(s) in more than one split, which inflates scores": shared_scenes})
    signatures = [content.signature for content in contents]
    for index, original in enumerate(find_copies(signatures, signatures, earlier_only=True)):
        if original is not None:
            is_repeat = splits[index] == splits[original]
            cause = "repeated image(s)" if is_repeat else "image(s) in more than one split"
            issues[cause].append(f"{readable[index].name} = {readable[original].name}")
        if not contents[index].has_depth:
            issues["pair(s) without any valid depth"].append(readable[index].name)
    pixel_count = max(1, sum(frame.pixel_count for frame in frames))
    return {
        "pairs": sum(map(len, pair_lists)),
        **histogram.compute_statistics(),
        "valid_fraction": sum(frame.valid_count for frame in frames) / pixel_count,
        "sky_fraction": sum(frame.sky_count for frame in frames) / pixel_count,
        "sky_pixels": sum(frame.sky_count for frame in frames),
        "pairs_with_sky": sum(frame.sky_count > 0 for frame in frames),
        "masked": describe_sky(frames),
        "image_sizes": dict(Counter("{1}x{0}".format(*content.size) for content in contents).most_common()),
        "cameras": _summarize_cameras(readable, contents),
        "pairs_without_camera": sum(content.focal is None for content in contents),
        "categories": dict(Counter(pair.category for pair in readable if pair.category).most_common()),
        "scenes": len(splits_by_scene),
        "scene_source": " and ".join(dict.fromkeys(pairs.scene_source for pairs in pair_lists)),
        "shared_scenes": shared_scenes,
        "problems": problems,
        "warnings": warnings + [summarize_names(names, cause) for cause, names in issues.items() if names],
    }, list(readable)


def _summarize_cameras(pairs: Sequence[Pair], contents: Sequence[PairContent]) -> list[dict[str, Any]]:
    """Return, for each source of cameras, the count of pairs at each horizontal field of view in degrees."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for pair, content in zip(pairs, contents, strict=True):
        if content.focal and (camera := resolve_pair_camera(pair, content.size)):
            counts[camera.origin][f"{camera.intrinsics.fov:.1f}"] += 1
    return [{"source": origin, "fovs": dict(fovs.most_common())} for origin, fovs in counts.items()]
