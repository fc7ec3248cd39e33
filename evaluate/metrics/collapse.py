"""Detects mode collapse of a meta-model: one dominant member, or uniform weights."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

MAX_MEAN_WEIGHT = 0.9
MAX_NORMALISED_ENTROPY = 0.97


def compute_weight_metrics(weights: Tensor) -> Tensor:
    """Return [B, 1 + M]: the mean normalised entropy of `weights` (1 if uniform), then each member's mean weight."""
    entropy = torch.special.entr(weights).sum(1).mean((1, 2)) / math.log(max(2, weights.shape[1]))
    return torch.cat([entropy[:, None], weights.mean((2, 3))], 1)


def label_weight_metrics(metrics: Sequence[float], member_names: Sequence[str]) -> dict[str, float]:
    return dict(zip(["entropy", *(f"share/{name}" for name in member_names)], metrics, strict=True))


def diagnose_collapse(metrics: dict[str, float]) -> str | None:
    """Return a diagnostic message if the metrics "entropy" and "share/NAME" indicate mode collapse, else None."""
    mean_weights = {
        name.removeprefix("share/"): weight for name, weight in metrics.items() if name.startswith("share/")
    }
    name = max(mean_weights, key=mean_weights.__getitem__)
    if mean_weights[name] > MAX_MEAN_WEIGHT:
        return (
            f"Mode collapse, one member always: '{name}' has {mean_weights[name]:.0%} of the weight. Either the others "
            "are much weaker (train them longer or on more images), or the softmax is saturated (use "
            "meta.network.weighting: precision, or raise meta.network.tau)."
        )
    if metrics["entropy"] > MAX_NORMALISED_ENTROPY:
        return (
            f"Mode collapse, flat weights: their entropy is {metrics['entropy']:.0%} of the most possible, so the "
            "meta-model is a plain average. Add members that differ (another backbone or transform), or raise "
            "meta.training.learning_rate, epochs or gamma."
        )
    return None
