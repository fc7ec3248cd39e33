"""Assigns each image to a room group, with the method that the run was trained with."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sigmadepth.data.room_groups import create_group_lookup
from sigmadepth.models.room_classifier import RoomClassifier
from sigmadepth.store.run import Run
from sigmadepth.store.tensors import load_tensors, load_weights

# Maps the images' categories, pixels in [0, 1] and base embeddings to their groups.
type RoomAssigner = Callable[[Sequence[str | None], Tensor, Any], list[str | None]]


def find_nearest_clusters(embeddings: Tensor, centres: Tensor) -> list[int]:
    return torch.cdist(F.normalize(embeddings).double(), centres.double()).argmin(1).tolist()


def create_room_assigner(run: Run | None, device: torch.device) -> RoomAssigner:
    if run is None or (rooms := run.manifest.rooms) is None:
        return lambda categories, _images, _embeddings: [None] * len(categories)
    get_group = create_group_lookup(rooms.groups)
    if rooms.method == "categories":
        return lambda categories, _images, _embeddings: list(map(get_group, categories))
    if rooms.method == "kmeans":
        names = list(rooms.groups)
        centres = load_tensors(run.get_verified_weights("rooms"))["centres"].to(device)
        return lambda _categories, _images, embeddings: [
            names[index] for index in find_nearest_clusters(embeddings, centres)
        ]
    classifier = RoomClassifier(rooms.architecture)
    load_weights(classifier, run.get_verified_weights("rooms"))
    classifier.to(device).eval()
    return lambda _categories, images, _embeddings: list(map(get_group, classifier(images)))
