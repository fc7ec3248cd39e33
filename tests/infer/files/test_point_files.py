import json
import re
import shlex
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sigmadepth.cli.predict import predict
from sigmadepth.common.errors import InputError
from sigmadepth.data.formats.video import write_video

# With `stub_predictor`, depth rises from 3 m on the left to 5.2 m on the right, and sigma is 0.51 m.
RED = np.tile(np.arange(57, 121), (48, 1))
DEPTH = 1 + 9 * RED / 255


@pytest.fixture
def run(invoke, stub_predictor):
    return lambda *arguments: invoke(predict, *arguments, "--model", "run", "--out", "out")


def create_parent_directory(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return name


def write_photo(name):
    Image.fromarray(np.dstack([RED, 0 * RED + 255, 0 * RED]).astype(np.uint8)).save(
        create_parent_directory(name)
    )
    return name


def write_table(name, factor, extra_rows=""):
    rows = [f"{x},{y},{factor * DEPTH[y, x]:.4f}" for x in range(4, 64, 11) for y in range(4, 48, 13)]
    Path(create_parent_directory(name)).write_text("\n".join(["x,y,metres", *rows, extra_rows]))
    return name


def write_depth_png(name, factor):
    Image.fromarray((1000 * factor * DEPTH[2::4, 2::4]).astype(np.uint16)).save(create_parent_directory(name))
    return name


def read_depth_factors():
    """Return the ratio of each result's depth to the uncorrected prediction, by stem."""
    files = Path("out").glob("*_depth.npy")
    return {file.name[:-10]: round(float(np.median(np.load(file) / DEPTH)), 1) for file in files}


def read_info(stem):
    return json.loads(Path(f"out/{stem}_info.json").read_text())


def test_points_correct_depth_and_outlier_is_reported(run):
    outcome = run(
        write_photo("a.png"), "--points", write_table("tape.csv", 1.2, "20,24,40"), "--sensor-noise", 0.02
    )
    assert outcome.exit_code == 0 and read_depth_factors() == {"a": 1.2}
    assert np.median(np.load("out/a_sigma.npy")) < 0.4
    assert "rejected 1 of 25" in outcome.output and "row 26, x 20, y 24: measured 40 m" in outcome.output
    points = read_info("a")["points"]
    assert [points[key] for key in ("source", "used", "rejected", "sensor_noise")] == [
        "../tape.csv",
        24,
        1,
        0.02,
    ]
    expected = {
        "row": 26,
        "x": 20,
        "y": 24,
        "metres": 40,
        "depth": pytest.approx(1.2 * DEPTH[24, 20], rel=0.05),
    }
    assert points["rejected_points"] == [expected]
    assert np.load("out/a_rejected.npy").tolist() == [False] * 24 + [True]
    preview = np.asarray(Image.open("out/a_preview.png"))
    assert preview[8 + round(24.5 * 8.75), 8 + round(20.5 * 8.75) - 1].tolist() == [255, 23, 68]


def test_rerun_replaces_results_unless_points_are_invalid(run, snapshot_directory):
    run(write_photo("a.png"), "--points", write_table("a.csv", 1.2))
    run("a.png", "--points", write_table("a.csv", 0.9))
    assert read_depth_factors() == {"a": 0.9}
    before = snapshot_directory(Path("out"))
    for invalid_table in [("a.csv", 1, "70,5,3"), ("a.csv", 100)]:
        outcome = run("a.png", "--points", write_table(*invalid_table))
        assert (
            outcome.exit_code == 1 and "a.csv" in outcome.stderr and snapshot_directory(Path("out")) == before
        )
    run("a.png", "--points", "out/a_depth.npy")
    assert before.items() <= snapshot_directory(Path("out")).items()
    run("a.png")
    assert read_info("a")["points"] is None and not Path("out/a_rejected.npy").exists()


@pytest.mark.parametrize("directory", ["points", "in/measured", "in"])
def test_points_directory_is_matched_by_name_at_any_location(run, directory):
    for name in ["x/a", "y/a", "b", "c", "d", "e"]:
        write_photo(f"in/{name}.png")
    write_table(f"{directory}/x/a.csv", 1.1)
    write_table(f"{directory}/y/A_points.txt", 1.2)
    write_depth_png(f"{directory}/b_lidar.png", 0.9)
    Path(directory, "c.csv").write_text("x,y,metres\n")
    write_table(f"{directory}/e.png.csv", 0.8)
    for name in ["x/a.csv", "y/A_points.txt", "e.png.csv"]:  # the scale must not apply to a stated unit
        Path(directory, name).write_text(re.sub(r"(\.\d+)", r"\1 m", Path(directory, name).read_text()[11:]))
    if directory != "in":
        write_photo(f"{directory}/sketch.png")
    outcome = run("in", "--points", directory, "--depth-scale", 1000, "--no-previews")
    assert outcome.exit_code == 0 and "6 of 6" in outcome.output
    assert read_depth_factors() == {"x-a": 1.1, "y-a": 1.2, "b": 0.9, "c": 1, "d": 1, "e": 0.8}
    assert re.findall(r"(\w).png: has no points", outcome.output) == ["c", "d"]
    assert np.load("out/b_rejected.npy").shape == (12, 16)


def test_frames_are_matched_by_nearest_timestamp(run):
    for time, factor in [(1.000, 1.1), (1.033, 1.2)]:
        write_photo(f"rgb/{1700000000 + time:.3f}.png")
        write_depth_png(f"depth/{1700000000.004 + time:.3f}.png", factor)
    write_table("depth/notes.txt", 1)
    run("rgb", "--points", "depth", "--layout", "nyu", "--no-previews")
    assert read_depth_factors() == {"1700000001.000": 1.1, "1700000001.033": 1.2}


@pytest.mark.parametrize("name", ["IMG_{:04}", "{}"])
def test_frame_numbers_are_not_parsed_as_timestamps(run, name):
    for number in (10, 20, 30, 40):
        write_photo(f"in/{name.format(number)}.png")
        write_table(f"points/{name.format(number + 1)}.csv", 1.2)
    with pytest.raises(InputError, match="no points for any of the photos"):
        run("in", "--points", "points")


def test_ambiguous_or_unrelated_points_are_rejected(run):
    for name in ["x/a", "y/a", "b", "c"]:
        write_photo(f"in/{name}.png")
    write_table("points/a.csv", 1.1)
    write_table("points/b.csv", 1.1)
    write_depth_png("points/b_depth.png", 1)
    write_table("points/c.csv", 1.1)
    outcome = run("in", "--points", "points", "--no-previews")
    assert outcome.exit_code == 1 and read_depth_factors() == {"c": 1.1}
    assert outcome.stderr.count("matches 2 photos") == 2 and "could be any of" in outcome.stderr
    with pytest.raises(InputError, match="for one photo, but there are 4"):
        run("in", "--points", "points/c.csv")
    write_table("other/kitchen_1.csv", 1)
    write_table("other/kitchen_2.csv", 1)
    with pytest.raises(InputError, match="no points for any of the photos"):
        run(write_photo("hall_1.png"), write_photo("hall_2.png"), "--points", "other")


def test_points_for_video_are_rejected(run):
    pytest.importorskip("av")
    write_video(Path("walk.mp4"), np.zeros((2, 48, 64, 3), np.uint8), Fraction(10))
    outcome = run("walk.mp4", "--points", write_table("walk.csv", 1))
    assert outcome.exit_code == 1 and "not for a video" in outcome.stderr and read_depth_factors() == {}


def test_points_convert_relative_depth_to_metres_per_photo(invoke, stub_predictor):
    write_photo("in/a.png")
    write_photo("in/b.png")
    write_table("points/a.csv", 3)
    outcome = invoke(predict, "in", "--points", "points", "--out", "out", "--ply", "--fov", 60)
    assert "in metres for 1 and relative depth (no unit) for 1 of 2" in outcome.output
    assert read_depth_factors() == {"a": 3} and [read_info(stem)["unit"] for stem in "ab"] == [
        "metres",
        "relative",
    ]
    assert {path.name for path in Path("out").glob("*.ply")} == {"a_points.ply", "b_relative_points.ply"}
    assert not read_info("a")["calibrated"] and "not calibrated" in read_info("a")["files"]["a_sigma.npy"]


def test_along_ray_distances_are_converted_to_depth(run):
    Path("a.csv").write_text(f"0,0,{DEPTH[0, 0] * np.sqrt(1 + (31.5 / 32) ** 2 + (23.5 / 32) ** 2)}")
    run(write_photo("a.png"), "--points", "a.csv", "--along-ray", "--fov", 90)
    assert read_depth_factors() == {"a": 1} and not Path("out/a_points.ply").exists()
    assert "pass --fov or --intrinsics" in run("a.png", "--points", "a.csv", "--along-ray").stderr


def test_points_documentation_examples_run(cli, trained_run, rooms_copy, rewrite_list, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (Path(__file__).parents[3] / "docs/points.md").read_text("utf-8")
    blocks = {
        kind: "".join(re.findall(rf"```{kind}\n(.*?)```", text, re.DOTALL))
        for kind in ("csv", "sh", "python")
    }
    shutil.copytree(trained_run, "my_run")
    for name in ["hall.jpg", "photos/kitchen.jpg"]:
        Image.open(write_photo(name)).resize((640, 480)).save(name)
    Path("hall.csv").write_text(blocks["csv"])
    write_depth_png("lidar/kitchen.png", 1)
    rewrite_list(rooms_copy, lambda rows: rows[:2])
    for line in blocks["sh"].replace("test.csv", str(rooms_copy)).splitlines():
        assert cli(*shlex.split(line)[1:]).exit_code == 0, line
    namespace = {}
    exec(blocks["python"], namespace)
    assert namespace["result"].rejected.shape == (2,)
