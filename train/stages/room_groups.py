"""The stage that assigns the training images to room groups."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import wrap_read_errors, write_text
from sigmadepth.common.processes import get_accelerator, map_images, run_on_main_process
from sigmadepth.data.room_groups import ROOM_GROUPS, create_default_groups, create_group_lookup
from sigmadepth.evaluate.room_assignment import find_nearest_clusters
from sigmadepth.models.room_classifier import RoomClassifier
from sigmadepth.store.config import Config
from sigmadepth.store.locate import resolve_model_name
from sigmadepth.store.manifest import RoomsRecord
from sigmadepth.store.run import ROOMS
from sigmadepth.store.tensors import compute_digest, save_tensors, save_weights
from sigmadepth.train.caches.embeddings import compute_base_embeddings, subsample_indices
from sigmadepth.train.job import Job
from sigmadepth.train.preflight import Preflight
from sigmadepth.train.stages.stage import Stage

log = logging.getLogger(__name__)

PLACES_CHECKPOINT = "http://places2.csail.mit.edu/models_places365/resnet18_places365.pth.tar"
PLACES_CLASSES = "https://raw.githubusercontent.com/CSAILVision/places365/master/categories_places365.txt"
MAX_CLUSTERED_IMAGES = 20_000


def choose_room_method(config: Config, has_categories: bool) -> str | None:
    """Return the method that assigns images to room groups, or None if no member needs groups."""
    if not (config.experts or any(member and member.group for member in config.members.values())):
        return None
    if config.rooms.method != "auto":
        return config.rooms.method
    return "categories" if has_categories else config.rooms.fallback


@dataclass
class RoomStage(Stage):
    """Assigns a room group to every image."""

    weight_stems = "rooms"
    other_files = ROOMS
    record_field = "rooms"

    method: str | None
    config: Config
    base: Stage

    def compute_key(self) -> str:
        grouping = self.config.rooms.model_dump(exclude={"method", "fallback", "min_images"})
        return compute_digest(
            self.method, grouping, self.base.compute_key() if self.method == "kmeans" else None
        )

    def validate_inputs(self, preflight: Preflight) -> None:
        preflight.run.manifest.rooms = _preview_groups(preflight.job, str(self.method))

    def run_stage(self, job: Job) -> None:
        rooms = _assign_groups(job, str(self.method))
        require_groups(self.config, rooms)
        job.run.manifest.rooms = rooms


def _assign_groups(job: Job, method: str) -> RoomsRecord:
    architecture = {}
    if method == "kmeans":
        labels = _cluster_images(job)
    elif method == "categories":
        labels = job.pairs.categories
    else:
        classifier = _load_classifier(job, method).to(get_accelerator().device).eval()
        run_on_main_process(lambda: save_weights(classifier, job.run.get_weights_path("rooms")))
        architecture = classifier.architecture
        labels = map_images(
            lambda _, batch: classifier(batch["image"] / 255),
            job.samples,
            range(len(job.pairs)),
            job.config.runtime,
            "Classifying rooms",
        )
    record = _create_record(job, method, labels)
    log.info(
        "Room groups, by %s: %s.",
        method,
        ", ".join(f"{name} {count}" for name, count in record.counts.items()),
    )
    for group, count in record.counts.items():
        if count < (min_images := job.config.rooms.min_images):
            log.warning(
                "Room group '%s' has %d training images, fewer than rooms.min_images (%d), so it gets no expert.",
                *(group, count, min_images),
            )
    assigned = list(map(create_group_lookup(record.groups), labels))
    run_on_main_process(lambda: write_text(job.run.directory / ROOMS, json.dumps(assigned)))
    return record.model_copy(update={"architecture": architecture})


def _preview_groups(job: Job, method: str) -> RoomsRecord:
    """Return the groups that `_assign_groups` will produce. If that needs a network, assume the maximum counts."""
    if method == "categories":
        if not any(job.pairs.categories):
            raise InputError(f"rooms.method is 'categories', but {job.pairs.source} has no category column")
        return _create_record(job, method, job.pairs.categories)
    member_groups = [member.group for member in job.config.members.values() if member and member.group]
    if method != "kmeans":
        _load_classifier(job, method)  # downloads it, before the other processes load it
    record = _create_record(job, method, [None] * len(job.pairs))
    # A classifier's groups may be named after its classes, which is known only once it has run.
    groups = [*record.groups, *member_groups] if method == "classifier" else record.groups
    return record.model_copy(update={"counts": dict.fromkeys(groups, len(job.train_indices))})


def require_groups(config: Config, rooms: RoomsRecord) -> None:
    present = [group for group, count in rooms.counts.items() if count]
    for name, member in config.members.items():
        if member and member.group is not None and member.group not in present:
            raise InputError(
                f"members.{name}.group: no training image is in '{member.group}'. The groups are {', '.join(present)}."
            )


def load_assigned_groups(job: Job) -> list[str | None]:
    """Return each image's group, as `_assign_groups` stored it."""
    with wrap_read_errors(job.run.directory / ROOMS):
        return json.loads((job.run.directory / ROOMS).read_bytes())


