"""Aggregates per-image scores into the metrics of the paper's tables, as JSON."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from sigmadepth import fusion
from sigmadepth.evaluate.metrics.bootstrap import bootstrap_paired_gain
from sigmadepth.evaluate.metrics.collapse import diagnose_collapse, label_weight_metrics
from sigmadepth.evaluate.metrics.edges import compute_edge_f1
from sigmadepth.evaluate.metrics.methods import SIRMSE_INDEX
from sigmadepth.evaluate.metrics.nested import average_trees
from sigmadepth.evaluate.metrics.uncertainty import summarise_uncertainty
from sigmadepth.evaluate.points import PointScores
from sigmadepth.evaluate.scoring import BaseScorer, ImageScores, Scorer
from sigmadepth.evaluate.seen import find_seen_partitions, load_known_split
from sigmadepth.evaluate.verdicts import compute_ensemble_verdict, compute_uncertainty_verdicts


def summarise_method(scores: Sequence[Any], name: str) -> dict[str, Any]:
    """Aggregate the metrics of method `name` over `scores`, which are `ImageScores` or `PointScores`."""
    metrics, edges, uncertainties = zip(*(image.methods[name] for image in scores), strict=True)
    accumulator = fusion.DepthMetrics(sync_on_compute=False)
    accumulator.add_scores(torch.from_numpy(np.stack(metrics)))
    summary: dict[str, Any] = {metric: float(mean) for metric, mean in accumulator.compute().items()}
    summary["edge_f1"] = compute_edge_f1(np.array(edges))
    if "base" in scores[0].methods:
        summary |= compute_gain(scores, name)
    if any(uncertainties):
        summary |= summarise_uncertainty(list(filter(None, uncertainties)))
    return summary


def summarise_points(scores: Sequence[PointScores]) -> dict[str, Any]:
    return {
        "methods": {name: summarise_method(scores, name) for name in scores[0].methods},
        "rejected": float(np.mean([image.rejected_fraction for image in scores])),
        "refused": sum(image.is_refused for image in scores),
    }


def summarise_images(
    scorer: BaseScorer, scores: Sequence[ImageScores], labels: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    """Return the JSON keys common to all scorers. `labels` has additional columns for each of `scores`."""
    return {
        "images": len(scores),
        "skipped": len(scorer.pairs) - len(scores),
        "scenes": len({image.scene for image in scores}),
        "alignment": scorer.alignment,
        "verdicts": _compute_verdicts(scores),
        "methods": {name: summarise_method(scores, name) for name in scores[0].methods},
        "per_image": [
            {"name": scorer.pairs[image.index].name, "scene": image.scene}
            | label
            | label_metrics(image.methods["meta"].metrics)
            for image, label in zip(scores, labels, strict=True)
        ],
    }


def summarise_model(scorer: Scorer, scores: Sequence[ImageScores]) -> dict[str, Any]:
    """Return the summary that `evaluate --json` writes for a model."""
    run = scorer.run
    ensemble = scorer.ensemble
    weights = label_weight_metrics(average_trees([image.weights for image in scores]), ensemble.active_names)
    split = load_known_split(run, scorer.pairs) if run else None
    partitions: list[Any] = (
        find_seen_partitions(split, [image.signature for image in scores]) if split else [None] * len(scores)
    )
    labels = [
        {"group": image.group, "seen": partition} for image, partition in zip(scores, partitions, strict=True)
    ]
    summary = summarise_images(scorer, scores, labels)
    summary |= {
        # Null if the model does not record its training data.
        "seen": len(scores) - partitions.count(None) if split else None,
        "seen_in_training": partitions.count("train") if split else None,
        "meta_fitted_to_held_out": bool(run and run.config.meta.training.data == "held_out"),
        # Imported members, whose training data the counts above do not cover.
        "members_of_unknown_data": run.manifest.list_members_with_unknown_data() if run else [],
        "rule": ensemble.meta.rule if run else None,
        "relative": ensemble.relative,
        "calibration_scenes": ensemble.calibration.scenes,
        "distilled": summary["methods"].pop("distilled", None),
        "points": {
            str(count): summarise_points([image.points[count] for image in scores])
            for count in scorer.point_counts
        },
        "members": {
            name: {"sirmse": sirmse, "share": weights.get(f"share/{name}", 0.0)}
            for name, sirmse in average_trees([image.members for image in scores]).items()
        },
        "experts": {
            member.name: _summarise_expert(scores, member.name, member.group)
            for member in scorer.records
            if member.group is not None
        },
        "filters": average_trees([image.filters for image in scores]),
        "weight_entropy": weights["entropy"],
        "collapse": diagnose_collapse(weights) if ensemble.meta.rule == "unet" else None,
    }
    return replace_non_finite(summary)


def label_metrics(values: np.ndarray) -> dict[str, Any]:
    return dict(zip(fusion.METRIC_NAMES, values.tolist(), strict=True))


def _summarise_expert(scores: Sequence[ImageScores], name: str, group: str) -> dict[str, float]:
    """Return a row of the ensemble paper's Table 1: a room expert against the base, which is the first member."""
    group_scores = [image.members for image in scores if image.group == group]
    means = average_trees(group_scores) if group_scores else {name: math.nan}
    return {
        "images": len(group_scores),
        "base": next(iter(means.values())),
        "expert": means[name],
        "expert_on_all": float(np.mean([image.members[name] for image in scores])),
    }


