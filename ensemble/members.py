"""The interface of ensemble members, and the module that runs several members on a batch."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from sigmadepth.common.resize import match_aspect_ratio, resize_bilinear
from sigmadepth.common.scene_region import SceneRegion
from sigmadepth.data.cameras.intrinsics import Intrinsics
from sigmadepth.ensemble.alignment import Space, align_depth
from sigmadepth.ensemble.variance import predict_variance

# The relative variance of a missing pixel: sigma is half of the depth.
HOLE_VARIANCE = 0.25


def disable_compilation[**Arguments, Returned](
    function: Callable[Arguments, Returned],
) -> Callable[Arguments, Returned]:
    """Apply `torch.compiler.disable` lazily, since importing the compiler adds a second to startup."""

    @wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        target = torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function
        return target(*args, **kwargs)

    return wrapper


class Prediction(NamedTuple):
    """A member's output for one image, [h, w], or for a batch, [B, h, w], at any resolution.

    `variance` is in squared units of depth. `embedding` is the feature vector for out-of-distribution detection.
    `holes` is 1 where a missing value was filled from the nearest valid pixel.
    """

    depth: Tensor
    variance: Tensor | None = None
    embedding: Tensor | None = None
    holes: Tensor | None = None

    def resize_maps(self, size: Sequence[int] | None) -> "Prediction":
        """Resize a network's batched depth and variance to `size`, unless it is None."""
        size = size or self.depth.shape[-2:]
        variance = None if self.variance is None else resize_bilinear(self.variance, size)
        return Prediction(resize_bilinear(self.depth, size), variance, self.embedding)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Prediction":
        return Prediction._make(None if part is None else function(part) for part in self)


@dataclass(frozen=True)
class Photo:
    """An upright uint8 image [H, W, 3] at its original size, with any precomputed predictions by member name.

    `camera` is in pixels of this image and states its size, as `get_intrinsics` returns it. It is None if unknown.
    `region` is the part of the file at `path` that `pixels` hold, or None if they hold all of it.
    """

    pixels: np.ndarray
    path: Path | None = None
    predictions: Mapping[str, Prediction] = field(default_factory=dict)
    camera: Intrinsics | None = None
    region: SceneRegion | None = None

    @property
    def fov(self) -> float | None:
        """The horizontal field of view in degrees, if the camera is known."""
        return None if self.camera is None else self.camera.fov


class PhotoBatch(NamedTuple):
    """Photos of one size as tensors. Unlike a list of `Photo`, it can be traced."""

    pixels: Tensor  # RGB as floats from 0 to 255, [B, 3, H, W]
    fovs: Tensor  # the horizontal fields of view [B] in degrees, or 0 where unknown
    predictions: Mapping[str, Prediction]  # batched, by member name

    @property
    def size(self) -> tuple[int, int]:
        return int(self.pixels.shape[2]), int(self.pixels.shape[3])


@dataclass
class Images:
    """A batch. `resized` is RGB in [0, 1], [B, 3, H, W]. `photos` may be empty if no member needs them."""

    resized: Tensor
    photos: Sequence[Photo] = ()
    # Cache of encoder features, for members that share an encoder.
    features: dict[Any, list[Tensor]] = field(default_factory=dict)
    # The keys of all required features, so that an encoder can compute several in one pass.
    required_feature_keys: Sequence[Any] = ()
    # The output height and width, per image or once for all. If empty, the maps keep the members' size.
    sizes: Sequence[Sequence[int]] = ()
    # The fields [B, 3] of each image's `Lens`. If None, the images are assumed to have the run's own lens.
    lenses: Tensor | None = None
    # If set, it replaces `photos`, and no check reads a tensor's values.
    photo_batch: PhotoBatch | None = None

    @classmethod
    def from_pixels(
        cls,
        pixels: Tensor,
        photos: Iterable[Photo | None] = (),
        sizes: Sequence[Sequence[int]] = (),
        lenses: Tensor | None = None,
    ) -> Self:
        """Build a batch from uint8 `pixels` [B, 3, H, W]. Entries of `photos` that are None are dropped."""
        return cls(pixels / 255, [photo for photo in photos if photo], sizes=sizes, lenses=lenses)


