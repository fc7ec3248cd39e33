"""Changed settings rerun only the affected stages, and lose no results."""

import os
import shutil
import signal
from functools import partial

import pytest
import torch

from sigmadepth.common.errors import InputError
from sigmadepth.data.pairs import load_pairs
from sigmadepth.infer import Predictor
from sigmadepth.store.config_files import merge_settings
from sigmadepth.store.run import Run
from sigmadepth.train.detector_fitting import fit_detectors
from sigmadepth.train.engine.stopping import TrainingInterrupted
from sigmadepth.train.pipeline import train

pytestmark = pytest.mark.usefixtures("on_cpu")

SHORT_TRAINING = {"max_steps": 2, "batch_size": 2}
SETTINGS = {
    "base": {"training": SHORT_TRAINING},
    "rooms": {"groups": {"one": ["bedroom", "kitchen"]}, "min_images": 1},
    "experts": {"training": SHORT_TRAINING},
    "members": {
        "separate": {
            "network": {"size": [32, 32], "width": 8},
            "training": SHORT_TRAINING | {"encoder_learning_rate": 1e-3},
        },
        "child": {"source": "separate", "training": SHORT_TRAINING},
    },
    "meta": {"training": {"max_steps": 1}},
    "distillation": SHORT_TRAINING,
    "ood": {"accept": 0.6},
    # Cached features are rounded, and their availability to a stage depends on the stages that ran before it.
    "runtime": {"feature_cache_gb": 0},
}
DOWNSTREAM_STAGES = {"meta", "distillation"}


@pytest.fixture(scope="module")
def data(rooms_list):
    return load_pairs(rooms_list)[:20]


@pytest.fixture(scope="module")
def config(quick_config):
    return lambda **changes: quick_config(**merge_settings(SETTINGS, changes))


@pytest.fixture(scope="module")
def original(data, config, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("original") / "run", config())


@pytest.fixture
def directory(original, tmp_path):
    return shutil.copytree(original.directory, tmp_path / "run")


def get_rerun_stages(run, before):
    """Return the titles of the stages that ran again. A reused stage keeps its recorded duration."""
    return {
        title for title, time in run.manifest.seconds.items() if time != before.manifest.seconds.get(title)
    }


def read_run_files(directory):
    names = ["manifest.json", "config.yaml", "split.json", "rooms.json", "weights/*", "logs/**/*.*"]
    return {file.relative_to(directory): file.read_bytes() for name in names for file in directory.glob(name)}


CHANGES = {
    "add a member": ({"members": {"new": {"training": SHORT_TRAINING}}}, {"member new", *DOWNSTREAM_STAGES}),
    "remove the first members": ({"experts": None, "members": {"mirrored": None}}, DOWNSTREAM_STAGES),
    "change a source": (
        {"members": {"separate": {"training": {"max_steps": 1}}}},
        {"member separate", "member child", *DOWNSTREAM_STAGES},
    ),
    "rooms": ({"rooms": {"groups": {"one": ["office"]}}}, {"rooms", "member one", *DOWNSTREAM_STAGES}),
    "meta": ({"meta": {"network": {"width": 4}}}, DOWNSTREAM_STAGES),
    "distillation": ({"distillation": {"max_steps": 1}}, {"distillation"}),
    "threshold": ({"ood": {"accept": 0.5}}, {"detector mahalanobis"}),
}


@pytest.mark.parametrize(("changes", "stages"), CHANGES.values(), ids=CHANGES)
def test_change_reruns_affected_stages_and_matches_fresh_run(
    changes, stages, data, config, original, directory, read_run_weights, tmp_path
):
    run = train(data, directory, config(**changes))
    assert get_rerun_stages(run, original) == stages
    assert read_run_files(directory / "previous/1") == read_run_files(original.directory)
    fresh = train(data, tmp_path / "fresh", config(**changes))
    torch.testing.assert_close(read_run_weights(directory), read_run_weights(fresh.directory), rtol=0, atol=0)
    actual, expected = (
        Run.open(run_directory).manifest.model_dump(exclude={"seconds"})
        for run_directory in (directory, fresh.directory)
    )
    assert actual == expected
    assert run.read_histories() == fresh.read_histories()


def test_reordered_members_are_not_retrained(data, config, original, directory):
    members = config().members
    reordered = {name: members[name] for name in ("separate", "child", "mirrored")}
    run = train(data, directory, config().model_copy(update={"members": reordered}))
    assert get_rerun_stages(run, original) == DOWNSTREAM_STAGES and run.meta.members == original.meta.members
    assert [(member.name, member.encoder, member.decoder) for member in run.manifest.members[2:]] == [
        ("separate", 2, 2), ("child", 2, 3), ("mirrored", 0, 0),
    ]  # fmt: skip


def test_larger_member_invalidates_detectors(data, config, original, directory, caplog):
    fit_detectors(directory, data, ["knn"])
    run = train(data, directory, config(members={"large": {"size": [48, 80]}}))
    assert get_rerun_stages(run, original) == {"member large", "detector mahalanobis", *DOWNSTREAM_STAGES}
    assert "`ood fit` adds them again: knn" in caplog.text


def test_reverting_interrupted_change_trains_nothing(data, config, original, directory, recorded_steps):
    recorded_steps.before["member0", 0] = partial(signal.raise_signal, signal.SIGINT)
    with pytest.raises(TrainingInterrupted):
        train(data, directory, config(base={"training": {"max_steps": 3}}))
    Predictor.from_pretrained(directory)
    train(data, directory, config())
    assert recorded_steps == [("member0", 0)] and read_run_files(directory) == read_run_files(
        original.directory
    )
    assert not (directory / "scratch").exists() and not (directory / ".pending").exists()


