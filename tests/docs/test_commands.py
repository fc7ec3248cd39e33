"""Run the examples of docs/data.md and docs/predict.md as they are written."""

import re
import shlex
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from sigmadepth.cli.main import app
from sigmadepth.data.discovery.layouts import LAYOUTS
from sigmadepth.data.formats.video import write_video
from sigmadepth.data.pairs import load_pairs, read_pair

DOCS = Path(__file__).parents[2] / "docs"


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)


def run_commands(page, training_arguments=()):
    for line in "".join(extract_code_blocks(page, "sh")).splitlines():
        _, *arguments = shlex.split(line)
        result = CliRunner().invoke(
            app, [*arguments, *(training_arguments if arguments[0] == "train" else ())]
        )
        assert result.exit_code == 0, (line, result.output, result.exception)


def test_data_page_examples_run(tmp_path, monkeypatch, rooms_list):
    monkeypatch.chdir(tmp_path)
    for index, pair in enumerate(load_pairs(rooms_list)[:24]):
        image, depth = read_pair(pair)
        room = ["kitchen", "hall", *"abcdefghij"][index // 2]
        for name, pixels in [("rgb/{:03}.jpg", image), ("depth/{:03}.png", (depth * 1000).astype(np.uint16))]:
            path = Path("my_rooms", room, name.format(index % 2 + 1))
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)
    run_commands("data.md", ["--config", str(Path(__file__).parents[1] / "quick.yaml")])
    assert {path.name for path in Path("results").glob("*_depth.npy")} == {"001_depth.npy", "002_depth.npy"}

    namespace = {}
    exec(*extract_code_blocks("data.md", "python"), namespace)
    assert namespace["depth"].shape == namespace["image"].shape[:2]
    Path("my_rooms/list.csv").write_text(*extract_code_blocks("data.md", "csv"))
    assert [read_pair(pair)[1].shape for pair in load_pairs("my_rooms/list.csv")] == [(48, 64)] * 2


def test_predict_page_examples_run(tmp_path, monkeypatch, trained_run, save_photo):
    pytest.importorskip("av")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained_run, "my_run")
    for name in ["photo.jpg", "more_photos/a.jpg", "shots/may/b.png"]:
        save_photo(name)
    write_video(Path("walk.mp4"), np.zeros((4, 25, 33, 3), np.uint8), Fraction(10))
    run_commands("predict.md")
    assert np.load("results/walk_depth.npy").shape == (2, 26, 34)
    assert all(
        Path(name).exists() for name in ["results/b_depth.npy", "cloud/photo_points.ply", "submission.csv"]
    )


def test_every_layout_is_documented():
    assert [
        name for name in LAYOUTS if f"`{name}`" not in (DOCS / "data.md").read_text(encoding="utf-8")
    ] == []
