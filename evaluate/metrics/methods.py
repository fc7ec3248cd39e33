"""Depth metrics of a single method, the fixed fusion rules and the oracles."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sigmadepth import fusion
from sigmadepth.ensemble.meta import Rule, compute_fixed_logits
from sigmadepth.evaluate.metrics.edges import count_edge_matches, subsample_maps
from sigmadepth.evaluate.metrics.uncertainty import UncertaintyScores

SIRMSE_INDEX = fusion.METRIC_NAMES.index("sirmse")
_FIXED_RULES: tuple[Rule, ...] = ("mean", "softmax_precision", "inverse_variance")


class MethodScores(NamedTuple):
    """A batch's tensors or one image's arrays, in the order of `fusion.METRIC_NAMES` and `count_edge_matches`."""

    metrics: Any
    edges: Any
    uncertainty: UncertaintyScores | None = None


def score_depth(depth: Tensor, target: Tensor, uncertainty: UncertaintyScores | None = None) -> MethodScores:
    """Score `depth` against `target`, both [B, H, W], and attach the `uncertainty` of its sigma."""
    edges = count_edge_matches(depth[:, None], target)[:, 0]
    return MethodScores(fusion.depth_metrics(depth, target), edges, uncertainty)


def score_rules(
    depths: Tensor, variances: Tensor, target: Tensor, expert_indices: Sequence[int]
) -> dict[str, MethodScores]:
    """Score the fixed rules and the oracles by name.

    Args:
        depths, variances: The members' maps [B, M, H, W].
        target: The ground truth [B, H, W].
        expert_indices: The index of the member that the category oracle selects for each image.
    """
    # Creating a tensor from host values would synchronise with the device.
    category = torch.stack(
        [target.new_full((), expert_index, dtype=torch.long) for expert_index in expert_indices]
    )
    metrics = fusion.compare_rules(depths, depths, variances, target, category=category)
    # The kernel outputs no maps, so they are computed on the subsampled pixels that the edge metric uses.
    depths, variances, target = (subsample_maps(maps).contiguous() for maps in (depths, variances, target))
    maps: dict[str, Tensor] = {
        rule: fusion.fuse(compute_fixed_logits(rule, variances), depths, variances, weighting="precision")
        for rule in _FIXED_RULES
    }
    maps["category_oracle"] = torch.stack(
        [depths[row, expert_index] for row, expert_index in enumerate(expert_indices)]
    )
    # An invalid pixel gets 255, and is not scored.
    closest = fusion.oracle_argmin(depths, target).clamp(max=depths.shape[1] - 1).long()
    maps["pixel_oracle"] = depths.gather(1, closest[:, None])[:, 0]
    edges = count_edge_matches(torch.stack(list(maps.values()), 1), target)
    return {
        name: MethodScores(metrics[:, fusion.RULE_NAMES.index(name)], counts)
        for name, counts in zip(maps, edges.unbind(1), strict=True)
    }
