import numpy as np
import pytest
import torch
from PIL import Image

from sigmadepth.cli.predict import predict
from sigmadepth.common.errors import InputError
from sigmadepth.data.pairs import load_pairs
from sigmadepth.infer import Predictor
from sigmadepth.serve.uploads import ClickedPoint, Edits, _apply_points


@pytest.fixture(scope="module")
def predictor(trained_run):
    return Predictor.from_pretrained(trained_run, "cpu")


@pytest.fixture(scope="module")
def photo(rooms_list):
    return load_pairs(rooms_list)[0].rgb


def test_list_input_applies_measurements_per_image(predictor, photo, tmp_path):
    uncorrected = predictor(photo)
    points = np.array([[x, y, 1.1 * uncorrected.depth[y, x]] for x, y in [(10, 10), (50, 12), (30, 40)]])
    zones = 0.9 * uncorrected.depth[3::6, 4::8]
    np.savetxt(tmp_path / "a.txt", points)
    results = predictor(
        [photo] * 5,
        points=[torch.tensor(points), None, None, tmp_path / "a.txt", []],
        sensor_depth=[None, None, zones, None, None],
        sensor_noise=0.02,
    )
    with_points = uncorrected.with_points(points, 0.02)
    expected = [
        with_points,
        uncorrected,
        uncorrected.with_sensor_depth(zones, 0.02),
        with_points,
        uncorrected,
    ]
    for result, reference in zip(results, expected, strict=True):
        np.testing.assert_allclose(
            [result.depth, result.sigma], [reference.depth, reference.sigma], rtol=2e-2
        )
    assert [result.points_used for result in results[:2]] == [3, 0] and results[2].rejected.shape == (8, 8)
    assert (
        np.median(results[0].depth / uncorrected.depth)
        > 1.04
        > 0.96
        > np.median(results[2].depth / uncorrected.depth)
    )
    single_result = predictor(
        photo, points=points * [1, 1, 100], depth_scale=100, sensor_noise=np.full(3, 0.02)
    )
    np.testing.assert_allclose(single_result.depth, with_points.depth, rtol=1e-4)


def test_result_stores_thumbnail_of_large_photo(predictor):
    result = predictor(np.full((1500, 2000, 3), 7, np.uint8))
    assert result.photo.shape == (887, 1182, 3) and (result.photo == 7).all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"points": [None, [(900, 5, 2)], None]}, r"\.png: point 0 .* outside"),
        ({"points": [(5, 5, 2)] * 3}, "an array .* for each image"),
        ({"points": [None]}, "an entry for each"),
        ({"sensor_depth": "a.npy"}, "an entry for each"),
        ({"points": [[(5, 5, 2)]] * 3, "sensor_depth": np.ones((3, 8, 8))}, "not both"),
        ({"sensor_noise": 0.01}, "neither is given"),
    ],
)
def test_invalid_measurements_are_rejected_before_inference(predictor, photo, monkeypatch, options, cause):
    monkeypatch.setattr(predictor, "batch_size", 3)
    monkeypatch.setattr(predictor, "_predict", None)
    with pytest.raises(InputError, match=cause):
        predictor([photo] * 3, **options)


@pytest.mark.parametrize(
    ("name", "values", "noise", "cause"),
    [
        ("sensor_depth", np.full((90, 160), 4.0), None, "another aspect ratio"),
        ("sensor_depth", np.full((64, 48), 4.0), None, "orientation"),
        ("sensor_depth", np.full((8, 8), 4), None, "unit is not given"),
        ("sensor_depth", np.linspace(200, 400, 64).reshape(8, 8), None, "implausible"),
        ("sensor_depth", np.full((8, 8), 4.0), 0.9, "sensor_noise"),
        ("points", np.array([[20, 20, 4.0]]), 0.9, "sensor_noise"),
        ("points", np.array([[20, 20, 400.0]]), None, "median distance"),
        ("points", np.array([[20, 20, 4], [30, 30, 4], [40, 40, 1e308]]), None, "no distance from"),
    ],
)
def test_all_entry_points_reject_same_invalid_input(predictor, photo, tmp_path, name, values, noise, cause):
    np.save(tmp_path / "a.npy", values)
    method = getattr(predictor(photo), f"with_{name}")
    for argument in (values, tmp_path / "a.npy"):
        with pytest.raises(InputError, match=cause):
            predictor(photo, sensor_noise=noise, **{name: argument})
        with pytest.raises(InputError, match=cause):
            method(argument, noise)


def test_web_page_validates_distance_text(stub_predictor):
    result = stub_predictor(np.full((48, 64, 3), (85, 127, 0)))  # predicted at 4 m

    def apply_distances(*distances):
        points = [ClickedPoint(x=9 * index, y=20, distance=text) for index, text in enumerate(distances)]
        return _apply_points(result, Edits(points=points))

    for distances, cause in [
        (["4", "4", "1e308"], "no distance from"),
        (["40"], "rules that out"),
        (["4,000 mm"], "two ways"),
        (["4 steps"], "not a distance"),
    ]:
        with pytest.raises(InputError, match=cause):
            apply_distances(*distances)
    assert apply_distances(" 13.1 FT").depth[20, 0] == pytest.approx(4, rel=0.01)
    assert "times the predicted depth" in apply_distances("40 m").points_warning


def test_overflowing_distance_fails_only_one_photo(invoke, stub_predictor, tmp_path):
    for name, distance in [("a", 1e308), ("b", 4)]:
        Image.new("RGB", (64, 48), (85, 127, 0)).save(tmp_path / f"{name}.png")
        (tmp_path / f"{name}.csv").write_text(f"5,5,4\n20,20,4\n40,40,{distance}")
    photos = [tmp_path / "a.png", tmp_path / "b.png"]
    outcome = invoke(predict, *photos, "--points", tmp_path, "--model", "run", "--out", tmp_path / "out")
    assert outcome.exit_code == 1 and "a.csv: row 3" in outcome.stderr
    assert [path.name for path in tmp_path.glob("out/*_depth.npy")] == ["b_depth.npy"]
