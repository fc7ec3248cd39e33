"""Each family through the command line: on depth, on video, and in a mixed ensemble."""

import shutil

import numpy as np
import pytest
import torch
import yaml
from typer.testing import CliRunner

from sigmadepth.cli.main import app
from sigmadepth.common.errors import InputError
from sigmadepth.data.clips import create_triplets, load_clips
from sigmadepth.ensemble.members import Images
from sigmadepth.infer.predictor import Predictor
from sigmadepth.store.config_files import merge_settings
from sigmadepth.store.networks import create_network, load_members
from sigmadepth.store.run import Run
from sigmadepth.train.detector_fitting import fit_detectors
from sigmadepth.train.video_config import load_video_config

pytest.importorskip("timm")

# The thresholds below are for one path of training, and resuming is compared bit for bit.
pytestmark = pytest.mark.usefixtures("on_cpu")

RUNTIME = {"precision": "float32"}
SIZE = [64, 64]
TRAINING_SETTINGS = {"batch_size": 4, "learning_rate": 2e-3, "encoder_learning_rate": 2e-3}


def create_network_settings(family, **settings):
    return {"family": family, "backbone": "tiny", "size": SIZE, **settings}


def invoke_cli(*arguments, out, config):
    file = out.with_suffix(".yaml")
    file.write_text(yaml.safe_dump(merge_settings({"runtime": RUNTIME}, config), sort_keys=False))
    return CliRunner().invoke(app, [*map(str, arguments), "--out", str(out), "--config", str(file)])


def run_training_command(*arguments, out, config):
    result = invoke_cli(*arguments, out=out, config=config)
    assert result.exit_code == 0, (result.output, result.exception)
    return Run.open(out)


def train_supervised(pairs, out, **config):
    small = {"size": [24, 32], "experts": None, "members": {"mirrored": None}, "ood": {"default": None}}
    return run_training_command(
        "train", "--data", pairs, "--preset", "tiny", out=out, config=merge_settings(small, config)
    )


def create_video_config(family="monodepth2", **settings):
    return {
        "base": {"network": create_network_settings(family)},
        "video": TRAINING_SETTINGS | settings,
        "split": {"held_out": 0.25},
    }


VIDEO_CONFIG = create_video_config(epochs=14, augment=False, batch_size=2)


@pytest.fixture(scope="module")
def video_run(rendered_clip, tmp_path_factory):
    return run_training_command(
        "train-video",
        rendered_clip.directory,
        out=tmp_path_factory.mktemp("video") / "run",
        config=VIDEO_CONFIG,
    )


@pytest.mark.parametrize(
    ("family", "head", "loss"),
    [("monodepth2", "paper", "laplace"), ("monovit", "log", "log_gnll"), ("pixelformer", "log", "silog")],
)
def test_family_trains_as_base(family, head, loss, rooms_list, rendered_clip, tmp_path):
    base = {
        "network": create_network_settings(family, head=head),
        "training": TRAINING_SETTINGS | {"epochs": 5, "loss": loss},
    }
    run = train_supervised(rooms_list, tmp_path / "run", base=base)
    first, *_, last = run.read_histories()["member0"]["epochs"]
    assert last["sirmse"] < 0.85 * first["sirmse"]
    result = Predictor.from_pretrained(run.directory)(rendered_clip.directory / "0.png")
    assert not result.relative
    assert np.median(result.depth / rendered_clip.depths[0]) == pytest.approx(1, abs=0.35)


def compute_relative_sirmse(run, rendered_clip):
    """Return the siRMSE on a held-out frame, as a fraction of a flat map's."""
    depth = Predictor.from_pretrained(run.directory)(rendered_clip.directory / "10.png").depth
    truth = rendered_clip.depths[10]
    return np.log(depth / truth).std() / np.log(truth).std()


def test_video_training_learns_depth(video_run, rendered_clip):
    last = video_run.read_histories()["video"]["epochs"][-1]
    assert last["photometric"] < 0.9 * last["flat"] < 0.6 * last["unwarped"]
    assert compute_relative_sirmse(video_run, rendered_clip) < 0.75


@pytest.mark.parametrize(
    "changes",
    [{"video": {"motion": "network"}}, {"base": {"network": {"family": "dpt", "width": 16}}}],
    ids=["pose network", "vision transformer"],
)
def test_video_training_learns_depth_with_other_networks(changes, rendered_clip, tmp_path):
    run = run_training_command(
        "train-video",
        rendered_clip.directory,
        out=tmp_path / "run",
        config=merge_settings(VIDEO_CONFIG, changes),
    )
    assert compute_relative_sirmse(run, rendered_clip) < 0.75


