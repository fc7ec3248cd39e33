"""The training thread does not block on the device, on file I/O, or on redundant work."""

import os
import signal
import threading
import time
from collections import Counter
from functools import partial
from itertools import takewhile

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sigmadepth.common.precision import get_inference_batch_size
from sigmadepth.common.processes import get_accelerator, load_batches, map_images, split_into_batches
from sigmadepth.common.settings import Runtime
from sigmadepth.common.threads import MAX_PENDING_BYTES
from sigmadepth.data import samples
from sigmadepth.data.pairs import load_pairs
from sigmadepth.models.networks.dpt import DptEncoder
from sigmadepth.store.run import Run
from sigmadepth.train import job
from sigmadepth.train.caches import cache
from sigmadepth.train.calibration import calibrate
from sigmadepth.train.engine import inputs, loop
from sigmadepth.train.engine.stopping import TrainingInterrupted
from sigmadepth.train.pipeline import train
from sigmadepth.train.stages.shifts import count_views

pytestmark = pytest.mark.usefixtures("on_cpu")

# Only a failing test reaches this timeout.
TIMEOUT_SECONDS = 20
SINGLE_MEMBER = {"members": {"mirrored": None}}


def record_calls(monkeypatch, owner, function, describe=lambda *_: None):
    """Patch `function` on `owner`, and return a list that receives `describe(*args)` for each call."""
    calls = []

    def record_call(*args, **kwargs):
        calls.append(describe(*args))
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, function.__name__, record_call)
    return calls


