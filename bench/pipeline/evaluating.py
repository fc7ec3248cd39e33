"""python -m bench.pipeline evaluating LIST RUN...: the time of `evaluate` compared with that of its networks alone."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from sigmadepth.common.precision import autocast
from sigmadepth.common.processes import get_accelerator, load_batches, split_into_batches
from sigmadepth.data.pairs import PairList, load_pairs
from sigmadepth.ensemble.members import Images
from sigmadepth.evaluate.scoring import FullResolutionDataset, Scorer
from sigmadepth.evaluate.summary import summarise_model
from sigmadepth.store.run import Run

from .common import get_synchronised_time, print_table


def evaluating(data: Path, runs: list[Path], photos: int = 200, cpu_time: bool = False) -> None:
    """Time everything after start-up. On busy cores, use --cpu-time with one thread."""
    pairs = load_pairs(data)
    pairs = pairs.subset(range(min(photos, len(pairs))))
    header = ["Run", "Networks, ms a photo", "With sharpening", "evaluate", "Ratio to each"]
    print_table(
        header,
        (_measure_run(run, pairs, time.process_time if cpu_time else get_synchronised_time) for run in runs),
    )


def _measure_run(run: Path, pairs: PairList, clock: Callable[[], float]) -> list[Any]:
    scorer = Scorer(Run.open(run), pairs)
    loaded = load_batches(
        FullResolutionDataset(pairs, scorer.ensemble), split_into_batches(range(len(pairs))), scorer.runtime
    )
    batches = [batch for parts in loaded for _, batch in parts]

    def measure_milliseconds(function: Callable[[], Any]) -> float:
        start = clock()
        function()
        return 1000 * (clock() - start) / len(pairs)

    with torch.no_grad(), autocast(get_accelerator().device, scorer.runtime.precision):
        scorer.predict(batches[0])
        images = (Images.from_pixels(batch["image"], batch["photo"]) for batch in batches)
        networks_ms = measure_milliseconds(lambda: all(map(scorer.ensemble.fuse_members, images)))
        model_ms = measure_milliseconds(lambda: all(map(scorer.predict, batches)))
    total_ms = measure_milliseconds(lambda: summarise_model(scorer, scorer.score()))
    return [
        run.name,
        networks_ms,
        model_ms,
        total_ms,
        f"{total_ms / networks_ms:.2f}, {total_ms / model_ms:.2f}",
    ]
