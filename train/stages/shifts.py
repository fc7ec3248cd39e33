"""The step that calibrates a predictor for other lenses and image qualities, on views of the held-out frames."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import compress, cycle, islice
from typing import NamedTuple

import torch
from torch import Tensor

from sigmadepth.common.processes import get_accelerator, map_images
from sigmadepth.data.samples import Sample
from sigmadepth.data.splits import select_round_robin
from sigmadepth.data.views import View
from sigmadepth.ensemble.calibration import Calibration
from sigmadepth.ensemble.inflation import measure_image_quality
from sigmadepth.ensemble.lens import LensModel
from sigmadepth.ensemble.members import Members
from sigmadepth.ensemble.meta import Fused, MetaModel
from sigmadepth.ensemble.shift_fitting import ScoredImages, fit_inflation, fit_responses
from sigmadepth.store.members import MemberRecord
from sigmadepth.train.caches.external_views import cache_external_views
from sigmadepth.train.caches.predictions import (
    IndexedDataset,
    PredictionDataset,
    dequantise_predictions,
    predict_cached_batch,
)
from sigmadepth.train.job import Job
from sigmadepth.train.stages.sampling import sample_held_out_pixels

log = logging.getLogger(__name__)

# From 4:3 frames, the aspect factors give 16:9, a square, 3:4 and 9:16.
_VIEWS = (
    *(View(zoom=zoom) for zoom in (1.25, 1.5, 1.75, 2.1)),
    *(View(aspect_factor=factor) for factor in (1.36, 0.75, 0.56, 0.42)),
    *(View(gain=gain) for gain in (1 / 5, 1 / 10, 1 / 20)),
    *(View(blur=blur) for blur in (0.004, 0.008)),
)
# Each view costs one pass of every member. Each frame gets two views, within these limits on their total.
_MIN_VIEW_COUNT = 4 * len(_VIEWS)
_MAX_VIEW_COUNT = 24 * len(_VIEWS)


def count_views(frame_count: int) -> int:
    """Return the number of views that are made of `frame_count` held-out frames."""
    return min(max(2 * frame_count, _MIN_VIEW_COUNT), _MAX_VIEW_COUNT, frame_count * len(_VIEWS))


class _Round(NamedTuple):
    """One view of each of the frames at `indices`, and the members' predictions for them."""

    job: Job
    indices: list[int]
    predictions: PredictionDataset


