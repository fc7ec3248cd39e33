"""Predictable failures are reported before the first step, and leave the directory unchanged."""

import threading

import huggingface_hub
import pytest
import transformers as hf
from PIL import Image
from torch.utils.data import get_worker_info

from sigmadepth.common.errors import InputError
from sigmadepth.data.pairs import load_pairs
from sigmadepth.data.samples import PairSamples
from sigmadepth.store.run import Run
from sigmadepth.train import runner
from sigmadepth.train.pipeline import train

TRAINABLE_ENCODER = {"encoder_learning_rate": 1e-3}
MONODEPTH2 = {"family": "monodepth2", "size": [64, 64]}
INVALID_SETTINGS = [
    ({"base": {"training": {"encoder_learning_rate": 0}}}, "random weights and would stay frozen"),
    ({"video": {}}, "train-video"),
    ({"ood": {"default": "magic"}}, "no detector 'magic'"),
    (
        {"base": {"network": MONODEPTH2}, "members": {"enlarged": {"size": [252, 336]}}},
        "enlarged: size .* of 32",
    ),
    ({"experts": {"size": [30, 30]}}, "multiples of 16"),
    (
        {"members": {"late": {"group": "kitchn", "training": {}}}},
        "late.group: no training image is in 'kitchn'",
    ),
    ({"rooms": {"method": "kmeans"}, "members": {"late": {"group": "work", "training": {}}}}, "are cluster0"),
    ({"members": {"late": {"network": {}, "init_from": "no_run"}}}, "late: no_run is not a run directory"),
    ({"rooms": {"method": "places365", "model": "no.pth", "classes": "no.txt"}}, "no such file"),
    ({"runtime": {"accumulate": 2}, "distillation": {"batch_size": 3}}, "distillation: batch_size 3"),
    ({"runtime": {"accumulate": 2}, "meta": {"training": {"batch_size": 3}}}, "meta: batch_size 3"),
    (
        {"runtime": {"accumulate": 2}, "ood": {"default": "bayescap", "training": {"batch_size": 3}}},
        "ood: batch_size 3",
    ),
]


@pytest.mark.parametrize(("changes", "cause"), INVALID_SETTINGS, ids=range(len(INVALID_SETTINGS)))
def test_invalid_settings_are_rejected(changes, cause, pairs, quick_config, tmp_path, recorded_steps):
    if "monodepth2" in str(changes) or "places365" in str(changes):
        pytest.importorskip("timm")
    with pytest.raises(InputError, match=cause):
        train(pairs[:20], tmp_path / "runs/run", quick_config(**changes))
    assert not recorded_steps and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("member", "changes", "cause"),
    [
        (
            {"training": TRAINABLE_ENCODER},
            {"runtime": {"gradient_checkpointing": True}},
            "late: .*no gradient checkpointing",
        ),
        (
            {"training": {}},
            {"runtime": {"gradient_checkpointing": True}, "distillation": TRAINABLE_ENCODER},
            "distillation: .*no gradient checkpointing",
        ),
        ({"training": TRAINABLE_ENCODER | {"batch_size": 1}}, {}, "late: batch norm"),
    ],
)
def test_unsupported_backbone_settings_are_rejected(
    member, changes, cause, pairs, quick_config, tmp_path, recorded_steps
):
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8, 8, 8], depths=[1] * 4, layer_type="basic")
    hf.ResNetModel(config).save_pretrained(tmp_path / "resnet")
    (tmp_path / "resnet/preprocessor_config.json").write_text("{}")
    network = {"backbone": str(tmp_path / "resnet"), "size": [32, 32], "width": 8}
    with pytest.raises(InputError, match=cause):
        train(
            pairs[:20],
            tmp_path / "run",
            quick_config(members={"late": member | {"network": network}}, **changes),
        )
    assert not recorded_steps and not (tmp_path / "run").exists()


def test_rejected_change_leaves_run_unchanged(pairs, run_copy, snapshot_directory):
    before = snapshot_directory(run_copy)
    config = Run.open(run_copy).config
    mistyped = {"members": {"late": config.experts.model_copy(update={"group": "kitchn"})}}
    from_itself = {"base": config.base.model_copy(update={"init_from": run_copy})}
    for changes, cause in [(mistyped, "kitchn"), (from_itself, "cannot start from itself")]:
        with pytest.raises(InputError, match=cause):
            train(pairs, run_copy, config.model_copy(update=changes))
    assert snapshot_directory(run_copy) == before


@pytest.mark.parametrize("name", ["my_dino", "models/dino", "./a/dino", "~/no/dino", "here/typo", "C:\\dino"])
@pytest.mark.parametrize("setting", ["backbone", "checkpoint", "classifier"])
def test_mistyped_path_is_not_sent_to_hub(setting, name, pairs, quick_config, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path)
    for module in (huggingface_hub, hf.utils.hub):
        monkeypatch.setattr(
            module, "hf_hub_download", lambda *_, **__: pytest.fail("asked the Hub"), raising=False
        )
    changes = {
        "backbone": {"base": {"network": {"backbone": name}}},
        "checkpoint": {"members": {"late": {"checkpoint": name}}},
        "classifier": {"rooms": {"method": "classifier", "model": name}},
    }
    with pytest.raises(InputError, match="is not a run directory or a checkpoint: there is no"):
        train(pairs[:4], "run", quick_config(**changes[setting]))


def test_missing_file_error_names_file(cli, tmp_path):
    (tmp_path / "list.csv").write_text("rgb,depth\ngone.png,gone.npy")
    result = cli("train", "--data", tmp_path / "list.csv", "--out", tmp_path / "run", "--preset", "tiny")
    assert (
        result.exit_code == 1 and "gone.png: no such file" in result.output and "scene" not in result.output
    )


@pytest.mark.parametrize("stage", ["training", "a cached pass"])
def test_loader_worker_error_is_one_line(
    stage, rooms_copy, quick_config, base_only_settings, pretrained, tmp_path, monkeypatch
):
    pairs = load_pairs(rooms_copy)[:20]
    run_stages = runner._run_stages

    def corrupt_file_and_run(job, *arguments):
        corrupt_files.append(job.pairs[job.train_indices[-1]].rgb)
        job.samples[job.train_indices[-1]]  # the main process has read it, so only a worker can fail
        Image.new("RGB", (3, 90)).save(corrupt_files[0])
        monkeypatch.setattr(type(job.samples), "__getitem__", read_uncached_in_workers)
        run_stages(job, *arguments)

    def read_uncached_in_workers(samples, index):
        if get_worker_info() or threading.current_thread() is not threading.main_thread():
            samples._sample_cache.clear()
        return original_getitem(samples, index)

    corrupt_files = []
    original_getitem = PairSamples.__getitem__
    monkeypatch.setattr(runner, "_run_stages", corrupt_file_and_run)
    frozen = {
        "network": {"backbone": pretrained.dinov2, "size": [28, 42]},
        "training": {"encoder_learning_rate": 0},
    }
    base = frozen if stage == "a cached pass" else {"training": {"batch_size": 1}}
    with pytest.raises(InputError) as error:
        train(pairs, tmp_path / "run", quick_config(**base_only_settings, base=base, runtime={"workers": 1}))
    assert corrupt_files[0].name in str(error.value) and "\n" not in str(error.value)
