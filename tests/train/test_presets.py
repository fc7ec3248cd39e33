"""Each preset as users run it, with its downloads replaced by tiny models and its sizes shrunk.

These tests run on a GPU where there is one.
"""

import json
import shutil
import signal
from functools import partial

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from sigmadepth.data.room_groups import ROOM_GROUPS
from sigmadepth.ensemble.members import Images, Photo
from sigmadepth.ensemble.sources import EnsembleMember
from sigmadepth.infer import Predictor
from sigmadepth.models.networks.dpt import DptEncoder
from sigmadepth.store.config_files import load_config, load_resume_config, merge_settings
from sigmadepth.store.run import Run
from sigmadepth.train.stages import room_groups

SHORT_TRAINING = {"max_steps": 2}
SIZES = {
    (96, 128): [32, 48],
    (210, 280): [28, 42],
    (252, 336): [42, 56],
    (224, 288): [32, 64],
    (308, 406): [42, 56],
    (364, 490): [42, 56],
    (384, 512): [32, 64],
}


def shrink_settings(settings, pretrained):
    """Return a preset's settings with tiny backbones, sizes and step counts. Other settings are unchanged."""
    if not isinstance(settings, dict):
        return settings
    small = {name: shrink_settings(value, pretrained) for name, value in settings.items()}
    if "/" in small.get("backbone", ""):
        kind = next(kind for kind in ("dinov2", "anything", "dpt") if kind in small["backbone"].lower())
        small["backbone"] = getattr(pretrained, kind)
    if small.get("size"):
        small["size"] = SIZES.get(tuple(small["size"]), [36, 48])
    if "width" in small:
        small["width"] = 24 if small.get("decoder") == "light" else 8  # Muon skips narrower matrices
    return small | SHORT_TRAINING if "max_steps" in small else small


@pytest.fixture
def data(rooms_copy, rewrite_list):
    """Ten scenes of two kinds of room."""
    rewrite_list(
        rooms_copy, lambda rows: [row for row in rows if row["category"] in ("bedroom", "kitchen")][:20]
    )
    return rooms_copy


