"""Describes the served model, its training data and its members."""

from collections import Counter
from pathlib import Path
from typing import Any

from sigmadepth.infer.predictor import Predictor
from sigmadepth.infer.untrained import RELATIVE_MODEL
from sigmadepth.store.manifest import Manifest, MemberRecord, NetworkRecord
from sigmadepth.store.run import MANIFEST, Run

_MAX_LISTED_CATEGORIES = 4
_IMPORTED_MEMBER_DESCRIPTIONS = {
    "checkpoint": "a public checkpoint",
    "run": "another trained run",
    "external": "a model of yours",
}


def describe_model(predictor: Predictor, model: str | None) -> dict[str, Any]:
    """Return the JSON of the route /about.

    Args:
        predictor: The served predictor.
        model: The directory or Hub id that it was loaded from. Only the last path component is exposed.
    """
    manifest = predictor.manifest
    directory = Path(model or "").expanduser()
    name = directory.resolve().name if model and directory.exists() else model or RELATIVE_MODEL
    if manifest is None:
        origin = "It is a public checkpoint, used as it is. Its model card says what it was trained on."
        return {"name": name, "origin": origin, "members": {}}
    data = manifest.data
    source = _describe_dataset(Run.open(directory)) if model and (directory / MANIFEST).is_file() else ""
    origin = (
        f"It was trained on {data.fitted:,} photos{source}, and its uncertainty was checked on {data.held_out:,} more."
        if data.fitted
        else f"Its members were trained elsewhere, and checked here on {data.held_out:,} photos{source}."
    )
    return {
        "name": name,
        "origin": f"{origin} Trust it on similar scenes and cameras.",
        "members": {member.name: _describe_member(member, manifest) for member in manifest.members},
    }


def _describe_dataset(run: Run) -> str:
    if (split := run.read_split()) is None:
        return ""
    source = Path((split.location or {}).get("source") or "")
    categories = [
        name for name, _ in Counter(entry.category for entry in split.entries if entry.category).most_common()
    ]
    return f" from {source.parent.name}/{source.name}" * bool(source.name) + (
        f" ({_format_categories(categories)})" * bool(categories)
    )


def _describe_member(record: MemberRecord, manifest: Manifest) -> str:
    if not isinstance(record, NetworkRecord):
        return _IMPORTED_MEMBER_DESCRIPTIONS.get(record.kind, "")
    if record.group is not None and manifest.rooms is not None:
        categories = manifest.rooms.groups.get(record.group) if manifest.rooms.method != "kmeans" else None
        if categories and "*" in categories:
            return "an expert in the kinds of scene that have no expert of their own"
        domain = _format_categories(categories) if categories else "one group of similar training photos"
        return f"an expert in {domain}"
    mirror_suffix = ", which sees the photo mirrored" * record.mirror
    return f"a network built on {Path(record.network.backbone).name}{mirror_suffix}"


def _format_categories(names: list[str]) -> str:
    text = ", ".join(name.replace("_", " ") for name in names[:_MAX_LISTED_CATEGORIES])
    return text + " and others" * (len(names) > _MAX_LISTED_CATEGORIES)
