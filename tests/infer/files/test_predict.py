import base64
import csv
import errno
import itertools
import json
import re
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sigmadepth.cli.predict import predict
from sigmadepth.common.errors import InputError
from sigmadepth.data.cameras.intrinsics import Intrinsics
from sigmadepth.infer import Predictor, Result
from sigmadepth.infer.files import clouds


@pytest.fixture
def run(invoke, stub_predictor):
    return lambda *arguments, out="out": invoke(predict, *arguments, "--model", "run", "--out", out)


def read_contents(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


def test_predict_output_matches_predictor(invoke, save_photo, trained_run):
    photo = save_photo("a.png")
    assert invoke(predict, photo, "--model", trained_run, "--out", "out").exit_code == 0
    result = Predictor.from_pretrained(trained_run)(photo)
    default_files = {"a_depth.npy", "a_sigma.npy", "a_preview.png", "a_info.json"}
    assert set(read_contents("out")) == default_files | (
        {"a_shape_sigma.npy"} if result.shape_calibrated else set()
    )
    assert json.loads(Path("out/a_info.json").read_text())["scale_sigma"] == result.scale_sigma > 0
    np.testing.assert_array_equal(np.load("out/a_depth.npy"), result.depth, strict=True)
    np.testing.assert_array_equal(np.load("out/a_sigma.npy"), result.sigma, strict=True)


def test_optional_outputs_have_expected_values_and_descriptions(run, save_photo):
    run(save_photo("a.png"), "--png", "--interval", 0.9, "--sigma-parts", "--weights", "--fov", 90)
    info = json.loads(Path("out/a_info.json").read_text())
    assert set(info["files"]) == set(read_contents("out")) - {"a_info.json"}
    assert (info["unit"], info["source"], info["members"][0]) == ("metres", "../a.png", "base")
    interval_factor = np.exp(1.6449 * 0.051)
    expected = {"depth": 10, "sigma": 0.51, "noise_sigma": 0.306, "disagreement_sigma": 0.408}
    for name, value in (expected | {"low": 10 / interval_factor, "high": 10 * interval_factor}).items():
        assert np.load(f"out/a_{name}.npy")[0, -1] == pytest.approx(value, rel=1e-4)
    assert np.load("out/a_weights.npy")[:, 0, -1].tolist() == [0, 1]
    with Image.open("out/a_depth.png") as png:
        assert np.unique(png).tolist() == [1000, 10000]


def read_ply(path):
    header, data = Path(path).read_bytes().split(b"end_header\n", 1)
    lines = [line.split() for line in header.decode().splitlines()]
    points = np.frombuffer(
        data,
        [
            (tokens[2], {"float": "<f4", "uchar": "u1"}[tokens[1]])
            for tokens in lines
            if tokens[0] == "property"
        ],
    )
    assert ["element", "vertex", str(len(points))] in lines
    return points


def test_point_cloud_uses_camera_and_drops_uncertain_points(run, save_photo):
    photo = save_photo("a.png")
    run(photo, "--ply", "--intrinsics", "20,40,11,3")
    assert read_ply("out/a_points.ply")[-1].tolist() == pytest.approx((10, 5, 10, 255, 255, 255, 0.51))
    run(photo, "--ply", "--fov", 90, "--max-sigma", 0.02)
    near_points = read_ply("out/a_points.ply")
    assert len(near_points) == 24 * 16 and near_points[0].tolist()[:3] == (-15.5 / 16, -11.5 / 16, 1)


def test_empty_point_cloud_logs_warning(run, save_photo, caplog):
    run(save_photo("a.png"), "--ply", "--fov", 90, "--max-sigma", 0.001)
    assert "--max-sigma is 0.001, but the minimum sigma / depth is 0.01." in caplog.text


def test_point_cloud_is_independent_of_strip_size(run, save_photo, monkeypatch):
    run(save_photo("a.png"), "--fov", 90, "--ply-step", 7)
    monkeypatch.setattr(clouds, "_STRIP_ROWS", 5)
    run("a.png", "--fov", 90, "--ply-step", 7, out="strips")
    assert read_contents("strips")["a_points.ply"] == read_contents("out")["a_points.ply"]


def test_reduced_decoding_writes_full_resolution_outputs(invoke, trained_run):
    Image.new("RGB", (1300, 1200), (0, 0, 255)).save("a.jpg")
    arguments = ["--model", trained_run, "--out", "out", "--fov", 90, "--ply-step", 100]
    assert re.search(r"took [\d.]+ s for each photo", invoke(predict, "a.jpg", *arguments).stdout)
    assert np.load("out/a_depth.npy").shape == (1200, 1300)
    points = read_ply("out/a_points.ply")
    assert len(points) == 12 * 13 and points["blue"].min() > 250


def test_calibrated_shape_sigma_is_written_and_filters_points(run, save_photo, monkeypatch):
    monkeypatch.setattr(Result, "shape_calibrated", True)
    monkeypatch.setattr(Result, "scale_sigma", 0.05)
    monkeypatch.setattr(Result, "shape_sigma", property(lambda result: result.sigma / 4))
    run(save_photo("a.png"), "--ply", "--fov", 90, "--max-sigma", 0.02)
    points = read_ply("out/a_points.ply")
    assert len(points) == 24 * 32 and points[-1].tolist()[-2:] == pytest.approx((0.51, 0.1275))
    assert np.load("out/a_shape_sigma.npy")[0, -1] == pytest.approx(0.1275)
    assert json.loads(Path("out/a_info.json").read_text())["scale_sigma"] == 0.05


def test_point_cloud_is_downsampled_by_step_or_voxel(run, invoke, save_photo):
    photo = save_photo("a.png")
    run(photo, "--ply", "--fov", 90, "--ply-step", 4)
    assert len(read_ply("out/a_points.ply")) == 6 * 8
    run(photo, "--ply", "--fov", 90, "--voxel", 100)
    # The four quarters of the photo lie in one voxel each.
    points = read_ply("out/a_points.ply")
    assert len(points) == 4 and points[-1].tolist() == pytest.approx((5, 3.75, 10, 255, 255, 255, 0.51))
    assert "use --ply-step" in invoke(predict, photo, "--out", "out", "--fov", 90, "--voxel", 1).stderr


def test_point_cloud_uses_exif_focal_length(run, save_photo):
    exif = Image.Exif()
    exif.get_ifd(0x8769)[0xA405] = 26
    Image.open(save_photo("plain.png")).save("phone.png", exif=exif.tobytes())
    outcome = run("phone.png", "plain.png", "--ply")
    assert outcome.exit_code == 1 and "plain.png: has no EXIF focal length" in outcome.stderr
    focal = 26 / np.hypot(36, 24) * 40
    assert read_ply("out/phone_points.ply")[-1]["x"] == pytest.approx(15.5 / focal * 10)


def test_point_cloud_rejects_panorama(run):
    Image.new("RGB", (64, 32), "grey").save("sphere.jpg", xmp=b'<a GPano:ProjectionType="equirectangular"/>')
    outcome = run("sphere.jpg", "--ply", "--fov", 90)
    assert outcome.exit_code == 1 and "is a panorama" in outcome.stderr
    assert run("sphere.jpg").exit_code == 0


@pytest.mark.parametrize(
    "text",
    [
        "20\n40\n11\n3\n",
        '# fx fy cx cy\n"20","40","11","3"',
        "20 0 11\r\n0 40 3\r\n0 0 1",
        "[[20,0,11],[0,40,3],[0,0,1]]",
    ],
)
def test_intrinsics_are_parsed_from_file(tmp_path, text):
    (tmp_path / "k.txt").write_text(text)
    assert Intrinsics.parse(str(tmp_path / "k.txt")) == Intrinsics(20, 40, 11, 3)


@pytest.mark.parametrize(
    ("intrinsics", "size", "message"),
    [
        ((18, 18, 11.8, 7.8), (480, 640), "not millimetres"),
        ((50, 50, 18, 12), (3000, 4000), "not millimetres"),
        ((1e6, 1e6, 320, 240), (480, 640), "implausible"),
        ((259, 259, 160, 120), (480, 640), "another resolution"),
        ((518, 519, 325, 253), (640, 480), "orientation"),
    ],
)
def test_intrinsics_inconsistent_with_image_size_are_rejected(intrinsics, size, message):
    with pytest.raises(InputError, match=message):
        Intrinsics(*intrinsics).get_intrinsics(*size)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("518.9,519.5,325.6,253.7", (480, 640)),  # Kinect
        ("721.5,721.5,609.6,172.9", (375, 1242)),  # KITTI
        ("1600,1600,2016,1512", (3024, 4032)),  # a phone's ultra-wide lens
        ("66000,66000,3000,2000", (4000, 6000)),  # 400 mm on a full-frame sensor
    ],
)
def test_intrinsics_of_real_cameras_are_accepted(text, size):
    assert Intrinsics.parse(text).get_intrinsics(*size) == Intrinsics(*map(float, text.split(",")))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--fov", 60, "--intrinsics", "20,40,11,3"], "either --fov or --intrinsics"),
        (["--fov", 1.2], "degrees"),
        (["--intrinsics", "0.58,1.92,0.5,0.5"], "in pixels"),
        (["--intrinsics", "20 0 11 0 40 3 11 3 1"], "matrix"),
        (["--intrinsics", "18,18,320,240"], "not millimetres"),
        (["--intrinsics", "5180,519,320,240"], "far apart"),
        (["--interval", 90], "probability"),
        (["--max-sigma", 0.1], "goes with --ply"),
        (["--voxel", 0.1], "goes with --ply"),
        (["--ply", "--voxel", 0], "in metres"),
        (["--sensor-noise", 0.1], "goes with --points"),
        (["--points", "gone.csv"], "no such file"),
        (["--points", ".", "--sensor-noise", 2], "share of depth"),
        (["--png-scale", 0], "above 0"),
        (["--kaggle", "a.png"], "was not written by sigmadepth"),
    ],
)
def test_invalid_options_are_rejected(run, save_photo, arguments, message):
    with pytest.raises(InputError, match=message):
        run(save_photo("a.png"), *arguments)