@pytest.fixture
def run_train(cli, data, pretrained, tmp_path):
    def train_preset(preset, out="run", **changes):
        settings = shrink_settings(load_config(preset).model_dump(mode="json"), pretrained)
        settings = merge_settings(
            merge_settings(settings, {"rooms": {"min_images": 4}, "ood": {"accept": 0.6}}), changes
        )
        (tmp_path / "c.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
        return cli(
            "train",
            "--data",
            data,
            "--out",
            tmp_path / out,
            "--preset",
            preset,
            "--config",
            tmp_path / "c.yaml",
        )

    return train_preset


@pytest.fixture
def run_preset(cli, run_train, data, tmp_path):
    """Return a function that trains, evaluates and predicts through the command line, and returns the run."""

    def run_and_verify(preset, runtime, **changes):
        result = run_train(preset, runtime={"compile": False, "keep_caches": True} | runtime, **changes)
        assert result.exit_code == 0, result.output
        directory = tmp_path / "run"
        photo = next(data.parent.glob("*/rgb_0.png"))
        assert cli("evaluate", directory, "--data", data, "--json", tmp_path / "scores.json").exit_code == 0
        assert cli("predict", photo, "--model", directory, "--out", tmp_path / "out").exit_code == 0
        scores = json.loads((tmp_path / "scores.json").read_text())
        trained = Run.open(directory)
        depth, sigma = (np.load(tmp_path / f"out/rgb_0_{name}.npy") for name in ("depth", "sigma"))
        truth = np.asarray(Image.open(photo.with_name("depth_0.png"))) / 1000
        assert depth.min() >= 0.999e-3 and sigma.min() > 0 and np.isfinite([depth, sigma]).all()
        if preset != "paper":  # its head starts from random weights, and needs far more steps
            assert 0.4 < np.median(depth) / np.median(truth) < 2.5
        assert list(scores["members"]) == [member.name for member in trained.manifest.members]
        assert trained.manifest.default_detector == "mahalanobis"
        return trained

    return run_and_verify


@pytest.mark.parametrize(("precision", "workers"), [("bfloat16", 0), ("bfloat16", 1), ("float32", 0)])
def test_detail_preset_trains_and_predicts(precision, workers, run_preset):
    run = run_preset("detail", {"precision": precision, "workers": workers})
    assert [(member.name, member.relative) for member in run.manifest.members] == [
        ("base", False),
        ("dpt_large", True),
    ]
    assert "two_band" in run.meta.rules and run.meta.calibration.points
    assert all(member.keep_aspect for member in run.manifest.members) and any(
        (run.scratch / "features").iterdir()
    )


@pytest.mark.parametrize("precision", ["bfloat16", "float32"])
@pytest.mark.parametrize("preset", ["default", "fast", "depth-anything"])
def test_single_network_preset_has_detector_and_intervals(preset, precision, run_preset):
    run = run_preset(preset, {"precision": precision, "workers": 0})
    result = Predictor.from_pretrained(run.directory)(np.full((90, 50, 3), 99, np.uint8))
    assert result.members == ("base",) and result.unfamiliar is not None and result.shape_calibrated
    low, high = result.interval(0.5)
    assert (low < result.depth).all() and (result.depth < high).all()
    assert result.fused.depth.shape == (1, 90, 50), "it is fused at the photo's size"


def test_network_input_keeps_aspect_ratio(run_preset, data, monkeypatch):
    for file in sorted(data.parent.glob("*/*_1.png")):
        Image.open(file).crop((16, 0, 46, 48)).save(file)
    input_sizes = set()
    encode = DptEncoder.forward
    run = run_preset(
        "detail", {"workers": 0}, base={"training": {"augment": True}}, distillation=SHORT_TRAINING
    )
    monkeypatch.setattr(
        DptEncoder, "forward", lambda self, x: input_sizes.add(x.shape[2:]) or encode(self, x)
    )
    photos = [np.asarray(Image.open(file)) for file in sorted(data.parent.glob("*/rgb_*.png"))[:4]]
    for distilled in (False, True):
        predictor = Predictor.from_pretrained(run.directory, distilled=distilled, precision="float32")
        for photo, batched in zip(photos, predictor(photos), strict=True):
            np.testing.assert_allclose(batched.depth, predictor(photo).depth, rtol=1e-3)
    assert {size for size in input_sizes if size[0] % 14 == 0} == {(42, 56), (70, 42)}
    direct = Predictor.from_pretrained(run.directory, precision="float32")
    # A nested run is not corrected for the lens, since the outer run fits its response.
    direct.model.calibration.lens.responses.clear()
    member = EnsembleMember("run", direct.model)
    with torch.no_grad():
        nested = member(Images(torch.zeros(4, 3, 8, 8, device=direct.device), list(map(Photo, photos))))
    for photo, prediction in zip(photos, nested, strict=True):
        np.testing.assert_allclose(prediction.depth.cpu(), direct(photo).depth, rtol=1e-3)


def test_fixed_size_network_input_is_resized(run_preset):
    pytest.importorskip("timm")
    network = {"family": "monodepth2", "backbone": "tiny", "size": [64, 64]}
    member = {
        "network": network,
        "training": SHORT_TRAINING | {"batch_size": 2, "encoder_learning_rate": 1e-4},
    }
    run = run_preset("fast", {"workers": 0}, members={"square": member})
    assert [member.keep_aspect for member in run.manifest.members] == [True, False]
    assert Predictor.from_pretrained(run.directory)(np.zeros((200, 20, 3), np.uint8)).depth.shape == (200, 20)


def test_detail_preset_exports_with_sharpening(run_preset, data, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    from sigmadepth.infer.export import export_onnx

    predictor = Predictor.from_pretrained(
        run_preset("detail", {"workers": 0}).directory, "cpu", precision="bfloat16"
    )
    export_onnx(predictor, tmp_path / "model.onnx", sizes=[(42, 64)], batch_size=1)
    photo = np.asarray(Image.open(next(data.parent.glob("*/rgb_0.png"))).resize((64, 42)))
    inputs = {"image": photo.transpose(2, 0, 1)[None] / np.float32(255), "fov": np.zeros(1, np.float32)}
    (depth,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["depth"], inputs)
    np.testing.assert_allclose(depth[0], predictor(photo).depth, rtol=0.03)


@pytest.mark.parametrize("started_with", ["small", "detail", "default"])
def test_resume_without_preset_keeps_original_default(started_with, tmp_path):
    (tmp_path / "changes.yaml").write_text("seed: 3")
    config = load_config(started_with, tmp_path / "changes.yaml")
    Run(tmp_path, config, None).save_config()
    assert load_resume_config(tmp_path / "config.yaml", None, tmp_path / "changes.yaml") == config
    assert load_resume_config(tmp_path / "config.yaml", "default", None) == load_config()
    assert load_resume_config(tmp_path / "new/config.yaml", None, None) == load_config("default")


@pytest.mark.parametrize("started_with", ["tiny", "fast", "large", "paper"])
def test_resume_without_preset_uses_default_for_other_presets(started_with, tmp_path):
    Run(tmp_path, load_config(started_with), None).save_config()
    assert load_resume_config(tmp_path / "config.yaml", None, None) == load_config()


@pytest.mark.parametrize(("precision", "workers"), [("bfloat16", 1), ("float32", 0)])
def test_small_preset_trains_and_predicts(precision, workers, run_preset):
    run = run_preset("small", {"precision": precision, "workers": workers})
    members = {member.name: member for member in run.manifest.members}
    assert list(members) == ["base", "sleeping", "kitchen", *load_config("small").members]
    assert [name for name, member in members.items() if member.relative] == ["dpt_large"]
    assert members["kitchen"].encoder == 0 and any((run.scratch / "features").iterdir())


@pytest.mark.parametrize(("precision", "workers"), [("bfloat16", 0), ("float32", 1)])
def test_large_preset_trains_and_predicts(precision, workers, run_preset):
    run = run_preset("large", {"precision": precision, "workers": workers})
    student = run.manifest.distilled.member
    assert student.encoder == student.decoder == len(run.manifest.members) == 3


def test_tiny_preset_trains_with_default_runtime(run_preset):
    assert [member.name for member in run_preset("tiny", {}).manifest.members][-2:] == ["kitchen", "mirrored"]


def test_paper_preset_classifies_rooms_with_places365(run_preset, data, rewrite_list, places365, monkeypatch):
    rewrite_list(data, lambda rows: [{k: v for k, v in row.items() if k != "category"} for row in rows[:12]])
    files = {
        room_groups.PLACES_CHECKPOINT: places365["model"],
        room_groups.PLACES_CLASSES: places365["classes"],
    }
    monkeypatch.setattr(
        torch.hub, "download_url_to_file", lambda url, path: shutil.copy(files.pop(url), path)
    )
    run = run_preset("paper", {"workers": 0})
    assert (run.manifest.rooms.method, list(run.manifest.rooms.groups)) == ("places365", list(ROOM_GROUPS))
    assert run.meta.rule == "unet" and run.manifest.data.split == "by image"
    assert [(member.name, member.encoder) for member in run.manifest.members] == [
        ("base", 0),
        ("sleeping", 1),
    ]


def test_video_and_other_families_train_in_bfloat16(run_preset, cli, rendered_clip, tmp_path):
    pytest.importorskip("timm")
    runtime = {"precision": "bfloat16", "compile": False, "workers": 0}
    networks = {
        family: {"family": family, "backbone": "tiny", "size": [64, 64]}
        for family in ("monodepth2", "monovit", "pixelformer")
    }
    training = SHORT_TRAINING | {"batch_size": 2, "encoder_learning_rate": 1e-4}
    video = {"base": {"network": networks["monodepth2"]}, "video": training, "runtime": runtime}
    video["split"] = {"held_out": 0.25}
    (tmp_path / "video.yaml").write_text(yaml.safe_dump(video))
    result = cli(
        "train-video",
        rendered_clip.directory,
        "--out",
        tmp_path / "video",
        "--config",
        tmp_path / "video.yaml",
    )
    assert result.exit_code == 0, result.output
    members = {family: {"network": network, "training": training} for family, network in networks.items()}
    members["monodepth2"]["init_from"] = str(tmp_path / "video")
    assert len(run_preset("tiny", runtime, members=members, experts=None).manifest.members) == 5


def get_losses(directory):
    return {
        name: [row["loss"] for row in log["epochs"][1:]]
        for name, log in Run.open(directory).read_histories().items()
    }


def test_resumed_compiled_run_matches_eager(run_train, tmp_path, recorded_steps):
    """Compiled steps draw other dropout masks, so there is no dropout here."""
    settings = {"base": {"network": {"dropout": 0}}}
    runtime = {"precision": "bfloat16", "workers": 0}
    assert run_train("default", "eager", **settings, runtime=runtime | {"compile": False}).exit_code == 0
    eager_steps = list(recorded_steps)
    recorded_steps[:] = []
    recorded_steps.before["member0", 0] = partial(signal.raise_signal, signal.SIGTERM)
    torch.compiler.reset()
    for status in (128 + signal.SIGTERM, 0):
        assert run_train("default", **settings, runtime=runtime | {"compile": True}).exit_code == status
    compiled = get_losses(tmp_path / "run")
    eager = get_losses(tmp_path / "eager")
    assert recorded_steps == eager_steps and compiled != eager
    torch.testing.assert_close(compiled, eager, rtol=0.1, atol=0.02)
