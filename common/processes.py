"""Distribute work across the processes that Accelerate or torchrun started."""

import os
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from datetime import timedelta
from itertools import groupby, islice
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import broadcast_object_list, gather_object, parse_flag_from_env, send_to_device
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from sigmadepth.common.devices import validate_device
from sigmadepth.common.errors import InputError
from sigmadepth.common.precision import autocast, get_inference_batch_size
from sigmadepth.common.progress import track_progress
from sigmadepth.common.settings import Runtime
from sigmadepth.common.threads import CORE_COUNT, MAX_PENDING_BYTES, map_in_threads


def select_device(name: str) -> None:
    """Train and evaluate on the device `name`: "cpu", "cuda" or "cuda:N". Call this before `get_accelerator`."""
    device = validate_device(name)
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"training and evaluation need the device 'cpu' or 'cuda', but got '{name}'")
    if device.type == "cuda" and device.index is not None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise InputError(
                f"device '{name}' is one GPU, but each process needs its own. "
                "Use the device 'cuda', and select the GPUs with CUDA_VISIBLE_DEVICES."
            )
        torch.cuda.set_device(device)
        os.environ["ACCELERATE_TORCH_DEVICE"] = name
    os.environ["ACCELERATE_USE_CPU"] = str(device.type == "cpu")


def get_accelerator() -> Accelerator:
    """Return an `Accelerator`. All instances share one process group."""
    # `accelerate launch --cpu` sets this variable.
    on_gpu = torch.cuda.is_available() and not parse_flag_from_env("ACCELERATE_USE_CPU")
    process_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1
    if on_gpu and process_count > torch.cuda.device_count():
        raise InputError(
            f"{process_count} processes were started on {torch.cuda.device_count()} GPU(s), "
            "but each needs a separate GPU. "
            'Start fewer processes, or set CUDA_VISIBLE_DEVICES="" to use the CPU.'
        )
    return Accelerator(
        cpu=not on_gpu,
        # Accelerate fixes its precision for the process's lifetime, whereas sigmadepth sets it for each run.
        mixed_precision="no",
        kwargs_handlers=[
            DistributedDataParallelKwargs(gradient_as_bucket_view=True),
            # The other processes wait while the main process scans the data set.
            InitProcessGroupKwargs(timeout=timedelta(hours=6)),
        ],
    )


def run_on_main_process[T](function: Callable[[], T]) -> T:
    """Run `function` only in the main process, and broadcast its result or its `InputError` to all processes."""
    accelerator = get_accelerator()
    accelerator.wait_for_everyone()
    outcome: Any = None
    if accelerator.is_main_process:
        try:
            outcome = function()
        except InputError as error:
            outcome = error
    return _raise_if_error(broadcast_object_list([outcome])[0])


def _raise_if_error[T](outcome: T | InputError) -> T:
    if isinstance(outcome, InputError):
        raise outcome
    return outcome


class _BatchDataset(Dataset[Any]):
    """Wraps a data set of samples as a data set of batches. Tensors are stacked, and other values are listed."""

    def __init__(self, dataset: Any, preserve_order: bool, *, pin_memory: bool = False) -> None:
        self.dataset = dataset
        self.preserve_order = preserve_order
        self.pin_memory = pin_memory
        # The size of the last batch, which limits prefetching. The initial value is conservative.
        self.last_batch_bytes = MAX_PENDING_BYTES // 2

    def __getitem__(self, keys: Sequence[Any]) -> list[tuple[int, dict[str, Any]]] | InputError:
        try:
            samples = [self.dataset[key] for key in keys]
        except InputError as error:
            return error  # if a worker raised it, the loader would put a traceback into its message
        self.last_batch_bytes = _count_bytes([list(sample.values()) for sample in samples])
        groups = groupby(samples if self.preserve_order else sorted(samples, key=_get_shapes), _get_shapes)
        return [
            (len(group_samples), _collate_samples(group_samples, self.pin_memory))
            for group_samples in (list(group) for _, group in groups)
        ]


def _count_bytes(value: Any) -> int:
    return sum(map(_count_bytes, value)) if isinstance(value, list) else getattr(value, "nbytes", 0)


def _get_shapes(sample: dict[str, Any]) -> list[torch.Size]:
    return [value.shape for value in sample.values() if torch.is_tensor(value)]


