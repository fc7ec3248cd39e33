"""The stage that fits out-of-distribution detectors, and sets their thresholds on held-out scenes."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sigmadepth.common.errors import InputError
from sigmadepth.common.processes import get_accelerator, map_images, run_on_main_process
from sigmadepth.data.samples import Sample
from sigmadepth.data.splits import assign_folds
from sigmadepth.ensemble.calibration import compute_scene_quantiles, get_min_scene_count
from sigmadepth.models.transforms import InputTransform
from sigmadepth.ood.detector import Detector, DetectorInput, EmbeddingDetector, TrainedDetector
from sigmadepth.ood.detector_set import (
    DETECTORS,
    DetectorSet,
    get_detector_class,
    get_required_member_indices,
)
from sigmadepth.store.config import DEFAULT_DETECTOR, Config, Ood
from sigmadepth.store.manifest import DetectorRecord, Manifest
from sigmadepth.store.migrations import DETECTOR_LOG_SUFFIX
from sigmadepth.store.networks import load_members, load_network
from sigmadepth.store.run import Run
from sigmadepth.store.tensors import compute_digest, save_tensors
from sigmadepth.train.caches.embeddings import compute_base_embeddings, subsample_indices
from sigmadepth.train.caches.features import encode_batch, prepare_frozen_encoder
from sigmadepth.train.caches.predictions import MemberInputDataset, get_raw_prediction_cache
from sigmadepth.train.engine.inputs import AugmentedDataset, FitSpec
from sigmadepth.train.engine.loop import compute_stage_seed, fit_task, validate_batch_size
from sigmadepth.train.engine.task import Task, TaskLoss
from sigmadepth.train.job import Job
from sigmadepth.train.preflight import Preflight
from sigmadepth.train.stages.stage import Stage

log = logging.getLogger(__name__)

MAX_EMBEDDINGS = 20_000
_FOLD_COUNT = 10


class DetectorTask(Task):
    def __init__(
        self, job: Job, stage: FitSpec, detector: TrainedDetector, transform: InputTransform
    ) -> None:
        super().__init__()
        self.runtime = job.config.runtime
        self.stage = stage
        self.detector = detector
        self.transform = transform

    def count_loss_elements(self, batch: Sample) -> Tensor:
        return super().count_loss_elements({"image": batch["image"]})

    def forward(self, batch: Sample) -> TaskLoss:
        return TaskLoss(per_image=self._compute_loss(batch, self.epoch))

    def validate(self) -> dict[str, float]:
        # BayesCap's loss changes with the epoch, so only its limit can be compared between epochs.
        last_epoch = torch.full_like(self.epoch, math.inf)

        def score_batch(indices: list[int], batch: Sample) -> list[float]:
            return [self._compute_loss(batch, last_epoch).item()] * len(indices)

        losses = map_images(
            score_batch, self.stage.inputs, self.stage.validation_indices, self.runtime, "Validating"
        )
        return {"validation_loss": fmean(losses)}

    def _compute_loss(self, batch: Sample, epoch: Tensor) -> Tensor:
        features = encode_batch(batch, self.detector.network.encoder, self.transform)
        inputs = DetectorInput(self.transform(batch["image"] / 255), features)
        return self.detector.compute_loss(inputs, batch["target"], epoch)


def plan_detector_stages(config: Config, member_keys: list[str]) -> Iterator[Stage]:
    """Yield a stage for each detector that `ood fit` may have added to an earlier version, and then the config's."""
    for name, detector_type in DETECTORS.items():
        key = compute_digest(
            member_keys if detector_type.needs_experts else member_keys[0], config.image_size
        )
        yield DetectorStage(f"detector {name}", name, None, key)
    if default := config.ood.default:
        yield DefaultDetectorStage(f"detector {default}", default, config.ood)


@dataclass
class DetectorStage(Stage):
    """Fits a detector's weights unless the run has them, and sets its threshold."""

    weight_stems = "ood_({id})"
    log_names = "ood_({id})" + DETECTOR_LOG_SUFFIX
    any_id = "|".join(
        {detector_type.weights for detector_type in DETECTORS.values() if detector_type.weights}
    )

    name: str
    # If None, the detector is only restored from an earlier version.
    settings: Ood | None
    key: str = ""

    @property
    def is_required(self) -> bool:
        return self.settings is not None

    def compute_key(self) -> str:
        return self.key

    def get_id(self, manifest: Manifest) -> str:
        return str(DETECTORS[self.name].weights)

    def is_finished(self, manifest: Manifest) -> bool:
        return self.name in manifest.detectors

    def restore_record(self, old: Run, new: Run) -> None:
        new.manifest.detectors[self.name] = old.manifest.detectors[self.name].model_copy()
        # `ood fit` may have made it the default, which the stored config does not record.
        was_default = old.config.ood == new.config.ood and old.manifest.default_detector == self.name
        is_configured = new.config.ood.default == self.name and is_fitted(new, self.name, new.config.ood)
        if was_default or (is_configured and new.manifest.default_detector is None):
            new.manifest.default_detector = self.name

    def run_stage(self, job: Job) -> None:
        assert self.settings is not None
        _add_detector(job, self.name, self.settings)


