"""Migration of what earlier run formats stored. Other modules know only the current format."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sigmadepth.common.files import wrap_read_errors
from sigmadepth.data.pairs import PairList
from sigmadepth.data.splits import DEFAULT_FRACTION, DatasetSplit
from sigmadepth.data.validation.survey import PairContent
from sigmadepth.ensemble.meta import MetaModel
from sigmadepth.store import format1
from sigmadepth.store.config import Config, SplitSettings
from sigmadepth.store.weight_names import (
    Weights,
    find_model_parts,
    from_checkpoint_names,
    to_dinov2_checkpoint_names,
)

# A regular expression for the optional digest that format 1 appended to a detector's log and checkpoint names.
DETECTOR_LOG_SUFFIX = "(_[0-9a-f]{8})?"


def migrate_manifest(manifest: dict[str, Any], count_scenes: Callable[[], int | None]) -> dict[str, Any]:
    """Return `manifest` in format 3. It has no digests, since earlier formats recorded none.

    Args:
        manifest: The parsed manifest.json, of format 1 or 2.
        count_scenes: Returns the number of held-out scenes, or None if the run has no split.
    """
    if manifest["format"] == 1:
        manifest = format1.migrate_to_format2(manifest)
    meta = manifest.get("meta") or {}
    distilled = manifest.get("distilled") or {}
    for calibration in (meta.get("calibration"), meta.get("base_calibration"), distilled.get("calibration")):
        # Format 1 did not count scenes. The held-out image count is an upper bound.
        if calibration is not None and calibration.get("scenes") is None:
            calibration["scenes"] = count_scenes() or manifest["data"]["held_out"]
    for member in manifest["members"]:
        if member["kind"] == "run":
            member["manifest"] = migrate_manifest(member["manifest"], lambda: None)
    return manifest | {"format": 3}


def recover_split(
    config: Config, fingerprint: str, pairs: PairList, contents: list[PairContent]
) -> DatasetSplit | None:
    """Recompute the split of a run that was started in format 1, and return None for any other run."""
    is_format1 = len(fingerprint) == format1.FINGERPRINT_LENGTH
    return format1.recover_split(config, fingerprint, pairs, contents) if is_format1 else None


def migrate_split_settings(stored: SplitSettings, requested: SplitSettings) -> SplitSettings:
    """Return `stored` for comparison with `requested`. Format 1 stored the default fraction as a number."""
    is_default = stored.held_out == DEFAULT_FRACTION and requested.held_out is None
    return SplitSettings(by=stored.by) if is_default else stored


def migrate_weight_names(module: nn.Module, stored: Weights) -> Weights:
    """Rename weights that format 1 stored under the internal names of an unknown version of transformers."""
    if stored.keys() == module.state_dict().keys():
        return stored
    if find_model_parts(module):
        return from_checkpoint_names(module, stored)
    return to_dinov2_checkpoint_names(stored)


def migrate_meta_weights(meta: MetaModel, stored: Weights) -> Weights:
    """Add the buffers that format 1 did not store, with their initial values in `meta`."""
    return {name: getattr(meta, name) for name in ("depth_scales", "mean_weights", "detail_weights")} | stored


def migrate_checkpoint(state: dict[str, Any], stem: str, key: str, names: list[str]) -> dict[str, Any]:
    """Return a training checkpoint with the entries of the current format.

    Args:
        state: The loaded checkpoint.
        stem: The stem of its file.
        key: The stage's key, which a checkpoint without one is assumed to have; see `delete_unkeyed_checkpoints`.
        names: The names of the task's trainable parameters.
    """
    state["progress"].pop("best_score", None)
    state["progress"].pop("best_state", None)
    # Format 1's meta-model used different folds, so its U-Nets have trained on today's validation data.
    assumed_key = None if stem.startswith("meta") else key
    return {"key": assumed_key, "parameters": [name for name in state["task"] if name in names]} | state


def delete_unkeyed_checkpoints(paths: Iterable[Path]) -> None:
    """Delete the checkpoints of format 1, which have no key to reveal that the settings have changed."""
    for path in paths:
        with wrap_read_errors(path):
            has_key = "key" in torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        if not has_key:
            path.unlink()
