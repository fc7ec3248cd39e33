"""A compiled step is a single graph without host reads, and each stage is compiled at most once."""

import pytest
import torch
from torch.utils.data import default_collate

from sigmadepth.common.settings import Runtime
from sigmadepth.ensemble.members import Images
from sigmadepth.ensemble.meta import MetaModel
from sigmadepth.store.config import Optimisation
from sigmadepth.store.networks import load_ensemble, load_network
from sigmadepth.store.run import Run
from sigmadepth.train.caches.predictions import quantise_predictions
from sigmadepth.train.engine.inputs import AugmentedDataset
from sigmadepth.train.engine.sampler import StepSampler
from sigmadepth.train.engine.step import count_forward_flops, select_gpu_execution_mode
from sigmadepth.train.job import open_job
from sigmadepth.train.pipeline import train
from sigmadepth.train.stages.members import DepthTask
from sigmadepth.train.stages.meta import MetaTask


def compile_full_graph(function):
    def assert_no_host_reads(graph, _inputs):
        assert not [node for node in graph.graph.nodes if node.target in ("item", "tolist")]
        return graph

    return torch.compile(function, fullgraph=True, backend=assert_no_host_reads)


@pytest.fixture
def job(trained_run, pairs):
    return open_job(Run.open(trained_run), pairs)


@pytest.fixture
def batch(job):
    return default_collate([job.samples[0], job.samples[1]])


def test_depth_task_compiles_to_one_graph(job, batch):
    base = job.run.manifest.members[0]
    task = DepthTask(
        job,
        load_network(job.run, base),
        base.transform,
        job.config.base.training,
        AugmentedDataset(job.samples),
        [],
    )
    torch.testing.assert_close(compile_full_graph(task)(batch), task(batch))


def test_meta_task_compiles_to_one_graph(job, batch):
    depths = 1 + torch.rand(2, 3, *job.config.size)
    task = MetaTask(MetaModel(job.config.meta.network, 3), job.config.meta.training, dict)
    batch |= quantise_predictions(depths, depths / 10)
    torch.testing.assert_close(compile_full_graph(task)(batch), task(batch))


@pytest.mark.parametrize(("setting", "expected"), [(None, []), (True, [1, 1, 1])])
def test_train_compiles_each_stage_once(setting, expected, pairs, quick_config, tmp_path, monkeypatch):
    """The base and two U-Nets are each compiled once, with static shapes, even under a limit of one compilation."""
    graph_counts = []
    original = torch.compile

    def count_graph(graph, inputs):
        assert not any(isinstance(value, torch.SymInt) for value in inputs)
        graph_counts[-1] += 1
        return graph

    def compile_and_count(model, **options):
        graph_counts.append(0)
        return original(model, backend=count_graph, **options)

    monkeypatch.setattr(torch, "compile", compile_and_count)
    config = quick_config(experts=None, ood={"default": None}, runtime={"compile": setting})
    with torch._dynamo.config.patch(recompile_limit=1, fail_on_recompile_limit_hit=True):
        train(pairs[:24], tmp_path / "run", config)
    assert graph_counts == expected


# Forward FLOPs per image.
DECODER_FLOPS = 1.5e9
DPT_LARGE_FLOPS = 7e11


@pytest.mark.parametrize(
    ("flops", "steps", "runtime", "processes", "expected"),
    [
        (DECODER_FLOPS, 1264, {}, 1, "replayed"),
        (DECODER_FLOPS, 5, {}, 1, "eager"),
        (DECODER_FLOPS, 1264, {}, 2, "eager"),
        (DECODER_FLOPS, 1264, {"gradient_checkpointing": True}, 1, "eager"),
        (DPT_LARGE_FLOPS, 200, {}, 1, "eager"),
        (DPT_LARGE_FLOPS, 7500, {}, 1, "compiled"),
        (DPT_LARGE_FLOPS, 7500, {}, 8, "eager"),
    ],
)
def test_gpu_mode_depends_on_flops_and_step_count(flops, steps, runtime, processes, expected):
    sampler = StepSampler(range(16), Optimisation(epochs=steps, batch_size=16), 0)
    assert select_gpu_execution_mode(flops, sampler, Runtime(**runtime), processes) == expected


def test_forward_flops_scale_with_width(job, batch):
    depths = 1 + torch.rand(2, 3, *job.config.size)
    batch |= quantise_predictions(depths, depths / 10)
    specs = (job.config.meta.network.model_copy(update={"width": width}) for width in (16, 32))
    tasks = (MetaTask(MetaModel(spec, 3), job.config.meta.training, dict) for spec in specs)
    narrow, wide = (count_forward_flops(task, batch, Runtime()) for task in tasks)
    assert 3.5 < wide / narrow <= 4


@torch.inference_mode()
def test_ensemble_prediction_compiles_to_one_graph(job, batch):
    ensemble = load_ensemble(job.run)
    image = batch["image"] / 255
    compiled, eager = (
        predict(Images(image)) for predict in (compile_full_graph(ensemble.predict), ensemble.predict)
    )
    torch.testing.assert_close(compiled.fused, eager.fused)
