import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from sigmadepth.cli.predict import predict
from sigmadepth.common.errors import InputError
from sigmadepth.infer import Predictor

RUN = Path(__file__).parents[2] / "fixtures/format3_lens/run"


@pytest.fixture(scope="module")
def predictor():
    return Predictor.from_pretrained(RUN, "cpu", precision="float32")


@pytest.fixture
def frames():
    return np.random.default_rng(0).integers(30, 256, (2, 24, 32, 3), np.uint8)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def test_save_writes_and_replaces_the_files_of_predict(predictor, save_photo, invoke, tmp_path):
    photo = save_photo("hall.v1.png", blue=99)
    options = [
        "--fov",
        60,
        "--png",
        "--interval",
        0.5,
        "--weights",
        "--precision",
        "float32",
        "--device",
        "cpu",
    ]
    invoke(predict, photo, "--model", RUN, "--out", "command", *options)
    expected = read_files(tmp_path / "command")
    result = predictor(photo, fov=60)
    for directory in (tmp_path / "python", tmp_path / "command"):
        paths = result.save(directory, png_scale=1000, interval=0.5, weights=True, ply=True)
        assert read_files(directory) == expected
        assert {path.name for path in paths.values()} == set(expected)


def test_save_keeps_edited_files_and_those_of_other_images(predictor, frames, tmp_path):
    first, second = predictor(frames)

    def save_depth(result):
        return result.save(tmp_path, previews=False)["depth.npy"].name

    assert [save_depth(result) for result in (first, second, first)] == [
        "image_depth.npy",
        "image-2_depth.npy",
        "image_depth.npy",
    ]
    (tmp_path / "image_depth.npy").write_bytes(b"edited")
    assert save_depth(first) == "image-3_depth.npy"
    assert (tmp_path / "image_depth.npy").read_bytes() == b"edited"
    np.testing.assert_array_equal(np.load(tmp_path / "image-2_depth.npy"), second.depth)


def test_frames_are_named_by_their_index(predictor, frames, tmp_path):
    _, result = predictor.stream(frames)
    assert result.save(tmp_path, previews=False)["depth.npy"].name == "frame_000001_depth.npy"
    record = replace(result, source=Path("walk.mp4"), timestamp=0.5).save(tmp_path, previews=False)[
        "info.json"
    ]
    assert record.name == "walk_000001_info.json"
    assert json.loads(record.read_text())["timestamp"] == 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [({"name": "../up"}, "name must"), ({"ply": True}, "fov or intrinsics"), ({"interval": 0.999}, "scenes")],
)
def test_invalid_option_writes_nothing(predictor, frames, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        predictor(frames[0]).save(tmp_path / "out", **options)
    assert not list(tmp_path.rglob("*.npy"))
