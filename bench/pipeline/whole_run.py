"""The time of one whole `train` command, and of each of its stages: python -m bench.pipeline whole-run."""

import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from transformers import Dinov2Config, Dinov2Model, DPTConfig

from sigmadepth.store.run import Run

from .common import print_table
from .interfaces import COMMAND
from .throughput import FILE_SIZE, SCALES, write_noisy_rooms


def save_random_backbones(directory: Path, scale: str) -> dict[str, Any]:
    """Save the default preset's encoder with random weights, and return the settings that name it."""
    dpt = DPTConfig(**SCALES[scale][0])
    shape = {name: getattr(dpt, name) for name in ("hidden_size", "num_hidden_layers", "num_attention_heads")}
    Dinov2Model(Dinov2Config(**shape, patch_size=14, image_size=518)).save_pretrained(directory / "dinov2")
    (directory / "dinov2" / "preprocessor_config.json").write_text("{}")
    return {"base": {"network": {"backbone": str(directory / "dinov2")}}}


def whole_run(
    data: Path | None = None, pretrained: bool = False, scenes: int = 265, scale: str = "full"
) -> None:
    """Time `train` with the default preset in a new process.

    Without --data, it renders three 426×560 views of each scene, as many as NYU's 795 training frames. Without
    --pretrained, its networks have random weights, and need no download. --scale reduced shrinks them.
    """
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        data = data or write_noisy_rooms(directory / "rooms", FILE_SIZE, scenes, views=3)
        (directory / "changes.yaml").write_text(
            json.dumps({} if pretrained else save_random_backbones(directory, scale))
        )
        arguments = [
            "train",
            "--data",
            data,
            "--out",
            directory / "run",
            "--config",
            directory / "changes.yaml",
        ]
        start = time.perf_counter()
        subprocess.run([*COMMAND, *map(str, arguments)], check=True)
        total_seconds = time.perf_counter() - start
        stages = {title: wall for title, (wall, _) in Run.open(directory / "run").manifest.seconds.items()}
        summary_rows = {
            "Imports, reading the data and checks": total_seconds - sum(stages.values()),
            "The whole command": total_seconds,
        }
        print_table(["Part", "Seconds"], (stages | summary_rows).items())
