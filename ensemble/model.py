"""The complete predictor as one module: members, meta-model and calibration."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sigmadepth.common.resize import match_aspect_ratio
from sigmadepth.data.cameras.intrinsics import Intrinsics
from sigmadepth.data.samples import create_image_tensor
from sigmadepth.ensemble.calibration import Calibration
from sigmadepth.ensemble.external_checks import validate_member_units
from sigmadepth.ensemble.lens import Lens
from sigmadepth.ensemble.members import (
    HOLE_VARIANCE,
    Images,
    MemberMaps,
    Members,
    Photo,
    PhotoBatch,
    disable_compilation,
)
from sigmadepth.ensemble.meta import Fused, MetaModel
from sigmadepth.models.resampling import resize_8_bit_values


class EnsembleOutput(NamedTuple):
    """A batch's prediction, and the maps that it was computed from.

    Attributes:
        fused: The calibrated fusion at the members' size, before sharpening.
        depths, variances: Each loaded member's maps [B, M, H, W] after its fitted factors.
        final: The prediction, with one entry for each group of consecutive images whose maps have one size.
    """

    fused: Fused
    depths: Tensor
    variances: Tensor
    embedding: Tensor | None
    final: Sequence[Fused] = ()

    def select_final(self, rows: slice) -> Fused:
        """Return the prediction for the batch's `rows`, whose photos must have one size."""
        start, stop, _ = rows.indices(len(self.depths))
        for group in self.final:
            if start >= 0 and stop <= len(group.depth):
                return group.select_rows(slice(start, stop))
            start -= len(group.depth)
            stop -= len(group.depth)
        raise IndexError(f"Expected rows whose final maps have one size, but got {rows}")


