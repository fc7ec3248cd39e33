"""The stage that builds one member: the base, a room expert or any other."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sigmadepth import fusion
from sigmadepth.common.errors import InputError
from sigmadepth.common.precision import autocast
from sigmadepth.common.processes import get_accelerator, map_images, run_on_main_process
from sigmadepth.common.resize import resize_bilinear
from sigmadepth.data.samples import Sample
from sigmadepth.models.depth_net import DepthEstimate, DepthNet
from sigmadepth.models.spec import NetworkSpec
from sigmadepth.models.transforms import InputTransform
from sigmadepth.store.config import BASE, Config, MemberConfig, NetworkTraining
from sigmadepth.store.manifest import DataRecord, Manifest
from sigmadepth.store.members import NetworkRecord
from sigmadepth.store.networks import create_network, load_network, save_network
from sigmadepth.store.run import Run
from sigmadepth.store.tensors import compute_digest, count_weight_bytes
from sigmadepth.train.caches.embeddings import subsample_indices
from sigmadepth.train.caches.features import encode_batch, prepare_frozen_encoder
from sigmadepth.train.caches.predictions import BYTES_PER_PIXEL
from sigmadepth.train.engine.inputs import AugmentedDataset, FitSpec
from sigmadepth.train.engine.loop import compute_stage_seed, fit_task, validate_batch_size
from sigmadepth.train.engine.losses import compute_supervised_loss
from sigmadepth.train.engine.task import Task, TaskLoss
from sigmadepth.train.job import Job
from sigmadepth.train.preflight import Preflight, prefix_errors
from sigmadepth.train.stages.room_groups import load_assigned_groups, require_groups
from sigmadepth.train.stages.shifts import count_views
from sigmadepth.train.stages.stage import Stage
from sigmadepth.train.zoom import DepthFactorDataset, create_zoomed_dataset

# The number of images from which an untrained network's output scale is initialised.
SCALE_IMAGE_COUNT = 8


class DepthTask(Task):
    """Fits a depth network to targets, and validates it by siRMSE and by its loss."""

    def __init__(
        self,
        job: Job,
        network: DepthNet,
        transform: InputTransform,
        settings: NetworkTraining,
        inputs: AugmentedDataset,
        validation: Sequence[int],
    ) -> None:
        super().__init__()
        self.network = network
        self.transform = transform
        self.settings = settings
        self.runtime = job.config.runtime
        self.inputs = inputs
        self.validation = validation
        if not settings.encoder_learning_rate:
            self.freeze(network.encoder)
        elif self.runtime.gradient_checkpointing:
            network.enable_gradient_checkpointing()

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        return [
            {"params": self.network.encoder.parameters(), "lr": self.settings.encoder_learning_rate},
            {"params": self.network.decoder.parameters()},
        ]

    def compute_estimates(self, batch: Sample) -> list[DepthEstimate]:
        """Return the network's estimates at their native resolutions, the finest first."""
        half = getattr(self.network.decoder, "takes_float16", False)
        estimates = self.network.decode(encode_batch(batch, self.network.encoder, self.transform, half=half))
        if (factor := batch.get("depth_factor")) is None:
            return estimates
        return [DepthEstimate(depth * factor, variance * factor.square()) for depth, variance in estimates]

    def compute_loss(self, estimate: DepthEstimate, batch: Sample) -> TaskLoss:
        return compute_supervised_loss(estimate, batch["target"], self.settings)

    def forward(self, batch: Sample) -> TaskLoss:
        return self._compute_mean_loss(self.compute_estimates(batch), batch)

    def _compute_mean_loss(self, estimates: list[DepthEstimate], batch: Sample) -> TaskLoss:
        losses = [self.compute_loss(estimate, batch) for estimate in estimates]
        return TaskLoss(*(sum(terms) / len(losses) for terms in zip(*losses, strict=True)))

    def validate(self) -> dict[str, float]:
        def score_batch(_indices: list[int], batch: Sample) -> list[list[float]]:
            estimates = self.compute_estimates(batch)
            errors = compute_image_sirmse(
                resize_bilinear(estimates[0].depth, batch["target"].shape[-2:]), batch["target"]
            )
            # Each image with valid depth is assigned its batch's loss, and the others NaN.
            losses = 0 * errors + sum(self._compute_mean_loss(estimates, batch))
            return torch.stack([errors, losses], 1).tolist()

        scores = map_images(score_batch, self.inputs, self.validation, self.runtime, "Validating")
        if not np.isfinite(scores).any():
            return {}
        return dict(zip(("sirmse", "validation_loss"), np.nanmean(scores, 0).tolist(), strict=True))


def compute_image_sirmse(depth: Tensor, target: Tensor) -> Tensor:
    """Return each image's siRMSE, or NaN where it has no valid pixel."""
    return fusion.depth_metrics(depth, target)[:, fusion.METRIC_NAMES.index("sirmse")]


