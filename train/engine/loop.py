"""The training loop, which every stage uses."""

import json
import logging
import math
import time
import zlib
from collections.abc import Generator
from contextlib import closing, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from torch.utils.data import default_collate
from torch.utils.tensorboard import SummaryWriter

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import write_text
from sigmadepth.common.precision import autocast
from sigmadepth.common.processes import get_accelerator, load_batches, run_on_main_process
from sigmadepth.common.progress import track_progress
from sigmadepth.common.settings import Runtime
from sigmadepth.data.samples import Sample
from sigmadepth.store.config import Config, Optimisation
from sigmadepth.store.run import Run
from sigmadepth.train.engine.checkpoint import load_checkpoint, save_checkpoint
from sigmadepth.train.engine.inputs import FitSpec, preload_to_device
from sigmadepth.train.engine.optimiser import create_optimiser
from sigmadepth.train.engine.sampler import StepSampler
from sigmadepth.train.engine.schedule import compute_learning_rate_factor, has_converged, is_best_epoch
from sigmadepth.train.engine.step import StepExecutor, select_execution_mode
from sigmadepth.train.engine.stopping import TrainingInterrupted, defer_signals
from sigmadepth.train.engine.task import Task

log = logging.getLogger(__name__)

# Losses accumulate on the device for this many steps, so that the host does not synchronise on every step.
LOSS_SYNC_INTERVAL = 10


def compute_stage_seed(run: Run, title: str) -> int:
    """Return the seed of the stage `title`. It does not depend on earlier stages."""
    return zlib.crc32(f"{run.config.seed}:{title}".encode())


def fit_task(run: Run, stage: FitSpec, task: Task) -> None:
    """Train `task` in place, from the stage's checkpoint if it has one, and leave it in eval mode."""
    _Trainer(run, stage, task).train_task()


def validate_batch_size(title: str, settings: Optimisation, runtime: Runtime) -> None:
    micro_batch_count = get_accelerator().num_processes * runtime.accumulate
    if settings.batch_size % micro_batch_count:
        raise InputError(
            f"{title}: batch_size {settings.batch_size} must be a multiple of {micro_batch_count}, "
            "the number of processes times runtime.accumulate"
        )


def uses_sync_batch_norm(config: Config) -> bool:
    """Return whether GPUs synchronise batch norm. With `keep_aspect`, their pass counts may differ, so they cannot."""
    processes = get_accelerator()
    return processes.device.type == "cuda" and processes.num_processes > 1 and not config.keep_aspect


