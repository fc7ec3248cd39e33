"""The stage that distils the ensemble's depth and variance into one network."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from sigmadepth.common.processes import get_accelerator, run_on_main_process
from sigmadepth.common.resize import resize_bilinear
from sigmadepth.data.samples import Sample
from sigmadepth.ensemble.calibration import Calibration, fit_calibration
from sigmadepth.ensemble.members import Members
from sigmadepth.ensemble.meta import Fused
from sigmadepth.ensemble.sources import NetworkMember
from sigmadepth.models.depth_net import DepthEstimate, DepthNet
from sigmadepth.store.config import Distillation, NetworkTraining
from sigmadepth.store.manifest import DistilledRecord, Manifest
from sigmadepth.store.members import NetworkRecord
from sigmadepth.store.networks import create_student_meta, load_meta, load_network, save_network
from sigmadepth.store.tensors import compute_digest
from sigmadepth.train.caches.predictions import PredictionDataset, fuse_cached_batch, predict_cached_batch
from sigmadepth.train.engine.loop import validate_batch_size
from sigmadepth.train.engine.losses import compute_log_gnll
from sigmadepth.train.engine.task import TaskLoss
from sigmadepth.train.job import Job
from sigmadepth.train.preflight import Preflight, prefix_errors
from sigmadepth.train.stages.members import DepthTask, NetworkStage, create_training_dataset, train_network
from sigmadepth.train.stages.points import fit_point_constants
from sigmadepth.train.stages.sampling import sample_held_out_pixels
from sigmadepth.train.stages.shifts import ShiftCalibrator
from sigmadepth.train.stages.stage import Stage


class DistillationTask(DepthTask):
    """Minimises the Kullback-Leibler divergence from the teacher's Gaussian in log depth, and siRMSE against it."""

    teacher: Any
    calibration: Any

    def compute_loss(self, estimate: DepthEstimate, batch: Sample) -> TaskLoss:
        with torch.no_grad():
            teacher_output = self.calibration.apply(fuse_cached_batch(self.teacher, batch))
        # The loop weights each batch by its valid pixel count, so the loss must use the same pixels.
        valid = batch["target"] > 0
        nll, sirmse = compute_log_gnll(estimate, teacher_output.depth * valid, self.settings)
        # The divergence is the NLL of the teacher's mean, plus this term for the teacher's variance.
        variance = resize_bilinear(estimate.variance / estimate.depth.square(), valid.shape[-2:])
        variance_term = (
            (teacher_output.sigma / teacher_output.depth).square()
            / (2 * variance)
            * variance.detach() ** self.settings.nll_beta
        )
        return TaskLoss(nll + (variance_term * valid).sum() / valid.sum().clamp(min=1), sirmse)


@dataclass
class DistillationStage(Stage):
    """Trains a student network on the ensemble's predictions. Its file index follows the last member's."""

    weight_stems = "(en|de)coder{id}"
    log_names = "distilled"
    record_field = "distilled"

    settings: Distillation
    meta: Stage
    networks: dict[str, NetworkStage]

    def compute_key(self) -> str:
        return compute_digest(self.meta.compute_key(), self.settings)

    def get_id(self, manifest: Manifest) -> str:
        return str(len(manifest.members))

    def validate_inputs(self, preflight: Preflight) -> None:
        """Validate `settings.source` or, if it is unset, every trained member that could initialise the student."""
        validate_batch_size(self.title, self.settings, preflight.run.config.runtime)
        training = NetworkTraining(**self.settings.model_dump(exclude={"source"}))
        trained_stages = [
            stage for stage in self.networks.values() if stage.member.training or stage.member.init_from
        ]
        with prefix_errors(self.title):
            preflight.file_bytes += max(
                preflight.check_training(stage.load_for_validation(preflight), training, stage.input_size)
                for stage in (
                    [self.networks[self.settings.source]] if self.settings.source else trained_stages
                )
            )

    def run_stage(self, job: Job) -> None:
        run = job.run
        manifest = job.run.manifest
        device = get_accelerator().device
        metric_names = [
            member.name
            for member in manifest.members
            if isinstance(member, NetworkRecord) and not member.relative
        ]
        source = self.settings.source or min(metric_names, key=run.meta.members.__getitem__)
        overrides = {"name": "distilled", "mirror": False, "group": None}
        record = manifest.get_network_record(source).model_copy(update=overrides)
        network = load_network(run, record).to(device)
        training = NetworkTraining(**self.settings.model_dump(exclude={"source"}))
        predictions = PredictionDataset(job, job.held_out, job.train_indices)
        if (lens_model := run.meta.calibration.lens) is not None:
            predictions.log_factors = lens_model.compute_log_factors(
                job.lenses, [member.name for member in manifest.members]
            )
        inputs = create_training_dataset(job, predictions, training)
        task = DistillationTask(job, network, record.transform, training, inputs, job.held_out)
        task.teacher = load_meta(run).to(device)
        task.calibration = run.meta.calibration
        task.freeze(task.teacher)
        train_network(job, task, record, "distilled", job.train_indices, self.compute_key())
        record.digest = compute_digest(network, record.transform)
        run_on_main_process(lambda: save_network(run, network, record, record.decoder))
        calibration = _calibrate_student(job, network, record)
        manifest.distilled = DistilledRecord(
            member=record, calibration=calibration, sirmse=task.validate()["sirmse"]
        )


def _calibrate_student(job: Job, network: DepthNet, record: NetworkRecord) -> Calibration:
    config = job.config
    student = NetworkMember(record.name, network, record.encoder, record.transform)
    members = Members([student], config.size, keep_aspect=config.keep_aspect).eval()
    assert job.lens_model is not None
    shifts = ShiftCalibrator(job, members, [record], job.lens_model)
    predictions = shifts.predictions
    model = create_student_meta(job.run).to(get_accelerator().device)
    predict = partial(predict_cached_batch, model)
    target, maps = sample_held_out_pixels(job, lambda batch: torch.stack(predict(batch)[:2], 1), predictions)
    calibration = fit_calibration(Fused.from_single_member(*maps.unbind(1)), target, job.held_out_scene_ids)
    return shifts.extend_calibration(fit_point_constants(job, calibration, predict, predictions), model)
