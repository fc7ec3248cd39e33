"""The examples in the README and the training guide work as written."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sigmadepth.cli import demo
from sigmadepth.store.config_files import load_config

ROOT = Path(__file__).parents[2]


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def test_demo_and_readme_python_examples_run(cli, quick_config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "TRAINING_ROOM_COUNT", 27)
    monkeypatch.setattr(demo, "TEST_ROOM_COUNT", 2)
    monkeypatch.setattr(demo, "WALK_COUNT", 1)
    monkeypatch.setattr(demo, "load_config", lambda _: quick_config(experts=None))
    result = cli("demo")
    assert result.exit_code == 0 and "pixel_oracle" in result.output
    assert np.asarray(Image.open("runs/demo/demo.png")).std() > 10
    assert "Do other views help?" in result.output
    assert (
        np.asarray(Image.open("runs/demo/walk.png")).std() > 10 and Path("runs/demo/walk/mesh.glb").exists()
    )
    shutil.copy(next(tmp_path.glob("runs/demo/test_rooms/*/rgb_0.png")), "photo.jpg")
    namespace = {}
    Path("fused").symlink_to("runs/demo")
    exec("".join(extract_code_blocks("README.md", "python")), namespace)
    assert namespace["output"].grad.any()
    assert namespace["low"].shape == (96, 128) and (namespace["low"] < namespace["high"]).all()


@pytest.mark.parametrize(("page", "preset"), [("docs/training.md", None), ("docs/ood.md", "small")])
def test_guide_configs_load(tmp_path, page, preset):
    examples = extract_code_blocks(page, "yaml")
    assert len(examples) >= 2
    for example in examples:
        (tmp_path / "c.yaml").write_text(example)
        assert load_config(preset, tmp_path / "c.yaml") != load_config(preset)


def test_link_targets_exist():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8")):
            assert (page.parent / link).exists(), f"{page.name}: {link}"


def list_anchors(page):
    text = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.+)", text, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_link_anchors_match_headings():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]:
        for link, anchor in re.findall(r"\]\(([^)#:]*)#([^)]+)\)", page.read_text("utf-8")):
            target = page.parent / link if link else page
            assert anchor in list_anchors(target), f"{page.name}: {link}#{anchor}"


@pytest.mark.parametrize(("option", "expected"), [("--version", "sigmadepth 0."), ("-h", "calibrate")])
def test_version_and_help_options_succeed(cli, option, expected):
    result = cli(option)
    assert result.exit_code == 0 and expected in result.output