def _collate_samples(samples: list[dict[str, Any]], pin_memory: bool) -> dict[str, Any]:
    def stack_tensors(tensors: list[Tensor]) -> Tensor:
        if not pin_memory:
            return default_collate(tensors)
        shape = (len(tensors), *tensors[0].shape)
        return torch.stack(tensors, out=torch.empty(shape, dtype=tensors[0].dtype, pin_memory=True))

    columns = {name: [sample[name] for sample in samples] for name in samples[0]}
    # The caller may be under autocast, which cannot stack float16 tensors on a CPU.
    with torch.autocast("cpu", enabled=False):
        return {
            name: stack_tensors(values) if torch.is_tensor(values[0]) else values
            for name, values in columns.items()
        }


def get_loader_worker_count(runtime: Runtime) -> int:
    if runtime.workers is not None:
        return runtime.workers
    if get_accelerator().device.type != "cuda":
        return 1
    return max(1, min(8, CORE_COUNT // torch.cuda.device_count()))


def load_batches(
    dataset: Any, batches: Iterable[Sequence[Any]], runtime: Runtime, *, training: bool = False
) -> Generator[list[tuple[int, Any]], None, None]:
    """Yield a list of `(sample_count, batch)` on this process's device for each list of keys in `batches`.

    Samples of different shapes cannot be stacked, so a list of keys gives one batch for each group of equal
    shapes.

    Batches are prefetched in threads, which start immediately and share the data set's sample cache. Only
    training on a GPU, or with an explicit `runtime.workers`, forks worker processes, since it runs long enough to
    amortise their start-up. A data set whose `on_device` is true needs neither.

    Args:
        dataset: Maps a key to a sample, which is a dictionary.
        batches: The keys of each batch.
        runtime: Sets the number of workers.
        training: Whether the samples of a list may be sorted by shape, which gives fewer batches.
    """
    device = get_accelerator().device
    workers = 0 if getattr(dataset, "on_device", False) else get_loader_worker_count(runtime)
    preserve_order = not training
    on_gpu = device.type == "cuda"
    loaded: Iterable[Any]
    with ExitStack() as stack:
        if workers and training and (on_gpu or runtime.workers):
            loaded = DataLoader(
                _BatchDataset(dataset, preserve_order),
                batch_size=None,
                sampler=batches,
                collate_fn=_pass_batch,
                num_workers=workers,
                pin_memory=on_gpu,
                worker_init_fn=_detach_process_group,
                generator=torch.Generator(),  # otherwise each epoch would advance the global generator
            )
        else:
            batch_dataset = _BatchDataset(dataset, preserve_order, pin_memory=on_gpu and workers > 0)
            prefetched_batches = map_in_threads(
                batch_dataset.__getitem__,
                batches,
                2 * workers,
                lambda _: batch_dataset.last_batch_bytes,
                workers,
            )
            loaded = stack.enter_context(closing(prefetched_batches))
        for batch in loaded:
            yield send_to_device(_raise_if_error(batch), device, non_blocking=True)


def _pass_batch[T](batch: T) -> T:
    return batch


def _detach_process_group(_worker_id: int) -> None:
    # Ctrl-C reaches the whole process group, and the trainer needs its loaders until it has saved.
    if hasattr(os, "setpgrp"):
        os.setpgrp()


def split_into_batches(indices: Sequence[int]) -> list[list[int]]:
    size = get_inference_batch_size(get_accelerator().device)
    return [list(indices[start : start + size]) for start in range(0, len(indices), size)]


def map_images[T](
    function: Callable[[list[int], Any], Iterable[T]],
    dataset: Any,
    indices: Sequence[int],
    runtime: Runtime,
    title: str,
) -> list[T]:
    """Apply `function` to batches without gradients, and return all results in order on every process.

    The batches are the same for any number of processes, and none is padded, so no image is counted twice.

    Args:
        function: Takes a batch's indices and the batch, and returns its results.
        dataset: Maps an index to a sample.
        indices: The samples to process.
        runtime: Sets the precision and the number of workers.
        title: The label of the progress bar.
    """
    accelerator = get_accelerator()
    batches = split_into_batches(indices)
    local_batches = batches[accelerator.process_index :: accelerator.num_processes]
    with (
        torch.no_grad(),
        autocast(accelerator.device, runtime.precision),
        closing(load_batches(dataset, local_batches, runtime)) as loader,
    ):
        loaded = track_progress(loader, title, len(local_batches))
        results = [
            [
                result
                for sample_count, batch in parts
                for result in function(list(islice(keys, sample_count)), batch)
            ]
            for keys, parts in zip(map(iter, local_batches), loaded, strict=True)
        ]
    results_by_process = gather_object([results])
    process_count = accelerator.num_processes
    return [
        result
        for batch_index in range(len(batches))
        for result in results_by_process[batch_index % process_count][batch_index // process_count]
    ]
