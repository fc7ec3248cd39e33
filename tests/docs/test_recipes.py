"""The configs in the documentation are valid for the commands that they name."""

import itertools
import re
from pathlib import Path

import pytest

from sigmadepth.store.config_files import load_config

pytest.importorskip("timm")

DOCS = Path(__file__).parents[2] / "docs"
PAGES = "".join((DOCS / name).read_text(encoding="utf-8") for name in ("networks.md", "video.md"))


@pytest.mark.parametrize("recipe", re.findall(r"```yaml\n(.*?)```", PAGES, re.DOTALL), ids=itertools.count())
def test_recipe_is_valid(recipe, tmp_path):
    from sigmadepth.train.video_config import load_video_config

    file = tmp_path / "recipe.yaml"
    command = recipe.splitlines()[0]
    file.write_text(recipe)
    preset = re.search(r"--preset (\w+)", command)
    config = load_video_config(file) if "train-video" in command else load_config(preset and preset[1], file)
    specs = [
        member.network for member in (config.base, *config.members.values()) if member and member.network
    ]
    non_dpt_specs = [spec for spec in specs if spec.family != "dpt"]
    assert non_dpt_specs and all(side % 32 == 0 for spec in non_dpt_specs for side in spec.size)
