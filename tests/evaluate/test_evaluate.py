import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from sigmadepth.data.pairs import load_pairs, read_pair
from sigmadepth.data.synthetic import write_rooms
from sigmadepth.ensemble.calibration import Calibration
from sigmadepth.evaluate.metrics.edges import compute_edge_f1, count_edge_matches
from sigmadepth.evaluate.metrics.methods import MethodScores
from sigmadepth.evaluate.metrics.nested import copy_rows_to_host
from sigmadepth.evaluate.metrics.uncertainty import measure_uncertainty, summarise_uncertainty
from sigmadepth.evaluate.scoring import ImageScores
from sigmadepth.evaluate.summary import compute_gain
from sigmadepth.infer import Predictor
from sigmadepth.store.run import Run

METHODS = ["meta", "base", "mean", "softmax_precision", "inverse_variance", "category_oracle", "pixel_oracle"]


@pytest.fixture(scope="module")
def scores(cli, trained_run, rooms_list, tmp_path_factory):
    file = tmp_path_factory.mktemp("scores") / "scores.json"
    result = cli("evaluate", trained_run, "--data", rooms_list, "--json", file)
    assert result.exit_code == 0 and all(name in result.output for name in METHODS)
    return json.loads(file.read_text())


def test_json_contains_all_methods_and_metrics(scores):
    assert scores["images"] == 60 and list(scores["methods"]) == METHODS
    for metrics in scores["methods"].values():
        assert 0 < metrics["delta1"] <= metrics["delta2"] <= metrics["delta3"] <= 1
        assert metrics["rmse"] > metrics["mae"] >= scores["methods"]["pixel_oracle"]["mae"]


def test_metrics_match_predictor_output(scores, trained_run, pairs):
    results = Predictor.from_pretrained(trained_run, precision="float32")([pair.rgb for pair in pairs])
    targets = [read_pair(pair)[1] for pair in pairs]
    depth = np.stack([result.depth for result in results])
    target = np.stack(targets)
    low, high = np.stack([result.interval(0.9) for result in results], 1)
    meta = scores["methods"]["meta"]
    assert meta["sirmse"] == pytest.approx(np.log(depth / target).std((1, 2)).mean(), rel=1e-4)
    assert meta["rel"] == pytest.approx(np.mean(np.abs(depth - target) / target), rel=1e-4)
    assert meta["coverage90"] == pytest.approx(np.mean((low <= target) & (target <= high)), abs=1e-3)
    assert 0.8 < meta["coverage90"] < 0.99
    miss = np.maximum(np.log(low / target), np.log(target / high)).clip(min=0)
    assert meta["interval_score"] == pytest.approx(np.mean(np.log(high / low) + 20 * miss), rel=1e-3)
    errors = np.abs(np.log(depth / target))
    best_half_width = np.quantile(errors, 0.9)
    constant_score = 2 * best_half_width + 20 * (errors - best_half_width).clip(min=0).mean()
    assert meta["interval_score_constant"] == pytest.approx(constant_score, rel=1e-3)
    assert (meta["width90"], meta["width90_constant"]) == pytest.approx(
        (np.log(high / low).mean(), 2 * best_half_width), rel=0.01
    )
    scales = np.exp(np.log(target / depth).mean((1, 2), keepdims=True))
    for component, value in (("shape", target / scales), ("scale", scales.flatten())):
        low, high = np.stack([getattr(result, f"{component}_interval")(0.9) for result in results], 1)
        assert meta[f"{component}_coverage90"] == pytest.approx(
            np.mean((low <= value) & (value <= high)), abs=1e-3
        )
        assert meta[f"{component}_width90"] == pytest.approx(np.log(high / low).mean(), rel=1e-3)
    assert [row["name"] for row in scores["per_image"]] == [pair.name for pair in pairs]
    per_image_sirmse = np.log(depth / target).std((1, 2))
    assert [row["sirmse"] for row in scores["per_image"]] == pytest.approx(per_image_sirmse, rel=1e-3)


