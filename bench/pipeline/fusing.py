"""The accuracy of `calibrate` with a run and a public checkpoint, on scenes that neither was trained on."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sigmadepth.data.pairs import PairList, load_pairs
from sigmadepth.data.splits import assign_folds
from sigmadepth.evaluate.scoring import ImageScores, Scorer
from sigmadepth.evaluate.summary import summarise_method
from sigmadepth.infer import Predictor
from sigmadepth.train.calibration import calibrate

from .common import print_table

COLUMNS = (
    "sirmse",
    "rel",
    "rmse",
    "delta1",
    "edge_f1",
    "coverage90",
    "interval_score",
    "interval_score_constant",
)


def fusing(
    run: Path, test: Path, predictions: Path, checkpoint: str = "Intel/zoedepth-nyu-kitti", draws: int = 5
) -> None:
    """Split the test list in two by scene, calibrate on each half, score the other, and pool the scores.

    Each model runs once, and its predictions are cached in the directory `predictions`.
    """
    pairs = load_pairs(test)
    models = {"checkpoint": checkpoint, "run": run}
    directories = {
        name: _cache_predictions(model, pairs, predictions / name) for name, model in models.items()
    }
    fold_indices = np.array(assign_folds(pairs.scenes, 2, seed=0))
    halves = [pairs.subset(np.flatnonzero(fold_indices == half)) for half in (0, 1)]

    def measure_row(title: str, names: list[str], scene_count: int | None = None, draw: int = 0) -> list[Any]:
        members = {name: directories[name] for name in names}
        rules = []
        seconds = []
        scores: list[ImageScores] = []
        for calibration_pairs, scored_pairs in (halves, halves[::-1]):
            scenes = np.random.default_rng(draw).permutation(sorted(set(calibration_pairs.scenes)))
            indices = np.flatnonzero(np.isin(calibration_pairs.scenes, scenes[:scene_count]))
            with tempfile.TemporaryDirectory() as directory:
                start = time.perf_counter()
                fused = calibrate(members, calibration_pairs.subset(indices), directory)
                seconds.append(time.perf_counter() - start)
                rules.append(fused.meta.rule)
                scores += Scorer(fused, scored_pairs, members).score()
        meta = summarise_method(scores, "meta")
        return [title, ", ".join(rules), *(meta[column] for column in COLUMNS), max(seconds)]

    def generate_rows() -> Iterator[list[Any]]:
        yield measure_row("both", ["checkpoint", "run"])
        yield from (measure_row(name, [name]) for name in models)
        yield from (
            measure_row(f"checkpoint, 30 scenes, draw {draw}", ["checkpoint"], 30, draw)
            for draw in range(draws)
        )

    print_table(["Members", "Rules", *COLUMNS, "Seconds to calibrate"], generate_rows())


def _cache_predictions(model: str | Path, pairs: PairList, directory: Path) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    if missing := [pair for pair in pairs if not (directory / f"{pair.rgb.stem}.npy").exists()]:
        predictor = Predictor.from_pretrained(model, views=False)
        for pair in missing:
            result = predictor(pair.rgb)
            if result.calibrated:
                np.save(directory / f"{pair.rgb.stem}_sigma.npy", result.sigma)
            np.save(directory / f"{pair.rgb.stem}.npy", result.depth)
    return directory
