"""Timing and printing that the pipeline's benchmarks share."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from typing import Any

import torch

from sigmadepth.store.config import Config
from sigmadepth.store.config_files import merge_settings


def get_synchronised_time() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_median_seconds(function: Callable[[], object], repeat_count: int, warmup_count: int = 1) -> float:
    times = []
    for _ in range(warmup_count + repeat_count):
        start = get_synchronised_time()
        function()
        times.append(get_synchronised_time() - start)
    return statistics.median(times[warmup_count:])


def override_config(config: Config, **overrides: Any) -> Config:
    return Config.model_validate(merge_settings(config.model_dump(), overrides))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print each row as soon as it is measured."""
    device = (
        torch.cuda.get_device_name()
        if torch.cuda.is_available()
        else f"CPU, {torch.get_num_threads()} threads"
    )
    print(f"\n{device}, torch {torch.__version__}, transformers {version('transformers')}\n")
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        cells = (f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
