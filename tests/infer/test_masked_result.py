import base64
import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from sigmadepth.cli.predict import predict
from sigmadepth.common.colours import MISSING_COLOUR
from sigmadepth.common.scene_region import SceneRegion
from sigmadepth.data.formats.images import read_image
from sigmadepth.data.pairs import load_pairs, read_pair
from sigmadepth.data.samples import PairSamples
from sigmadepth.ensemble.members import Prediction
from sigmadepth.infer import Predictor
from sigmadepth.infer.inputs import crop_prediction

RUN = Path(__file__).parents[1] / "fixtures/f111cb5_trained/run"
BARS = ((0, 0), (11, 11))
BOX = np.s_[..., 11:-11]


@pytest.fixture(scope="module")
def predictor():
    return Predictor.from_pretrained(RUN, "cpu")


@pytest.fixture
def scene(rooms_list):
    return read_image(load_pairs(rooms_list)[0].rgb)


def add_bars(pixels):
    return np.pad(pixels, [*BARS, (0, 0)])


def add_transparency(pixels, hidden_colour):
    rgba = np.dstack([pixels, np.full(pixels.shape[:2], 255, np.uint8)])
    rgba[:20, :30] = rgba[:, -5:] = (*hidden_colour, 0)
    return rgba


def get_maps(result):
    names = ["depth", "sigma", "shape_sigma", "noise_sigma", "disagreement_sigma", "weights"]
    return [*(getattr(result, name) for name in names), *result.interval(0.5)]


@pytest.mark.parametrize("is_transparent", [False, True])
def test_padded_scene_matches_unpadded_prediction(predictor, scene, is_transparent):
    pixels = np.dstack([scene, np.full(scene.shape[:2], 255, np.uint8)]) if is_transparent else scene
    result = predictor(add_bars(pixels))
    expected = predictor(scene)
    assert expected.valid.all() and expected.valid.shape == scene.shape[:2]
    np.testing.assert_array_equal(result.valid, np.pad(expected.valid, BARS), strict=True)
    for actual_map, expected_map in zip(get_maps(result), get_maps(expected), strict=True):
        np.testing.assert_array_equal(actual_map[BOX], expected_map, strict=True)
        assert np.isnan(actual_map[..., ~result.valid]).all()
    assert (result.ood_score, result.scale_sigma) == (expected.ood_score, expected.scale_sigma)


def test_colour_of_transparent_pixels_has_no_effect(predictor, scene):
    first, second = (predictor(add_transparency(scene, colour)) for colour in [(255, 0, 0), (0, 0, 255)])
    np.testing.assert_array_equal(first.depth, second.depth)
    np.testing.assert_array_equal(first.photo, second.photo)
    np.testing.assert_array_equal(np.isfinite(first.depth), add_transparency(scene, (0, 0, 0))[..., 3] > 0)


def test_large_jpeg_has_exact_valid_box(predictor, scene, tmp_path):
    large = np.asarray(Image.fromarray(scene).resize((1300, 1000)))
    Image.fromarray(np.pad(large, [(151, 151), (0, 0), (0, 0)])).save(tmp_path / "a.jpg")
    assert np.flatnonzero(predictor(tmp_path / "a.jpg").valid[:, 0]).tolist() == list(range(151, 1151))


def test_points_correct_scene_and_are_rejected_on_bars(predictor, scene):
    unpadded = predictor(scene)
    points = np.array([[x, y, 1.1 * unpadded.depth[y, x]] for x, y in [(5, 5), (40, 30), (20, 40)]])
    shifted = points + np.array([11, 0, 0])
    result = predictor(add_bars(scene), points=[[2, 2, 5], *shifted[:2]])
    assert result.rejected.tolist() == [True, False, False]
    result = result.with_points(shifted[2:])
    assert result.points_used == 3
    np.testing.assert_array_equal(result.valid, np.pad(unpadded.valid, BARS))
    np.testing.assert_array_equal(np.isfinite(result.depth), result.valid)
    np.testing.assert_allclose(result.depth[BOX], unpadded.with_points(points).depth, rtol=1e-3)


