import json

import numpy as np
import pytest
import typer
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from typer.testing import CliRunner

from sigmadepth.cli.data import check
from sigmadepth.common.errors import InputError
from sigmadepth.data.pairs import load_pairs
from sigmadepth.data.validation.check import DepthHistogram
from sigmadepth.data.validation.survey import scan_dataset


@pytest.fixture
def run_check(tmp_path):
    def run(*arguments):
        app = typer.Typer()
        app.command()(check)
        result = CliRunner().invoke(app, [*map(str, arguments), "--json", str(tmp_path / "report.json")])
        return result, json.loads((tmp_path / "report.json").read_text())

    return run


def test_check_computes_statistics_over_valid_pixels(tmp_path, save, photo, run_check):
    save("a.png", photo)
    save("a.npy", np.full((12, 16), 5.0))
    save("b.png", photo[:6, :10])
    save("b.npy", np.tile([0, 1.25], (6, 5)))
    source = save("list.csv", "rgb,depth,category\na.png,a.npy,[red]hall\nb.png,b.npy,den")
    result, report = run_check(source, "--sheet", tmp_path / "out/sheet.png")
    assert (result.exit_code, report["problems"], report["pairs"]) == (0, [], 2)
    assert (report["min_depth_m"], report["median_depth_m"]) == (1.25, 5)
    assert report["valid_fraction"] == (192 + 30) / (192 + 60)
    assert "[red]hall (1), den (1)" in result.output
    with Image.open(tmp_path / "out/sheet.png") as sheet:
        assert sheet.width > 4 * 240


def test_check_reports_cameras(save, save_pair, run_check):
    save_pair("a.png", "a.npy")
    source = save("list.csv", "rgb,depth,fov\na.png,a.npy,100\na.png,a.npy,60\na.png,a.npy,")
    result, report = run_check(source)
    assert report["cameras"] == [{"source": "the fov column", "fovs": {"100.0": 1, "60.0": 1}}]
    assert report["pairs_without_camera"] == 1
    assert "60.0° to 100.0° across, from the fov column (2); unknown (1)" in result.output
    for option in (["--fov", 53.1], ["--intrinsics", "16,16,7.5,5.5"]):
        result, _ = run_check(save("list.csv", "a.png,a.npy"), *option)
        assert "Cameras:     53.1° across, from the option (1)\n" in result.output


def test_check_reports_row_and_file_of_each_problem(save, save_pair, photo, run_check):
    save_pair("good.png", "good.npy")
    save("preview.png", photo)
    save("broken.png", "not a picture")
    rows = [
        "good.png,good.npy",
        "gone.png,good.npy",
        "good.png,",
        "good.png,preview.png",
        "broken.png,good.npy",
    ]
    result, report = run_check(save("list.csv", "\n".join(["rgb,depth", *rows])))
    assert result.exit_code == 1
    causes = [
        "gone.png: no such file",
        "has no depth file",
        "preview.png: is in colour",
        "broken.png: damaged",
    ]
    for row, (problem, cause) in enumerate(zip(sorted(report["problems"]), causes, strict=True), 3):
        assert f"list.csv, row {row}: " in problem and cause in problem and problem in result.output


def test_check_writes_source_error_to_json(tmp_path, run_check):
    result, report = run_check(tmp_path)
    assert (result.exit_code, report["pairs"], report["median_depth_m"]) == (1, 0, None)
    assert "no pairs" in report["problems"][0]


@pytest.mark.parametrize("sources", [["set"], ["set/train", "set/test"]])
def test_check_warns_about_overlap_between_splits(tmp_path, save_pair, run_check, sources):
    for directory in ["train/hall", "train/den", "test/hall", "test/loft"]:
        save_pair(f"set/{directory}/1.png", f"set/{directory}/1.npy")
    result, report = run_check(*(tmp_path / source for source in sources))
    assert (result.exit_code, report["shared_scenes"]) == (0, ["hall"])
    assert "2 image(s) in more than one split" in result.output


def test_scan_dataset_raises_all_problems_in_one_error(tmp_path, save, save_pair, metres):
    for stem in "abc":
        save_pair(f"{stem}.png", f"{stem}.npy")
    scan_dataset(load_pairs(tmp_path))
    save("a.npy", metres * 1000)
    save("c.png", "cut")
    with pytest.raises(InputError, match=r"(?s)2 problems.*a\.npy.*implausible.*c\.png"):
        scan_dataset(load_pairs(tmp_path))
    save("b.npy", metres * 0)
    with pytest.raises(InputError, match="no pair has a single pixel"):
        scan_dataset(load_pairs(tmp_path)[1:2])


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.floats(0.125, 1000, width=32), min_size=1), min_size=1, max_size=3))
def test_histogram_matches_exact_quantiles(maps):
    histogram = DepthHistogram()
    for values in maps:
        histogram.add_depth(np.array([0, *values], np.float32))
    expected = np.percentile(np.concatenate(maps), [50, 0, 100])
    assert list(histogram.compute_statistics().values()) == pytest.approx(expected, rel=1e-4)


def test_scan_dataset_reports_missing_file(save):
    with pytest.raises(InputError, match=r"list\.csv, row 2: .*gone\.png: no such file"):
        scan_dataset(load_pairs(save("list.csv", "rgb,depth\ngone.png,gone.npy")))


def test_check_counts_masked_pixels(tmp_path, save, save_pair, metres, run_check, caplog):
    for stem in "ab":
        save_pair(f"set/{stem}.png", f"set/{stem}.npy")
    metres[:9] = 10_000
    save("set/b.npy", metres)
    result, report = run_check(tmp_path / "set")
    assert (result.exit_code, report["max_depth_m"]) == (0, 6.75)
    assert (report["sky_pixels"], report["pairs_with_sky"], report["sky_fraction"]) == (144, 1, 0.375)
    assert "37.5% of pixels (144 in 1 pair(s))" in result.output
    with caplog.at_level("INFO"):
        scan_dataset(load_pairs(tmp_path / "set"))
    assert "(144 in 1 pair(s))" in caplog.text
    _, report = run_check(tmp_path / "set", "--max-depth", 6.5)
    assert (report["sky_pixels"], report["pairs_with_sky"], report["max_depth_m"]) == (144 + 32, 2, 6.25)


@pytest.fixture
def scene_warnings(save, run_check):
    def run(images, scenes=False):
        save("depth.npy", np.full((12, 16), 2.0))
        rows = ["rgb,depth,scene"]
        for number, image in enumerate(images):
            save(f"{number}.png", image[::4, ::4])
            rows.append(f"{number}.png,depth.npy,{number if scenes else ''}")
        _, report = run_check(save("list.csv", "\n".join(rows)))
        assert report["problems"] == []
        return [warning for warning in report["warnings"] if "guessed" in warning]

    return run


def test_check_warns_about_near_duplicates_across_scenes(panorama, scene_warnings):
    images = [panorama(seed)[:, left : left + 128] for seed in range(20) for left in (0, 3)]
    assert scene_warnings(images) == []
    images[1], images[39] = images[39], images[1]
    (warning,) = scene_warnings(images)
    assert "2 pair(s) of near-duplicate images" in warning and "0.png ~ 39.png, 1.png ~ 38.png" in warning
    assert scene_warnings(images, scenes=True) == []


def test_check_warns_about_shuffled_file_numbers(panorama, scene_warnings):
    (warning,) = scene_warnings([panorama(seed)[:, :128] for seed in range(200)])
    assert "in effect by image" in warning