def _create_record(job: Job, method: Any, labels: Sequence[str | None]) -> RoomsRecord:
    settings = job.config.rooms
    if method == "kmeans":
        groups = {
            f"cluster{cluster_index}": [f"cluster{cluster_index}"] for cluster_index in range(settings.count)
        }
    else:
        groups = settings.groups or (
            ROOM_GROUPS if method == "places365" else create_default_groups(labels, settings.count)
        )
    counts = Counter(map(create_group_lookup(groups), (labels[index] for index in job.train_indices)))
    return RoomsRecord(method=method, groups=groups, counts={group: counts[group] for group in groups})


def _cluster_images(job: Job) -> list[str | None]:
    from sklearn.cluster import KMeans  # slow to import, and most lists have categories

    clustered = subsample_indices(job.train_indices, MAX_CLUSTERED_IMAGES)
    embeddings = F.normalize(torch.stack(compute_base_embeddings(job, clustered)))
    kmeans = KMeans(min(job.config.rooms.count, len(clustered)), n_init=4, random_state=job.config.seed)
    centres = torch.from_numpy(kmeans.fit(embeddings.numpy()).cluster_centers_)
    run_on_main_process(lambda: save_tensors(job.run.get_weights_path("rooms"), {"centres": centres}))
    find_clusters = partial(find_nearest_clusters, centres=centres)
    cluster_indices = dict(zip(clustered, find_clusters(embeddings), strict=True))
    remaining_indices = [index for index in range(len(job.pairs)) if index not in cluster_indices]
    remaining_clusters = compute_base_embeddings(job, remaining_indices, find_clusters)
    cluster_indices.update(zip(remaining_indices, remaining_clusters, strict=True))
    return [f"cluster{cluster_indices[index]}" for index in range(len(job.pairs))]


def _load_classifier(job: Job, method: str) -> RoomClassifier:
    settings = job.config.rooms
    if method == "classifier":
        with wrap_read_errors(Path(str(settings.model))):
            return RoomClassifier.from_hub(resolve_model_name(str(settings.model)))
    checkpoint = _fetch_file(job, settings.model or PLACES_CHECKPOINT)
    classes = _fetch_file(job, settings.classes or PLACES_CLASSES)
    with wrap_read_errors(checkpoint):
        return RoomClassifier.from_places365(checkpoint, classes)


def _fetch_file(job: Job, source: str) -> Path:
    """Return the local path of `source`, which is a path or a URL. A URL is downloaded once."""
    if not source.startswith(("http://", "https://")):
        return Path(source).expanduser()
    path = job.run.scratch / "downloads" / compute_digest(source)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(source, str(path))
        except OSError as error:
            raise InputError(
                f"Cannot download {source} ({error}). Set rooms.model and rooms.classes to local copies, or "
                "rooms.method to kmeans."
            ) from error
    return path
