import os

os.environ["HF_HUB_OFFLINE"] = "1"  # read when huggingface_hub is imported
# By default a GPU computes float32 convolutions with 10 bits of precision, which no tolerance here allows for.
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"

import csv
import json
import shutil
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
import typer
from accelerate.state import AcceleratorState
from PIL import Image
from safetensors.torch import load_file
from typer.testing import CliRunner

from sigmadepth.cli.main import app
from sigmadepth.data import synthetic
from sigmadepth.data.formats.images import read_image, read_image_bytes
from sigmadepth.data.pairs import load_pairs
from sigmadepth.data.synthetic import write_rooms
from sigmadepth.ensemble.calibration import Calibration
from sigmadepth.ensemble.members import Photo
from sigmadepth.ensemble.meta import Fused
from sigmadepth.ensemble.points import fitting as point_fitting
from sigmadepth.infer import Predictor, Result
from sigmadepth.infer.inputs import PreparedImage
from sigmadepth.store.config import Config
from sigmadepth.store.config_files import load_config, merge_settings
from sigmadepth.train.engine import loop
from sigmadepth.train.pipeline import train

QUICK_CONFIG = Path(__file__).parent / "quick.yaml"


@pytest.fixture(scope="session", autouse=True)
def shorten_point_fitting():
    """Take few optimiser steps, which would otherwise be most of the time that a small run takes to calibrate."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(point_fitting, "_STEP_COUNT", 5)
        yield


@pytest.fixture(scope="session")
def rooms_list(tmp_path_factory):
    """30 rendered rooms of five types, two 48×64 views each."""

    return write_rooms(tmp_path_factory.mktemp("rooms"), scenes=30, size=(48, 64))


@pytest.fixture(scope="session")
def quick_config():
    """Return a factory for the config of a run that trains in seconds. Its keywords override settings."""

    return lambda **changes: Config.model_validate(
        merge_settings(load_config("tiny", QUICK_CONFIG).model_dump(), changes)
    )


@pytest.fixture(scope="session")
def trained_run(rooms_list, quick_config, tmp_path_factory):
    """A finished run with a distilled model. Copy it before changing it."""

    config = quick_config(base={"training": {"epochs": 6}}, distillation={"epochs": 1})
    with force_cpu():  # so that every machine chooses the same rule and members
        return train(load_pairs(rooms_list), tmp_path_factory.mktemp("trained") / "run", config).directory


@pytest.fixture(scope="module")
def on_cpu():
    with force_cpu():
        yield


@contextmanager
def force_cpu():
    """Train on the CPU even if there is a GPU, since GPU reductions are not bitwise reproducible."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_USE_CPU", "true")
        AcceleratorState._reset_state(True)
        try:
            yield
        finally:
            AcceleratorState._reset_state(True)


@pytest.fixture
def recorded_steps(monkeypatch):
    """Record each training step as (stage, step). The callback `before[stage, step]` runs once, before it."""
    step_log = type("Steps", (list,), {"before": {}})()
    original_step = loop._Trainer._step

    def record_step(self, index, micro_batches):
        step_log.before.pop((self.stage.name, index), lambda: None)()
        step_log.append((self.stage.name, index))
        original_step(self, index, micro_batches)

    monkeypatch.setattr(loop._Trainer, "_step", record_step)
    return step_log


@torch.no_grad()
def randomize_head(model):
    """Reinitialise the neck and head, since the library's initial weights give an output of nearly 0."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 4 and name.startswith(("neck", "head")):
            torch.nn.init.kaiming_normal_(parameter)
    list(model.head.parameters())[-2].abs_()
    return model


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """Tiny substitutes for the presets' checkpoints: `dinov2` is an encoder; `dpt` and `anything` have decoders."""
    directory = tmp_path_factory.mktemp("pretrained")
    vit = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
    neck = {
        "neck_hidden_sizes": [8, 8, 16, 16],
        "fusion_hidden_size": 8,
        "backbone_out_indices": [0, 1, 2, 3],
    }
    torch.manual_seed(0)
    dpt = hf.DPTForDepthEstimation(hf.DPTConfig(**vit, **neck, intermediate_size=16, image_size=64))
    models = {
        "dpt": randomize_head(dpt),
        "dinov2": hf.Dinov2Model(hf.Dinov2Config(**vit, patch_size=14, image_size=56)),
    }
    backbone = hf.Dinov2Config(**vit, patch_size=14, out_indices=[1, 2, 3, 4], reshape_hidden_states=False)
    del neck["backbone_out_indices"]
    anything = hf.DepthAnythingConfig(backbone_config=backbone, reassemble_hidden_size=16, **neck)
    models["anything"] = randomize_head(hf.DepthAnythingForDepthEstimation(anything))
    processor = {"image_processor_type": "DPTImageProcessor", "size": 64, "do_normalize": True}
    for name, model in models.items():
        model.save_pretrained(directory / name)
        settings = processor | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        (directory / name / "preprocessor_config.json").write_text(json.dumps(settings))
    return SimpleNamespace(**{name: str(directory / name) for name in models})


