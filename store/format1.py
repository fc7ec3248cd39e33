"""Compatibility with run format 1, which sigmadepth 0.1.0 wrote."""

import hashlib
from dataclasses import replace
from functools import cache
from typing import Any

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import compute_file_digest, wrap_read_errors
from sigmadepth.common.threads import map_in_threads
from sigmadepth.data.depth.units import find_sidecar_files
from sigmadepth.data.discovery.scenes import FROM_BLOCKS, assign_blocks
from sigmadepth.data.pairs import Pair, PairList
from sigmadepth.data.splits import DatasetSplit, factorize_labels, split_scenes
from sigmadepth.data.validation.survey import PairContent
from sigmadepth.store.config import Config

# A full SHA-256 in hexadecimal. Later formats store 16 digits.
FINGERPRINT_LENGTH = 64
_BLOCK_COUNT = 20


def migrate_to_format2(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return the manifest in format 2, with the settings that preserve its predictions."""
    members = [member | {"kind": "network"} for member in manifest["members"]]
    if meta := manifest["meta"]:
        meta["robust_alignment"] = False
        if members and members[0]["relative"]:  # a run from video
            meta["calibration"]["scenes"] = meta["base_calibration"]["scenes"] = 0
    for detector in manifest["detectors"].values():
        detector["settings"]["bayescap"]["head"] = "paper"
    return manifest | {"format": 2, "members": members}


def recover_split(
    config: Config, fingerprint: str, pairs: PairList, contents: list[PairContent]
) -> DatasetSplit:
    """Recompute a run's split. Format 1 stored none, so `pairs` must be the exact list that it was trained on."""
    pairs = regroup_blocks(pairs)
    if compute_list_fingerprint(pairs) != fingerprint:
        raise InputError(
            "This run was started with other data, or with these pairs in another order. It is from sigmadepth "
            "0.1.0, which did not store its split, so pass the same list once, and the run will then store it."
        )
    scenes = factorize_labels(pairs.scenes) if config.split.by == "scene" else list(range(len(pairs)))
    held_out = set(split_scenes(scenes, config.split.held_out, config.seed)[1])
    split = DatasetSplit(location=pairs.location)
    for index, content in enumerate(contents):
        part = "held_out" if index in held_out else "train"
        split.add_entry(content, scenes[index], part if content.has_depth else "unused")  # type: ignore[arg-type]
    return split


def regroup_blocks(pairs: PairList) -> PairList:
    """Return `pairs` with format 1's fixed number of blocks, if their scenes are blocks of file names."""
    is_blocks = pairs.scene_source == FROM_BLOCKS
    return replace(pairs, scenes=assign_blocks(pairs.rows, _BLOCK_COUNT)) if is_blocks else pairs


def compute_list_fingerprint(pairs: PairList) -> str:
    """Return format 1's hash of the pairs' files, order, labels and units."""
    cached_file_digest = cache(compute_file_digest)

    def serialise_pair(pair: Pair) -> bytes:
        files = [pair.rgb, pair.depth, *find_sidecar_files(pair.depth, pair.encoding)]
        with wrap_read_errors(pair.name):
            hashes = list(map(compute_file_digest if pair.frame is None else cached_file_digest, files))
        return repr((hashes, pair.category, pair.encoding, pair.depth_orientation, pair.frame)).encode()

    digest = hashlib.sha256(repr((pairs.protocol, factorize_labels(pairs.scenes))).encode())
    for description in map_in_threads(serialise_pair, pairs):
        digest.update(description)
    return digest.hexdigest()
