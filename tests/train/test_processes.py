"""Results do not depend on process count, gradient accumulation, workers, caches or precision."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from sigmadepth.common.errors import InputError
from sigmadepth.common.processes import get_accelerator
from sigmadepth.data.pairs import load_pairs
from sigmadepth.data.synthetic import write_rooms
from sigmadepth.evaluate.scoring import Scorer
from sigmadepth.evaluate.summary import summarise_model
from sigmadepth.train.calibration import calibrate
from sigmadepth.train.pipeline import train

# The launched processes have no GPU, and a GPU's run drifts from a CPU's by more than these tolerances.
pytestmark = pytest.mark.usefixtures("on_cpu")

SCRIPT = """
import sys
from sigmadepth.cli.main import app
data, run, scores, *configs = sys.argv[1:]
for config in configs:
    arguments = ["train", "--data", data, "--out", run, "--preset", "tiny", "--config", config]
    assert not app(arguments, standalone_mode=False)
assert not app(["ood", "fit", run, "--data", data, "--method", "knn"], standalone_mode=False)
app(["evaluate", run, "--data", data, "--json", scores], standalone_mode=False)
"""


@pytest.fixture
def uneven_list(rooms_copy):
    """An odd number of pairs, of which some have few valid pixels and one has none."""
    rooms_copy.write_text("\n".join(rooms_copy.read_text().splitlines()[:-1]))
    for index, pair in enumerate(load_pairs(rooms_copy)):
        depth = np.array(Image.open(pair.depth))
        depth[: 48 if index == 7 else 20 * (index % 3)] = 0
        Image.fromarray(depth).save(pair.depth)
    return rooms_copy


def get_losses(run):
    return {stage: [row["loss"] for row in log["epochs"][1:]] for stage, log in run.read_histories().items()}


def run_in_two_processes(directory, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    subprocess.run(
        [*launcher, *arguments],
        cwd=directory,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        check=True,
        timeout=600,
    )


def test_distributed_calibration_matches_single_process(trained_run, tmp_path):
    frames = write_rooms(tmp_path / "frames", scenes=4, size=(48, 64), seed=9)
    members = [f"{name}={trained_run}" for name in ("a", "b")]
    run_in_two_processes(
        tmp_path, "-m", "sigmadepth.cli", "calibrate", *members, "--data", frames, "--out", "two"
    )
    single_run = calibrate(members, frames, tmp_path / "one")
    assert single_run.open(tmp_path / "two").meta.rules == pytest.approx(single_run.meta.rules, rel=1e-3)


def test_distributed_training_and_evaluation_match_single_process(uneven_list, quick_config, tmp_path):
    """The distributed run trains twice with different settings, so it also reuses finished stages."""
    config = quick_config(rooms={"groups": {"one": ["bedroom"]}}, distillation={"epochs": 1})
    for name, settings in {"first": config.model_copy(update={"distillation": None}), "then": config}.items():
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(settings.model_dump(mode="json")))
    (tmp_path / "both.py").write_text(SCRIPT)
    run_in_two_processes(tmp_path, "both.py", uneven_list, "two", "two.json", "first.yaml", "then.yaml")
    pairs = load_pairs(uneven_list)
    single_run = train(pairs, tmp_path / "one", config)
    distributed_run = single_run.open(tmp_path / "two")
    torch.testing.assert_close(get_losses(distributed_run), get_losses(single_run), rtol=1e-3, atol=1e-4)
    assert distributed_run.meta.members == pytest.approx(single_run.meta.members, rel=1e-3)

    assert (
        distributed_run.read_split().entries == single_run.read_split().entries
        and "knn" in distributed_run.manifest.detectors
    )

    scorer = Scorer(distributed_run, pairs)
    actual = json.loads((tmp_path / "two.json").read_text())
    expected = summarise_model(scorer, scorer.score())
    assert (actual["images"], actual["skipped"]) == (58, 1)
    torch.testing.assert_close(actual["methods"], expected["methods"], rtol=1e-4, atol=1e-5)


def test_two_processes_on_one_gpu_are_rejected(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(InputError, match=r"2 processes were started on 1 GPU"):
        get_accelerator()


def test_accumulation_checkpointing_and_workers_preserve_losses(
    uneven_list, quick_config, base_only_settings, tmp_path
):
    pairs = load_pairs(uneven_list)
    runtime = {"accumulate": 4, "gradient_checkpointing": True, "workers": 1}
    full_batch = train(pairs, tmp_path / "whole", quick_config(**base_only_settings))
    micro_batches = train(
        pairs, tmp_path / "micro_batches", quick_config(**base_only_settings, runtime=runtime)
    )
    torch.testing.assert_close(get_losses(micro_batches), get_losses(full_batch), rtol=1e-4, atol=1e-5)
    with pytest.raises(InputError, match="multiple of 3"):
        train(pairs, tmp_path / "odd", quick_config(**base_only_settings, runtime={"accumulate": 3}))


def test_cached_features_match_recomputed_features(
    pairs, quick_config, base_only_settings, trained_run, tmp_path
):
    frozen = {"init_from": str(trained_run), "training": {"encoder_learning_rate": 0, "epochs": 2}}
    final_losses = []
    for size in (0, 1):
        runtime = {"feature_cache_gb": size, "keep_caches": True}
        run = train(
            pairs, tmp_path / str(size), quick_config(**base_only_settings, base=frozen, runtime=runtime)
        )
        assert (run.scratch / "features").exists() == bool(size)
        final_losses.append(run.read_histories()["member0"]["epochs"][-1]["loss"])
    assert final_losses[0] == pytest.approx(final_losses[1], rel=1e-3)


def test_bfloat16_losses_are_close_to_float32(pairs, quick_config, tmp_path):
    short_training = {"base": {"training": {"max_steps": 3}}, "experts": None}
    runs = [
        train(pairs[:20], tmp_path / name, quick_config(**short_training, runtime={"precision": name}))
        for name in ("float32", "bfloat16")
    ]
    assert get_losses(runs[0]) != get_losses(runs[1])
    torch.testing.assert_close(get_losses(runs[0]), get_losses(runs[1]), rtol=0.05, atol=0)