@pytest.fixture(scope="session")
def places365(tmp_path_factory):
    """`rooms` settings with a checkpoint in the official format that always predicts "bedroom"."""
    model = pytest.importorskip("torchvision").models.resnet18(num_classes=365)
    model.fc.bias.data[52] = 1e4
    state = {f"module.{name}": tensor for name, tensor in model.state_dict().items() if "batches" not in name}
    checkpoint = tmp_path_factory.mktemp("places365") / "places.pth.tar"
    torch.save({"epoch": 90, "state_dict": state}, checkpoint, _use_new_zipfile_serialization=False)
    classes = checkpoint.with_name("classes.txt")
    classes.write_text(
        "".join(f"/b/{'bedroom' if index == 52 else f'other{index}'} {index}\n" for index in range(365))
    )
    return {"method": "places365", "model": str(checkpoint), "classes": str(classes)}


@pytest.fixture(scope="session")
def rewrite_list():
    """Return a function that rewrites a CSV list with `transform(rows)`, where rows are dicts, and loads it."""

    def rewrite_and_load(list_path, transform):
        rows = list(transform(list(csv.DictReader(list_path.read_text().splitlines()))))
        list_path.write_text("\n".join(map(",".join, [rows[0], *(row.values() for row in rows)])))
        return load_pairs(list_path)

    return rewrite_and_load


@pytest.fixture
def pairs(rooms_list):
    return load_pairs(rooms_list)


@pytest.fixture
def run_copy(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "copy")


@pytest.fixture
def rooms_copy(rooms_list, tmp_path):
    return shutil.copytree(rooms_list.parent, tmp_path / "rooms") / rooms_list.name


@pytest.fixture(scope="session")
def cli():
    """Return a function that runs a command in this process. Unhandled exceptions propagate."""
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="session")
def read_run_weights():
    def load_weights(directory):
        files = sorted((directory / "weights").iterdir())
        return {f"{file.stem}/{name}": tensor for file in files for name, tensor in load_file(file).items()}

    return load_weights


@pytest.fixture(scope="session")
def snapshot_directory():
    return lambda directory: {
        path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"
    }


@pytest.fixture(scope="session")
def base_only_settings():
    """Config changes for a run of one member and no detector."""
    return {"experts": None, "members": {"mirrored": None}, "ood": {"default": None}}


class StubPredictor:
    """A deterministic predictor: red sets the depth, green the sigma, and blue the member weights."""

    batch_size = 4
    max_pending_count = 8
    min_decode_side = 600
    uses_all_cores = False

    def __init__(self):
        self.is_relative = False
        self.calibration = Calibration()
        self.manifest = None
        self.model = SimpleNamespace(uses_camera=False)

    def prepare_image(self, image, name=None):
        pixels = read_image_bytes(image, name) if isinstance(image, bytes) else read_image(image)
        return PreparedImage(pixels, pixels.shape[:2], pixels)

    def submit_batch(self, batch, weights=True):
        results = [self(Photo(image.thumbnail)) for image in batch]
        for result, image in zip(results, batch, strict=True):
            result.photo = image.thumbnail
            result.camera = image.camera
        return [lambda result=result: result for result in results]

    def __call__(self, images):
        if isinstance(images, list):
            return [self(image) for image in images]
        red, green, blue = (
            torch.tensor(np.asarray(getattr(images, "pixels", images)) / 255)
            .float()
            .permute(2, 0, 1)[:, None]
        )
        variance = (0.01 + green / 2).square()
        fused = Fused(1 + 9 * red, 0.36 * variance, 0.64 * variance, torch.stack([1 - blue, blue], 1))
        unfamiliar = bool(blue.min() > 0.9)
        members = ("base", "<b>den</b>")
        return Result(
            fused, red.shape[1:], members, self.calibration, self.is_relative, float(blue.mean()), unfamiliar
        )


@pytest.fixture
def stub_predictor(monkeypatch):
    """Replace every model that the commands load with a `StubPredictor`."""
    predictor = StubPredictor()

    def create_relative(**_):
        predictor.is_relative = True
        predictor.calibration = Calibration(scenes=0)
        return predictor

    monkeypatch.setattr(Predictor, "from_pretrained", lambda *_, **__: predictor)
    monkeypatch.setattr(Predictor, "relative", create_relative)
    return predictor


@pytest.fixture
def save_photo(tmp_path):
    """Return a function that saves a 24×32 photo.

    With `stub_predictor`, its left half is at 1 m and its right half at 1 + 9 · red / 255.
    """

    def save_image(name, red=255, blue=0):
        pixels = np.full((24, 32, 3), (0, 0, blue), np.uint8)
        pixels[:, 16:] = red, 255, 255
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / name)
        return tmp_path / name

    return save_image


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    """Return a function that runs a command's function in `tmp_path`. An `InputError` propagates."""
    monkeypatch.chdir(tmp_path)

    def run_command(command, *arguments):
        app = typer.Typer()
        app.command()(command)
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    return run_command


@pytest.fixture(scope="session")
def rendered_clip(tmp_path_factory):
    """A clip of twelve 96×128 frames from a rendered room, with their true poses and depths."""
    size = (96, 128)
    directory = tmp_path_factory.mktemp("walk")
    room = synthetic.generate_room("office", np.random.default_rng(0))
    poses = [
        synthetic.create_pose(
            np.array([0.12 * index - 0.7, 0.01 * index - 1.5, 0.05 * index]), -0.01 * index, 0.25
        )
        for index in range(12)
    ]
    images, depths = zip(*(synthetic.render_room(room, pose, size) for pose in poses), strict=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(directory / f"{index}.png")
    np.savetxt(directory / "intrinsics.txt", synthetic.create_intrinsics(size))
    return SimpleNamespace(directory=directory, room=room, poses=poses, depths=depths)
