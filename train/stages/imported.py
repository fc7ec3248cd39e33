"""The stages that import external members, and measure their output type and errors on held-out frames."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from sigmadepth.common.errors import InputError
from sigmadepth.common.processes import get_accelerator, run_on_main_process
from sigmadepth.common.resize import resize_bilinear
from sigmadepth.ensemble.alignment import align_depth
from sigmadepth.ensemble.members import Images, Member, Prediction
from sigmadepth.ensemble.meta import Fused
from sigmadepth.ensemble.scale_errors import ScaleError, measure_scale_errors
from sigmadepth.ensemble.sources import CheckpointMember, EnsembleMember, ExternalMember
from sigmadepth.ensemble.variance import compute_variance_features, fit_factors
from sigmadepth.evaluate.external import compute_rank_correlation
from sigmadepth.evaluate.truth_units import validate_truth_units
from sigmadepth.models.checkpoint import DepthCheckpoint
from sigmadepth.store.locate import resolve_model_name
from sigmadepth.store.members import CheckpointRecord
from sigmadepth.store.tensors import compute_digest, count_weight_bytes, save_weights
from sigmadepth.train.caches.cache import TensorCache
from sigmadepth.train.caches.embeddings import subsample_indices
from sigmadepth.train.caches.predictions import IndexedDataset, get_raw_prediction_cache
from sigmadepth.train.job import Job
from sigmadepth.train.preflight import Preflight, prefix_errors
from sigmadepth.train.stages.members import MemberStage
from sigmadepth.train.stages.sampling import sample_held_out_pixels
from sigmadepth.train.stages.stage import Stage

if TYPE_CHECKING:
    from sigmadepth.train.imports import MemberImport

_MIN_CORRELATION = 0.3


class MemberErrorStatistics(NamedTuple):
    """A member's errors in log depth. `shape` is its mean siRMSE, and `scale` the std of its per-image mean error."""

    shape: float
    scale: float
    variance_model: tuple[float, ...]


def cache_raw_predictions(
    job: Job,
    member: Member,
    member_digest: str,
    get_array_predictions: Callable[[int], dict[str, Prediction]] = lambda _: {},
) -> TensorCache:
    """Run `member` once on each held-out frame, and return the cache of its raw predictions.

    Args:
        job: The run and its data.
        member: The member to run.
        member_digest: The cache key.
        get_array_predictions: Returns the precomputed predictions for an image index, by member name.
    """

    def predict_batch(batch: dict[str, Any]) -> dict[str, Any]:
        # User arrays are read here rather than in the loader threads, since they may be on a GPU.
        photos = [
            replace(photo, predictions=get_array_predictions(index))
            for photo, index in zip(batch["photo"], batch["index"], strict=True)
        ]
        predictions = member(Images(batch["image"] / 255, photos))
        columns = predictions if isinstance(predictions, Prediction) else zip(*predictions, strict=True)
        outputs = {}
        for field, rows in zip(Prediction._fields, columns, strict=True):
            present = [] if rows is None else [row is not None for row in rows]
            if any(present) and not all(present):
                raise InputError(f"'{member.name}' has a sigma for some frames only")
            if any(present):
                outputs[field] = rows
        return outputs

    cache = get_raw_prediction_cache(job, member_digest)
    member.to(get_accelerator().device).eval()
    cache.fill(
        predict_batch, IndexedDataset(job, include_photos=True), job.held_out, f"Running {member.name}"
    )
    return cache


