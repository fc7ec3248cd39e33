"""One optimiser step, executed eagerly, compiled, or replayed from CUDA graphs."""

import math
from collections import defaultdict
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import Tensor

from sigmadepth.common.graph_replay import CudaGraphReplayer, State
from sigmadepth.common.precision import autocast
from sigmadepth.common.processes import get_accelerator
from sigmadepth.common.settings import Runtime
from sigmadepth.data.samples import Sample
from sigmadepth.store.config import Optimisation
from sigmadepth.train.engine.sampler import StepSampler
from sigmadepth.train.engine.task import Task

type ExecutionMode = Literal["eager", "compiled", "replayed"]

# Compiling a large network takes minutes, which a stage amortises only above this many forward FLOPs. That is about
# 45,000 images for DPT-Large at 384×512.
MIN_COMPILE_FLOPS = 3e16
# Below this many FLOPs per micro-batch, kernel launch overhead dominates, and a CUDA graph removes it.
MAX_REPLAY_FLOPS = 1e12
# Capturing and verifying a graph costs about three steps.
MIN_REPLAY_STEPS = 10
# GPU reductions are non-deterministic, so two runs of a step in bfloat16 differ slightly.
_REPLAY_TOLERANCE = 0.05


def select_execution_mode(
    task: Task, example: Sample, sampler: StepSampler, runtime: Runtime
) -> ExecutionMode:
    """Select the execution mode from the step count and the FLOPs of `example`, a batch of one image.

    Neither depends on timing, so a resumed run selects the same mode.
    """
    if runtime.compile is not None:
        return "compiled" if runtime.compile else "eager"
    if get_accelerator().device.type != "cuda":
        return "eager"
    return select_gpu_execution_mode(
        count_forward_flops(task, example, runtime), sampler, runtime, get_accelerator().num_processes
    )


def select_gpu_execution_mode(
    image_flops: float, sampler: StepSampler, runtime: Runtime, process_count: int
) -> ExecutionMode:
    step_flops = image_flops * sampler.images_per_step / process_count
    # A graph can capture neither the gradient all-reduce nor the RNG state that gradient checkpointing saves.
    can_replay = process_count == 1 and not runtime.gradient_checkpointing
    if can_replay and step_flops / runtime.accumulate <= MAX_REPLAY_FLOPS:
        return "replayed" if sampler.steps >= MIN_REPLAY_STEPS else "eager"
    return "compiled" if step_flops * sampler.steps >= MIN_COMPILE_FLOPS else "eager"


def count_forward_flops(task: Task, batch: Sample, runtime: Runtime) -> int:
    """Count the FLOPs of the matrix products and convolutions in one forward pass, in eval mode."""
    from torch.utils.flop_counter import FlopCounterMode  # it imports Triton

    with FlopCounterMode(display=False) as counter, autocast(get_accelerator().device, runtime.precision):
        task.eval()(batch)
    return counter.get_total_flops()


class StepExecutor:
    """Executes training steps of `task` without host synchronisation. `close` frees its CUDA graphs.

    `peak_learning_rates` has one value per parameter group of `optimiser`.
    """

    def __init__(
        self,
        task: Task,
        optimiser: Any,
        peak_learning_rates: list[float],
        settings: Optimisation,
        runtime: Runtime,
        mode: ExecutionMode,
    ) -> None:
        self.task = task
        self.peak_learning_rates = peak_learning_rates
        self.settings = settings
        self.runtime = runtime
        self.processes = get_accelerator()
        self.model, self.optimiser = self.processes.prepare(task, optimiser)
        self.weights: list[Tensor] = [weight for weight in task.parameters() if weight.requires_grad]
        self.micro_batch_size = settings.batch_size // (self.processes.num_processes * runtime.accumulate)
        self.compiled = None
        self.replayer = None
        if mode == "compiled":
            # Stages run the same functions, and torch counts all their compilations against one recompile limit.
            torch.compiler.reset()
            self.compiled = torch.compile(self.model, dynamic=False)
        elif mode == "replayed":
            self.replayer = CudaGraphReplayer(self.processes.device, self._get_state, _REPLAY_TOLERANCE)
            for weight in self.weights:  # every graph accumulates into these tensors
                weight.grad = torch.zeros_like(weight)

    def step(self, micro_batches: list[Sample], rate_factor: float) -> Tensor:
        """Return this process's part of the loss, or NaN if the gradient is not finite."""
        processes = self.processes
        replayer = self.replayer
        # Each micro-batch is weighted by its fraction of the batch's valid pixels and images.
        counts = torch.stack([self.task.count_loss_elements(micro_batch) for micro_batch in micro_batches])
        normaliser = processes.reduce(counts.sum(0))
        fractions = counts / normaliser.clamp(min=1)
        total = torch.zeros((), device=processes.device)
        for batch, fraction in zip(micro_batches, fractions, strict=True):
            with nullcontext() if batch is micro_batches[-1] else processes.no_sync(self.model):
                total += (
                    replayer(self._accumulate_gradients, fraction=fraction, **batch)
                    if replayer
                    else self._accumulate_gradients(fraction, **batch)
                )
        if replayer:  # a graph would capture a Python scalar as a constant
            norm = replayer(self._update_weights, rate_factor=torch.full_like(total, rate_factor))
        else:
            norm = self._update_weights(rate_factor)
        return torch.where(norm.isfinite(), total, torch.nan)

    def close(self) -> None:
        self.replayer = None

    def _accumulate_gradients(self, fraction: Tensor, **batch: Tensor) -> Tensor:
        # Mixed image shapes produce too many partial batch sizes to compile each.
        is_full_batch = len(next(iter(batch.values()))) == self.micro_batch_size
        forward = self.compiled if self.compiled is not None and is_full_batch else self.model
        with autocast(self.processes.device, self.runtime.precision):
            terms = forward(batch)
        loss = terms.per_pixel * fraction[0] + terms.per_image * fraction[1]
        self.processes.backward(loss * self.processes.num_processes)  # gradients are averaged over processes
        return loss.detach()

    def _update_weights(self, rate_factor: float | Tensor) -> Tensor:
        """Apply and clear the gradients, and return their norm."""
        norm = torch.nn.utils.clip_grad_norm_(self.weights, self.settings.max_gradient_norm or math.inf)
        # `capturable` does not change fused AdamW's result, but torch checks it against the capture state.
        capturing = norm.is_cuda and torch.cuda.is_current_stream_capturing()
        self._update_parameter_groups(rate_factor, capturable=capturing)
        try:
            self.optimiser.step()
        finally:
            self._update_parameter_groups(1.0, capturable=False)  # the values that a checkpoint must store
        self.optimiser.zero_grad(set_to_none=self.replayer is None)
        return norm

    def _update_parameter_groups(self, rate_factor: float | Tensor, *, capturable: bool) -> None:
        for group, peak_learning_rate in zip(
            self.optimiser.param_groups, self.peak_learning_rates, strict=True
        ):
            group["lr"] = peak_learning_rate * rate_factor
            group["capturable"] = capturable

    def _get_state(self) -> State:
        state: State = defaultdict(list, weights=self.weights, buffers=list(self.task.buffers()))
        state["gradients"] = [weight.grad for weight in self.weights if weight.grad is not None]
        for moments in self.optimiser.state.values():
            for name, tensor in moments.items():
                state[name].append(tensor)
        return state
