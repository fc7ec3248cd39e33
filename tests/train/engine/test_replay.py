"""Replayed steps match eager steps. Without a GPU, a tape of torch operations emulates a CUDA graph."""

import logging
from functools import partial

import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sigmadepth.common import graph_replay as replay
from sigmadepth.data.pairs import load_pairs
from sigmadepth.fusion import backends
from sigmadepth.train.engine import loop
from sigmadepth.train.pipeline import train

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Tape(TorchDispatchMode):
    """Emulates a CUDA graph: it replays operations on the same memory with the same scalars, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.operations = []
        self.overwritten = []

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        for declared, value in zip(operation._schema.arguments, args, strict=False):
            if declared.is_write:
                self.overwritten += [(tensor.detach(), tensor.clone()) for tensor in tree_leaves(value)]
        inputs = tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}))
        outputs = operation(*args, **kwargs or {})
        if operation.namespace == "aten" and torch.Tag.inplace_view not in operation.tags:
            self.operations.append((operation, inputs, tree_map_only(torch.Tensor, torch.detach, outputs)))
        return outputs

    @torch.no_grad()
    def replay_operations(self):
        for operation, (args, kwargs), outputs in self.operations:
            for old, new in zip(tree_leaves(outputs), tree_leaves(operation(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class TapeRecorder:
    def warm_up(self, work):
        return work(), False

    def record(self, work):
        with torch.random.fork_rng([]), Tape() as tape:
            result = work()
        for tensor, values in reversed(tape.overwritten):  # capturing a graph has no side effects
            tensor.copy_(values)
        return tape.replay_operations, result


@pytest.fixture
def replays(monkeypatch, caplog):
    """Record the graph id of each replay."""
    graphs = []
    run = replay._Graph.run
    monkeypatch.setattr(
        replay._Graph, "run", lambda self, inputs: graphs.append(id(self)) or run(self, inputs)
    )
    caplog.set_level(logging.INFO, replay.log.name)
    return graphs


@pytest.fixture(params=["tape", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    if request.param == "cuda":
        return torch.device("cuda")
    monkeypatch.setattr(replay, "CudaGraphRecorder", TapeRecorder)
    return torch.device("cpu")


def get_losses(run):
    return {stage: [row["loss"] for row in log["epochs"][1:]] for stage, log in run.read_histories().items()}


@pytest.fixture
def mixed_shapes(rooms_copy):
    """Rotate every third pair to portrait, so that a step has several micro-batches."""
    pairs = load_pairs(rooms_copy)[:30]
    for pair in pairs[::3]:
        for file in (pair.rgb, pair.depth):
            Image.open(file).transpose(Image.Transpose.ROTATE_90).save(file)
    return pairs


@needs_gpu
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_gpu_training_replays_by_default(precision, mixed_shapes, frozen_config, tmp_path, replays, caplog):
    meta = {"training": {"epochs": 12}}
    eager, default = (
        train(
            mixed_shapes,
            tmp_path / str(compile_setting),
            frozen_config(meta=meta, runtime={"compile": compile_setting, "precision": precision}),
        )
        for compile_setting in (False, None)
    )
    assert len(replays) > 20 and "without CUDA graphs" not in caplog.text
    torch.testing.assert_close(get_losses(default), get_losses(eager), rtol=0.03, atol=0.003)


def test_replay_uses_current_inputs_and_seed(device, replays):
    total = torch.zeros(50, device=device)

    def add_value(value):
        return total.add_(value * torch.rand_like(total)).sum()

    def collect_results(call):
        total.zero_()
        return [(torch.manual_seed(n), call(value=total.new_full((), n)))[1] for n in range(8)]

    replayer = replay.CudaGraphReplayer(device, lambda: {"total": [total]}, 0.05)
    torch.testing.assert_close(
        collect_results(lambda **inputs: replayer(add_value, **inputs)), collect_results(add_value)
    )
    assert len(replays) == 6


def test_replay_falls_back_on_captured_host_scalar(device, caplog):
    total = torch.zeros((), device=device)
    numbers = []

    def add_value(value):
        total.add_(value * numbers[-1])
        return value.clone()

    replayer = replay.CudaGraphReplayer(device, lambda: {"total": [total]}, 0.05)
    for number in range(1, 7):
        numbers.append(number)
        replayer(add_value, value=torch.ones((), device=device))
    assert total == sum(numbers) and "differed in its total" in caplog.text


@needs_gpu
def test_replay_skips_function_with_host_sync(replays):
    def add_value(value):
        return value + value.item()

    replayer = replay.CudaGraphReplayer(torch.device("cuda"), dict, 0.05)
    assert [replayer(add_value, value=torch.tensor(n, device="cuda")).item() for n in range(5)] == [
        0,
        2,
        4,
        6,
        8,
    ]
    assert not replays


@needs_gpu
def test_replay_recovers_after_failed_capture(replays, caplog):
    def add_noise(value):
        noisy = value + torch.rand_like(value)
        if torch.cuda.is_current_stream_capturing():
            noisy.item()  # invalidates the capture
        return noisy

    def add_one(value):
        return value + 1

    def run_seeded(call):
        return [(torch.manual_seed(n), call(value=torch.ones((), device="cuda")))[1] for n in range(5)]

    replayer = replay.CudaGraphReplayer(torch.device("cuda"), dict, 0.05)
    for function in (add_noise, add_one):
        torch.testing.assert_close(run_seeded(partial(replayer, function)), run_seeded(function))
    assert "recording failed" in caplog.text and len(replays) == 3


# Must be the last test, since `on_cpu` applies to the rest of the module.
@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("kernels", [False, True])
def test_replayed_training_matches_eager(
    kernels, mixed_shapes, frozen_config, read_run_weights, tmp_path, monkeypatch, replays, caplog
):
    """A tape does not capture our native kernels, so with `kernels` it emulates an incorrect graph."""
    if not kernels:
        monkeypatch.setattr(backends, "_IS_INSTALLED", {})
    config = frozen_config(meta={"training": {"epochs": 6}})
    eager = train(mixed_shapes, tmp_path / "eager", config)
    monkeypatch.setattr(replay, "CudaGraphRecorder", TapeRecorder)
    monkeypatch.setattr(loop, "select_execution_mode", lambda *_: "replayed")
    replayed = train(mixed_shapes, tmp_path / "replayed", config)
    assert ("without CUDA graphs" in caplog.text) == kernels
    assert kernels or (len(replays) > 40 and len(set(replays)) > 3)
    torch.testing.assert_close(get_losses(replayed), get_losses(eager), rtol=1e-3, atol=1e-5)
    decoders = [
        {k: v for k, v in read_run_weights(run.directory).items() if "decoder" in k}
        for run in (replayed, eager)
    ]
    torch.testing.assert_close(*decoders, rtol=0, atol=2e-4)