def measure_errors(
    job: Job, member: Member, cache: TensorCache, indices: Sequence[int] | None = None
) -> MemberErrorStatistics:
    """Compare a member's cached predictions with the ground truth, and fit its variance model."""

    def compute_maps(batch: dict[str, Any]) -> Tensor:
        predictions = [Prediction(**cache[index]) for index in batch["index"]]
        size = batch["target"].shape[-2:]
        depth, variance, _, holes = member.stack_predictions(predictions, size, get_accelerator().device)
        aligned = align_depth(depth, batch["target"], member.space, sparse=True) if member.relative else depth
        channels = [aligned, torch.zeros_like(depth) if holes is None else holes, variance / depth.square()]
        return torch.cat(
            [torch.stack(channels, 1), resize_bilinear(compute_variance_features(aligned), size)], 1
        )

    target, sampled = sample_held_out_pixels(job, compute_maps, IndexedDataset(job), indices)
    if not member.relative and not isinstance(member, ExternalMember):  # an external member may have any unit
        calibration = member.ensemble.calibration if isinstance(member, EnsembleMember) else None
        fused = Fused.from_single_member(sampled[:, 0], sampled[:, 2] * sampled[:, 0].square())
        rows = zip(
            indices or job.held_out, measure_scale_errors(fused, target, calibration).tolist(), strict=True
        )
        validate_truth_units(job.pairs, {index: ScaleError(*row) for index, row in rows}, f"'{member.name}'")
    errors = (target / sampled[:, 0]).log()[:, 0]
    if job.run.manifest.data.has_several_zooms:
        errors = _remove_zoom_trend(errors, job.lenses[list(indices or job.held_out), 0])
    offsets = errors.mean(1)
    # Invalid pixels get a factor too, so that their errors do not inflate the other factors. It is discarded.
    _, *factors = fit_factors(
        (errors - offsets.mean()).flatten(), sampled[:, 1:].transpose(0, 1).flatten(1)
    ).tolist()
    scale = float(offsets.std()) if len(offsets) > 1 else 0.0
    return MemberErrorStatistics(float(errors.std(1, correction=0).mean()), scale, tuple(factors))


def _remove_zoom_trend(errors: Tensor, zooms: Tensor) -> Tensor:
    """Return `errors` [N, K] without their linear dependence on `zooms` [N], which the lens model corrects."""
    zooms = zooms - zooms.mean()
    slope = (errors.mean(1) @ zooms / (zooms @ zooms + 1e-6)).clamp(0, 1)
    return errors - slope * zooms[:, None]


def is_inverse_depth(job: Job, cache: TensorCache) -> bool | None:
    """Return whether the cached values are inverse depth, or None if their correlation with depth is too weak."""
    correlations = []
    for index in subsample_indices(job.held_out, 32):
        target = job.samples[index]["target"]
        values = resize_bilinear(cache[index]["depth"][None], target.shape)[0]
        valid = (target > 0) & values.isfinite() & (values != 0)
        correlations.append(compute_rank_correlation(values[valid], target[valid]))
    median_correlation = float(torch.tensor(correlations).median())
    return median_correlation < 0 if abs(median_correlation) > _MIN_CORRELATION else None


def load_checkpoint_member(
    name: str, source: str | Path, output: Any
) -> tuple[CheckpointMember, CheckpointRecord]:
    checkpoint = DepthCheckpoint.from_pretrained(source, output)
    member = CheckpointMember(name, checkpoint)
    architecture = checkpoint.architecture
    checkpoint_digest = compute_digest(checkpoint, architecture)
    return member, CheckpointRecord(
        name=name, architecture=architecture, digest=checkpoint_digest, relative=member.relative
    )


class CheckpointStage(MemberStage):
    """Adds a checkpoint that a training config names."""

    weight_stems = "checkpoint{id}"

    def list_camera_settings(self) -> list[object]:
        return [self.data.cameras] if self.data.cameras else []

    def validate_inputs(self, preflight: Preflight) -> None:
        self.reserve_cache(preflight)
        with prefix_errors(self.name):
            source = resolve_model_name(str(self.member.checkpoint))
            preflight.file_bytes += count_weight_bytes(
                DepthCheckpoint.from_pretrained(source, self.member.output)
            )

    def run_stage(self, job: Job) -> None:
        member, record = load_checkpoint_member(
            self.name, resolve_model_name(str(self.member.checkpoint)), self.member.output
        )
        record.variance_model = measure_errors(
            job, member, cache_raw_predictions(job, member, record.digest)
        ).variance_model
        member_index = len(job.run.manifest.members)
        run_on_main_process(
            lambda: save_weights(member.checkpoint, job.run.get_weights_path(f"checkpoint{member_index}"))
        )
        job.run.manifest.members.append(record)


@dataclass
class ImportStage(Stage):
    """Copies the members that `calibrate` has measured into the run."""

    weight_stems = r"(member{id}\.)+((en|de)coder\d+|checkpoint\d+|meta)|checkpoint{id}"
    record_field = "members"

    imports: Sequence["MemberImport"]

    def compute_key(self) -> str:
        return compute_digest([imported.record for imported in self.imports])

    def run_stage(self, job: Job) -> None:
        for member_index, imported in enumerate(self.imports):
            run_on_main_process(partial(imported.save_member, job.run, member_index))
        job.run.manifest.members = [imported.record for imported in self.imports]