def test_partial_stage_resumes_after_earlier_stage_changes(data, config, tmp_path, recorded_steps):
    recorded_steps.before["member3", 0] = partial(signal.raise_signal, signal.SIGINT)
    with pytest.raises(TrainingInterrupted):
        train(data, tmp_path / "run", config())
    train(data, tmp_path / "run", config(experts={"training": {"max_steps": 1}}))
    assert recorded_steps.count(("member1", 0)) == 2 and recorded_steps.count(("member3", 0)) == 1


@pytest.mark.parametrize(("changes", "next_step"), [({}, 1), ({"base": {"training": {"max_steps": 3}}}, 0)])
def test_format1_checkpoint_resumes_only_with_same_settings(
    changes, next_step, data, config, tmp_path, recorded_steps
):
    stop = partial(signal.raise_signal, signal.SIGINT)
    recorded_steps.before["member0", 0] = stop
    with pytest.raises(TrainingInterrupted):
        train(data, tmp_path / "run", config())
    # Format 1 assigned room groups after training the base, and its checkpoints had only these entries.
    run = Run.open(tmp_path / "run", allow_unfinished=True)
    file = tmp_path / "run/scratch/checkpoints/member0.pt"
    run.manifest.rooms = None
    run.save_manifest()
    saved = torch.load(file)
    saved["progress"] |= {"best_score": float("inf"), "best_state": None}
    torch.save({name: saved[name] for name in ("task", "optimiser", "progress")}, file)
    recorded_steps.before["member0", 1] = stop
    with pytest.raises(TrainingInterrupted):
        train(data, tmp_path / "run", config(**changes))
    assert recorded_steps[1] == ("member0", next_step)


def test_checkpoint_is_not_resumed_with_different_settings(data, config, directory, recorded_steps):
    for rate in (2e-3, 3e-3):
        recorded_steps.before["member4", 0] = partial(signal.raise_signal, signal.SIGINT)
        with pytest.raises(TrainingInterrupted):
            train(data, directory, config(members={"child": {"training": {"learning_rate": rate}}}))
    assert recorded_steps == [("member4", 0)] * 2


@pytest.mark.parametrize("killed_at", ["the first link", "save_manifest", "save_config", "a later link"])
def test_kill_during_publication_loses_no_results(killed_at, data, config, original, directory, monkeypatch):
    changed = config(distillation=None)
    link = os.link

    def raise_exit(*_):
        raise SystemExit

    def link_or_exit(source, destination):
        is_later = ".replaced" not in destination.parts and "decoder3" in source.name
        return raise_exit() if killed_at == "the first link" or is_later else link(source, destination)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(*((os, "link", link_or_exit) if "link" in killed_at else (Run, killed_at, raise_exit)))
        train(data, directory, changed)
    run = train(data, directory, changed)
    assert not get_rerun_stages(run, original) and not run.get_weights_path("decoder5").exists()
    train(data, directory, config())
    assert read_run_files(directory) == read_run_files(original.directory)


def test_fitted_default_detector_survives_other_changes(data, config, directory, tmp_path):
    (tmp_path / "c.yaml").write_text("ood: {default: knn, accept: 0.5}")
    fitted = fit_detectors(directory, data, config=tmp_path / "c.yaml").manifest
    run = train(data, directory, config(distillation=None))
    assert (run.manifest.default_detector, run.manifest.detectors) == ("knn", fitted.detectors)
    assert (
        train(data, directory, config(distillation=None, ood={"default": None})).manifest.default_detector
        is None
    )


def test_user_files_are_preserved(data, config, directory):
    names = [
        *["notes.txt", ".partial-user", "weights/user.safetensors", "weights/ood_user.safetensors"],
        *[
            "logs/ood_scores.json",
            "logs/meta1_notes.json",
            "logs/tensorboard/member0/plot.png",
            "previous/old",
        ],
        *["scratch/todo.txt", "scratch/checkpoints/best.pt", "scratch/features/user/0.safetensors"],
        *["scratch/predictions/a.npy", "scratch/downloads/photo.jpg"],
    ]
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("user")
    run = train(data, directory, config(meta={"network": {"width": 4}}))
    user_files = {file for file in directory.rglob("*") if file.is_file() and file.read_bytes() == b"user"}
    assert user_files == {directory / name for name in names}
    assert {file for file in run.scratch.rglob("*") if file.is_file()} <= user_files and run.read_histories()


@pytest.mark.parametrize("damage", ["weights", "manifest", "seed"])
def test_corrupt_or_unrelated_version_is_not_reused(damage, data, config, original, directory):
    train(data, directory, config(distillation=None))
    archived = Run.open(directory / "previous/1")
    if damage == "weights":
        archived.get_weights_path("decoder5").unlink()
    elif damage == "manifest":
        (archived.directory / "manifest.json").write_text("{")
    else:
        Run(archived.directory, config(seed=1), archived.manifest).save_config()
    assert get_rerun_stages(train(data, directory, config()), original) == {"distillation"}


def test_only_reused_versions_are_verified_once(data, config, directory, monkeypatch):
    train(data, directory, config(distillation=None))
    verified = []
    monkeypatch.setattr(Run, "verify_weights", lambda run: verified.append(run.directory))
    train(data, directory, config(distillation=None, ood={"accept": 0.5}))
    assert verified == [directory]


def test_edited_stored_config_is_rejected(data, directory):
    file = directory / "config.yaml"
    file.write_text(file.read_text().replace("keep_caches: false", "keep_caches: true"))
    train(data, directory, Run.open(directory).config)
    file.write_text(file.read_text().replace("max_steps: 2", "max_steps: 3"))
    with pytest.raises(InputError, match=r"config\.yaml has been edited"):
        train(data, directory, Run.open(directory).config)