class ShiftCalibrator:
    """Runs the members on views of the held-out frames, and fits their lens responses and the variance inflation.

    Args:
        job: The run and its data.
        members: The members to run. They are not referenced afterwards.
        records: The records of `members`.
        lens_model: The lenses of the run's frames.
        index_lists: Lists of further images that `predictions` must cover.

    Attributes:
        predictions: The members' predictions for the frames, corrected for their lenses.
    """

    def __init__(
        self,
        job: Job,
        members: Members,
        records: Sequence[MemberRecord],
        lens_model: LensModel,
        *index_lists: Sequence[int],
    ) -> None:
        self.job = job
        self.names = members.to(get_accelerator().device).names
        self.predictions = PredictionDataset(
            job, job.held_out, *index_lists, members=members, records=records
        )
        # The members that could not predict for every view.
        self.unmeasured_names: set[str] = set()
        self.rounds = [self._predict_views(views, members, records) for views in _assign_views(job)]
        held_out_rows = {index: row for row, index in enumerate(job.held_out)}
        self.frame_rows = [held_out_rows[index] for entry in self.rounds for index in entry.indices]
        self.lens_model = self._fit_responses(lens_model) if self.frame_rows else lens_model
        for entry in (_Round(job, job.held_out, self.predictions), *self.rounds):
            entry.predictions.log_factors = self.lens_model.compute_log_factors(entry.job.lenses, self.names)

    def extend_calibration(self, calibration: Calibration, model: MetaModel) -> Calibration:
        """Return the `calibration` of `model` with a lens model and a variance inflation."""
        lens_model = self.lens_model
        active_names = [self.names[index] for index in model.active]
        if names := ", ".join(name for name in active_names if name in self.unmeasured_names):
            log.info(
                "%s cannot predict for crops of the frames, so another lens only increases sigma.", names
            )
            lens_model = lens_model.model_copy(update={"measured_ranges": None})
        calibration = calibration.model_copy(update={"lens": lens_model})
        if not self.frame_rows:
            return calibration

        def compute_maps(batch: Sample) -> Tensor:
            fused = calibration.apply(predict_cached_batch(model, batch))
            quality = measure_image_quality(batch["image"] / 255)[:, :, None, None]
            return torch.cat([torch.stack(fused[:3], 1), quality.expand(-1, -1, *fused.depth.shape[1:])], 1)

        frames, views = (
            ScoredImages(
                lenses, maps[:, 3:, 0, 0], target, Fused(maps[:, 0], maps[:, 1], maps[:, 2], torch.empty(0))
            )
            for lenses, target, maps in self._sample_frames_and_views(compute_maps)
        )
        return calibration.model_copy(
            update={"inflation": fit_inflation(calibration, frames, views, self.frame_rows)}
        )

    def _fit_responses(self, lens_model: LensModel) -> LensModel:
        (frame_lenses, frame_offsets), (view_lenses, view_offsets) = (
            (lenses, (target[:, None] / depths).log().mean((2, 3)))
            for lenses, target, depths in self._sample_frames_and_views(
                lambda batch: dequantise_predictions(batch)[0]
            )
        )
        changes = view_offsets - frame_offsets[self.frame_rows]
        return fit_responses(lens_model, self.names, frame_lenses[self.frame_rows], view_lenses, changes)

    def _sample_frames_and_views(self, compute_maps: Callable[[Sample], Tensor]) -> list[list[Tensor]]:
        """Return the lenses, the sampled target and the sampled maps, first of the frames and then of the views."""
        frames, *views = (
            (job.lenses[indices], *sample_held_out_pixels(job, compute_maps, predictions, indices))
            for job, indices, predictions in (
                _Round(self.job, self.job.held_out, self.predictions),
                *self.rounds,
            )
            if indices
        )
        return [list(frames), [torch.cat(parts) for parts in zip(*views, strict=True)]]

    def _predict_views(
        self, views: dict[int, View], members: Members, records: Sequence[MemberRecord]
    ) -> _Round:
        job = replace(self.job, views=views)

        def select_with_depth(indices: list[int], batch: Sample) -> Iterable[int]:
            return compress(indices, batch["target"].flatten(1).any(1).tolist())

        # Consecutive images of one shape are batched. A crop of sparse depth may be empty.
        indices = sorted(views, key=views.__getitem__)
        samples = IndexedDataset(job, include_photos=members.needs_photos)
        indices = map_images(select_with_depth, samples, indices, job.config.runtime, "Cropping frames")
        for member, record in zip(members.entries, records, strict=True):
            if record.list_external_members():
                failures = cache_external_views(self.job, job, member, record.digest, indices)
                indices = [index for index in indices if index not in failures.unusable]
                self.unmeasured_names |= {member.name} if failures.substituted else set()
        predictions = PredictionDataset(job, indices, members=members, records=records)
        return _Round(job, indices, predictions)


def _assign_views(job: Job) -> list[dict[int, View]]:
    """Return rounds that each map held-out frames to one view. A frame never gets the same view twice."""
    view_count = count_views(len(job.held_out))
    frames = [
        job.held_out[row] for row in select_round_robin(job.held_out_scene_ids, math.ceil(view_count / 2))
    ]
    rounds = []
    for round_index, start in enumerate(range(0, view_count, len(frames))):
        # The stride is coprime with the number of views.
        views = islice(cycle(_VIEWS), 6 * round_index, None)
        rounds.append(dict(zip(frames[: view_count - start], views, strict=False)))
    return rounds
