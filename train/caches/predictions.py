"""The cache of members' predictions, at two bytes per member and pixel."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sigmadepth.common.processes import get_accelerator
from sigmadepth.data.samples import Sample
from sigmadepth.ensemble.members import Images, Members, Photo, Prediction
from sigmadepth.ensemble.meta import Fused, MetaModel
from sigmadepth.ensemble.sources import NetworkMember
from sigmadepth.store.members import MemberRecord, NetworkRecord
from sigmadepth.store.networks import load_members
from sigmadepth.train.caches.cache import TensorCache
from sigmadepth.train.caches.features import get_cached_features, get_feature_cache
from sigmadepth.train.engine.inputs import prefix_keys
from sigmadepth.train.job import Job

# Log depth is quantised to 10 bits and log relative variance to 6, each over the range of its map.
DEPTH_LEVELS = 1024
VARIANCE_LEVELS = 64
BYTES_PER_PIXEL = 2


def quantise_predictions(depths: Tensor, variances: Tensor) -> Sample:
    """Quantise maps [..., M, H, W] to int16 `codes` of the same shape, with the `ranges` of each map."""
    logs = torch.stack([depths.log(), (variances / depths.square()).log()])
    low = logs.amin((-2, -1), keepdim=True)
    high = logs.amax((-2, -1), keepdim=True)
    depth, variance = (logs - low) / (high - low).clamp(min=1e-12)
    codes = (depth * (DEPTH_LEVELS - 1)).round() * VARIANCE_LEVELS + (
        variance * (VARIANCE_LEVELS - 1)
    ).round()
    return {"codes": (codes - 2**15).to(torch.int16), "ranges": torch.cat([*low, *(high - low)], -2)}


def dequantise_predictions(batch: Sample) -> tuple[Tensor, Tensor]:
    """Dequantise the depths and variances that `quantise_predictions` has stored in `batch`."""
    codes = batch["codes"].int() + 2**15
    depth_low, variance_low, depth_span, variance_span = batch["ranges"].split(1, -2)
    depths = (depth_low + (codes // VARIANCE_LEVELS) * (depth_span / (DEPTH_LEVELS - 1))).exp()
    relative = (variance_low + (codes % VARIANCE_LEVELS) * (variance_span / (VARIANCE_LEVELS - 1))).exp()
    return depths, relative * depths.square()


class PredictionDataset:
    """A dataset of samples with the members' quantised predictions, which `dequantise_predictions` decodes.

    Args:
        job: The run and its data.
        index_lists: Lists of image indices. Predictions that are not cached are computed.
        members: The ensemble's members. By default they are loaded from the run.
        records: The records of `members`. By default they are the run's.
    """

    def __init__(
        self,
        job: Job,
        *index_lists: Sequence[int],
        members: Members | None = None,
        records: Sequence[MemberRecord] = (),
    ) -> None:
        # Loader processes receive a copy of this object, so it must not reference the members.
        self.samples = job.samples
        # The log of the factor [N, M] on each member's depth, which corrects it for each image's lens.
        self.log_factors: Tensor | None = None
        manifest = job.run.manifest
        records = list(records or manifest.members)
        robust_alignment = manifest.meta is None or manifest.meta.robust_alignment
        # As JSON, since a record's repr changes when it is reloaded.
        keys = [record.model_dump_json() for record in records]
        self.cache = TensorCache(
            job, "predictions", keys, job.config.size, robust_alignment, manifest.data.cameras
        )
        for indices in index_lists:
            if self.cache.find_missing_indices(indices):
                members = (members or load_members(job.run)).to(get_accelerator().device)
                self._fill_cache(MemberInputDataset(job, members, indices, records), members, indices)

    def _fill_cache(self, inputs: "MemberInputDataset", members: Members, indices: Sequence[int]) -> None:
        def predict_batch(batch: Sample) -> Sample:
            return quantise_predictions(*members(inputs.create_images(batch))[:2])

        self.cache.fill(predict_batch, inputs, indices, "Caching the members' predictions")

    def __getitem__(self, index: int) -> Sample:
        sample = self.samples[index] | self.cache[index]
        if self.log_factors is not None:
            # The first of the ranges is the minimum of log depth.
            sample["ranges"] = sample["ranges"] + F.pad(self.log_factors[index, :, None, None], (0, 0, 0, 3))
        return sample


def fuse_cached_batch(model: MetaModel, batch: Sample) -> Fused:
    return model(batch["image"] / 255, *model.apply_scales(*dequantise_predictions(batch)))


def predict_cached_batch(model: MetaModel, batch: Sample) -> Fused:
    return model.sharpen_maps(fuse_cached_batch(model, batch), batch["image"] / 255)


def get_raw_prediction_cache(job: Job, member_digest: str) -> TensorCache:
    """Return the cache of an imported member's raw predictions, before calibration."""
    return TensorCache(job, "predictions", member_digest, job.run.manifest.data.cameras)


class MemberInputDataset:
    """A dataset for running `members`, with any cached features and predictions that cover all of `indices`."""

    def __init__(
        self, job: Job, members: Members, indices: Sequence[int], records: Sequence[MemberRecord] = ()
    ) -> None:
        self.job = job
        self.needs_photos = members.needs_photos
        self.features: dict[Any, TensorCache] = {}
        self.prediction_caches: dict[str, TensorCache] = {}
        records_by_name = {record.name: record for record in records or job.run.manifest.members}
        for member in members.entries:
            record = records_by_name[member.name]
            if isinstance(member, NetworkMember) and isinstance(record, NetworkRecord):
                cache = get_feature_cache(job, record.encoder, member.network.encoder, member.transform)
                if not cache.find_missing_indices(indices):
                    self.features[member.feature_key] = cache
            else:
                cache = get_raw_prediction_cache(job, record.digest)
                if not cache.find_missing_indices(indices):
                    self.prediction_caches[member.name] = cache

    def create_images(self, batch: dict[str, Any]) -> Images:
        features = {key: get_cached_features(batch, str(key)) for key in self.features}
        return Images(batch["image"] / 255, batch.get("photo", ()), features)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if self.needs_photos:
            predictions = {name: Prediction(**cache[index]) for name, cache in self.prediction_caches.items()}
            sample = load_sample_with_photo(self.job, index, predictions)
        else:
            sample = self.job.samples[index]
        for key, cache in self.features.items():
            sample |= prefix_keys(cache[index], str(key))
        return sample


def load_sample_with_photo(job: Job, index: int, predictions: dict[str, Prediction]) -> dict[str, Any]:
    sample, pixels = job.samples.load_with_photo(index)
    lens_model = job.lens_model
    camera = lens_model.derive_camera(job.get_lens(index), pixels.shape[:2]) if lens_model else None
    # A view has no file, so that no directory of predictions can return that of its frame.
    path = None if index in job.views else job.pairs[index].rgb
    return {**sample, "photo": Photo(pixels, path, predictions, camera, job.samples.regions.get(index))}


class IndexedDataset:
    """A dataset whose samples include their index and, with `include_photos`, the original photo."""

    def __init__(self, job: Job, *, include_photos: bool = False) -> None:
        self.job = job
        self.include_photos = include_photos

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = (
            load_sample_with_photo(self.job, index, {}) if self.include_photos else self.job.samples[index]
        )
        return {**sample, "index": index}
