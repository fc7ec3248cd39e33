"""Interval coverage and the detector's false positive rate for runs that are trained on few images."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sigmadepth.data.pairs import load_pairs, read_pair
from sigmadepth.infer import Predictor
from sigmadepth.store.config_files import load_config
from sigmadepth.train.pipeline import train

from .common import print_table

LEVELS = (0.5, 0.8, 0.9)


def coverage(
    data: Path,
    test: Path,
    preset: str | None = None,
    config: Path | None = None,
    images: list[int] | None = None,
    draws: int = 10,
) -> None:
    """Train on random draws of 20, 50 and 100 images, and score each run on the test list.

    Each cell has the mean, minimum and maximum fraction over the runs that support that level, and their count.
    """
    pairs = load_pairs(data)
    settings = load_config(preset, config)
    frames = list(map(read_pair, load_pairs(test)))

    def measure_coverage(image_count: int, draw: int) -> list[float]:
        indices = np.random.default_rng([image_count, draw]).choice(len(pairs), image_count, replace=False)
        with tempfile.TemporaryDirectory() as directory:
            predictor = Predictor.from_pretrained(train(pairs.subset(indices), directory, settings).directory)
        coverage_counts = []
        flagged = []
        for result, (_, true_depth) in zip(predictor([image for image, _ in frames]), frames, strict=True):
            errors = (np.abs(np.log(true_depth / result.depth)) * result.depth / result.sigma)[true_depth > 0]
            half_widths = [
                result.calibration.get_half_width(level)
                if result.calibration.supports_probability(level)
                else np.nan
                for level in LEVELS
            ]
            coverage_counts.append(
                [
                    len(errors),
                    *(
                        np.sum(errors <= half_width) if np.isfinite(half_width) else half_width
                        for half_width in half_widths
                    ),
                ]
            )
            flagged.append(np.nan if result.unfamiliar is None else result.unfamiliar)
            vars(result).clear()  # frees its upsampled maps
        pixel_count, *covered_counts = np.sum(coverage_counts, 0)
        return [predictor.calibration.scenes, *(np.array(covered_counts) / pixel_count), np.mean(flagged)]

    def generate_rows() -> Iterator[list[Any]]:
        for image_count in images or (20, 50, 100):
            scene_counts, *columns = np.array(
                [measure_coverage(image_count, draw) for draw in range(draws)]
            ).T
            yield [
                image_count,
                f"{scene_counts.min():.0f} to {scene_counts.max():.0f}",
                *map(_format_cell, columns),
            ]

    print_table(
        ["Images", "Held-out scenes", *(f"{level:.0%} interval" for level in LEVELS), "Flagged"],
        generate_rows(),
    )


def _format_cell(fractions: np.ndarray) -> str:
    fractions = fractions[np.isfinite(fractions)]
    if not len(fractions):
        return "refused"
    return f"{fractions.mean():.1%} ({fractions.min():.1%} to {fractions.max():.1%}; {len(fractions)} runs)"
