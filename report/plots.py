"""The report's charts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from sigmadepth.common.colours import get_member_colours
from sigmadepth.evaluate.metrics.sparsification import REMOVED_FRACTIONS
from sigmadepth.evaluate.metrics.uncertainty import COVERAGE_LEVELS, SPARSIFICATION_METRICS, UncertaintyScores
from sigmadepth.evaluate.ood import OodScorer, compute_roc_curve

METRIC_LABELS = {"rel": "REL", "rmse": "RMSE (m)", "delta1": "1 − δ1"}
# The label, line style and axis index (also the colour index) for each key of a stage's history.
_CURVES = {
    "sirmse": ("validation siRMSE", ".-", 0),
    "loss": ("training loss", ".-", 1),
    "validation_loss": ("validation loss", "x--", 1),
}


def get_colour(index: int) -> np.ndarray:
    return get_member_colours(np.array(index)) / 255


def create_axes_grid(
    axis_count: int, column_count: int, panel_size: tuple[float, float] = (3.6, 2.7)
) -> tuple[Figure, list[Any]]:
    row_count = -(-axis_count // column_count)
    figure = Figure((panel_size[0] * column_count, panel_size[1] * row_count), layout="constrained")
    axes = list(figure.subplots(row_count, column_count, squeeze=False).flat)
    for unused in axes[axis_count:]:
        unused.remove()
    return figure, axes[:axis_count]


def plot_learning_curves(histories: dict[str, dict[str, Any]]) -> Figure:
    ordered = sorted(
        histories.items(), key=lambda item: (not item[0].startswith("member"), len(item[0]), item[0])
    )
    figure, axes = create_axes_grid(
        len(histories), min(4, len(histories)), (3.0, 2.1) if ordered[1:] else (5.0, 3.0)
    )
    lines = {}
    for axis, (_, history) in zip(axes, ordered, strict=True):
        epochs = history["epochs"]
        # The error of a randomly initialised network at epoch 0 would dominate the y range.
        if len(epochs) > 2 and epochs[0].get("sirmse", 0) > 1.5 * epochs[1].get("sirmse", np.inf):
            epochs = epochs[1:]
        loss_axis = axis.twinx()
        for key, (label, style, axis_index) in _CURVES.items():
            target_axis = loss_axis if axis_index else axis  # losses are logged from epoch 1
            if points := [
                (row["epoch"], row[key]) for row in epochs if key in row and (row["epoch"] or not axis_index)
            ]:
                (lines[label],) = target_axis.plot(
                    *zip(*points, strict=True), style, color=get_colour(axis_index)
                )
        for axis_index, (target_axis, label) in enumerate([(axis, "siRMSE"), (loss_axis, "loss")]):
            target_axis.tick_params("y", labelcolor=get_colour(axis_index), labelsize=7)
            target_axis.ticklabel_format(axis="y", useOffset=False)
            if target_axis.lines:
                target_axis.set_ylabel(label, color=get_colour(axis_index), fontsize=8)
            else:
                target_axis.set_yticks([])
        axis.set(title=history["title"], xlabel="epoch")
        axis.xaxis.get_major_locator().set_params(integer=True)
    figure.legend(lines.values(), lines, loc="outside upper left", ncols=3, frameon=False, fontsize=8)
    return figure


def plot_weight_curves(history: dict[str, Any]) -> Figure:
    figure, (weight_axis, entropy_axis) = create_axes_grid(2, 2, (5.4, 2.8))
    epochs = [row["epoch"] for row in history["epochs"]]
    keys = [key for key in history["epochs"][0] if key.startswith("share/")]
    layers = weight_axis.stackplot(
        epochs,
        [[row[key] for row in history["epochs"]] for key in keys],
        colors=list(map(get_colour, range(len(keys)))),
    )
    weight_axis.set(xlabel="epoch", ylabel="share of weight", ylim=(0, 1))
    weight_axis.legend(
        layers[::-1],
        [key.removeprefix("share/") for key in keys][::-1],
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        fontsize=7,
    )
    entropy_axis.plot(epochs, [row["entropy"] for row in history["epochs"]], ".-", color=get_colour(0))
    for axis in (weight_axis, entropy_axis):
        axis.xaxis.get_major_locator().set_params(integer=True)
    entropy_axis.set(xlabel="epoch", ylabel="entropy (1 = equal weights)", ylim=(0, 1.02))
    return figure


def plot_sparsification(scores_by_method: dict[str, Sequence[UncertaintyScores]]) -> Figure:
    """Plot each method's mean sparsification and oracle curves."""
    figure, axes = create_axes_grid(len(SPARSIFICATION_METRICS), 3)
    for index, (name, scores) in enumerate(scores_by_method.items()):
        curves = np.mean([image.curves for image in scores], 0)
        for axis, metric, (by_sigma, by_error) in zip(axes, SPARSIFICATION_METRICS, curves, strict=True):
            axis.plot(
                REMOVED_FRACTIONS[:-1], by_sigma[:-1], color=get_colour(index), label=f"{name}, by sigma"
            )
            axis.plot(
                REMOVED_FRACTIONS[:-1],
                by_error[:-1],
                "--",
                color=get_colour(index),
                label=f"{name}, by true error",
            )
            axis.set(xlabel="share of pixels removed", ylabel=METRIC_LABELS[metric])
    axes[0].legend(fontsize=7)
    return figure


def plot_calibration(methods: dict[str, dict[str, Any]]) -> Figure:
    figure, (axis,) = create_axes_grid(1, 1, (4.2, 3.6))
    axis.plot([0, 1], [0, 1], ":", color="grey", label="perfect")
    calibrated = {name: metrics for name, metrics in methods.items() if "coverage50" in metrics}
    for index, (name, metrics) in enumerate(calibrated.items()):
        coverages = [metrics[f"coverage{round(100 * level)}"] for level in COVERAGE_LEVELS]
        axis.plot(COVERAGE_LEVELS, coverages, ".-", color=get_colour(index), label=name)
    axis.set(xlabel="probability of the interval", ylabel="share of pixels inside")
    axis.legend()
    return figure


def plot_score_histograms(scorer: OodScorer) -> Figure:
    thresholds = scorer.detector_set.thresholds
    figure, axes = create_axes_grid(len(thresholds), min(3, len(thresholds)), (3.6, 2.3))
    for axis, (name, threshold) in zip(axes, thresholds.items(), strict=True):
        scores_by_label = scorer.get_detector_scores(name)
        bins = np.histogram_bin_edges(np.concatenate(list(scores_by_label.values())), 30)
        for index, (label, scores) in enumerate(scores_by_label.items()):
            axis.hist(scores, bins, alpha=0.7, color=get_colour(index), label=label)
        axis.axvline(threshold, color="black", linestyle=":", label="threshold")
        axis.set(title=name, xlabel="score", ylabel="images")
        axis.locator_params("x", nbins=4)
    axes[0].legend(fontsize=7)
    return figure


def plot_roc_curves(scorer: OodScorer) -> Figure:
    figure, (axis,) = create_axes_grid(1, 1, (6.4, 3.8))
    for index, name in enumerate(scorer.detector_set.detectors):
        axis.plot(*compute_roc_curve(**scorer.get_detector_scores(name)), color=get_colour(index), label=name)
    axis.set(xlabel="share of unfamiliar images accepted", ylabel="share of familiar images accepted")
    axis.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize=8)
    return figure