def compute_gain(scores: Sequence[ImageScores], method: str) -> dict[str, Any]:
    """Return the relative siRMSE reduction of `method` against the base, and its 95% confidence interval."""
    errors, base_errors = (
        [image.methods[name].metrics[SIRMSE_INDEX] for image in scores] for name in (method, "base")
    )
    return bootstrap_paired_gain(errors, base_errors, [image.scene for image in scores])


def _compute_verdicts(scores: Sequence[ImageScores]) -> dict[str, Any]:
    scenes = [image.scene for image in scores]
    metrics, _, uncertainties = zip(*(image.methods["meta"] for image in scores), strict=True)
    verdicts: dict[str, Any] = {}
    if any(len(image.members) > 1 for image in scores):
        # The members may differ between seeds.
        common_names = [name for name in scores[0].members if all(name in image.members for image in scores)]
        members = {name: [image.members[name] for image in scores] for name in common_names}
        verdicts |= compute_ensemble_verdict([row[SIRMSE_INDEX] for row in metrics], members, scenes)
    if all(uncertainties):
        verdicts |= compute_uncertainty_verdicts(uncertainties, scenes)
    return verdicts


def summarise_seeds(
    summaries: list[dict[str, Any]], scores_by_seed: Sequence[Sequence[ImageScores]]
) -> dict[str, Any]:
    """Return a summary with each metric's mean over the seeds, and its standard deviation under "spread".

    The seeds may have scored different images. Gains and verdicts pool all of them by scene.
    """
    metrics = [{key: value for key, value in summary.items() if key != "verdicts"} for summary in summaries]
    mean = _reduce_over_seeds(metrics, np.mean)
    scores = [image for seed in scores_by_seed for image in seed]
    for name, method in mean["methods"].items():
        method |= compute_gain(scores, name)
    mean["verdicts"] = _compute_verdicts(scores)
    constant_keys = ("relative", "alignment", "members_of_unknown_data", "meta_fitted_to_held_out")
    mean |= {name: summaries[0][name] for name in constant_keys}
    count_keys = ("images", "skipped", "scenes", "seen", "seen_in_training")
    mean |= {name: max(summary[name] or 0 for summary in summaries) for name in count_keys}
    std = _reduce_over_seeds(metrics, lambda values: np.std(values, ddof=1) if len(values) > 1 else math.nan)
    return replace_non_finite(mean | {"seeds": len(scores_by_seed), "spread": std, "per_seed": summaries})


def _reduce_over_seeds(values: list[Any], statistic: Any) -> Any:
    """Apply `statistic` to each leaf, skipping the seeds that lack it, such as those without a group's expert."""
    present = [value for value in values if value is not None]
    if present and isinstance(present[0], dict):
        keys = dict.fromkeys(key for value in present for key in value)
        return {key: _reduce_over_seeds([value.get(key) for value in present], statistic) for key in keys}
    return float(statistic(present)) if present and isinstance(present[0], int | float) else None


def replace_non_finite(value: Any) -> Any:
    """Replace non-finite floats with None recursively, since JSON cannot represent them."""
    return tree_map_only(float, lambda number: float(number) if math.isfinite(number) else None, value)
