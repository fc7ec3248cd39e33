"""Split a data set by scene, and match a stored split to a list in any order or directory."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from sigmadepth.common.errors import InputError
from sigmadepth.common.paths import get_natural_sort_key
from sigmadepth.data.discovery.listing import summarize_names
from sigmadepth.data.discovery.scenes import FROM_BLOCKS, FROM_DIRECTORIES, is_same_or_adjacent
from sigmadepth.data.pairs import PairList
from sigmadepth.data.validation import duplicates
from sigmadepth.data.validation.survey import PairContent

log = logging.getLogger(__name__)

type Scenes = Sequence[Hashable]
type Partition = Literal["train", "held_out", "unused"]
DEFAULT_FRACTION = 0.2
_MAX_FRACTION = 1 / 3
# The held-out scenes that the default detector threshold and a 90% interval need.
_MIN_SCENE_COUNTS = (19, 9)
# Inferred scenes are discarded when this fraction of the images has a near-duplicate in another scene.
_MAX_LEAK_FRACTION = 0.1


class _StrictModel(BaseModel):
    model_config = ConfigDict(
        extra="forbid", ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants"
    )


class SplitEntry(_StrictModel):
    """One pair of a split. All fields but `scene` and `part` are those of its `PairContent`."""

    image: str
    depth: str
    category: str
    signature: bytes
    scene: int
    part: Partition
    # A split that was stored without these gets them when its data is next passed.
    scene_size: tuple[int, int] | None = None
    focal: tuple[float, float] | None = None


class DatasetSplit(_StrictModel):
    """The pairs of a run, in the order in which its stages number them."""

    entries: list[SplitEntry] = []
    # Signatures of other images that the members were trained on, such as the frames of a video.
    inherited: list[bytes] = []
    # The arguments with which `load_pairs` last found the data.
    location: dict[str, Any] | None = None

    def get_indices(self, part: Partition) -> list[int]:
        return [index for index, entry in enumerate(self.entries) if entry.part == part]

    def get_signatures(self, part: Partition) -> list[bytes]:
        signatures = [entry.signature for entry in self.entries if entry.part == part]
        return signatures + self.inherited if part == "train" else signatures

    @property
    def held_out_scene_count(self) -> int:
        return len({entry.scene for entry in self.entries if entry.part == "held_out"})

    def find_entries(self, contents: Sequence[PairContent], *, images_only: bool = False) -> list[int | None]:
        """Return the index in `contents` of each entry, or None where it is missing."""
        width = 1 if images_only else 3
        indices: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        for index, content in enumerate(contents):
            indices[content[:width]].append(index)
        matches = (indices[(entry.image, entry.depth, entry.category)[:width]] for entry in self.entries)
        return [match.pop(0) if match else None for match in matches]

    def update_cameras(self, contents: Sequence[PairContent]) -> Self:
        """Return the split with the cameras of `contents`, in its order. Where one is unknown, the stored one stays."""
        entries = [
            entry.model_copy(update={"scene_size": content.scene_size, "focal": content.focal or entry.focal})
            for entry, content in zip(self.entries, contents, strict=True)
        ]
        return self.model_copy(update={"entries": entries})

    def add_entry(self, content: PairContent, scene: int, part: Partition) -> None:
        fields = {name: value for name, value in content._asdict().items() if name in SplitEntry.model_fields}
        self.entries.append(SplitEntry(**fields, scene=scene, part=part))


class SceneGroups(NamedTuple):
    """The scenes to split by, a description of their source, and links [K, 2] within a view or a video."""

    labels: Scenes
    method: str
    view_links: np.ndarray = np.empty((0, 2), np.int64)
    video_links: np.ndarray = np.empty((0, 2), np.int64)
    warning: str | None = None


def group_scenes(pairs: PairList, signatures: Sequence[bytes]) -> SceneGroups:
    """Return the scenes of `pairs`. Those that were inferred from paths are checked against the `signatures`."""
    scenes = pairs.scenes
    source = pairs.scene_source
    if source not in (FROM_DIRECTORIES, FROM_BLOCKS):
        return SceneGroups(scenes, f"by scene, from {source}")
    names = [pair.name for pair in pairs]
    by_name = np.array(sorted(range(len(names)), key=lambda i: get_natural_sort_key(names[i])), np.int64)
    steps, is_shuffled = duplicates.compare_neighbours([signatures[index] for index in by_name.tolist()])
    links = duplicates.find_near_duplicates(signatures)
    crossing = [link for link in links if not is_same_or_adjacent(scenes[link[0]], scenes[link[1]], source)]
    groups = SceneGroups(scenes, f"by scene, from {source}", links, np.r_[links, by_name[steps]])
    if crossing:
        examples = [f"{names[first]} ~ {names[second]}" for first, second in crossing]
        cause = summarize_names(examples, "pair(s) of near-duplicate images lie in different scenes")
    elif is_shuffled and source == FROM_BLOCKS:
        cause = "the file numbers look shuffled, so a split is in effect by image"
    else:
        return groups
    views = _label_components(links, len(scenes))
    # A camera that returns to a view also links two scenes, but most of its links stay within one.
    is_contradicted = len(np.unique(crossing)) >= _MAX_LEAK_FRACTION * len(scenes)
    if is_contradicted and 2 * len(crossing) >= len(links) and views.any():
        groups = groups._replace(labels=views.tolist(), method="by groups of near-duplicate images")
    elif is_shuffled and source == FROM_BLOCKS:
        groups = groups._replace(method="in effect by image, since the file numbers are shuffled")
    return groups._replace(warning=f"{pairs.source}: scenes were guessed, but {cause}. Add a scene column")


def create_split(
    pairs: PairList,
    contents: Sequence[PairContent],
    *,
    by_scene: bool = True,
    fraction: float | None = None,
    seed: int = 0,
    inherited: Sequence[bytes] = (),
) -> tuple[DatasetSplit, str]:
    """Split the pairs, and return the split with a description of its method.

    The result depends on the pairs' content and on how scenes group them, but not on their order, names or cameras.
    `fraction` is the fraction of images to hold out; at 1, nothing is left for training.
    """
    order = sorted(range(len(pairs)), key=lambda i: (contents[i]._replace(focal=None), pairs.scenes[i]))
    contents = [contents[index] for index in order]
    groups = SceneGroups([content.image for content in contents], "by image")
    if by_scene:
        groups = group_scenes(pairs.subset(order), [content.signature for content in contents])
    if groups.warning:
        log.warning("%s", groups.warning)
    scenes = np.array(factorize_labels(groups.labels))
    usable = np.flatnonzero([content.has_depth for content in contents])
    held_out = usable if fraction == 1 else usable[split_scenes(scenes[usable].tolist(), fraction, seed)[1]]
    parts = np.full(len(contents), "unused", object)
    parts[usable] = "train"
    parts[held_out] = "held_out"
    parts[leaked := _find_leaked(contents, parts, groups.view_links, inherited)] = "unused"
    # The scenes of one video are not independent, so they all get the number of the first.
    videos = _label_components(scenes[groups.video_links], len(scenes))[scenes[held_out]]
    _, first, inverse = np.unique(videos, return_index=True, return_inverse=True)
    scenes[held_out] = scenes[held_out[first]][inverse]
    split = DatasetSplit(inherited=list(inherited), location=pairs.location)
    for content, scene, part in zip(contents, scenes.tolist(), parts, strict=True):
        split.add_entry(content, scene, part)
    if len(usable) < len(contents):
        log.info("%d image(s) have no valid depth, and are skipped.", len(contents) - len(usable))
    if not split.held_out_scene_count:
        raise InputError(
            f"{pairs.source}: every image that could be held out is a copy or a near-duplicate of a training "
            "image, so nothing can be calibrated. Add images of other scenes."
        )
    if leaked:
        log.warning("%d image(s) repeat a view that is in use, so they are not held out.", len(leaked))
    return split, groups.method


def _label_components(links: np.ndarray, count: int) -> np.ndarray:
    # SciPy is slow to import, and opening a run does not need it.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(links)), tuple(links.astype(int).T)), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def _find_leaked(
    contents: list[PairContent], parts: np.ndarray, links: np.ndarray, inherited: Sequence[bytes]
) -> list[int]:
    """Return the held-out images that duplicate a training image or an earlier held-out image."""
    held_out = np.flatnonzero(parts == "held_out")
    signatures = [contents[index].signature for index in held_out]
    trained = [contents[index].signature for index in np.flatnonzero(parts == "train")]
    is_leaked = np.isin(held_out, links[(parts[links] == "train").any(1)])
    is_leaked |= duplicates.find_known_views(signatures, inherited)
    is_leaked |= [copy is not None for copy in duplicates.find_copies(signatures, trained)]
    is_leaked |= np.array([i > 0 and contents[i][:2] == contents[i - 1][:2] for i in held_out], bool)
    return held_out[is_leaked].tolist()


def factorize_labels(labels: Scenes) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(label, len(numbers)) for label in labels]


def split_scenes(scenes: Scenes, fraction: float | None, seed: int) -> tuple[list[int], list[int]]:
    """Return the indices of the training images, and of whole scenes with about `fraction` of the images.

    The default fraction is 1/5. It increases to at most 1/3 if that yields enough scenes to calibrate on.
    """
    counts = Counter(scenes)
    if len(counts) < 2:
        raise InputError(
            "The data has one scene only with valid depth, so none can be held out. Add a scene column, "
            "or set `split: {by: image}` in the config."
        )
    target = (fraction or DEFAULT_FRACTION) * len(scenes)
    total = 0
    held: set[Hashable] = set()
    for scene in _shuffle_scenes(counts, seed):
        # Add a scene only if that reduces the distance to the target, so that a very large one is skipped.
        if abs(total + counts[scene] - target) < abs(total - target) and len(held) < len(counts) - 1:
            held.add(scene)
            total += counts[scene]
    held = held or {min(counts, key=counts.__getitem__)}
    if fraction is None:
        held = next(filter(None, (_add_scenes(held, counts, n, seed) for n in _MIN_SCENE_COUNTS)), held)
    train = [index for index, scene in enumerate(scenes) if scene not in held]
    return train, [index for index, scene in enumerate(scenes) if scene in held]


def _add_scenes(
    held: set[Hashable], counts: Counter[Hashable], count: int, seed: int
) -> set[Hashable] | None:
    """Return `held` with further scenes up to `count`, or None if they would exceed `_MAX_FRACTION`."""
    held = set(held)
    capacity = _MAX_FRACTION * counts.total() - sum(counts[scene] for scene in held)
    for scene in _shuffle_scenes(counts, seed):
        if len(held) < count and scene not in held and counts[scene] <= capacity:
            held.add(scene)
            capacity -= counts[scene]
    return held if len(held) >= count else None


def select_round_robin(scenes: Scenes, count: int) -> list[int]:
    """Return up to `count` indices into `scenes`, by taking one image from each scene in turn."""
    image_counts: Counter[Hashable] = Counter()
    ranks = []
    for scene in scenes:
        ranks.append(image_counts[scene])
        image_counts[scene] += 1
    return sorted(range(len(ranks)), key=ranks.__getitem__)[:count]


def assign_folds(scenes: Scenes, folds: int, seed: int) -> list[int]:
    """Return each image's fold. Scenes stay whole, so there are fewer folds if there are fewer scenes."""
    counts = Counter(scenes)
    sizes = [0] * folds
    fold_by_scene = {}
    for scene in _shuffle_scenes(counts, seed):
        fold_by_scene[scene] = sizes.index(min(sizes))
        sizes[fold_by_scene[scene]] += counts[scene]
    return [fold_by_scene[scene] for scene in scenes]


def _shuffle_scenes(scenes: Counter[Hashable], seed: int) -> list[Hashable]:
    """Return the scenes in an order that does not depend on any library's random numbers."""
    return sorted(scenes, key=lambda scene: hashlib.sha256(f"{seed}:{scene}".encode()).digest())
