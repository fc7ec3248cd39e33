import json
from dataclasses import replace

import numpy as np
import pytest

from sigmadepth.data.formats.images import read_image
from sigmadepth.data.pairs import read_pair
from sigmadepth.evaluate.points import interpolate_points
from sigmadepth.infer import Predictor


@pytest.fixture(scope="module")
def evaluate(cli, trained_run, tmp_path_factory):
    def run_evaluate(*options):
        file = tmp_path_factory.mktemp("points") / "scores.json"
        result = cli("evaluate", trained_run, "--json", file, *options)
        assert result.exit_code == 0, result.output
        return json.loads(file.read_text()), result.output

    return run_evaluate


def test_multiple_point_counts_match_separate_evaluations(evaluate, trained_run, pairs):
    (scores, output) = evaluate("--points", 1, 200, 16)
    (single_count_scores, _) = evaluate("--points", 16)
    assert list(scores["points"]) == ["1", "16", "200"] and "200, median_scaling" in output
    assert scores["points"]["16"] == single_count_scores["points"]["16"]
    sparse, dense = (scores["points"][count]["methods"] for count in ("16", "200"))
    assert list(dense) == ["none", "median_scaling", "interpolation", "meta"]
    assert dense["meta"]["rel"] < sparse["meta"]["rel"] < sparse["median_scaling"]["rel"]
    assert dense["meta"]["width90"] < sparse["meta"]["width90"] < sparse["none"]["width90"]
    assert dense["meta"].items() <= scores["methods"]["meta"].items()

    # The metrics must match `with_points` for the same points, evaluated at the remaining pixels.
    predictor = Predictor.from_pretrained(trained_run, precision="float32")
    errors = []
    for index, row in enumerate(single_count_scores["per_image"]):
        pair = next(pair for pair in pairs if str(pair.rgb).endswith(row["name"]) or pair.name == row["name"])
        target = read_pair(pair)[1]
        y, x = np.divmod(np.random.default_rng([index, 16]).permutation(target.size), target.shape[1])
        result = replace(predictor(pair.rgb), photo=read_image(pair.rgb))
        depth = result.with_points(np.stack([x, y, target[y, x]], 1)[:16]).depth
        errors.append(np.abs(depth / target - 1)[y[16:], x[16:]].mean())
    assert [row["rel"] for row in single_count_scores["per_image"]] == pytest.approx(errors, rel=1e-3)


@pytest.mark.parametrize("options", [["--points", 0], ["--points", 8, 0], [8], ["--points", "many"]])
def test_invalid_point_count_is_rejected(cli, trained_run, options):
    assert cli("evaluate", trained_run, *options).exit_code == 2


def test_interpolation_is_exact_on_plane_and_supports_collinear_points():
    y, x = np.indices((20, 30))
    plane = 1 / (0.2 + 0.01 * x + 0.02 * y)
    corners = np.array([[x, y, plane[y, x]] for x in (0, 29) for y in (0, 19)])
    assert interpolate_points(corners, plane.shape) == pytest.approx(plane)
    collinear = interpolate_points(np.array([[0, 5, 1.0], [10, 5, 2.0], [20, 5, 4.0]]), plane.shape)
    assert collinear[19, [0, 11, 29]].tolist() == [1, 2, 4]
