"""The stage that fits the meta-model to the members' cached predictions, and calibrates it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sigmadepth import fusion
from sigmadepth.common.processes import get_accelerator, map_images, run_on_main_process
from sigmadepth.data.samples import Sample
from sigmadepth.data.splits import assign_folds
from sigmadepth.ensemble.calibration import Calibration
from sigmadepth.ensemble.fitting import FittedMeta, MetaFitter, PixelSample
from sigmadepth.ensemble.members import Members
from sigmadepth.ensemble.meta import Fused, MetaModel
from sigmadepth.ensemble.scale_errors import NOMINAL_SCALE_SIGMA
from sigmadepth.ensemble.sharpening import extract_detail
from sigmadepth.evaluate.metrics.collapse import (
    compute_weight_metrics,
    diagnose_collapse,
    label_weight_metrics,
)
from sigmadepth.store.config import Config, Meta, MetaTraining
from sigmadepth.store.manifest import MetaRecord
from sigmadepth.store.members import ImportedRecord, MemberRecord
from sigmadepth.store.networks import load_members
from sigmadepth.store.tensors import compute_digest, save_tensors
from sigmadepth.train.caches.predictions import (
    dequantise_predictions,
    fuse_cached_batch,
    predict_cached_batch,
)
from sigmadepth.train.engine.inputs import AugmentedDataset, FitSpec
from sigmadepth.train.engine.loop import compute_stage_seed, fit_task, validate_batch_size
from sigmadepth.train.engine.task import Task, TaskLoss
from sigmadepth.train.job import Job
from sigmadepth.train.preflight import Preflight
from sigmadepth.train.stages.members import compute_image_sirmse
from sigmadepth.train.stages.points import fit_point_constants
from sigmadepth.train.stages.sampling import sample_held_out_pixels
from sigmadepth.train.stages.shifts import ShiftCalibrator
from sigmadepth.train.stages.stage import Stage

log = logging.getLogger(__name__)


class MetaTask(Task):
    def __init__(
        self, model: MetaModel, settings: MetaTraining, validate: Callable[[], dict[str, float]]
    ) -> None:
        super().__init__()
        self.model = model
        self.settings = settings
        self._validate = validate

    def forward(self, batch: Sample) -> TaskLoss:
        arguments = self.model.build_fuse_arguments(
            batch["image"] / 255, *self.model.apply_scales(*dequantise_predictions(batch))
        )
        terms = self.settings
        target = batch["target"]
        loss = fusion.meta_loss(
            **arguments, target=target, enlarge=True, alpha=terms.alpha, beta=terms.beta, gamma=terms.gamma
        )
        if not terms.sirmse_weight:
            return TaskLoss(loss)
        depth = fusion.fuse(**arguments, size=target.shape[-2:])
        return TaskLoss(loss, terms.sirmse_weight * fusion.sirmse(depth, target))

    def validate(self) -> dict[str, float]:
        return self._validate()


class MetaTrainer:
    """Connects `MetaFitter` to a job's cached predictions and to the training loop."""

    def __init__(
        self, job: Job, predictions: Any, members: Sequence[MemberRecord], settings: Meta, key: str
    ) -> None:
        self.job = job
        self.predictions = predictions
        self.settings = settings
        self.key = key
        self.names = [member.name for member in members]
        self.cross_fitted = settings.training.data == "held_out"
        blur = settings.network.detail if self.cross_fitted and members[1:] else 0

        def compute_member_maps(batch: Sample) -> Tensor:
            depths, variances = dequantise_predictions(batch)
            return torch.cat([depths, variances, *([extract_detail(depths, blur)] if blur else [])], 1)

        target, maps = sample_held_out_pixels(job, compute_member_maps, predictions)
        depths, variances, *details = maps.split(len(members), 1)
        sample = PixelSample(depths, variances, target, job.held_out_scene_ids, *details)
        folds = assign_folds(job.held_out_scene_ids, settings.training.folds, job.config.seed)
        rescale = [isinstance(member, ImportedRecord) for member in members]
        self.fitter = MetaFitter(sample, settings.network, folds if self.cross_fitted else None, rescale)
        # The metrics of the last U-Net's weights.
        self.weight_metrics: dict[str, float] = {}

    def fit_meta_model(self) -> FittedMeta:
        predict = (
            partial(self._predict_sampled_pixels, predict_cached_batch)
            if self.settings.network.sharpen
            else None
        )
        return self.fitter.fit(self.train_unet, always_unet=not self.cross_fitted, predict=predict)

    def train_unet(
        self, model: MetaModel, fold: int, train_rows: list[int], validation_rows: list[int]
    ) -> Fused:
        job = self.job
        settings = self.settings.training
        name = f"meta{fold}"
        title = f"meta {fold + 1}/{len(self.fitter.folds)}"
        if len(model.active) < len(self.names):
            name = f"{name}_lean"
            title = f"{title}, {len(model.active)} members"
        train_indices, validation_indices = (
            [job.held_out[row] for row in rows] for rows in (train_rows, validation_rows)
        )
        torch.manual_seed(compute_stage_seed(job.run, title))
        model.add_unet()
        stage = FitSpec(
            name,
            title,
            AugmentedDataset(self.predictions, mirror=settings.augment),
            train_indices if self.cross_fitted else job.train_indices,
            job.describe_sample,
            settings,
            compute_digest(self.key, model.active),
            validation_indices,
        )
        fit_task(
            job.run,
            stage,
            MetaTask(
                model.to(get_accelerator().device), settings, lambda: self._validate_model(model, stage)
            ),
        )
        return self._predict_sampled_pixels(fuse_cached_batch, model, validation_rows)

    def _predict_sampled_pixels(
        self, predict: Callable[[MetaModel, Sample], Fused], model: MetaModel, rows: list[int]
    ) -> Fused:
        """Return the prediction at the sampled pixels of the held-out images `rows`."""
        model = model.to(get_accelerator().device)
        indices = [self.job.held_out[row] for row in rows]
        _, maps = sample_held_out_pixels(
            self.job, lambda batch: torch.stack(predict(model, batch)[:3], 1), self.predictions, indices
        )
        return Fused(maps[:, 0], maps[:, 1], maps[:, 2], torch.empty(0))

    def _validate_model(self, model: MetaModel, stage: FitSpec) -> dict[str, float]:
        """Return siRMSE, the entropy of the fusion weights, and each member's mean weight."""

        def score_batch(_indices: list[int], batch: Sample) -> Tensor:
            fused = fuse_cached_batch(model, batch)
            return torch.cat(
                [
                    compute_image_sirmse(fused.depth, batch["target"])[:, None],
                    compute_weight_metrics(fused.weights),
                ],
                1,
            ).cpu()

        rows = map_images(
            score_batch, stage.inputs, stage.validation_indices, self.job.config.runtime, "Validating"
        )
        sirmse, *weights = torch.stack(rows).nanmean(0).tolist()
        self.weight_metrics = label_weight_metrics(
            weights, [self.names[member_index] for member_index in model.active]
        )
        return {"sirmse": sirmse} | self.weight_metrics


