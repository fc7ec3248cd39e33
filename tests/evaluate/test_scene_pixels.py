"""Letterbox bars and transparent margins affect neither the metrics nor a member's calibration data."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from sigmadepth.data.pairs import load_pairs, read_pair
from sigmadepth.data.samples import PairSamples
from sigmadepth.infer.files.prediction_directory import PredictionDirectory
from sigmadepth.train.caches.predictions import load_sample_with_photo

RUN_DIRECTORY = Path(__file__).parents[1] / "fixtures/f111cb5_trained/run"


def write_dataset(directory, rooms_list, kind):
    """Write pairs and external predictions. Unless `kind` is "plain", both have margins with incorrect depth."""
    (directory / "tool").mkdir(parents=True)
    margins = [(0, 0), (0, 0) if kind == "plain" else (12, 12)]
    rows = ["rgb,depth,scene"]
    for index, pair in enumerate(load_pairs(rooms_list)[:6:2]):
        image, depth = read_pair(pair)
        image = np.pad(image, [*margins, (0, 0)], constant_values=200 * (kind == "transparent"))
        if kind == "transparent":
            image = np.dstack([image, np.pad(np.full(depth.shape, 255, np.uint8), margins)])
        Image.fromarray(image).save(directory / f"{index}.png")
        np.save(directory / f"{index}.npy", np.pad(depth, margins, constant_values=2))
        prediction = depth * np.random.default_rng(index).uniform(0.9, 1.1, depth.shape)
        np.save(directory / f"tool/{index}.npy", np.pad(prediction, margins, constant_values=4))
        rows.append(f"{index}.png,{index}.npy,{pair.scene}")
    (directory / "list.csv").write_text("\n".join(rows))


@pytest.fixture(scope="module")
def outputs(rooms_list, cli, tmp_path_factory):
    directories = {kind: tmp_path_factory.mktemp(kind) for kind in ["plain", "bars", "transparent"]}
    for kind, root in directories.items():
        write_dataset(root, rooms_list, kind)
        data = ["--data", root / "list.csv"]
        for command in [
            ["evaluate", RUN_DIRECTORY, *data, "--json", root / "meta.json"],
            ["evaluate", root / "tool", *data, "--json", root / "predictions.json"],
        ]:
            result = cli(*command)
            assert result.exit_code == 0, result.output
    return directories


@pytest.mark.parametrize("kind", ["bars", "transparent"])
@pytest.mark.parametrize("method", ["meta", "predictions"])
def test_metrics_ignore_non_scene_pixels(outputs, kind, method):
    actual, expected = (
        json.loads((outputs[name] / f"{method}.json").read_text()) for name in (kind, "plain")
    )
    assert actual["methods"][method]["sirmse"] == pytest.approx(
        expected["methods"][method]["sirmse"], rel=1e-4
    )


@pytest.mark.parametrize("kind", ["bars", "transparent"])
def test_prediction_directory_is_cropped_with_samples(outputs, kind):
    def read_sample(root):
        pairs = load_pairs(root / "list.csv")
        job = SimpleNamespace(
            pairs=pairs, lens_model=None, views={}, samples=PairSamples(pairs, (24, 32), (24, 32))
        )
        sample = load_sample_with_photo(job, 0, {})
        return sample["image"], sample["target"], PredictionDirectory(root / "tool")(sample["photo"]).depth

    for actual, expected in zip(read_sample(outputs[kind]), read_sample(outputs["plain"]), strict=True):
        np.testing.assert_array_equal(actual, expected)