def test_invalid_target_pixels_are_excluded(cli, trained_run, rooms_copy, tmp_path):
    rooms_copy.write_text("\n".join(rooms_copy.read_text().splitlines()[:2]))
    (pair,) = load_pairs(rooms_copy)
    depth = np.array(Image.open(pair.depth))
    depth[:30] = 0
    Image.fromarray(depth).save(pair.depth)
    assert cli("evaluate", trained_run, "--data", rooms_copy, "--json", tmp_path / "s.json").exit_code == 0
    errors = np.log(Predictor.from_pretrained(trained_run)(pair.rgb).depth[30:] / depth[30:])
    meta = json.loads((tmp_path / "s.json").read_text())["methods"]["meta"]
    assert meta["sirmse"] == pytest.approx(errors.std(), rel=1e-3)


def test_coverage_is_null_for_unsupported_levels(scores):
    assert scores["calibration_scenes"] == 9
    assert scores["methods"]["meta"]["coverage95"] is None is scores["methods"]["base"]["coverage99"]


def test_seen_count_includes_resized_copies(cli, trained_run, rooms_copy, tmp_path):
    data = Run.open(trained_run).manifest.data
    for pair in load_pairs(rooms_copy):
        Image.open(pair.rgb).resize((128, 96), Image.Resampling.LANCZOS).save(pair.rgb, "JPEG", quality=90)
    unseen_list = write_rooms(tmp_path / "new", scenes=2, size=(48, 64), seed=5)
    for source, seen_count, trained_count in [(rooms_copy, 60, data.fitted), (unseen_list, 0, 0)]:
        stdout = cli("evaluate", trained_run, "--data", source, "--json", tmp_path / "scores.json").stdout
        summary = json.loads((tmp_path / "scores.json").read_text())
        assert stdout.startswith(f"The run has seen {seen_count} of these {summary['images']} images")
        assert (summary["seen"], summary["seen_in_training"]) == (seen_count, trained_count)


def test_seen_count_is_unknown_without_split(cli, rooms_list):
    format1_run = Path(__file__).parents[1] / "fixtures/format1/run"
    assert "may have seen some of these 60" in cli("evaluate", format1_run, "--data", rooms_list).stdout
    assert "Pass data (--data)" in cli("evaluate", format1_run).output


def test_evaluate_defaults_to_held_out_pairs(cli, trained_run, tmp_path):
    stdout = cli("evaluate", trained_run, "--json", tmp_path / "scores.json").stdout
    summary = json.loads((tmp_path / "scores.json").read_text())
    count = Run.open(trained_run).manifest.data.held_out
    assert (summary["images"], summary["seen"], summary["seen_in_training"]) == (count, count, 0)
    assert f"meta-model and calibration were fitted to {count}" in stdout.splitlines()[0]


@pytest.mark.parametrize("command", ["evaluate", "report"])
def test_output_does_not_overwrite_user_file(command, cli, run_copy, rooms_list):
    user_file = shutil.copy(
        rooms_list, run_copy / ("scores.json" if command == "evaluate" else "report.html")
    )
    options = ["--json", user_file] if command == "evaluate" else []
    result = cli(command, run_copy, "--data", rooms_list, *options)
    assert result.exit_code == 1 and "left as it is" in result.output
    assert user_file.read_bytes() == rooms_list.read_bytes()


@pytest.mark.parametrize(
    ("shift", "ratio", "expected"), [(0, 2, 1), (4, 2, 1), (6, 2, 0.5), (8, 2, 0), (0, 1.09, 0)]
)
def test_edge_f1_applies_pixel_tolerance_and_ratio_threshold(shift, ratio, expected):
    def create_step_edge(column, far_depth):
        return torch.where(torch.arange(560) < column, 1.0, far_depth).expand(420, 560)

    for transform in (lambda maps: maps, lambda maps: maps.mT):
        counts = count_edge_matches(
            transform(create_step_edge(300 + shift, ratio))[None], transform(create_step_edge(300, 2.0))
        )
        assert compute_edge_f1(counts.numpy()) == expected


