"""Error against time, for several models and for each member of the first."""

import json
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import typer
from matplotlib.figure import Figure

from sigmadepth.common.precision import autocast
from sigmadepth.data.pairs import load_pairs, read_pair
from sigmadepth.ensemble.members import Images, Photo
from sigmadepth.infer import Predictor

from .common import measure_median_seconds, print_table

_PHOTO_COUNT = 7
_METRIC_NAMES = ("sirmse", "rel", "edge_f1", "coverage90")


class TradeoffRow(NamedTuple):
    name: str
    seconds: float
    scores: dict[str, Any]
    is_member: bool = False


def tradeoff(
    test: Path,
    scores: Annotated[Path, typer.Argument(help="Holds NAME.json from `evaluate --json` for each model.")],
    models: Annotated[list[str], typer.Argument(metavar="NAME=MODEL...")],
    plot: Path | None = None,
) -> None:
    """Time each run or checkpoint on single photos of the test list, and print that with its scores."""
    photos = [read_pair(pair)[0] for pair in load_pairs(test)[:_PHOTO_COUNT]]
    rows: list[TradeoffRow] = []
    for name, model in (argument.split("=", 1) for argument in models):
        summary = json.loads((scores / f"{name}.json").read_text())
        predictor = Predictor.from_pretrained(model, views=False)
        members = [] if rows else list(_measure_members(name, predictor, summary, photos))
        seconds = _measure_seconds(lambda photo, predictor=predictor: predictor(photo).depth, photos)
        rows += [TradeoffRow(name, seconds, _get_model_scores(summary)), *members]
    cells = ([row.name, row.seconds, *(row.scores.get(key) or "" for key in _METRIC_NAMES)] for row in rows)
    print_table(["Model", "Seconds a photo", *_METRIC_NAMES], cells)
    if plot:
        _plot_tradeoff(rows).savefig(plot, dpi=110)


def _get_model_scores(summary: dict[str, Any]) -> dict[str, Any]:
    """Return the scores of a model, or of a directory of its predictions."""
    return summary["methods"].get("meta") or summary["methods"]["predictions"]


def _measure_members(
    name: str, predictor: Predictor, summary: dict[str, Any], photos: Sequence[np.ndarray]
) -> Iterator[TradeoffRow]:
    def run_member(member: Any, photo: np.ndarray) -> None:
        image = predictor.model.resize_input(photo).to(predictor.device)
        with torch.inference_mode(), autocast(predictor.device, predictor.precision):
            member(Images.from_pixels(image[None], [Photo(photo)]))

    for member in predictor.model.members.entries:
        seconds = _measure_seconds(partial(run_member, member), photos)
        yield TradeoffRow(f"{name}: {member.name}", seconds, summary["members"][member.name], is_member=True)


def _measure_seconds(function: Callable[[np.ndarray], object], photos: Sequence[np.ndarray]) -> float:
    function(photos[0])
    return statistics.median(
        measure_median_seconds(partial(function, photo), 1, warmup_count=0) for photo in photos
    )


def _plot_tradeoff(rows: Sequence[TradeoffRow]) -> Figure:
    figure = Figure((7, 4), layout="constrained")
    axis = figure.subplots()
    for row in rows:
        point = row.seconds, row.scores["sirmse"]
        axis.plot(*point, "o", color="tab:blue", markerfacecolor="white" if row.is_member else None)
        is_label_above = row.is_member
        axis.annotate(
            row.name, point, (0, 7 if is_label_above else -14), textcoords="offset points", ha="center"
        )
    axis.set(xlabel="seconds a photo", ylabel="siRMSE (lower is better)")
    axis.margins(0.1, 0.12)
    axis.set_xlim(left=0)
    axis.grid(alpha=0.3)
    return figure