@dataclass
class MemberStage(Stage):
    """A stage that appends one member to the manifest."""

    log_names = "member{id}"

    name: str
    member: MemberConfig
    config: Config
    data: DataRecord
    # The stages of its source member and of its room group.
    source: "NetworkStage | None" = None
    rooms: Stage | None = None

    def compute_key(self) -> str:
        """Return the key without `image_size`, which changes a network's input too little to justify retraining."""
        settings = (
            self.name,
            self.member,
            self.config.size,
            self.config.keep_aspect,
            *self.list_camera_settings(),
        )
        if self.name == BASE:
            return compute_digest(*settings)
        source_key = self.source and self.source.compute_key()
        return compute_digest(
            *settings, source_key, self.member.group and self.rooms and self.rooms.compute_key()
        )

    def list_camera_settings(self) -> list[object]:
        """Return the key's parts that concern cameras. There are none by default, as in the keys of stored runs."""
        training = self.member.training
        cameras = [self.data.cameras] if training and self.data.has_several_zooms else []
        return [*cameras, *([training.max_zoom] if training and training.max_zoom > 1 else [])]

    def get_id(self, manifest: Manifest) -> str:
        return str(manifest.get_member_index(self.name))

    def is_finished(self, manifest: Manifest) -> bool:
        return any(member.name == self.name for member in manifest.members)

    def restore_record(self, old: Run, new: Run) -> None:
        members = old.manifest.members
        record = members[old.manifest.get_member_index(self.name)].model_copy()
        new.manifest.members.append(record)
        if isinstance(record, NetworkRecord):
            record.encoder = new.manifest.get_member_index(members[record.encoder].name)
            record.decoder = new.manifest.get_member_index(members[record.decoder].name)

    def rename_file(self, name: Path, old: Manifest, new: Manifest) -> Path:
        return Path(str(name).replace(self.get_id(old), self.get_id(new), 1))

    def reserve_cache(self, preflight: Preflight) -> None:
        """Reserve space for the member's cached predictions."""
        uses_every_image = self.config.meta.training.data == "fitted" or self.config.distillation
        image_count = len(preflight.job.pairs if uses_every_image else preflight.job.held_out)
        image_count += count_views(len(preflight.job.held_out))
        # A checkpoint's raw predictions are also cached, in float32.
        pixel_bytes = BYTES_PER_PIXEL + 4 * bool(self.member.checkpoint)
        preflight.cache_bytes += image_count * math.prod(self.config.size) * pixel_bytes


class NetworkStage(MemberStage):
    """Builds a depth network, and trains it if `member.training` is set."""

    weight_stems = "(en|de)coder{id}"

    @property
    def input_size(self) -> tuple[int, int]:
        inherited = self.source.input_size if self.source else self.network_spec.size
        return self.member.size or inherited

    @property
    def network_spec(self) -> NetworkSpec:
        spec = self.source.network_spec if self.source else self.member.network
        assert spec is not None
        return spec

    def validate_inputs(self, preflight: Preflight) -> None:
        member = self.member
        if preflight.run.manifest.rooms:
            require_groups(self.config, preflight.run.manifest.rooms)
        if member.training:
            validate_batch_size(self.name, member.training, self.config.runtime)
        self.reserve_cache(preflight)
        reject_self_initialisation(member.init_from, preflight.run)
        with prefix_errors(self.name):
            is_randomly_initialised = (
                member.network and member.network.is_randomly_initialised and not member.init_from
            )
            if is_randomly_initialised and member.training and not member.training.encoder_learning_rate:
                raise InputError(
                    "its encoder starts from random weights and would stay frozen. "
                    "Set training.encoder_learning_rate above 0."
                )
            network = self.load_for_validation(preflight)
            if member.new_decoder and self.source:
                # The decoder is built from the backbone, which may have been moved.
                create_network(self.network_spec)
            preflight.check_input_size(network, self.input_size)
            trained_bytes = member.training and preflight.check_training(
                network, member.training, self.input_size
            )
            preflight.file_bytes += count_weight_bytes(network) if member.network else trained_bytes or 0

    def load_for_validation(self, preflight: Preflight) -> DepthNet:
        """Return the network that this member starts from, which is built only once."""
        if self.source:
            return self.source.load_for_validation(preflight)
        if self.title not in preflight.networks:
            if earlier_run := preflight.reused_stages.get(self.title):
                network = load_network(earlier_run, earlier_run.manifest.get_network_record(self.name))
            else:
                network = create_network(self.network_spec)
                if self.member.init_from:
                    copy_base_weights(self.member.init_from, network)
            preflight.networks[self.title] = network
        return preflight.networks[self.title]

    def run_stage(self, job: Job) -> None:
        name = self.name
        config = self.member
        run = job.run
        member_index = len(job.run.manifest.members)
        torch.manual_seed(compute_stage_seed(run, name))
        network, record = _initialise_member(job, name, config, member_index)
        if config.training is not None:
            groups = load_assigned_groups(job) if config.group else []
            train_indices, validation_indices = (
                [index for index in indices if config.group is None or groups[index] == config.group]
                for indices in (job.train_indices, job.held_out)
            )
            task = DepthTask(
                job,
                network,
                record.transform._replace(mirror=False),
                config.training,
                create_training_dataset(job, job.samples, config.training),
                validation_indices,
            )
            train_network(job, task, record, f"member{member_index}", train_indices, self.compute_key())
        encoder_digest = job.caches.get_encoder_digest(record.encoder, network.encoder)
        record.digest = run_on_main_process(
            lambda: compute_digest(encoder_digest, network.decoder, record.transform, record.relative)
        )
        run_on_main_process(lambda: save_network(run, network, record, member_index))
        run.manifest.members.append(record)