class HostSyncRecorder(TorchDispatchMode):
    """Records the operations that would synchronise with a GPU. `lift_fresh` creates a tensor from host values."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        masks = (
            name.startswith("index")
            and isinstance(args[1], list)
            and any(i is not None and i.dtype == torch.bool for i in args[1])
        )
        if masks or name in ("_local_scalar_dense", "nonzero", "masked_select", "equal", "lift_fresh"):
            self.operations.append(name)
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("kind", ["frozen", "trainable"])
def test_step_has_no_host_sync(kind, pairs, frozen_config, quick_config, tmp_path, monkeypatch):
    syncs = HostSyncRecorder()
    step = loop._Trainer._step
    stages = Counter()
    tolist_calls = record_calls(monkeypatch, torch.Tensor, torch.Tensor.tolist)
    loss_syncs = record_calls(
        monkeypatch, loop._Trainer, loop._Trainer._flush_losses, lambda self: self.stage.name
    )

    def record_step(self, *arguments):
        stages[self.stage.name] += 1
        before = len(tolist_calls)
        with syncs:
            step(self, *arguments)
        assert len(tolist_calls) == before

    monkeypatch.setattr(loop._Trainer, "_step", record_step)
    trainable_config = quick_config(base={"training": {"epochs": 1, "batch_size": 1}}, experts=None)
    train(pairs[:30], tmp_path / "run", trainable_config if kind == "trainable" else frozen_config())
    assert {"member0", "meta0"} <= set(stages) and not syncs.operations
    if kind == "trainable":  # the losses are fetched every ten steps, and at the end of an epoch
        assert loss_syncs.count("member0") == -(-stages["member0"] // 10) > 1
    with syncs:
        torch.ones(1).item()
    assert syncs.operations


def test_batches_are_prefetched(monkeypatch):
    """The stub blocks until the next batch has been read, so it times out unless batches are prefetched."""
    batches = split_into_batches(range(24))
    read_events = [threading.Event() for _ in range(24)]
    forks = record_calls(monkeypatch, os, os.fork)

    class Samples:
        def __getitem__(self, index):
            assert threading.current_thread() is not threading.main_thread() and torch.get_num_threads() == 1
            read_events[index].set()
            return {"index": torch.tensor(index)}

    def process_batch(indices, batch):
        next_batches = batches[batches.index(indices) + 1 :][:1]
        assert all(
            read_events[index].wait(TIMEOUT_SECONDS) for next_batch in next_batches for index in next_batch
        )
        return batch["index"].tolist()

    thread_count = torch.get_num_threads()
    for runtime in (Runtime(), Runtime(workers=3)):
        [event.clear() for event in read_events]
        assert map_images(process_batch, Samples(), range(24), runtime, "") == list(range(24))
    assert not forks and torch.get_num_threads() == thread_count


def test_prefetch_is_bounded_for_large_batches():
    read_indices = []

    class Samples:
        def __getitem__(self, index):
            read_indices.append(index)
            return {"target": [torch.zeros(()).expand(MAX_PENDING_BYTES // 4)]}

    for consumed_count, _ in enumerate(
        load_batches(Samples(), [[index] for index in range(20)], Runtime(workers=8))
    ):
        assert len(read_indices) <= consumed_count + 3


def test_training_prefetches_images(
    pairs, quick_config, base_only_settings, tmp_path, monkeypatch, recorded_steps
):
    drawn = record_calls(
        monkeypatch,
        inputs.AugmentedDataset,
        inputs.AugmentedDataset.__getitem__,
        lambda _, key: isinstance(key, tuple),
    )

    def wait_until_read(step):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while sum(drawn) < 1 + 2 * (step + 2):  # one example, and two images a step
            assert time.monotonic() < deadline
            time.sleep(0.001)

    recorded_steps.before.update({("member0", step): partial(wait_until_read, step) for step in range(1, 6)})
    training = {"batch_size": 2, "max_steps": 8}
    config = quick_config(**base_only_settings, base={"training": training}, runtime={"workers": None})
    train(pairs[:20], tmp_path / "run", config)
    assert not recorded_steps.before


def test_cache_writes_are_asynchronous(pairs, run_copy, monkeypatch):
    tensor_cache = cache.TensorCache(job.open_job(Run.open(run_copy), pairs), "features")
    second_batch = threading.Event()
    save = cache.save_with_checksum

    def save_after_second_batch(*arguments):
        assert second_batch.wait(TIMEOUT_SECONDS)
        save(*arguments)

    def process_batch(batch):
        if batch["index"][0]:
            second_batch.set()
        return batch

    monkeypatch.setattr(cache, "save_with_checksum", save_after_second_batch)
    syncs = record_calls(monkeypatch, os, os.fsync)
    tensor_cache.fill(process_batch, [{"index": torch.tensor(n)} for n in range(20)], range(20), "")
    assert [tensor_cache[n]["index"] for n in range(20)] == list(range(20)) and not syncs


def test_corrupt_cache_files_are_recomputed(pairs, frozen_config, read_run_weights, tmp_path, recorded_steps):
    config = frozen_config(**SINGLE_MEMBER)
    expected = read_run_weights(train(pairs[:20], tmp_path / "uninterrupted", config).directory)
    recorded_steps.before["member0", 1] = partial(signal.raise_signal, signal.SIGINT)
    with pytest.raises(TrainingInterrupted):
        train(pairs[:20], tmp_path / "run", config)
    for directory in (tmp_path / "run/scratch/features").iterdir():
        empty, truncated, zeroed, swapped, other, *_ = sorted(directory.iterdir())[::2]
        empty.write_bytes(b"")
        truncated.write_bytes(truncated.read_bytes()[:-9])
        zeroed.write_bytes(zeroed.read_bytes()[:-200] + bytes(200))
        swapped.write_bytes(other.read_bytes())
    torch.testing.assert_close(
        read_run_weights(train(pairs[:20], tmp_path / "run", config).directory), expected, rtol=0, atol=0
    )


@pytest.mark.parametrize("kind", ["frozen", "trainable"])
def test_device_resident_inputs_give_identical_weights(
    kind, pairs, frozen_config, quick_config, read_run_weights, tmp_path, monkeypatch
):
    trainable_config = quick_config(
        base={"training": {"epochs": 3}}, experts=None, distillation={"epochs": 3}
    )
    config = trainable_config if kind == "trainable" else frozen_config()
    weights = []
    was_on_device = []
    for available_bytes in (1000, 10**9):
        with monkeypatch.context() as patch:
            patch.setattr(
                inputs, "get_available_device_bytes", lambda available_bytes=available_bytes: available_bytes
            )
            on_device_flags = record_calls(
                patch, loop._Trainer, loop._Trainer._end_epoch, lambda self: self.stage.inputs.on_device
            )
            weights.append(
                read_run_weights(train(pairs[:24], tmp_path / str(available_bytes), config).directory)
            )
            was_on_device.append(any(on_device_flags))
    assert was_on_device == [False, True]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_frozen_encoder_is_hashed_once_and_runs_in_bfloat16(
    pairs, frozen_config, pretrained, read_run_weights, tmp_path, monkeypatch
):
    def describe(encoder, _image):
        linear = next(layer for layer in encoder.modules() if isinstance(layer, torch.nn.Linear))
        return torch.is_autocast_enabled("cpu"), linear.weight.dtype

    passes = record_calls(monkeypatch, DptEncoder, DptEncoder.forward, describe)
    hash_calls = record_calls(monkeypatch, job, job.compute_tensor_digests)
    config = partial(frozen_config, **SINGLE_MEMBER, ood={"accept": 0.6})
    bfloat16_weights = read_run_weights(
        train(pairs[:20], tmp_path / "a", config(runtime={"precision": "bfloat16"})).directory
    )
    # The preflight's precision depends on the CPU. Two more passes precede the cast of the weights.
    assert len(hash_calls) == 1 and passes[1:3] == [(True, torch.float32)] * 2
    # The views of the held-out frames come last, and each is encoded once.
    cached_passes = takewhile(lambda entry: entry == (True, torch.bfloat16), passes[3:])
    assert len(list(cached_passes)) * get_inference_batch_size(get_accelerator().device) >= 20
    assert all(is_autocast for is_autocast, _ in passes[3:])
    float32_weights = read_run_weights(train(pairs[:20], tmp_path / "b", config()).directory)
    assert all(
        tensor.equal(bfloat16_weights[name])
        for name, tensor in float32_weights.items()
        if name.startswith("encoder")
    )


def test_short_stage_skips_feature_cache(pairs, frozen_config, tmp_path):
    config = frozen_config(**SINGLE_MEMBER, runtime={"keep_caches": True})
    short_base = config.base.model_copy(
        update={"training": config.base.training.model_copy(update={"max_steps": 2})}
    )
    for name, variant in {"brief": config.model_copy(update={"base": short_base}), "default": config}.items():
        assert (train(pairs[:30], tmp_path / name, variant).scratch / "features").exists() == (
            name == "default"
        )


def test_calibrate_decodes_each_frame_and_view_once_after_scan(rooms_list, tmp_path, monkeypatch):
    decoded = record_calls(monkeypatch, samples, samples.read_pair, lambda pair: pair.rgb)
    members = {
        name: lambda image, n=n: np.linspace(4 + n, 1, 12)[:, None].repeat(16, 1)
        for n, name in enumerate("ab")
    }
    calibrate(members, load_pairs(rooms_list)[:4], tmp_path / "run", output={"a": "metres", "b": "metres"})
    assert list(Counter(decoded).values()) == [1 + count_views(4) // 4] * 4