class _Trainer:
    def __init__(self, run: Run, stage: FitSpec, task: Task) -> None:
        self.run = run
        self.stage = stage
        self.runtime = run.config.runtime
        self.processes = get_accelerator()
        settings = stage.settings
        device = self.processes.device
        validate_batch_size(stage.title, settings, self.runtime)
        if uses_sync_batch_norm(run.config):
            torch.nn.SyncBatchNorm.convert_sync_batchnorm(task)
        self.task = task.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.sampler = StepSampler(stage.indices, settings, compute_stage_seed(run, stage.title))
        example = send_to_device(default_collate([stage.inputs[self.sampler.draw_keys(0)[0]]]), device)
        with autocast(device, self.runtime.precision):
            task.freeze_unused_parameters(example)
        groups = [
            group | {"params": trainable}
            for group in task.get_parameter_groups()
            if (trainable := [parameter for parameter in group["params"] if parameter.requires_grad])
        ]
        optimiser = create_optimiser(groups, settings, self.runtime.precision)
        peak_learning_rates = [group["lr"] for group in optimiser.param_groups]
        self.checkpoint = run.scratch / "checkpoints" / f"{stage.name}.pt"
        self.best_checkpoint = self.checkpoint.with_stem(f"{stage.name}_best")
        self.progress = load_checkpoint(self.checkpoint, stage.key, task, optimiser)
        mode = select_execution_mode(task, example, self.sampler, self.runtime)
        log.debug("%s: the execution mode is %s.", stage.title, mode)
        self.executor = StepExecutor(task, optimiser, peak_learning_rates, settings, self.runtime, mode)
        self.pending_losses: list[Tensor] = []
        self.saved_at = time.monotonic()
        self.writer: SummaryWriter | None = None

    def train_task(self) -> None:
        start = self.progress.step
        steps = self.sampler.steps
        if self.processes.is_main_process:
            directory = self.run.directory / "logs" / "tensorboard" / self.stage.name
            self.writer = SummaryWriter(str(directory), purge_step=start + 1 if start else 0)
        batches = self._load_micro_batches(start)
        with (
            self.writer or nullcontext(),
            closing(batches),
            closing(self.executor),
            defer_signals() as signals,
        ):
            if not self.progress.history:
                self._end_epoch()
            self.task.train()
            for step in track_progress(range(start, steps), self.stage.title, steps, start):
                if has_converged(self.stage.settings, self.progress.history):
                    log.info("%s: the validation loss has converged.", self.stage.title)
                    break
                self._step(
                    step, [part for parts in islice(batches, self.runtime.accumulate) for _, part in parts]
                )
                self.progress.step = completed_steps = step + 1
                is_epoch_end = completed_steps % self.sampler.steps_per_epoch == 0 or completed_steps == steps
                # In distributed training, all processes must stop at the same step.
                should_stop = signals and self.processes.num_processes == 1
                if is_epoch_end or should_stop or completed_steps % LOSS_SYNC_INTERVAL == 0:
                    self._flush_losses()
                    if is_epoch_end:
                        self._end_epoch()
                    self._save_if_due(signals)
            load_checkpoint(self.best_checkpoint, self.stage.key, self.task, None)
            # The stage's remaining work may be interrupted, and training must not be repeated then.
            self._save_checkpoint(self.checkpoint)
        self.task.eval().zero_grad()
        history = json.dumps({"title": self.stage.title, "epochs": self.progress.history}, indent=1)
        run_on_main_process(lambda: write_text(self.run.get_history_path(self.stage.name), history))
        if self.processes.device.type == "cuda":
            self.processes.free_memory()

    def _load_micro_batches(self, start: int) -> Generator[list[tuple[int, Any]], None, None]:
        """Yield this process's `runtime.accumulate` micro-batches for every step from `start`."""
        stage = self.stage
        runtime = self.runtime
        process_count = self.processes.num_processes
        global_batches = self.sampler.iterate_micro_batches(start, process_count * runtime.accumulate)
        local_batches = islice(global_batches, self.processes.process_index, None, process_count)
        # The memory available for data is known only after the first step.
        synchronous_runtime = runtime.model_copy(update={"workers": 0})
        yield from load_batches(
            stage.inputs, islice(local_batches, runtime.accumulate), synchronous_runtime, training=True
        )
        remaining_samples = (self.sampler.steps - start) * self.sampler.images_per_step // process_count
        if remaining_samples >= 2 * len(stage.indices):
            preload_to_device(stage, runtime)
        yield from load_batches(stage.inputs, local_batches, runtime, training=True)

    def _step(self, step: int, micro_batches: list[Sample]) -> None:
        processes = self.processes
        seed = (self.sampler.seed + step) * processes.num_processes + processes.process_index
        # `torch.manual_seed` would also record a stack trace for each kind of device that is not in use.
        torch.default_generator.manual_seed(seed)
        if processes.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        factor = compute_learning_rate_factor(
            self.stage.settings, step, self.sampler.steps, self.progress.history
        )
        self.pending_losses.append(self.executor.step(micro_batches, factor))

    def _flush_losses(self) -> None:
        losses = self.processes.reduce(torch.stack(self.pending_losses)).tolist()
        self.pending_losses.clear()
        for step, loss in enumerate(losses, self.progress.step - len(losses)):
            if not math.isfinite(loss):
                files = ", ".join(
                    self.stage.describe_sample(key.index) for key in self.sampler.draw_keys(step)
                )
                raise InputError(
                    f"{self.stage.title}: the loss or its gradient is not finite at step {step + 1}, on {files}. "
                    "The last checkpoint precedes that step. Check these files, or lower the learning rate."
                )
            self.progress.loss_sum += loss
            self.progress.loss_count += 1
            if self.writer:
                self.writer.add_scalar("loss", loss, step + 1)

    def _end_epoch(self) -> None:
        state = self.progress
        self.task.epoch.fill_(state.step // self.sampler.steps_per_epoch)
        self.task.eval()
        metrics = self.task.validate()
        self.task.train()
        if self.writer:
            for name, value in metrics.items():
                self.writer.add_scalar(f"validation/{name}", value, state.step)
        losses = {"loss": state.loss_sum / state.loss_count} if state.loss_count else {}
        row = {"epoch": state.step / self.sampler.steps_per_epoch, **losses, **metrics}
        state.history.append(row)
        state.loss_sum = 0.0
        state.loss_count = 0
        if is_best_epoch(self.stage.settings, state.history):
            self._save_checkpoint(self.best_checkpoint)
        if losses:
            log.info(
                "%s: %s", self.stage.title, ", ".join(f"{name} {row[name]:.4g}" for name in islice(row, 3))
            )

    def _save_checkpoint(self, path: Path, optimiser: Any = None) -> None:
        run_on_main_process(
            lambda: save_checkpoint(path, self.stage.key, self.task, optimiser, self.progress)
        )

    def _save_if_due(self, signals: list[int]) -> None:
        should_save = time.monotonic() - self.saved_at >= self.runtime.checkpoint_seconds
        signal_number = signals[0] if signals else 0
        if self.processes.num_processes > 1:
            requests = torch.tensor([[should_save, signal_number]], device=self.processes.device)
            should_save, signal_number = self.processes.gather(requests).amax(0).tolist()
        if should_save or signal_number:
            self._save_checkpoint(self.checkpoint, self.executor.optimiser)
            self.saved_at = time.monotonic()
        if signal_number:
            raise TrainingInterrupted(signal_number)
