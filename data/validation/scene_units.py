"""Find scenes whose depth is in another unit than that of the other scenes."""

import re
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from sigmadepth.common.files import read_text
from sigmadepth.data.discovery.listing import summarize_names
from sigmadepth.data.pairs import PairList

# Public data sets whose unit is fixed, and whose scenes differ widely in size or from a model's.
_VERIFIED_LAYOUTS = "arkitscenes|cil|diode|hypersim|v?kitti|middlebury|scannet|sunrgbd|tum"
_VERIFIED_FILE = "verified_units.txt"
UNIT_ADVICE = f"Correct the unit, or list the verified scenes (or *) in {_VERIFIED_FILE} beside the data"
# The floor offset of a scene of NYU Depth V2's training set is within 1.8 times of the median, and feet give 3.3.
_MIN_SCENE_FACTOR = 2.2
_MIN_FRAME_FACTOR = 2.8  # for a scene of one frame, since single frames reach 2.6
_MIN_DEPTH_FACTOR = 1.5
# A scene must also be 3.5 standard deviations from the others, each 1.48 median absolute deviations.
_MIN_MEDIAN_DEVIATIONS = 3.5 * 1.48


def measure_extent(depth: np.ndarray) -> tuple[float, float] | None:
    """Return the floor offset and the median of `depth`, or None if its lower half has no valid pixel.

    The floor offset is how far the scene reaches below the optical axis. It follows the camera's height and not
    the room's size, so it varies less between scenes than any quantile of depth.
    """
    step = max(1, min(depth.shape) // 64)
    sample = depth[::step, ::step]
    offsets = sample * np.linspace(-0.5, 0.5, len(sample))[:, None]
    if not (offsets > 0).any():
        return None
    return float(np.quantile(offsets[offsets > 0], 0.98)), float(np.median(sample[sample > 0]))


def read_verified_scenes(pairs: PairList) -> set[str]:
    """Return the scenes of `pairs` whose unit is declared to be right, by the user or by a data set's layout."""
    file = (pairs.source if pairs.source.is_dir() else pairs.source.parent) / _VERIFIED_FILE
    names = {line.strip().casefold() for line in read_text(file).splitlines()} if file.is_file() else set()
    layout = (pairs.location or {}).get("layout") or ""
    has_layout_unit = re.match(_VERIFIED_LAYOUTS, layout.lower()) and not pairs[0].encoding.stated_scale
    return {scene for scene in set(pairs.scenes) if has_layout_unit or names & {"*", scene.casefold()}}


def find_unit_problems(pairs: PairList, extents: Mapping[int, tuple[float, float]]) -> list[str]:
    """Return a message that names the scenes in another unit, if any, from the frames' `extents` by index."""
    # Rows that state another depth_scale than the rest have declared their unit, and are compared separately.
    groups: dict[float | None, dict[str, list]] = defaultdict(lambda: defaultdict(list))
    for index, extent in extents.items():
        groups[pairs[index].encoding.stated_scale][pairs.scenes[index]].append(extent)
    outliers = [outlier for group in groups.values() for outlier in _find_outliers(group)]
    verified = read_verified_scenes(pairs) if outliers else set()
    names = [f"{scene} ({factor:.3g} times)" for scene, factor in outliers if scene not in verified]
    problem = summarize_names(
        names, "scene(s) appear to be in another unit, from their size relative to the others"
    )
    return [f"{pairs.source}: {problem}. {UNIT_ADVICE}"] if names else []


def _find_outliers(extents: Mapping[str, list]) -> list[tuple[str, float]]:
    logs = np.log([np.median(frames, 0) for frames in extents.values()])
    counts = np.array([len(frames) for frames in extents.values()])
    middle = np.quantile(logs[:, 0], 0.5, weights=counts.sum() + counts, method="inverted_cdf")
    # The outliers are excluded from the reference, since they would bias the median of a few scenes.
    is_typical = abs(logs[:, 0] - middle) < np.log(2)
    floor, depth = (logs - np.median(logs[is_typical], 0)).T
    min_factor = np.where(counts > 1, _MIN_SCENE_FACTOR, _MIN_FRAME_FACTOR)
    spread = _MIN_MEDIAN_DEVIATIONS * np.quantile(abs(floor), 0.5, method="lower")
    threshold = np.maximum(np.log(min_factor) * np.sqrt(1 + 1 / is_typical.sum()), spread)
    is_outlier = (abs(floor) >= threshold) & (np.sign(floor) * depth >= np.log(_MIN_DEPTH_FACTOR))
    is_outlier &= counts[~is_outlier].sum() > 1  # a single frame is no reference
    return [(scene, np.exp(floor[index])) for index, scene in enumerate(extents) if is_outlier[index]]