def test_uncertainty_loss_barely_affects_shared_gradients(rendered_clip, monkeypatch):
    from sigmadepth.train.stages import video_task

    config = load_video_config()
    spec = config.base.network.model_copy(update=create_network_settings("monodepth2"))
    torch.manual_seed(0)
    samples = video_task.TripletDataset(
        create_triplets(load_clips([rendered_clip.directory]), gap=1), spec.size
    )
    task = video_task.VideoTask(create_network(spec), None, spec, config.video, config.runtime, samples)
    for head in task.network.decoder.scale_heads:  # they start at 0, where they pass no gradient on
        torch.nn.init.normal_(head.weight, std=0.02)

    def compute_gradient():
        loss = task(torch.utils.data.default_collate([samples[0], samples[5]])).per_image
        parts = torch.autograd.grad(loss, list(task.network.decoder.trunk.parameters()))
        return torch.cat([part.flatten() for part in parts])

    with_uncertainty = compute_gradient()
    monkeypatch.setattr(video_task, "SCALE_ONLY_WEIGHT", 0)
    assert 0 < (with_uncertainty - compute_gradient()).norm() < 0.05 * with_uncertainty.norm()


def test_video_training_fine_tunes_decoder(trained_run, rendered_clip, tmp_path):
    short_training = {"max_steps": 2, "batch_size": 2, "learning_rate": 1e-5}
    config = {"base": {"init_from": str(trained_run)}, "video": short_training, "split": {"held_out": 0.25}}
    run = run_training_command("train-video", rendered_clip.directory, out=tmp_path / "run", config=config)
    old, new = (
        load_members(source_run, [0]).entries[0].network for source_run in (Run.open(trained_run), run)
    )
    torch.testing.assert_close(new.encoder.state_dict(), old.encoder.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(new.decoder.state_dict(), old.decoder.state_dict(), rtol=0, atol=1e-4)
    assert not new.decoder.output.weight.equal(old.decoder.output.weight)
    assert Predictor.from_pretrained(run.directory)(rendered_clip.directory / "0.png").relative

    for changes, message in [
        ({"init_from": str(run.directory)}, "cannot start from itself"),
        ({"network": {"family": "monovit"}}, "only its size and dropout can change"),
    ]:
        result = invoke_cli(
            "train-video",
            rendered_clip.directory,
            out=run.directory,
            config=merge_settings(config, {"base": changes}),
        )
        assert result.exit_code == 1 and message in result.output


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", ("published", "alignment", 4e-4, 4e-4)),
        ("base: {network: {family: dpt}}", ("facebook/dinov2-small", "alignment", 1e-3, 0)),
        ("base: {network: {family: pixelformer}}", ("published", "alignment", 1e-4, 1e-4)),
        ("video: {motion: network}", ("published", "network", 1e-4, 1e-4)),
        # The papers' recipes in sigmadepth 0.1.0 say this, and nothing about the motion.
        ("video: {fix_scale: false}", ("published", "network", 1e-4, 1e-4)),
    ],
)
def test_video_defaults_depend_on_network(text, expected, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    config = load_video_config(tmp_path / "c.yaml")
    video = config.video
    assert (
        config.base.network.backbone,
        video.motion,
        video.learning_rate,
        video.encoder_learning_rate,
    ) == expected


def test_predict_writes_relative_depth_for_video_run(video_run, rendered_clip, tmp_path):
    arguments = [
        "predict",
        rendered_clip.directory / "0.png",
        "--model",
        video_run.directory,
        "--out",
        tmp_path,
    ]
    assert CliRunner().invoke(app, list(map(str, arguments))).exit_code == 0
    assert np.load(tmp_path / "0_relative.npy").shape == (96, 128)
    assert not (tmp_path / "0_depth.npy").exists()


def test_ensemble_accepts_every_family_and_video_run(video_run, rooms_list, rendered_clip, tmp_path):
    short_training = TRAINING_SETTINGS | {"epochs": 1, "max_steps": 2}
    from_video = {"init_from": str(video_run.directory)}
    members = {
        "vit": {"network": create_network_settings("monovit"), "training": short_training},
        "bins": {
            "network": create_network_settings("pixelformer", head="paper"),
            "training": short_training | {"loss": "silog_laplace"},
        },
        "aligned": from_video | {"network": create_network_settings("monodepth2", relative=True)},
        "tuned": from_video
        | {
            "network": create_network_settings("monodepth2"),
            "training": short_training | {"encoder_learning_rate": 0},
        },
    }
    meta = {"network": {"width": 2}, "training": {"epochs": 1, "folds": 2, "batch_size": 4}}
    base = {"network": {"size": SIZE, "width": 8}, "training": {"epochs": 1}}
    run = train_supervised(rooms_list, tmp_path / "run", base=base, members=members, meta=meta)

    ensemble = load_members(run)
    source = load_members(video_run).entries[0].network
    assert ensemble.names == ("base", *members)
    assert [member.relative for member in ensemble.entries] == [False, False, False, True, False]
    for member in ensemble.entries[3:]:
        torch.testing.assert_close(member.network.encoder.state_dict(), source.encoder.state_dict())
    with torch.no_grad():
        depths = ensemble(Images(torch.rand(1, 3, *SIZE, generator=torch.Generator().manual_seed(0)))).depths
    assert depths[0, 3].median() == pytest.approx(depths[0, 0].median().item(), rel=0.3)
    result = Predictor.from_pretrained(run.directory)(rendered_clip.directory / "0.png")
    assert not result.relative and np.isfinite(result.sigma).all()


@pytest.mark.parametrize(("family", "loss"), [("monovit", "laplace"), ("pixelformer", "photometric")])
def test_video_training_updates_scale_head(family, loss, rendered_clip, tmp_path):
    config = create_video_config(family, loss=loss, max_steps=3, batch_size=2, fix_scale=False)
    run = run_training_command("train-video", rendered_clip.directory, out=tmp_path / "run", config=config)
    result = Predictor.from_pretrained(run.directory)(rendered_clip.directory / "0.png")
    # The photometric error is far below the scale of 0.25 that the head starts with.
    assert np.median(result.sigma / result.depth) < 0.98 * 0.25 * np.sqrt(2)


def test_interrupted_video_run_resumes_to_same_weights(rendered_clip, tmp_path, monkeypatch):
    from sigmadepth.train.stages.video_task import VideoTask

    config = create_video_config(epochs=2, both_directions=True, batch_size=14) | {
        "runtime": {"checkpoint_seconds": 0}
    }
    expected = run_training_command(
        "train-video", rendered_clip.directory, out=tmp_path / "uninterrupted", config=config
    )
    validate = VideoTask.validate
    calls = []

    def validate_or_interrupt(task):
        calls.append(task)
        if len(calls) == 3:  # before training, then after each epoch
            raise KeyboardInterrupt
        return validate(task)

    monkeypatch.setattr(VideoTask, "validate", validate_or_interrupt)
    assert (
        invoke_cli("train-video", rendered_clip.directory, out=tmp_path / "resumed", config=config).exit_code
        == 130
    )
    for _ in range(2):
        resumed = run_training_command(
            "train-video", rendered_clip.directory, out=tmp_path / "resumed", config=config
        )
        assert len(calls) == 4
        assert resumed.manifest.members[0].digest == expected.manifest.members[0].digest
    assert not resumed.scratch.exists()


def test_video_settings_change_is_reversible(video_run, rendered_clip, tmp_path, recorded_steps):
    directory = shutil.copytree(video_run.directory, tmp_path / "run")
    changed = run_training_command(
        "train-video", rendered_clip.directory, out=directory, config=create_video_config(max_steps=1)
    )
    assert changed.manifest.members != Run.open(directory / "previous/1").manifest.members
    reverted = run_training_command(
        "train-video", rendered_clip.directory, out=directory, config=VIDEO_CONFIG
    )
    assert reverted.manifest == video_run.manifest and recorded_steps == [("video", 0)]
    assert (
        reverted.get_weights_path("decoder0").read_bytes()
        == video_run.get_weights_path("decoder0").read_bytes()
    )


def test_video_run_accepts_any_list_until_detector_is_fitted(video_run, pairs, tmp_path):
    directory = shutil.copytree(video_run.directory, tmp_path / "run")
    (tmp_path / "c.yaml").write_text("ood: {accept: 0.9}")
    with pytest.raises(InputError, match="needs 9 held-out scenes"):
        fit_detectors(directory, pairs[:10], config=tmp_path / "c.yaml")
    assert (
        fit_detectors(directory, pairs, config=tmp_path / "c.yaml").manifest.default_detector == "mahalanobis"
    )
    with pytest.raises(InputError, match="lacks 2 of the 60 images"):
        fit_detectors(directory, pairs[2:], ["knn"], tmp_path / "c.yaml")


@pytest.mark.parametrize("moves", [False, True])
def test_video_training_warns_of_unreliable_depth(moves, rendered_clip, tmp_path, caplog):
    """Where the camera moves, warping lowers the error even with a flat depth."""
    from sigmadepth.train.stages import video

    clip = shutil.copytree(rendered_clip.directory, tmp_path / "clip")
    for step in () if moves else range(1, 12):
        shutil.copy(clip / "0.png", clip / f"{step}.png")
    video.log.addHandler(caplog.handler)
    try:
        run_training_command(
            "train-video", clip, out=tmp_path / "run", config=create_video_config(max_steps=1)
        )
    finally:
        video.log.removeHandler(caplog.handler)
    assert "the depth is unreliable" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base": {"training": {"epochs": 3}}}, "base.training has no effect on video"),
        ({"base": {"network": {"relative": False}}}, "relative: true"),
        ({"base": {"network": {"size": [64, 80]}}}, "multiples of 32"),
        ({"base": {"init_from": "no_run"}}, "no_run is not a run directory"),
        ({"video": {"encoder_learning_rate": 0}}, "would stay frozen"),
        ({"video": {"gap": 6}}, "gap=6 needs 13"),
        ({"video": None}, "Pass directories of frames and video settings"),
    ],
)
def test_invalid_video_settings_are_rejected_before_run_creation(changes, message, rendered_clip, tmp_path):
    result = invoke_cli(
        "train-video",
        rendered_clip.directory,
        out=tmp_path / "run",
        config=merge_settings(create_video_config(), changes),
    )
    assert result.exit_code == 1 and message in result.output
    assert not (tmp_path / "run").exists()
