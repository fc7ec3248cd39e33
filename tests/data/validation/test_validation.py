"""Registration and units are validated by content, with the same result at every entry point."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

from sigmadepth.common.errors import InputError
from sigmadepth.data.pairs import load_pairs, read_pair
from sigmadepth.data.synthetic import write_rooms
from sigmadepth.data.validation.check import check_data
from sigmadepth.data.validation.registration import find_misregistration
from sigmadepth.data.validation.survey import scan_dataset
from sigmadepth.train.calibration import calibrate


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    """Ten rendered rooms with two views each, as (scene, image, depth)."""
    pairs = load_pairs(write_rooms(tmp_path_factory.mktemp("rooms"), scenes=10, size=(72, 96), seed=3))
    return [(f"room{index // 2}", *read_pair(pair)) for index, pair in enumerate(pairs)]


@pytest.fixture
def write_list(frames, tmp_path):
    def write(transform, scene=None, scene_scale=1000):
        """Apply `transform` to the depth of `scene`, or of all scenes."""
        rows = ["rgb,depth,scene,depth_scale"]
        for index, (name, image, depth) in enumerate(frames):
            depth = transform(depth) if scene in (None, name) else depth
            Image.fromarray(image).save(tmp_path / f"rgb{index}.png")
            Image.fromarray(np.uint16(1000 * depth)).save(tmp_path / f"depth{index}.png")
            rows.append(f"rgb{index}.png,depth{index}.png,{name},{scene_scale if name == scene else 1000}")
        (tmp_path / "list.csv").write_text("\n".join(rows))
        return tmp_path / "list.csv"

    return write


def warp_depth(depth, view=1.0, right=0.0, down=0.0):
    height, width = depth.shape
    matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), 0, 1 / view)
    matrix[:, 2] += right * width, down * height
    return cv2.warpAffine(depth, matrix, (width, height), flags=cv2.INTER_NEAREST)


def list_problems(source):
    return check_data([source])[0]["problems"]


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda depth: warp_depth(depth, 1.43), "1.42 times as wide"),
        (lambda depth: warp_depth(depth, 0.85), "0.85 times as wide"),
        (lambda depth: warp_depth(depth, right=0.0625), "+6% of the width and +0%"),
        (lambda depth: warp_depth(depth, down=-0.125), "-12% of the height"),
        (np.fliplr, "is mirrored"),
        (np.flipud, "is flipped vertically"),
    ],
)
def test_misregistration_error_names_transform(write_list, transform, expected):
    (problem,) = (problem for problem in list_problems(write_list(transform)) if "registered" in problem)
    assert "the depth is not registered" in problem and expected in problem


def test_misregistration_error_names_scene(write_list):
    (problem,) = list_problems(write_list(lambda depth: warp_depth(depth, 1.43), "room4"))
    assert "scene 'room4' is not registered" in problem


def test_registered_or_uninformative_frames_are_accepted(frames, write_list):
    assert list_problems(write_list(lambda depth: depth[1::3, 1::3])) == []
    random = np.random.default_rng(0)
    for degrade in [
        lambda image, depth: (image, depth),
        lambda image, depth: (image, depth * (random.random(depth.shape) < 0.05)),
        lambda image, depth: (image, depth * (random.random(depth.shape) < 0.4)),
        lambda image, depth: (np.full_like(image, 90), depth),
        lambda image, depth: (random.integers(0, 9, image.shape, np.uint8), depth),
        lambda image, depth: (image, np.ones_like(depth)),
        lambda image, depth: (image[::6, ::6], depth[::6, ::6]),
    ]:
        assert find_misregistration(degrade(*frame[1:]) for frame in frames[:4]) is None


@pytest.mark.parametrize("factor", [0.1, 0.3048, 3.281, 5])
def test_unit_outlier_scene_is_rejected(write_list, factor):
    (problem,) = list_problems(write_list(lambda depth: factor * depth, "room7"))
    assert "1 scene(s) appear to be in another unit" in problem and "room7" in problem


def test_declared_unit_is_accepted(write_list, tmp_path):
    assert list_problems(write_list(lambda depth: depth, "room7", scene_scale=200)) == []
    source = write_list(lambda depth: 5 * depth, "room7")
    for names, problem_count in [("room1\n", 1), ("room1\r\n Room7\r\n", 0), ("*", 0)]:
        (tmp_path / "verified_units.txt").write_text(names, "utf-8-sig")
        assert len(list_problems(source)) == problem_count


@pytest.mark.parametrize(
    ("transform", "scene", "expected"),
    [
        (lambda depth: 5 * depth, "room7", "another unit"),
        (lambda depth: warp_depth(depth, 1.43), None, "not registered"),
    ],
)
def test_all_entry_points_reject_invalid_data(
    cli, trained_run, frames, write_list, tmp_path, transform, scene, expected
):
    source = write_list(transform, scene)
    (predictions := tmp_path / "predictions").mkdir()
    for index, (_, _, depth) in enumerate(frames):
        np.save(predictions / f"rgb{index}.npy", depth)
    assert cli("data", "check", source, "--json", tmp_path / "check.json").exit_code == 1
    assert expected in json.loads((tmp_path / "check.json").read_text())["problems"][-1]
    for command in [
        ("train", "--preset", "tiny", "--out", tmp_path / "run"),
        ("calibrate", f"external={predictions}", "--out", tmp_path / "run"),
        ("evaluate", trained_run),
        ("evaluate", predictions),
        ("report", trained_run, "--out", tmp_path / "report.html"),
        ("ood", "evaluate", trained_run, "--ood", tmp_path),
    ]:
        result = cli(*command, "--data", source)
        assert result.exit_code == 1 and expected in " ".join(result.output.split()), command
    pairs = load_pairs(source)
    images, depths = zip(*map(read_pair, pairs), strict=True)
    with pytest.raises(InputError, match=expected):
        scan_dataset(pairs)
    with pytest.raises(InputError, match=expected):
        calibrate({"external": depths}, (images, depths), tmp_path / "run")