def test_sensor_map_is_cropped_to_scene(predictor, scene):
    unpadded = predictor(scene)
    sensor = 1.1 * unpadded.depth
    result = predictor(add_bars(scene), sensor_depth=np.pad(sensor, BARS, constant_values=9))
    assert result.rejected[~result.valid].all()
    np.testing.assert_allclose(result.depth[BOX], unpadded.with_sensor_depth(sensor).depth, rtol=1e-2)


def test_all_output_files_mark_invalid_pixels(invoke, scene):
    rgba = add_transparency(scene, (255, 0, 0))
    valid = rgba[..., 3] > 0
    Image.fromarray(rgba).save("a.png")
    options = ["--png", "--interval", 0.5, "--sigma-parts", "--weights", "--fov", 90, "--kaggle", "rows.csv"]
    assert "have no depth" in invoke(predict, "a.png", "--model", RUN, "--out", "out", *options).stdout
    for name in ["depth", "sigma", "shape_sigma", "noise_sigma", "low", "high", "weights"]:
        assert (np.isfinite(np.load(f"out/a_{name}.npy")) == valid).all()
    np.testing.assert_array_equal(np.asarray(Image.open("out/a_depth.png")) > 0, valid)
    assert (np.asarray(Image.open("out/a_preview.png")) == MISSING_COLOUR).all(2).mean() > 0.1
    info = json.loads(Path("out/a_info.json").read_text())
    assert (info["valid_fraction"], info["valid_box"]) == (valid.mean(), [0, 0, 59, 48])

    header, data = Path("out/a_points.ply").read_bytes().split(b"end_header\n")
    assert f"element vertex {valid.sum()}\n".encode() in header
    x, y, z = np.frombuffer(data, "<f4", 3)
    assert (x / z, y / z) == pytest.approx(((30 - 31.5) / 32, -23.5 / 32))

    row = Path("rows.csv").read_text().splitlines()[1].split(",")[1]
    submitted = np.array(zlib.decompress(base64.b64decode(row)).decode().split(","), float)
    assert submitted.size == valid.size and (submitted > 0).all()


def test_bars_of_compressed_video_are_invalid(invoke, scene):
    av = pytest.importorskip("av")
    with av.open("a.mp4", "w") as container:
        stream = container.add_stream("libx264", 10, width=86, height=48, options={"crf": "23"})
        for shift in range(3):
            frame = av.VideoFrame.from_ndarray(add_bars(np.roll(scene, shift, 1)), format="rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    assert invoke(predict, "a.mp4", "--model", RUN, "--out", "out").exit_code == 0
    assert (np.isfinite(np.load("out/a_depth.npy")) == np.pad(np.ones((48, 64), bool), BARS)).all()


def test_training_samples_are_cropped_like_predictions(rooms_copy):
    pairs = load_pairs(rooms_copy)[:1]
    expected = PairSamples(pairs, (24, 32), (24, 32))[0]
    Image.fromarray(add_bars(read_pair(pairs[0])[0])).save(pairs[0].rgb, "PNG")
    Image.fromarray(np.pad(np.asarray(Image.open(pairs[0].depth)), BARS, constant_values=900)).save(
        pairs[0].depth
    )
    for name, values in PairSamples(pairs, (24, 32), (24, 32))[0].items():
        np.testing.assert_array_equal(values, expected[name])


@pytest.mark.parametrize("size", [(40, 80), (20, 40), (40, 40)])
def test_external_prediction_of_any_size_is_cropped_to_scene(size):
    depth = torch.full(size, torch.nan)
    depth[:, size[1] // 4 : -size[1] // 4] = 2
    cropped = crop_prediction(
        Prediction(depth, depth / 2), SceneRegion((40, 80), slice(0, 40), slice(20, 60))
    )
    assert cropped.depth.shape == cropped.variance.shape == (size[0], size[0])
    assert (cropped.depth == 2).all() and (cropped.variance == 1).all()