def test_edge_detection_ignores_hole_boundaries():
    target = torch.ones(20, 20)
    target[5:10, 5:10] = 0
    assert not count_edge_matches(torch.where(target > 0, 1.0, 9.0)[None], target).any()


def test_category_oracle_selects_group_expert(scores):
    experts = scores["experts"].values()
    assert [row["images"] for row in experts] == [12] * 5
    assert scores["methods"]["category_oracle"]["sirmse"] == pytest.approx(
        np.mean([row["expert"] for row in experts])
    )


def test_uncertainty_metrics_match_analytic_values():
    torch.manual_seed(0)
    depth = torch.full((200, 200), 2.0)
    sigma = 0.002 + 0.04 * torch.rand(200, 200)
    target = depth + sigma * torch.randn_like(depth)

    def compute_metrics(predicted_sigma):
        batch = measure_uncertainty(depth[None], predicted_sigma[None], target[None], Calibration())
        return summarise_uncertainty([copy_rows_to_host(batch)[0]])

    calibrated = compute_metrics(sigma)
    assert (calibrated["coverage50"], calibrated["coverage90"]) == pytest.approx((0.5, 0.9), abs=0.01)
    assert calibrated["nll"] == pytest.approx(
        float(sigma.log().mean()) + 0.5 * math.log(2 * math.pi * math.e), abs=0.02
    )
    assert compute_metrics((target - depth).abs())["ause_rmse"] == pytest.approx(0, abs=1e-6)
    shuffled = compute_metrics(sigma.flip(0))
    assert 0 < calibrated["ause"] < shuffled["ause"] and abs(shuffled["aurg"]) < 0.1 * calibrated["aurg"]


def test_bootstrap_is_paired_and_resamples_scenes():
    def compute_interval(error_pairs, repeats=1):
        images = [
            ImageScores(
                0, str(scene), {"base": MethodScores([base], None), "meta": MethodScores([meta], None)}
            )
            for scene, (base, meta) in enumerate(error_pairs)
            for _ in range(repeats)
        ]
        return compute_gain(images, "meta")["gain_interval"]

    assert compute_interval([(base, 0.9 * base) for base in (0.1, 0.5, 0.9)]) == pytest.approx([0.1, 0.1])
    mixed = [(1, 0.8), (1, 1.1), (1, 0.9), (1, 1)]
    assert compute_interval(mixed)[0] < 0.05 < compute_interval(mixed)[1]
    assert compute_interval(mixed, repeats=20) == pytest.approx(compute_interval(mixed))


def test_tables_report_mean_and_std_over_seeds(cli, rooms_list, quick_config, tmp_path):
    config = quick_config(
        experts={"training": {"max_steps": 1}}, rooms={"groups": {"one": ["bedroom"]}}, ood={"default": None}
    )
    (tmp_path / "c.yaml").write_text(config.model_dump_json())
    data = ["--data", rooms_list, "--test", rooms_list, "--preset", "tiny", "--config", tmp_path / "c.yaml"]
    stdout = cli("tables", *data, "--out", tmp_path / "seeds", "--seeds", 2).stdout
    assert "±" in stdout and stdout.startswith("The run has seen 60 of these 60 images")
    tables = json.loads((tmp_path / "seeds/tables.json").read_text())
    values = [seed["methods"]["meta"]["sirmse"] for seed in tables["per_seed"]]
    assert values[0] != values[1]
    assert tables["methods"]["meta"]["sirmse"] == pytest.approx(np.mean(values))
    assert tables["spread"]["methods"]["meta"]["sirmse"] == pytest.approx(np.std(values, ddof=1))
