"""Run the recipe of docs/papers.md verbatim. Only the networks and the step counts are reduced."""

import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from sigmadepth.data.pairs import read_pair
from sigmadepth.store import config_files
from sigmadepth.store.run import Run

PAGE = (Path(__file__).parents[2] / "docs/papers.md").read_text("utf-8")


def extract_code_block(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def limit_steps(settings):
    if not isinstance(settings, dict):
        return settings
    return {name: limit_steps(value) for name, value in settings.items()} | (
        {"max_steps": 2} if "epochs" in settings else {}
    )


def write_competition_dataset(pairs):
    for directory in ("cil/train/train", "cil/test/test"):
        Path(directory).mkdir(parents=True)
    names = [f"sample_{index:06}" for index in range(len(pairs))]
    for name, pair in zip(names, pairs, strict=True):
        image, depth = read_pair(pair)
        Image.fromarray(image).save(f"cil/train/train/{name}_rgb.png")
        np.save(f"cil/train/train/{name}_depth.npy", depth)
    Image.fromarray(image).save("cil/test/test/test_000000_rgb.png")
    Path("cil/train_list.txt").write_text("".join(f"{name}_rgb.png {name}_depth.npy\n" for name in names))


def test_recipe_writes_every_documented_file(
    cli, recorded_steps, pairs, pretrained, places365, tmp_path, monkeypatch
):
    overrides = {
        "size": [24, 32],
        "base": {"network": {"backbone": pretrained.dpt, "size": [32, 32]}},
        "rooms": {"model": places365["model"], "classes": places365["classes"], "min_images": 4},
        "meta": {"network": {"width": 2}},
        "ood": {"accept": 0.6},
        "runtime": {"workers": 0},
    }
    read_yaml = config_files.read_yaml

    def read_reduced_yaml(file):
        settings = config_files.merge_settings(
            read_yaml(file), overrides if file.name == "paper.yaml" else {}
        )
        return settings if file.name == "config.yaml" else limit_steps(settings)

    monkeypatch.setattr(config_files, "read_yaml", read_reduced_yaml)
    monkeypatch.chdir(tmp_path)
    write_competition_dataset(pairs[:40:2])
    Path("filters.yaml").write_text(extract_code_block("yaml"))
    outputs = []
    for line in extract_code_block("sh").splitlines():
        arguments = shlex.split(line, comments=True)
        if arguments[:2] == ["cp", "-r"]:
            shutil.copytree(*arguments[2:])
        elif arguments:
            result = cli(*arguments[1:])
            assert result.exit_code == 0, (line, result.output)
            outputs.append(result.stdout)

    documented_paths = re.findall(r"`((?:paper|figures|filter_figures)/\S+\.\w+)`", PAGE)
    assert (
        len(documented_paths) > 12 and [name for name in documented_paths if not Path(name).is_file()] == []
    )
    assert Path("paper/depth.tex").exists() and Path("submission.csv").exists()
    # The seeds, and both reports, score a fifth of the images, on which no network trained.
    assert sum("seen 4 of these 4 images, but only to calibrate sigma" in text for text in outputs) == 3
    tables = json.loads(Path("paper/tables.json").read_text())
    rows = {
        row["method"]: row
        for row in csv.DictReader(Path("paper/depth.csv").read_text("utf-8-sig").splitlines())
    }
    seed_scores = [seed["methods"]["softmax_precision"]["sirmse"] for seed in tables["per_seed"]]
    assert len(seed_scores) == 3 and float(rows["softmax_precision"]["sirmse"]) == np.mean(seed_scores)
    first_run = Run.open(Path("paper/seed0"))
    filter_run = Run.open(Path("paper_filters"))
    assert first_run.manifest.rooms.method == "places365"
    assert all("validation_loss" in row for row in first_run.read_histories()["member0"]["epochs"])
    assert [member.name for member in filter_run.manifest.members] == ["base", "sharp", "smooth"]
    assert recorded_steps.count(("member0", 0)) == 3  # the copy's base is not trained again
    assert filter_run.config.members["smooth"].training == first_run.config.experts.training