@dataclass
class MetaStage(Stage):
    """Fits the meta-model and calibrates it."""

    weight_stems = "meta"
    log_names = "meta{id}(_lean)?"
    record_field = "meta"

    config: Config
    member_keys: list[str]
    # The digest of the frames' cameras.
    cameras: str = ""
    # By default the members are loaded from the run.
    members: Members | None = None
    # The base's own calibration, if it is to be kept.
    inherited: Calibration | None = None

    def compute_key(self) -> str:
        cameras = [self.cameras] if self.cameras else []
        return compute_digest(self.member_keys, self.config.meta, self.config.image_size, *cameras)

    def validate_inputs(self, preflight: Preflight) -> None:
        if self.member_keys[1:]:
            validate_batch_size("meta", self.config.meta.training, self.config.runtime)

    def run_stage(self, job: Job) -> None:
        _fit_meta(job, self.compute_key(), self.members, self.inherited)


def _fit_meta(job: Job, key: str, members: Members | None, inherited: Calibration | None) -> None:
    run = job.run
    settings = job.config.meta
    lens_model = job.lens_model
    assert lens_model is not None
    if inherited and inherited.lens and inherited.lens.has_focal and lens_model.has_focal:
        # The scale that few scenes cannot measure then stays the base's own, corrected for the frames' lens.
        lens_model = lens_model.model_copy(update={"reference_zoom": inherited.lens.reference_zoom})
    train_indices = job.train_indices if settings.training.data == "fitted" else []
    shifts = ShiftCalibrator(
        job, members or load_members(run), run.manifest.members, lens_model, train_indices
    )
    predictions = shifts.predictions
    trainer = MetaTrainer(job, predictions, run.manifest.members, settings, key)
    fitted = trainer.fitter.fit_scales_only(inherited) if inherited else trainer.fit_meta_model()
    model, calibration, base_calibration, rules, scores = fitted
    model.to(get_accelerator().device)
    if not inherited:
        calibration = fit_point_constants(job, calibration, partial(predict_cached_batch, model), predictions)
    calibration = shifts.extend_calibration(calibration, model)
    if calibration.scenes == 1 and not job.train_indices:
        # The fitted scale absorbs the only scene's scale error, so nothing has measured that error.
        calibration, base_calibration = (
            part.add_scale_variance(NOMINAL_SCALE_SIGMA**2).model_copy(update={"scenes": 0})
            for part in (calibration, base_calibration)
        )
    if trainer.names[1:]:
        summary = ", ".join(f"{rule} {score:.4f}" for rule, score in rules.items())
        log.info("Held-out siRMSE: %s. The run uses %s.", summary, model.rule)
    else:
        log.info("Held-out siRMSE: %.4f.", rules[model.rule])
    if inactive := ", ".join(name for index, name in enumerate(trainer.names) if index not in model.active):
        log.info("These members do not improve accuracy, so prediction skips them: %s.", inactive)
    if (
        model.rule == "unet"
        and trainer.weight_metrics
        and (advice := diagnose_collapse(trainer.weight_metrics))
    ):
        log.warning(advice)
    run_on_main_process(lambda: save_tensors(run.get_weights_path("meta"), model.state_dict()))
    run.manifest.meta = MetaRecord(
        network=settings.network,
        unets=len(model.unets),
        rule=model.rule,
        active=model.active,
        unet_start=model.unet_start,
        calibration=calibration,
        base_calibration=base_calibration,
        rules=rules,
        members=dict(zip(trainer.names, scores, strict=True)),
    )