def reject_self_initialisation(init_from: Path | None, run: Run) -> None:
    if init_from and init_from.resolve() == run.root.resolve():
        raise InputError("base.init_from: a run cannot start from itself. Train into a new directory.")


def create_training_dataset(job: Job, samples: Any, settings: NetworkTraining) -> AugmentedDataset:
    zoomed = create_zoomed_dataset(job, settings.max_zoom) if settings.max_zoom > 1 else None
    # A frozen encoder's features can be cached only without colour augmentation.
    return AugmentedDataset(
        DepthFactorDataset(job, samples) if zoomed or job.run.manifest.data.has_several_zooms else samples,
        mirror=settings.augment,
        colour_jitter=settings.augment and settings.encoder_learning_rate > 0,
        zoomed=zoomed,
    )


def train_network(
    job: Job, task: DepthTask, record: NetworkRecord, name: str, indices: Sequence[int], key: str
) -> None:
    """Train `task.network`, and assign the trained parts to the next member index.

    Args:
        job: The run and its data.
        task: The network with its loss and validation images.
        record: The network's record, which is updated. Its name labels messages, and determines the seed.
        name: The stem of the checkpoint and log files.
        indices: The training images.
        key: A digest of the settings. A checkpoint with a different key is not resumed.
    """
    stage = FitSpec(
        name, record.name, task.inputs, indices, job.describe_sample, task.settings, key, task.validation
    )
    frozen = prepare_frozen_encoder(job, stage, record.encoder, task.network.encoder, task.transform)
    with nullcontext() if task.settings.encoder_learning_rate else frozen:
        fit_task(job.run, stage, task)
    record.relative = False
    record.decoder = len(job.run.manifest.members)
    if task.settings.encoder_learning_rate:
        record.encoder = record.decoder


def _initialise_member(
    job: Job, name: str, config: MemberConfig, member_index: int
) -> tuple[DepthNet, NetworkRecord]:
    overrides = {"name": name, "filter": config.filter, "mirror": config.mirror, "group": config.group}
    if config.network is None:
        record = job.run.manifest.get_network_record(config.source).model_copy(update=overrides)
        network = load_network(job.run, record)
        if config.new_decoder:
            network.decoder = create_network(record.network).decoder
    else:
        network = create_network(config.network)
        relative = True
        if config.init_from is not None:
            relative = copy_base_weights(config.init_from, network)
        record = NetworkRecord(
            network=config.network,
            architecture=network.architecture(),
            encoder=member_index,
            decoder=member_index,
            digest="",
            size=config.network.size,
            relative=relative,
            **overrides,  # type: ignore[arg-type]
        )
    record.size = config.size or record.size
    network.to(get_accelerator().device).eval()
    with autocast(get_accelerator().device, job.config.runtime.precision):
        record.keep_aspect = job.config.keep_aspect and network.supports_any_aspect_ratio(record.size)
        if config.new_decoder or (config.network is not None and record.relative):
            _initialise_output_scale(job, network, record.transform._replace(mirror=False))
    return network, record


def open_trained_base(directory: Path) -> tuple[Run, NetworkRecord]:
    """Return the run that `base.init_from` names, and the record of its base."""
    run = Run.open(directory)
    base = next(iter(run.manifest.members), None)
    if not isinstance(base, NetworkRecord):
        raise InputError(f"init_from: {run.directory} has no trained base")
    return run, base


def copy_base_weights(directory: Path, network: DepthNet) -> bool:
    """Load the base weights of the run in `directory` into `network`, and return whether they are relative."""
    source, base = open_trained_base(directory)
    try:
        network.load_state_dict(load_network(source, base).state_dict())
    except RuntimeError as error:
        raise InputError(
            f"init_from: the base of {source.directory} has a different architecture: {base.network}"
        ) from error
    return base.relative


@torch.no_grad()
def _initialise_output_scale(job: Job, network: DepthNet, transform: InputTransform) -> None:
    samples = [job.samples[index] for index in subsample_indices(job.train_indices, SCALE_IMAGE_COUNT)]
    shape = mode(sample["image"].shape for sample in samples)
    batch = torch.utils.data.default_collate([sample for sample in samples if sample["image"].shape == shape])
    device = get_accelerator().device
    network.fit_output_scale(transform(batch["image"].to(device) / 255), batch["target"].to(device))