class Ensemble(nn.Module):
    """Fuse the members' maps at about `members.size`, and sharpen the result for each photo's size.

    `names` lists all members of the run. `members` may omit the inactive members.
    """

    def __init__(
        self,
        members: Members,
        meta: MetaModel,
        calibration: Calibration,
        image_size: tuple[int, int],
        names: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.members = members
        self.meta = meta
        self.calibration = calibration
        self.image_size = image_size
        self.names = tuple(names or members.names)
        # Whether a photo's focal length affects its depth.
        self.uses_camera = calibration.lens is not None and calibration.lens.has_focal

    @property
    def relative(self) -> bool:
        return self.members.entries[0].relative

    def get_input_size(self, photo_size: Sequence[int]) -> tuple[int, int]:
        return (
            match_aspect_ratio(self.image_size, photo_size) if self.members.keep_aspect else self.image_size
        )

    def resize_input(self, pixels: np.ndarray) -> Tensor:
        """Resize a uint8 image [H, W, 3] to the uint8 input [3, h, w] that `Images.from_pixels` batches."""
        return create_image_tensor(pixels, self.get_input_size(pixels.shape[:2]))

    def create_images(self, batch: PhotoBatch) -> Images:
        """Return the input of `predict` for `batch`, which is resized as in `resize_input`."""
        resized = resize_8_bit_values(batch.pixels, self.get_input_size(batch.size))
        return Images(resized / 255, sizes=[batch.size], photo_batch=batch)

    def resolve_lens(self, size: Sequence[int], camera: Intrinsics | None) -> Lens:
        """Return the entry of `Images.lenses` for a scene of `size`, whose `camera` may be unknown."""
        if self.calibration.lens is None:
            return Lens(0.0, 0.0)
        return self.calibration.lens.resolve_lens(size, (camera.fx, camera.fy) if camera else None)

    def assume_camera(self, size: Sequence[int]) -> Intrinsics | None:
        """Return the run's camera whose frames have `size`, if there is exactly one with a known focal length."""
        lens_model = self.calibration.lens
        return lens_model.derive_camera(lens_model.resolve_lens(size), size) if lens_model else None

    @property
    def active_names(self) -> list[str]:
        return [self.members.names[member_index] for member_index in self.meta.active]

    def predict(self, images: Images, maps: MemberMaps | None = None) -> EnsembleOutput:
        """Return the final prediction.

        Args:
            images: A batch whose inputs have the size that `get_input_size` returns.
            maps: The output of `run_members` for `images`, if it has been computed.
        """
        output = self.fuse_members(images, maps)
        with torch.autocast(images.resized.device.type, enabled=False):
            if len(images.sizes) <= 1 or not self.meta.spec.sharpen:
                size = images.sizes[0] if images.sizes else None
                return output._replace(final=[self.meta.sharpen_maps(output.fused, images.resized, size)])
            final = []
            rows = slice(0, 0)
            for size, group in groupby(images.sizes):
                rows = slice(rows.stop, rows.stop + len(list(group)))
                final.append(
                    self.meta.sharpen_maps(output.fused.select_rows(rows), images.resized[rows], size)
                )
        return output._replace(final=final)

    def run_members(self, images: Images) -> MemberMaps:
        """Run the members. They get the photos' cameras only if they were calibrated with cameras."""
        if images.photos:
            images.photos = self._set_cameras(images.photos)
        if (batch := images.photo_batch) is not None:
            images.photo_batch = batch._replace(fovs=self._resolve_fovs(batch))
        return self.members(images)

    def _resolve_fovs(self, batch: PhotoBatch) -> Tensor:
        if not self.uses_camera:
            return torch.zeros_like(batch.fovs)
        camera = self.assume_camera(batch.size)
        return batch.fovs.where(batch.fovs > 0, camera.fov) if camera and camera.fov else batch.fovs

    @disable_compilation
    def _set_cameras(self, photos: Sequence[Photo]) -> list[Photo]:
        if not self.uses_camera:
            return [replace(photo, camera=None) for photo in photos]
        return [
            replace(photo, camera=photo.camera or self.assume_camera(photo.pixels.shape[:2]))
            for photo in photos
        ]

    def fuse_members(self, images: Images, maps: MemberMaps | None = None) -> EnsembleOutput:
        """Run the part of `predict` whose shapes do not depend on `images.sizes`, and leave `final` empty."""
        maps = self.run_members(images) if maps is None else maps
        depths, variances = self.meta.apply_scales(maps.depths, maps.variances)
        if self.calibration.lens is not None and images.lenses is not None:
            log_factors = self.calibration.lens.compute_log_factors(images.lenses, self.members.names)
            factors = log_factors.exp()[:, :, None, None]
            depths = depths * factors
            variances = variances * factors.square()
        fused = self.calibration.apply(self.meta(images.resized, depths, variances))
        if maps.holes and images.photo_batch is None:  # only external members have holes
            validate_member_units(self, maps.depths, depths, fused)
        fused = self.calibration.inflate_variance(fused, images.resized, images.lenses)
        # The calibration frames may have had no holes, so a hole's variance is bounded from below.
        for weight_index, member_index in enumerate(self.meta.active):
            if member_index in maps.holes:
                hole_variance = (
                    HOLE_VARIANCE
                    * fused.weights[:, weight_index]
                    * maps.holes[member_index]
                    * fused.depth.square()
                )
                fused = fused._replace(noise=fused.noise.maximum(hole_variance))
        return EnsembleOutput(fused, depths, variances, maps.embedding)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return depth and sigma for RGB in [0, 1], [B, 3, *image_size], with the run's own lens."""
        (fused,) = self.predict(Images(image, sizes=[image.shape[-2:]])).final
        return fused.depth, fused.sigma

    def expand_weights(self, weights: Tensor, names: Sequence[str]) -> Tensor:
        """Return the active members' `weights` [B, A, H, W] with one map for each of `names`, 0 if inactive."""
        if list(names) == self.active_names:
            return weights
        expanded = weights.new_zeros(len(weights), len(names), *weights.shape[2:])
        expanded[:, [names.index(name) for name in self.active_names]] = weights
        return expanded
