"""Input validation that the stages share, before the first training step."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from sigmadepth.common.errors import InputError
from sigmadepth.common.precision import autocast
from sigmadepth.common.processes import get_accelerator
from sigmadepth.common.resources import format_bytes
from sigmadepth.ensemble.calibration import get_min_scene_count
from sigmadepth.models.depth_net import DepthNet
from sigmadepth.store.config import NetworkTraining
from sigmadepth.store.run import Run
from sigmadepth.store.tensors import count_weight_bytes
from sigmadepth.train.engine.loop import uses_sync_batch_norm
from sigmadepth.train.job import Job

log = logging.getLogger(__name__)

# A checkpoint holds the weights and Adam's two moments, and two exist while the next one is written.
_CHECKPOINT_COPIES = 6


@dataclass
class Preflight:
    """Validates networks, and sums the bytes that the stages will write. Changes to `run` are not saved."""

    job: Any
    run: Run
    # By stage title: the earlier version that has its result, and the network that it has built.
    reused_stages: dict[str, Run] = field(default_factory=dict)
    networks: dict[str, DepthNet] = field(default_factory=dict)
    file_bytes: int = 0
    checkpoint_bytes: int = 0
    cache_bytes: int = 0
    _checked_sizes: set[tuple[int, tuple[int, int]]] = field(default_factory=set)

    def check_input_size(self, network: DepthNet, size: tuple[int, int]) -> None:
        if (id(network), size) not in self._checked_sizes:
            # Validation runs on the CPU, which must emulate bfloat16 unless "auto" selects it.
            is_float32 = self.run.config.runtime.precision in ("float32", "int8")
            with autocast(torch.device("cpu"), "float32" if is_float32 else "auto"):
                network.check_size(size)
            self._checked_sizes.add((id(network), size))

    def check_training(self, network: DepthNet, training: NetworkTraining, size: tuple[int, int]) -> int:
        """Validate that `network` supports `training` at `size`, and return the bytes of its trainable weights."""
        runtime = self.run.config.runtime
        trainable = network.eval() if training.encoder_learning_rate else network.eval().decoder
        process_count = 1 if uses_sync_batch_norm(self.run.config) else get_accelerator().num_processes
        if training.batch_size == runtime.accumulate * process_count:
            _validate_batch_norm(network, trainable, size)
        if training.encoder_learning_rate and runtime.gradient_checkpointing:
            network.enable_gradient_checkpointing()
        self.checkpoint_bytes = max(self.checkpoint_bytes, _CHECKPOINT_COPIES * count_weight_bytes(trainable))
        return count_weight_bytes(trainable)

    def require_space(self) -> int:
        """Return the disk space that will remain, or raise `InputError` if too little is free. Caches count as free."""
        required_bytes = self.file_bytes + self.checkpoint_bytes + self.cache_bytes
        cached_files = (
            file
            for name in ("checkpoints", "predictions")
            for file in self.run.scratch.glob(f"{name}/**/*.*")
        )
        remaining_bytes = shutil.disk_usage(self.run.root).free - max(
            0, required_bytes - sum(file.stat().st_size for file in cached_files)
        )
        if remaining_bytes < 0:
            raise InputError(
                f"{self.run.root}: this run needs up to {format_bytes(required_bytes)}, and its disk is "
                f"{format_bytes(-remaining_bytes)} short. Free some space or choose another directory."
            )
        return remaining_bytes


@contextmanager
def prefix_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from error


def log_cameras(job: Job) -> None:
    """Report the frames whose camera is unknown."""
    unknown_count = sum(entry.focal is None for entry in job.split.entries)
    if unknown_count == len(job.split.entries):
        log.info(
            "The frames' camera is unknown, so the run cannot correct its depth for another lens. "
            "Pass fov (--fov) or intrinsics (--intrinsics) to enable that."
        )
    elif unknown_count:
        log.warning(
            "%d frame(s) have no known camera, and are assumed to have that of the others.", unknown_count
        )


def warn_if_too_few_scenes(job: Job, *, has_interval: bool = False, has_detector: bool = False) -> None:
    """Warn of each guarantee that the held-out scenes cannot give, unless a member provides it."""
    scene_count = job.split.held_out_scene_count
    ood = job.config.ood
    guarantees = {} if has_interval else {"a 90% interval": 0.9}
    if ood.default and not has_detector:
        guarantees[f"a detector that accepts {100 * ood.accept:g}% of familiar images"] = ood.accept
    for guarantee, probability in guarantees.items():
        if scene_count < (required_count := get_min_scene_count(probability)):
            log.warning(
                "This run cannot have %s: that needs %d held-out scenes, and it has %d. "
                "Each scene is a distinct location.",
                guarantee,
                required_count,
                scene_count,
            )


def _validate_batch_norm(network: DepthNet, trainable: nn.Module, size: tuple[int, int]) -> None:
    """Raise `InputError` if batch norm would get a single value per channel at batch size 1."""
    if not any(isinstance(layer, nn.BatchNorm2d) for layer in trainable.modules()):
        return
    trainable.train()
    try:
        with torch.no_grad():
            network(torch.zeros(1, 3, *size))
    except ValueError as error:
        raise InputError(
            "batch norm cannot train on one image of this size at a time. Raise batch_size or the size, or "
            "lower runtime.accumulate."
        ) from error
