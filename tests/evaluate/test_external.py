from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.stats import norm

from sigmadepth.cli.predict import predict
from sigmadepth.common.errors import InputError
from sigmadepth.data.pairs import load_pairs
from sigmadepth.evaluate.external import score_predictions
from sigmadepth.infer.files.prediction_directory import PredictionDirectory
from sigmadepth.report.tables import build_prediction_tables

RAMP = np.linspace(1, 3, 24 * 32, dtype=np.float32).reshape(24, 32)
GROUND_TRUTH = {"hall": RAMP, "den": 2 * RAMP[::-1]}


@pytest.fixture
def pairs(tmp_path, save_photo):
    """Two rooms with identical file names."""
    for room, depth in GROUND_TRUTH.items():
        save_photo(f"data/{room}/rgb_1.png", red=255 if room == "hall" else 100)
        np.save(tmp_path / f"data/{room}/depth_1.npy", depth)
    return load_pairs(tmp_path / "data")


@pytest.fixture
def write_predictions(tmp_path):
    def write_files(name, transform):
        for room, depth in GROUND_TRUTH.items():
            path = tmp_path / "tool" / name.format(room)
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix == ".npy":
                np.save(path, transform(depth))
            else:
                Image.fromarray(transform(depth)).save(path)
        return tmp_path / "tool"

    return write_files


@pytest.mark.parametrize(
    ("name", "transform", "options", "rel"),
    [
        ("{}/rgb_1.npy", lambda depth: 1.1 * depth, {}, 0.1),
        ("{}_rgb_1_pred.npy", lambda depth: 1.1 * depth.reshape(12, 2, 16, 2).mean((1, 3)), {}, 0.1),
        ("{}/depth_1.png", lambda depth: np.uint16(1.1 * 5000 * depth), {"scale": 5000}, 0.1),
        ("{}/1.npy", lambda depth: 900 * depth, {"align": "median"}, 0),
        ("{}/1_relative.npy", lambda depth: depth / 100, {}, 0),
        ("{}/1_disp.npy", lambda depth: 40 / depth - 9, {"align": "inverse"}, 0),
    ],
)
def test_score_predictions_supports_common_formats(pairs, write_predictions, name, transform, options, rel):
    summary = score_predictions(write_predictions(name, transform), pairs, **options)
    metrics = summary["methods"]["predictions"]
    assert summary["images"] == 2
    assert (metrics["rel"], metrics["delta1"]) == pytest.approx((rel, 1), abs=0.002)
    assert ("aligned" in build_prediction_tables(summary)[0].note) == (rel == 0)


def test_holes_count_as_errors(pairs, write_predictions):
    summary = score_predictions(
        write_predictions("{}/1.npy", lambda depth: np.where(np.arange(32) < 8, np.nan, depth)), pairs
    )
    assert (summary["holes"], summary["methods"]["predictions"]["delta1"]) == (0.25, 0.75)


@pytest.mark.parametrize(
    ("name", "transform", "message"),
    [
        ("1.npy", lambda depth: depth, "matches 2 images"),
        ("{}/2.npy", lambda depth: depth, "the prediction for .*den/rgb_1.png is not in"),
        ("{}/1.png", lambda depth: np.uint16(256 * depth), "--prediction-scale"),
        ("{}/1_disp.npy", lambda depth: 1 / depth, r"need align \(--align\)"),
        ("{}/1.npy", lambda depth: depth.T, "lies across"),
    ],
)
def test_score_predictions_rejects_invalid_files(pairs, write_predictions, name, transform, message):
    with pytest.raises(InputError, match=message):
        score_predictions(write_predictions(name, transform), pairs)


def test_ground_truth_is_not_matched_as_prediction(tmp_path, pairs):
    with pytest.raises(InputError, match="is not in"):
        score_predictions(tmp_path / "data", pairs)


def test_predict_outputs_are_matched_with_sigma(pairs, invoke, stub_predictor):
    invoke(predict, "data", "--model", "run", "--out", "out", "--png", "--interval", 0.9)
    summary = score_predictions(Path("out"), pairs)
    errors = [
        np.abs(np.load(f"out/{room}-rgb_1_depth.npy") - target).mean()
        for room, target in GROUND_TRUTH.items()
    ]
    assert summary["methods"]["predictions"]["mae"] == pytest.approx(np.mean(errors))
    assert [table.title for table in build_prediction_tables(summary)] == [
        "Depth",
        "Uncertainty",
        "Worst images",
    ]


