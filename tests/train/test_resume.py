"""Resuming loses no progress and uses no stale data."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import yaml
from filelock import FileLock

from sigmadepth.common.errors import InputError
from sigmadepth.data.pairs import load_pairs
from sigmadepth.data.splits import DatasetSplit
from sigmadepth.store.config import SplitSettings
from sigmadepth.store.run import Run
from sigmadepth.train import run_directory
from sigmadepth.train.caches.predictions import PredictionDataset
from sigmadepth.train.engine import loop
from sigmadepth.train.engine.sampler import StepSampler
from sigmadepth.train.engine.stopping import TrainingInterrupted
from sigmadepth.train.job import Job, open_job
from sigmadepth.train.pipeline import train
from sigmadepth.train.stages import members

pytestmark = pytest.mark.usefixtures("on_cpu")


def override_runtime(config, **changes):
    return config.model_copy(update={"runtime": config.runtime.model_copy(update=changes)})


@pytest.fixture(scope="module")
def config(quick_config):
    # With dropout, a resumed run must also repeat the random numbers.
    return quick_config(
        base={"network": {"dropout": 0.1}, "training": {"batch_size": 2}},
        rooms={"groups": {"one": ["bedroom"]}},
        runtime={"checkpoint_seconds": 0},
    )


@pytest.fixture(scope="module")
def uninterrupted_weights(rooms_list, config, read_run_weights, tmp_path_factory):
    return read_run_weights(
        train(load_pairs(rooms_list), tmp_path_factory.mktemp("uninterrupted") / "run", config).directory
    )


def test_resume_after_sigkill_gives_same_weights(
    rooms_list, pairs, config, uninterrupted_weights, read_run_weights, tmp_path
):
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json")))
    directory = tmp_path / "run"
    arguments = [
        "train",
        "--data",
        rooms_list,
        "--out",
        directory,
        "--preset",
        "tiny",
        "--config",
        tmp_path / "c.yaml",
    ]
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with subprocess.Popen(
        [sys.executable, "-m", "sigmadepth.cli", *arguments], env=os.environ | threads
    ) as trainer:
        while not (directory / "scratch/checkpoints/member0.pt").exists():
            assert trainer.poll() is None
            time.sleep(0.005)
        trainer.kill()
    assert not Run.open(directory, allow_unfinished=True).manifest.finished
    torch.testing.assert_close(
        read_run_weights(train(pairs, directory, config).directory), uninterrupted_weights, rtol=0, atol=0
    )


def test_signal_saves_checkpoint_and_repeats_no_step(
    pairs, config, uninterrupted_weights, read_run_weights, tmp_path, recorded_steps
):
    long_interval_config = override_runtime(config, checkpoint_seconds=999)
    stops = [
        ("member0", 12, signal.SIGTERM),
        ("member0", 30, signal.SIGINT),
        ("member1", 0, signal.SIGTERM),
        ("meta1", 0, signal.SIGINT),  # the first fold has finished, but its stage has not
    ]
    for stage, step, signal_number in stops:
        recorded_steps.before[stage, step] = partial(signal.raise_signal, signal_number)
        with pytest.raises(TrainingInterrupted) as stop:
            train(pairs, tmp_path / "run", long_interval_config)
        assert stop.value.exit_status == 128 + signal_number
        assert torch.load(tmp_path / f"run/scratch/checkpoints/{stage}.pt")["progress"]["step"] == step + 1
    resumed = train(pairs, tmp_path / "run", long_interval_config)
    assert ("meta0", 0) in recorded_steps and len(set(recorded_steps)) == len(recorded_steps)
    torch.testing.assert_close(read_run_weights(resumed.directory), uninterrupted_weights, rtol=0, atol=0)


def test_resume_with_moved_and_reordered_list_gives_same_weights(
    pairs, rooms_copy, rewrite_list, config, uninterrupted_weights, read_run_weights, tmp_path, recorded_steps
):
    recorded_steps.before["meta1", 0] = partial(signal.raise_signal, signal.SIGINT)
    with pytest.raises(TrainingInterrupted):
        train(pairs, tmp_path / "run", config)
    reordered = rewrite_list(
        rooms_copy, lambda rows: [row | {"scene": row["scene"][::-1]} for row in rows[::-1]]
    )
    resumed = train(
        reordered, (tmp_path / "run").rename(tmp_path / "moved"), override_runtime(config, keep_caches=True)
    )
    torch.testing.assert_close(read_run_weights(resumed.directory), uninterrupted_weights, rtol=0, atol=0)
    assert Run.open(resumed.directory).config.runtime.keep_caches


def test_checkpoint_loads_after_layer_rename(pairs, config, tmp_path, recorded_steps, caplog):
    recorded_steps.before["member0", 12] = partial(signal.raise_signal, signal.SIGINT)
    with pytest.raises(TrainingInterrupted):
        train(pairs, tmp_path / "run", config)
    file = tmp_path / "run/scratch/checkpoints/member0.pt"
    saved = torch.load(file)
    # The weights have the names of the Hub's checkpoints under any version. Only this list has internal names.
    assert any(name.endswith("attention.attention.query.weight") for name in saved["task"])
    torch.save(saved | {"parameters": [f"old.{name}" for name in saved["parameters"]]}, file)
    recorded_steps.before["member0", 13] = partial(signal.raise_signal, signal.SIGINT)
    with pytest.raises(TrainingInterrupted):
        train(pairs, tmp_path / "run", config)
    assert (
        recorded_steps == [("member0", step) for step in range(14)]
        and "optimiser state is reset" in caplog.text
    )
    weights = [
        {k: v for k, v in state["task"].items() if k != "epoch"} for state in (torch.load(file), saved)
    ]
    torch.testing.assert_close(*weights, rtol=0, atol=1.1 * config.base.training.learning_rate)


def test_full_disk_preserves_last_checkpoint(
    pairs, config, uninterrupted_weights, read_run_weights, tmp_path, recorded_steps
):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    recorded_steps.before["member0", 15] = lambda: resource.setrlimit(
        resource.RLIMIT_FSIZE, (500_000, limits[1])
    )
    try:
        with pytest.raises(InputError, match=r"member0\.pt.*disk"):
            train(pairs, tmp_path / "run", config)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    (checkpoint,) = (tmp_path / "run/scratch/checkpoints").iterdir()
    assert torch.load(checkpoint)["progress"]["step"] == 10
    torch.testing.assert_close(
        read_run_weights(train(pairs, tmp_path / "run", config).directory),
        uninterrupted_weights,
        rtol=0,
        atol=0,
    )


def test_disk_space_is_checked_before_training(pairs, config, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(InputError, match=r"needs up to [1-9][\d.]* MB, and its disk is [1-9][\d.]* MB short"):
        train(pairs, tmp_path / "run", config)
    assert not (tmp_path / "run").exists()


def test_non_finite_loss_names_files_and_is_not_saved(pairs, config, tmp_path, monkeypatch, recorded_steps):
    original_loss = members.compute_supervised_loss

    def inject_nan():
        monkeypatch.setattr(
            members, "compute_supervised_loss", lambda *a: original_loss(*a)._replace(per_image=torch.nan)
        )

    recorded_steps.before["member0", 13] = inject_nan
    with pytest.raises(InputError, match="not finite at step 14") as error:
        train(pairs, tmp_path / "run", config)
    run = Run.open(tmp_path / "run", allow_unfinished=True)
    job = open_job(run, pairs)
    keys = StepSampler(
        job.train_indices, config.base.training, loop.compute_stage_seed(run, "base")
    ).draw_keys(13)
    assert all(job.pairs[key.index].name in str(error.value) for key in keys)
    saved = torch.load(run.scratch / "checkpoints/member0.pt")
    assert saved["progress"]["step"] == 10 and all(
        tensor.isfinite().all() for tensor in saved["task"].values()
    )


def test_finished_run_is_unchanged_after_data_moves(run_copy, rooms_copy, snapshot_directory):
    before = snapshot_directory(run_copy)
    train(load_pairs(rooms_copy), run_copy, Run.open(run_copy).config)
    assert snapshot_directory(run_copy) == before


def test_resume_rejects_changed_settings_data_and_concurrent_trainer(
    run_copy, rooms_copy, snapshot_directory, monkeypatch
):
    before = snapshot_directory(run_copy)
    config = Run.open(run_copy).config
    pairs = load_pairs(rooms_copy)
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        train(pairs, run_copy, config.model_copy(update={"seed": 1}))
    with pytest.raises(InputError, match=r"split\.held_out was None and is now 0\.2"):
        train(pairs, run_copy, config.model_copy(update={"split": SplitSettings(held_out=0.2)}))
    with pytest.raises(InputError, match="1 of its pairs are missing"):
        train(pairs[1:], run_copy, config)
    monkeypatch.setattr(run_directory, "LOCK_TIMEOUT_SECONDS", 0)
    with FileLock(run_copy / ".lock"), pytest.raises(InputError, match="Another process"):
        train(pairs, run_copy, config)
    shutil.copy(pairs[1].depth, pairs[0].depth)
    with pytest.raises(InputError, match="other data"):
        train(load_pairs(rooms_copy), run_copy, config)
    assert snapshot_directory(run_copy) == before


@pytest.mark.parametrize("names", [["config.yaml"], ["config.yaml", ".lock"]])
def test_train_rejects_non_empty_directory(names, pairs, config, tmp_path):
    for name in names:
        (tmp_path / name).write_text("user")
    with pytest.raises(InputError, match="neither empty nor a run"):
        train(pairs, tmp_path, config)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user"] * len(names)


def test_cache_key_depends_on_weights_and_data(run_copy, pairs):
    run = Run.open(run_copy)
    jobs = [open_job(run, pairs), open_job(run, pairs[::-1])]
    jobs.append(Job(run, pairs, DatasetSplit(entries=jobs[0].split.entries[1:]), jobs[0].order[1:]))
    directories = [PredictionDataset(job, [0]).cache.directory for job in jobs]
    run.manifest.members[1].digest = "retrained"
    directories.append(PredictionDataset(jobs[0], [0]).cache.directory)
    assert directories[0] == directories[1] and len(set(directories)) == 3