class DefaultDetectorStage(DetectorStage):
    """Fits the config's detector, if enough scenes are held out to set its threshold."""

    is_reusable = False  # the `DetectorStage` of the same name restores an earlier result

    def is_finished(self, manifest: Manifest) -> bool:
        return manifest.default_detector is not None

    def validate_inputs(self, preflight: Preflight) -> None:
        config = preflight.run.config
        detector_type = get_detector_class(self.name)
        if detector_type.needs_experts and not (config.experts or any(config.members.values())):
            raise InputError(f"ood.default: {self.name} needs more than one member")
        if issubclass(detector_type, TrainedDetector):
            validate_batch_size("ood", config.ood.training, config.runtime)

    def run_stage(self, job: Job) -> None:
        if message := _get_scene_count_error(job, job.config.ood):
            log.warning("The run has no detector of unfamiliar images. %s", message)
        elif get_detector_class(self.name).needs_experts and len(job.run.manifest.members) == 1:
            log.warning(
                "No room group got an expert, so the detector %s has no members to compare.", self.name
            )
        else:
            super().run_stage(job)
            job.run.manifest.default_detector = self.name


class CrossFittedDetectorStage(DetectorStage):
    """Fits the default detector to the held-out images, for a run that has no training images.

    It uses the embeddings of the first active member that has any. The threshold is cross-validated: each fold of
    scenes is scored by a detector that was fitted to the other folds.
    """

    def run_stage(self, job: Job) -> None:
        members = job.run.manifest.members
        caches = [
            get_raw_prediction_cache(job, members[member_index].digest)
            for member_index in job.run.manifest.active
        ]
        cache = next((cache for cache in caches if "embedding" in cache[job.held_out[0]]), None)
        if cache is None:
            log.warning(
                "No active member has image features, so this run has no detector of unfamiliar images."
            )
        elif not _get_scene_count_error(job, job.config.ood):
            _add_cross_fitted_detector(
                job, torch.stack([cache[index]["embedding"] for index in job.held_out])
            )


def _add_detector(job: Job, name: str, settings: Ood) -> None:
    run = job.run
    detector_type = get_detector_class(name)
    shared_records = {
        other_name: record
        for other_name, record in run.manifest.detectors.items()
        if DETECTORS[other_name].weights == detector_type.weights
    }
    settings_by_name = {name: settings}
    if detector_type.weights and not any(
        _has_same_weight_settings(detector_type, shared_record.settings, settings)
        for shared_record in shared_records.values()
    ):
        base = run.manifest.get_network_record(0)
        network = load_network(run, base).to(get_accelerator().device).requires_grad_(False)
        torch.manual_seed(compute_stage_seed(run, detector_type.weights))
        tensors = _fit_detector_weights(
            job, detector_type(network, settings, relative=base.relative), base.transform
        )
        # The detectors that share these weights need new thresholds. They are removed from the saved manifest first,
        # or a resumed run would keep their stale thresholds.
        unaffected = dict(run.manifest.detectors)
        for shared_name in shared_records:
            accept = unaffected.pop(shared_name).settings.accept
            settings_by_name.setdefault(shared_name, settings.model_copy(update={"accept": accept}))
        pruned_manifest = run.manifest.model_copy(update={"detectors": unaffected, "default_detector": None})
        run_on_main_process(Run(run.directory, run.config, pruned_manifest).save_manifest)
        run_on_main_process(
            lambda: save_tensors(run.get_weights_path(f"ood_{detector_type.weights}"), tensors)
        )
    for other_name, detector_settings in settings_by_name.items():
        run.manifest.detectors[other_name] = DetectorRecord(threshold=0, settings=detector_settings)
        _set_threshold(job, other_name, _score_held_out_images(job, other_name))


