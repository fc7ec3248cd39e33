"""Validate a list of frames from a fixed-size summary of each."""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sigmadepth.data.pairs import DecodedPair, PairList, read_unresized
from sigmadepth.data.validation.registration import correlate_edges, find_misregistration
from sigmadepth.data.validation.scene_units import find_unit_problems, measure_extent

# Only scenes whose edges correlate less than this are read again, and searched for a better transform.
_MIN_CORRELATION = 0.17
_MAX_SEARCHED_SCENES = 20
_MAX_SEARCHED_FRAMES = 8


class FrameSummary(NamedTuple):
    pixel_count: int
    valid_count: int
    sky_count: int
    extent: tuple[float, float] | None
    edge_correlation: float | None


def summarize_frame(decoded: DecodedPair) -> FrameSummary:
    depth = decoded.depth
    counts = (depth.size, int(np.count_nonzero(depth > 0)), decoded.sky_count)
    return FrameSummary(*counts, measure_extent(depth), correlate_edges(decoded.image, depth))


def describe_sky(frames: Sequence[FrameSummary]) -> str:
    """Return how many pixels of `frames` were masked as too far, or "" if none were."""
    counts = [frame.sky_count for frame in frames if frame.sky_count]
    percent = 100 * sum(counts) / max(1, sum(frame.pixel_count for frame in frames))
    text = f"{percent:.3g}% of pixels ({sum(counts):,} in {len(counts):,} pair(s)) are sky or too far"
    return text if counts else ""


def find_problems(pairs: PairList, frames: Mapping[int, FrameSummary]) -> list[str]:
    """Return the error messages for `pairs`. `frames` has the summary of each readable pair, by index."""
    if frames and not any(frame.valid_count for frame in frames.values()):
        sky = describe_sky(list(frames.values()))
        hint = f": {sky}. Check depth_scale (--depth-scale) and max_depth (--max-depth)" if sky else ""
        return [f"{pairs.source}: no pair has a single pixel of valid depth{hint}"]
    extents = {index: frame.extent for index, frame in frames.items() if frame.extent}
    return find_unit_problems(pairs, extents) + _find_registration_problems(pairs, frames)


def _find_registration_problems(pairs: PairList, frames: Mapping[int, FrameSummary]) -> list[str]:
    def compute_median(indices: list[int]) -> float:
        return float(np.median([frames[index].edge_correlation or 0 for index in indices]))

    def search_frames(subject: str, indices: list[int]) -> list[str]:
        if not indices or compute_median(indices) >= _MIN_CORRELATION:
            return []
        sample = indices[:: math.ceil(len(indices) / _MAX_SEARCHED_FRAMES)]
        transform = find_misregistration(read_unresized(pairs[index])[:2] for index in sample)
        problem = f"{pairs.source}: {subject} is not registered to its images: {transform}"
        return [f"{problem}. Export depth that is aligned to the colour camera"] if transform else []

    scored = [index for index, frame in frames.items() if frame.edge_correlation is not None]
    scenes = defaultdict(list)
    for index in scored:
        scenes[f"the depth of scene '{pairs.scenes[index]}'"].append(index)
    candidates = heapq.nsmallest(_MAX_SEARCHED_SCENES, scenes, lambda name: compute_median(scenes[name]))
    problems = (problem for name in candidates for problem in search_frames(name, scenes[name]))
    return search_frames("the depth", scored) or list(problems)