class Member(nn.Module, ABC):
    """A source of depth: a network, a checkpoint, another ensemble, or a user's function or files.

    Args:
        name: The member's unique name.
        relative: Whether the depth is not metric. If so, each prediction is aligned to that of the first member.
        variance_model: The coefficients of `predict_variance`. If empty, the predicted variance is used.
    """

    needs_photos = True
    # The space in which relative depth is aligned.
    space: Space = "inverse"
    # The entry of `Images.features` that this member reads, if any.
    feature_key: Any = None

    def __init__(self, name: str, relative: bool = False, variance_model: Sequence[float] = ()) -> None:
        super().__init__()
        self.name = name
        self.relative = relative
        self.variance_model = tuple(variance_model)

    @abstractmethod
    def forward(self, images: Images) -> Prediction | list[Prediction]:
        """Return one prediction for the whole batch, or a list with one for each image."""

    def predict_photo_batch(self, batch: PhotoBatch, size: Sequence[int] | None) -> Prediction:
        """Implement `predict` in operations that can be traced. Only a member that `needs_photos` defines it."""
        raise NotImplementedError

    def has_precomputed(self, images: Images) -> bool:
        return bool(images.photos) and all(self.name in photo.predictions for photo in images.photos)

    def convert_to_depth(self, prediction: Prediction) -> Prediction:
        """Convert the output of `forward` for one image to positive, finite depth."""
        return prediction

    def validate_against_base(self, depth: Tensor, base: Tensor) -> None:
        """Raise an `InputError` if relative depth [B, H, W] is inconsistent with the depth `base`."""

    def predict(self, images: Images, size: Sequence[int] | None) -> Prediction:
        """Return the batch's maps at `size`. The forward pass is skipped if all photos have precomputed predictions."""
        if images.photo_batch is not None and self.needs_photos:
            return self.predict_photo_batch(images.photo_batch, size)
        if self.has_precomputed(images):
            output = [photo.predictions[self.name] for photo in images.photos]
        else:
            output = self(images)
        if isinstance(output, list):
            return self.stack_predictions(
                output, size or max(item.depth.shape for item in output), images.resized.device
            )
        return output.resize_maps(size)

    @disable_compilation
    def stack_predictions(
        self, predictions: list[Prediction], size: Sequence[int], device: torch.device
    ) -> Any:
        """Resize per-image predictions to `size`, and stack them into one `Prediction`."""
        batches = (
            self.convert_to_depth(row).map_tensors(lambda part: part.to(device)[None]) for row in predictions
        )
        rows = [self._resize_batch(batch, size) for batch in batches]
        return Prediction._make(
            None if column[0] is None else torch.cat(column) for column in zip(*rows, strict=True)
        )

    def _resize_batch(self, batch: Prediction, size: Sequence[int] | None) -> Prediction:
        """Resize a batched prediction to `size`, unless it is None. A missing variance becomes 0."""
        size = size or batch.depth.shape[-2:]
        # Sky depth is nearly infinite and would dominate interpolated edges, so inverse depth is resized.
        power = -1 if self.space == "inverse" else 1
        depth = resize_bilinear(batch.depth**power, size) ** power
        variance = torch.zeros_like(depth)
        if batch.variance is not None:
            variance = resize_bilinear(batch.variance / batch.depth.square(), size) * depth.square()
        holes = None if batch.holes is None else resize_bilinear(batch.holes, size)
        return Prediction(depth, variance, batch.embedding, holes)


class MemberMaps(NamedTuple):
    """Depths and variances [B, M, H, W], and the embeddings [B, D] of `Members.embedding_source`.

    `holes` has the maps [B, H, W] of the members that can have holes, by member index.
    """

    depths: Tensor
    variances: Tensor
    embedding: Tensor | None
    holes: dict[int, Tensor]


class Members(nn.Module):
    """Run members, and resize and align their maps. The first member is called the base.

    Args:
        members: The members, base first.
        size: The height and width of the maps. None keeps the native size of a single member.
        robust: Whether relative members are aligned with the robust fit.
        keep_aspect: Whether the maps have the images' aspect ratio, with about the pixel count of `size`.
    """

    def __init__(
        self,
        members: Sequence[Member],
        size: tuple[int, int] | None,
        *,
        robust: bool = True,
        keep_aspect: bool = False,
    ) -> None:
        super().__init__()
        self.entries: Any = nn.ModuleList(members)
        self.size = size
        self.robust = robust
        self.keep_aspect = keep_aspect
        self.names = tuple(member.name for member in members)
        self.needs_photos = any(member.needs_photos for member in members)
        # The name of the member whose embeddings are returned. By default it is the first that has any.
        self.embedding_source: str | None = None

    def forward(self, images: Images) -> MemberMaps:
        depths: list[Tensor] = []
        variances = []
        first_embedding = None
        holes = {}
        size = self.size
        if size and self.keep_aspect:
            size = match_aspect_ratio(size, images.resized.shape[-2:])
        images.required_feature_keys = [
            member.feature_key
            for member in self.entries
            if member.feature_key and not member.has_precomputed(images)
        ]
        for index, member in enumerate(self.entries):
            depth, variance, embedding, hole_mask = member.predict(images, size)
            variance = torch.zeros_like(depth) if variance is None else variance
            if member.relative and depths:
                if images.photo_batch is None:
                    member.validate_against_base(depth, depths[0])
                aligned = align_depth(depth, depths[0], member.space, robust=self.robust)
                variance = variance * (aligned / depth).square()
                depth = aligned
            if member.variance_model:
                variance = predict_variance(depth, variance, member.variance_model)
            if hole_mask is not None:
                holes[index] = hole_mask
                variance = variance + HOLE_VARIANCE * hole_mask * depth.square()
            depths.append(depth)
            variances.append(variance)
            if first_embedding is None and self.embedding_source in (None, member.name):
                first_embedding = embedding
        return MemberMaps(torch.stack(depths, 1), torch.stack(variances, 1), first_embedding, holes)