def test_png16_overflow_fails_and_preserves_earlier_results(run, save_photo):
    photo = save_photo("a.png")
    run(photo, "--png")
    before = read_contents("out")
    outcome = run(photo, "--png-scale", 10000)
    assert outcome.exit_code == 1 and "use a --png-scale below 6553" in outcome.output
    assert read_contents("out") == before


def test_invalid_files_are_reported_and_others_processed(run, save_photo):
    for index in range(10):
        save_photo(f"in/{index}.png")
    Path("in/3.png").write_bytes(Path("in/3.png").read_bytes()[:60])
    Path("in/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    outcome = run("in", "gone.jpg")
    assert outcome.exit_code == 1 and "9 of 12" in outcome.output
    assert all(name in outcome.stderr for name in ["in/3.png", "phone.HEIC", "gone.jpg"])
    assert len(list(Path("out").glob("*_depth.npy"))) == 9


def test_equal_stems_get_distinct_outputs_within_and_across_runs(run, save_photo):
    names = [
        "in/x/a.png",
        "in/y/a.png",
        "in/y/a.bmp",
        "in/x-a.png",
        "in/b.png",
        "in/b_noise.png",
        "later/b.png",
    ]
    for index, name in enumerate(names):
        save_photo(name, red=17 * index)
    for directory in ["in", "later", "in"]:
        assert run(directory, "--sigma-parts").exit_code == 0
    actual = {}
    for info in Path("out").glob("*_info.json"):
        depth = np.load(str(info).replace("info.json", "depth.npy"))
        actual[json.loads(info.read_text())["source"][3:]] = round((depth.max() - 1) / 0.6)
    assert actual == {name: index for index, name in enumerate(names)}
    assert len(read_contents("out")) == 7 * len(names)


def test_predicting_into_input_directory_is_idempotent_and_preserves_files(run, save_photo):
    save_photo("in/a.png")
    save_photo("in/b.png")
    save_photo("in/b_preview.png")
    np.save("in/a_depth.npy", np.full((24, 32), 7.0))
    before = read_contents("in")
    run("in", "--png", out="in")
    first_contents = read_contents("in")
    run("in", "--png", out="in")
    assert (
        read_contents("in") == first_contents
        and before.items() <= first_contents.items()
        and "a-2_depth.npy" in first_contents
    )


def test_rerun_removes_stale_outputs(run, save_photo):
    photo = save_photo("a.png")
    run(photo, "--interval", 0.9)
    run(photo, "--no-previews")
    assert set(read_contents("out")) == {"a_depth.npy", "a_sigma.npy", "a_info.json"}


def test_relative_outputs_are_not_labelled_as_metres(invoke, stub_predictor, save_photo):
    photo = save_photo("a.png")
    outcome = invoke(predict, photo, "--out", "out", "--png", "--fov", 60, "--sigma-parts")
    assert "relative depth" in outcome.stdout and "metres" not in outcome.output
    assert {name for name in read_contents("out") if "relative" not in name} == {
        "a_info.json",
        "a_preview.png",
    }
    assert "a_relative.npy" in read_contents("out") and b"metres" not in b"".join(
        read_contents("out").values()
    )
    with pytest.raises(InputError, match="--interval needs calibrated depth"):
        invoke(predict, photo, "--out", "out", "--interval", 0.9)


def test_ood_photos_are_flagged(run, save_photo):
    outcome = run(save_photo("sky.png", blue=255), save_photo("room.png"))
    assert "sky.png: unfamiliar" in outcome.output and "room.png" not in outcome.output
    assert json.loads(Path("out/sky_info.json").read_text())["unfamiliar"] is True


def test_kaggle_submission_has_expected_ids_and_depths(run, save_photo):
    run(save_photo("test_000001_rgb.png", red=100), save_photo("=1+1.png"), "--kaggle", "submission.csv")
    rows = list(csv.DictReader(Path("submission.csv").read_text().splitlines()))
    assert [row["id"] for row in rows] == ["test_000001_depth", "'=1+1_depth"]
    text = zlib.decompress(base64.b64decode(rows[0]["Depths"])).decode()
    assert text.split(",") == (["1.00"] * 16 + ["4.53"] * 16) * 24


@pytest.mark.parametrize(
    "arguments", [["a.png", "b.png", "--ply"], ["a.png", "damaged.png"], ["a.png", "missing.png"]]
)
def test_failed_command_preserves_earlier_submission(run, save_photo, arguments, caplog):
    run(save_photo("a.png"), save_photo("b.png"), "--kaggle", "submission.csv")
    Path("damaged.png").write_text("no image")
    before = read_contents(".")
    assert run(*arguments, "--kaggle", "submission.csv").exit_code == 1
    assert read_contents(".") == before and "submission.csv was not written" in caplog.text
    assert run("a.png", "--kaggle", "submission.csv").exit_code == 0
    assert len(Path("submission.csv").read_text().splitlines()) == 2


def test_new_submission_requires_at_least_one_row(run, save_photo, caplog):
    run(save_photo("a.png"), "--ply", "--kaggle", "submission.csv")
    assert not Path("submission.csv").exists()
    run("a.png", "missing.png", "--kaggle", "submission.csv")
    assert len(Path("submission.csv").read_text().splitlines()) == 2 and "is incomplete" in caplog.text


@pytest.mark.parametrize("failing_index", range(8))
def test_earlier_results_are_restored_after_failed_move(run, save_photo, monkeypatch, failing_index):
    run(save_photo("a.png"), "--png", "--no-previews")
    before = read_contents("out")
    replace = Path.replace
    indices = itertools.count()

    def replace_or_fail(source, target):
        if next(indices) == failing_index:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    assert "No space left" in run("a.png", "--png-scale", 100, "--no-previews").stderr
    assert read_contents("out") == before
