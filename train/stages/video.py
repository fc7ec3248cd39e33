"""The stage that trains one network on monocular video."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from sigmadepth.common.errors import InputError
from sigmadepth.common.processes import run_on_main_process
from sigmadepth.common.threads import map_in_threads
from sigmadepth.data.clips import Triplet
from sigmadepth.data.formats.images import read_image
from sigmadepth.data.splits import DatasetSplit
from sigmadepth.data.validation.duplicates import compute_signature
from sigmadepth.ensemble.meta import MetaModel
from sigmadepth.models.depth_net import DepthNet
from sigmadepth.models.selfsup.photometric import normalise_depth_scale
from sigmadepth.models.selfsup.pose import PoseNet
from sigmadepth.models.spec import NetworkSpec
from sigmadepth.models.transforms import InputTransform
from sigmadepth.store.config import BASE, Config
from sigmadepth.store.manifest import MetaRecord
from sigmadepth.store.members import NetworkRecord
from sigmadepth.store.networks import create_network, load_network, save_network
from sigmadepth.store.run import SPLIT, Run
from sigmadepth.store.tensors import compute_digest, save_tensors
from sigmadepth.train.caches.embeddings import subsample_indices
from sigmadepth.train.engine.inputs import AugmentedDataset, FitSpec
from sigmadepth.train.engine.loop import compute_stage_seed, fit_task, validate_batch_size
from sigmadepth.train.job import BaseJob
from sigmadepth.train.preflight import Preflight
from sigmadepth.train.stages.members import SCALE_IMAGE_COUNT, open_trained_base, reject_self_initialisation
from sigmadepth.train.stages.stage import Stage
from sigmadepth.train.stages.video_task import TripletDataset, VideoTask

log = logging.getLogger(__name__)

VIDEO_STAGE_NAME = "video"
# The minimum relative reduction of the held-out photometric error, compared with a flat depth map.
MIN_RELATIVE_GAIN = 0.1


@dataclass(frozen=True)
class VideoJob(BaseJob):
    train_triplets: list[Triplet]
    held_out: list[Triplet]

    def save_data(self) -> None:
        frames = sorted({frame for triplet in self.train_triplets for frame in triplet.frames})
        signatures = map_in_threads(lambda frame: compute_signature(read_image(frame)), frames)
        self.run.save_split(DatasetSplit(inherited=list(signatures)))


@dataclass
class VideoStage(Stage):
    """Builds the run's only member. Without frames, it stores the config's published checkpoint unchanged."""

    weight_stems = "(en|de)coder0|meta"
    log_names = VIDEO_STAGE_NAME
    record_field = "meta"

    config: Config

    def compute_key(self) -> str:
        return compute_digest(self.config.base, self.config.video, self.config.size)

    def list_files(self, run: Run) -> list[Path]:
        # `ood fit` adds the images of its detectors to the split.
        return [*super().list_files(run), *([Path(SPLIT)] if run.read_split() else [])]

    def restore_record(self, old: Run, new: Run) -> None:
        super().restore_record(old, new)
        new.manifest.members = old.manifest.members

    def validate_inputs(self, preflight: Preflight) -> None:
        config = self.config
        assert config.base and config.base.network
        reject_self_initialisation(config.base.init_from, preflight.run)
        network, _ = _create_networks(config, bool(preflight.job.train_triplets))
        network.check_size(config.base.network.size)
        if preflight.job.train_triplets and config.video:
            validate_batch_size(VIDEO_STAGE_NAME, config.video, config.runtime)
            if config.runtime.gradient_checkpointing and config.video.encoder_learning_rate:
                network.enable_gradient_checkpointing()

    def run_stage(self, job: VideoJob) -> None:
        config = job.run.config
        assert config.base and config.base.network
        spec = config.base.network
        torch.manual_seed(compute_stage_seed(job.run, VIDEO_STAGE_NAME))
        network, pose = _create_networks(config, bool(job.train_triplets))
        if job.train_triplets and config.video:
            log.info("%d frames to fit and %d held out.", len(job.train_triplets), len(job.held_out))
            validation = TripletDataset(job.held_out, spec.size)
            _train_on_triplets(
                job.run,
                VideoTask(network, pose, spec, config.video, config.runtime, validation),
                job.train_triplets,
            )
        _save_member(job.run, network, spec)


def _create_networks(config: Config, is_training: bool) -> tuple[DepthNet, PoseNet | None]:
    assert config.base and config.base.network
    spec = config.base.network
    if config.base.init_from:
        source, base = open_trained_base(config.base.init_from)
        network = load_network(source, base.model_copy(update={"network": spec}))
    else:
        network = create_network(spec)
    try:
        return network, PoseNet(
            spec
        ) if is_training and config.video and config.video.motion == "network" else None
    except ValueError as error:
        raise InputError(f"Cannot build the pose network: {error}") from error


def _train_on_triplets(run: Run, task: VideoTask, train_triplets: list[Triplet]) -> None:
    if task.settings.both_directions:
        train_triplets = train_triplets + [Triplet(clip, frames[::-1]) for clip, frames in train_triplets]
    samples = TripletDataset(train_triplets, task.spec.size)
    inputs = AugmentedDataset(samples, mirror=task.settings.augment, colour_jitter=task.settings.augment)
    key = compute_digest(run.config.base, run.config.video)
    if run.config.base and run.config.base.init_from:
        key = compute_digest(key, task.network)  # that run may have been trained again since
    else:
        _initialise_decoder(task.network, samples)
    fit_task(
        run,
        FitSpec(
            VIDEO_STAGE_NAME,
            VIDEO_STAGE_NAME,
            inputs,
            range(len(train_triplets)),
            samples.describe_sample,
            task.settings,
            key,
        ),
        task,
    )
    _log_photometric_errors(run.read_histories()[VIDEO_STAGE_NAME]["epochs"][-1])


@torch.no_grad()
def _initialise_decoder(network: DepthNet, samples: TripletDataset) -> None:
    """Initialise a new decoder from the encoder's feature statistics, with its predicted depth as the target."""
    indices = subsample_indices(range(len(samples.triplets)), SCALE_IMAGE_COUNT)
    images = torch.stack([samples[index]["image"][1] for index in indices]) / 255
    network.eval().fit_output_scale(images, normalise_depth_scale(network(images).depth))


def _log_photometric_errors(errors: dict[str, float]) -> None:
    log.info(
        "The held-out photometric error is %.4f, against %.4f with a flat depth map and %.4f without warping.",
        *(errors[name] for name in ("photometric", "flat", "unwarped")),
    )
    if errors["photometric"] >= (1 - MIN_RELATIVE_GAIN) * min(errors["flat"], errors["unwarped"]):
        log.warning(
            "The held-out photometric error is barely below a flat depth map's, so the depth is unreliable. "
            "Train for longer, check the intrinsics, or change video.gap."
        )


def _save_member(run: Run, network: DepthNet, spec: NetworkSpec) -> None:
    """Save the network as the only member of an ensemble."""
    record = NetworkRecord(
        name=BASE,
        network=spec,
        architecture=network.architecture(),
        encoder=0,
        decoder=0,
        digest=compute_digest(network, InputTransform(spec.size), True),
        size=spec.size,
        relative=True,
    )
    meta = MetaModel(run.config.meta.network, 1, unets=0, rule="base")
    run_on_main_process(lambda: save_network(run, network, record, 0))
    run_on_main_process(lambda: save_tensors(run.get_weights_path("meta"), meta.state_dict()))
    run.manifest.members = [record]
    run.manifest.meta = MetaRecord(network=meta.spec, unets=0, rule="base")
