"""Wall time and peak memory of the commands and public functions, each in a new process."""

import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sigmadepth.data.synthetic import write_rooms

from .common import print_table

COMMAND = [sys.executable, "-m", "sigmadepth.cli"]
# A child's peak memory starts at its parent's, so a small intermediate process launches it.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
FIRST_PREDICTION = """
import sys
from sigmadepth.infer import Predictor
Predictor.from_pretrained(sys.argv[1])(sys.argv[2]).depth
"""


def measure_process(*arguments: Any) -> tuple[float, int]:
    """Run the command `arguments`, and return its wall time in seconds and its peak memory in MB."""
    process = subprocess.run(
        [sys.executable, "-c", LAUNCHER, *map(str, arguments)], capture_output=True, text=True
    )
    if process.returncode:
        raise RuntimeError(process.stderr)
    seconds, kilobytes = process.stdout.split()
    return round(float(seconds), 2), int(kilobytes) // 1024


def _measure_commands(directory: Path, pair_count: int) -> Iterator[tuple[str, float, int | str]]:
    data = write_rooms(directory / "rooms", pair_count // 2)
    run = directory / "run"
    config = directory / "short.yaml"
    one_epoch = {"training": {"epochs": 1}}
    small_dataset_settings = {"rooms": {"min_images": 4}, "ood": {"accept": 0.5}}
    config.write_text(
        json.dumps(dict.fromkeys(["base", "experts", "meta"], one_epoch) | small_dataset_settings)
    )
    commands: dict[str, list[Any]] = {
        "data check": [data],
        "train": ["--data", data, "--out", run, "--preset", "tiny", "--config", config],
        "evaluate": [run, "--data", data],
        "report": [run, "--data", data],
        "predict": [data.parent, "--model", run, "--out", directory / "predicted"],
        "calibrate": [
            run,
            "--data",
            write_rooms(directory / "new", pair_count // 2, seed=1),
            "--out",
            directory / "fused",
        ],
        "ood fit": [run, "--data", data, "--method", "knn"],
        "ood evaluate": [run, "--data", data, "--ood", data.parent],
    }
    for name, arguments in commands.items():
        yield f"`{name}`", *measure_process(*COMMAND, *name.split(), *arguments)
    stages = json.loads((run / "manifest.json").read_text())["seconds"]
    for title, prefix in {
        "the base": "member base",
        "all members": "member",
        "the meta-model": "meta",
        "the detector": "detector m",
    }.items():
        yield (
            f"of `train`, {title}",
            round(sum(wall for name, (wall, _) in stages.items() if name.startswith(prefix)), 2),
            "",
        )


def interfaces(pairs: int = 30) -> None:
    """Time every command on rendered 96×128 rooms and ten times as many, with one epoch a stage of `tiny`."""
    with tempfile.TemporaryDirectory() as name:
        small_directory = Path(name) / "usual"
        large_directory = Path(name) / "large"
        print_table(
            ["Command", f"{pairs} pairs, s", "MB", f"{10 * pairs} pairs, s", "MB"],
            (
                (*small_row, *large_row[1:])
                for small_row, large_row in zip(
                    _measure_commands(small_directory, pairs),
                    _measure_commands(large_directory, 10 * pairs),
                    strict=True,
                )
            ),
        )
        python = [sys.executable, "-c"]
        photo = next(small_directory.glob("rooms/*/rgb_0.png"))
        calls: dict[str, list[Any]] = {
            "`--help`": [*COMMAND, "--help"],
            "`import torch`": [*python, "import torch"],
            "`import sigmadepth.fusion`": [*python, "import sigmadepth.fusion"],
            "`import sigmadepth.infer`": [*python, "import sigmadepth.infer"],
            "First prediction from Python": [*python, FIRST_PREDICTION, small_directory / "run", photo],
            "`export`": [
                *COMMAND,
                "export",
                small_directory / "run",
                "--out",
                small_directory / "model.onnx",
            ],
        }
        print_table(["Call", "s", "MB"], ((title, *measure_process(*call)) for title, call in calls.items()))


def memory(sizes: list[int] = [24_000, 240_000]) -> None:  # noqa: B006
    """Measure the peak memory of `train` on long lists: 16×16 images of noise, and 20 steps a stage."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        data = write_rooms(directory / "rooms", 10, size=(16, 16))
        header, *rows = (line.split(",") for line in data.read_text().splitlines())
        # Each image must differ, since copies of a training image are not held out.
        for index in range(max(sizes)):
            (data.parent / f"{index}.ppm").write_bytes(
                b"P6 16 16 255\n" + random.Random(index).randbytes(768)
            )
        short_training = {"training": {"max_steps": 20}}
        network = {"network": {"size": [16, 16], "width": 8}}
        config = {
            "size": [8, 8],
            "base": short_training | network,
            "experts": short_training,
            "meta": short_training,
            "ood": {"default": None},
        }

        def measure_training(size: int) -> tuple[int, float, int]:
            list_rows = (
                [f"{index}.ppm", *rows[index % len(rows)][1:3], f"scene{index // 50}", rows[0][4]]
                for index in range(size)
            )
            data.write_text("\n".join(map(",".join, [header, *list_rows])))
            (directory / "short.yaml").write_text(json.dumps(config | {"split": {"held_out": 200 / size}}))
            arguments = [
                "--data",
                data,
                "--out",
                directory / str(size),
                "--preset",
                "tiny",
                "--config",
                directory / "short.yaml",
            ]
            return size, *measure_process(*COMMAND, "train", *arguments)

        print_table(["Listed pairs", "s", "Peak MB"], map(measure_training, sizes))