@pytest.mark.parametrize(
    ("factor", "options"),
    [
        (1, {}),
        (1000, {"scale": 1000}),
        (1000, {"scale": 1000, "align": "median"}),
        (7, {"align": "median"}),
    ],
)
def test_sigma_is_scaled_with_depth(pairs, write_predictions, factor, options):
    noise = np.random.default_rng(0).permutation(norm.ppf((np.arange(768) + 0.5) / 768)).reshape(24, 32)
    write_predictions("{}/1.npy", lambda depth: factor * depth * np.exp(0.05 * noise))
    directory = write_predictions(
        "{}/1_sigma.npy", lambda depth: 0.05 * factor * depth * np.exp(0.05 * noise)
    )
    metrics = score_predictions(directory, pairs, **options)["methods"]["predictions"]
    assert metrics["coverage90"] == pytest.approx(0.9, abs=0.015)


def test_sigma_is_scored_only_if_all_predictions_have_it(pairs, write_predictions):
    write_predictions("{}/1.npy", lambda depth: 1.1 * depth)
    directory = write_predictions("{}/1_sigma.npy", lambda depth: 0.1 * depth)
    (directory / "den/1_sigma.npy").unlink()
    summary = score_predictions(directory, pairs)
    assert "pavpu" not in summary["methods"]["predictions"] and summary["verdicts"] == {}


@pytest.mark.parametrize("options", [{"scale": 1000}, {"align": "median"}])
def test_sigma_unit_mismatch_is_rejected(pairs, write_predictions, options):
    write_predictions("{}/1.png", lambda depth: np.uint16(1000 * depth))
    with pytest.raises(InputError, match="must be in the unit of"):
        score_predictions(write_predictions("{}/1_sigma.npy", lambda depth: 0.1 * depth), pairs, **options)


@pytest.mark.parametrize(
    ("name", "transform", "align", "message"),
    [
        ("{}/1_disp.npy", lambda depth: 1 / depth, "median", "named as disparity"),
        ("{}/1.npy", lambda depth: 1 / depth, "median", "correlate negatively"),
        ("{}/1.npy", lambda depth: 4 / depth, None, "correlate negatively"),
        ("{}/1.npy", lambda depth: depth, "inverse", "correlate positively"),
        ("{}/1_relative.npy", lambda depth: depth / 9, "inverse", "correlate positively"),
    ],
)
def test_depth_and_inverse_depth_mismatch_is_rejected(
    pairs, write_predictions, name, transform, align, message
):
    with pytest.raises(InputError, match=message):
        score_predictions(write_predictions(name, transform), pairs, align=align)


@pytest.mark.parametrize(
    ("transform", "align"), [(lambda depth: 9 * depth, "median"), (lambda depth: 9 / depth - 4, "inverse")]
)
def test_alignment_ignores_holes(pairs, write_predictions, transform, align):
    directory = write_predictions(
        "{}/1.npy", lambda depth: np.where(np.arange(32) < 24, np.nan, transform(depth))
    )
    summary = score_predictions(directory, pairs, align=align)
    assert summary["holes"] == 0.75
    assert summary["methods"]["predictions"]["rel"] == pytest.approx(0.75, abs=0.002)


def test_stale_predictions_are_not_matched(pairs, invoke, stub_predictor, save_photo):
    invoke(predict, "data", "--model", "run", "--out", "out")
    save_photo("data/hall/rgb_1.png", red=30)
    with pytest.raises(InputError, match=r"hall/rgb_1\.png is not in"):
        PredictionDirectory(Path("out")).find_all_files(pairs)
    invoke(predict, "data", "--model", "run", "--out", "out")
    Path("data").rename("moved")
    paths = PredictionDirectory(Path("out")).find_all_files(load_pairs(Path("moved")))
    assert [file.name for file in paths] == ["den-rgb_1_depth.npy", "hall-rgb_1-2_depth.npy"]