def _add_cross_fitted_detector(job: Job, embeddings: Tensor) -> None:
    run = job.run
    embeddings = F.normalize(embeddings.float())
    detector = get_detector_class(DEFAULT_DETECTOR)(None, job.config.ood)
    assert isinstance(detector, EmbeddingDetector)
    folds = torch.tensor(assign_folds(job.held_out_scene_ids, _FOLD_COUNT, job.config.seed))
    scores = torch.empty(len(embeddings))
    for fold in folds.unique():
        detector.load_state(detector.compute_buffers(embeddings[folds != fold]))
        scores[folds == fold] = detector.compute_distance(embeddings[folds == fold].double()).float()
    run_on_main_process(
        lambda: save_tensors(
            run.get_weights_path(f"ood_{detector.weights}"), detector.compute_buffers(embeddings)
        )
    )
    run.manifest.detectors[DEFAULT_DETECTOR] = DetectorRecord(threshold=0, settings=job.config.ood)
    _set_threshold(job, DEFAULT_DETECTOR, scores.tolist())
    run.manifest.default_detector = DEFAULT_DETECTOR


def _get_scene_count_error(job: Job, settings: Ood) -> str | None:
    """Return a message if too few scenes are held out to set the threshold."""
    scene_count = job.split.held_out_scene_count
    required_count = get_min_scene_count(settings.accept)
    if scene_count >= required_count:
        return None
    return (
        f"A threshold that accepts {100 * settings.accept:g}% of familiar images needs {required_count} held-out "
        f"scenes, and this run has {scene_count}. Set ood.accept to at most "
        f"{100 * scene_count // (scene_count + 1) / 100:g}, or train on more scenes."
    )


def validate_detector(job: Job, name: str, settings: Ood) -> None:
    if message := _get_scene_count_error(job, settings):
        raise InputError(message)
    if issubclass(get_detector_class(name), TrainedDetector):
        validate_batch_size("ood.training", settings.training, job.config.runtime)


def is_fitted(run: Run, name: str, settings: Ood) -> bool:
    record = run.manifest.detectors.get(name)
    if record is None or record.settings.accept != settings.accept:
        return False
    return _has_same_weight_settings(get_detector_class(name), record.settings, settings)


def _has_same_weight_settings(detector_type: type[Detector], old: Ood, new: Ood) -> bool:
    fields = (
        {"training", detector_type.weights or ""} if issubclass(detector_type, TrainedDetector) else set()
    )
    return old.model_dump(include=fields) == new.model_dump(include=fields)


def _set_threshold(job: Job, name: str, scores: Sequence[float]) -> None:
    record = job.run.manifest.detectors[name]
    record.threshold = float(
        compute_scene_quantiles(np.array(scores)[:, None], job.held_out_scene_ids, record.settings.accept)
    )
    log.info("Detector %s: images that score above %.4g are unfamiliar.", name, record.threshold)


def _fit_detector_weights(job: Job, detector: Detector, transform: InputTransform) -> dict[str, Tensor]:
    if isinstance(detector, EmbeddingDetector):
        embeddings = compute_base_embeddings(
            job, subsample_indices(job.train_indices, MAX_EMBEDDINGS), network=detector.network
        )
        return detector.compute_buffers(F.normalize(torch.stack(embeddings)))
    assert isinstance(detector, TrainedDetector)
    transform = transform._replace(mirror=False)
    owner_index = job.run.manifest.get_network_record(0).encoder
    settings = detector.settings
    key = compute_digest(job.run.manifest.members[0].digest, job.data_digest, settings)
    name = f"ood_{detector.weights}"
    title = f"detector {detector.weights}"
    inputs = AugmentedDataset(job.samples)
    stage = FitSpec(
        name, title, inputs, job.train_indices, job.describe_sample, settings.training, key, job.held_out
    )
    with prepare_frozen_encoder(job, stage, owner_index, detector.network.encoder, transform):
        fit_task(job.run, stage, DetectorTask(job, stage, detector, transform))
    return detector.state_dict()


def _score_held_out_images(job: Job, name: str) -> list[float]:
    members = load_members(job.run, get_required_member_indices(job.run, [name])).to(get_accelerator().device)
    detector_set = DetectorSet(job.run, members, [name]).to(get_accelerator().device)
    inputs = MemberInputDataset(job, members, job.held_out)

    def score_batch(_indices: list[int], batch: Sample) -> list[float]:
        images = inputs.create_images(batch)
        depths, _, embedding, _ = members(images)
        return detector_set(detector_set.create_inputs(images, depths, embedding))[name].tolist()

    return map_images(score_batch, inputs, job.held_out, job.config.runtime, "Setting the threshold")
