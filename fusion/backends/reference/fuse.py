from collections.abc import Sequence

import torch
from torch import Tensor

from ...constants import VARIANCE_FLOOR, Weighting
from .pixels import resize, upcast_tensors


def compute_scores(logits: Tensor, variances: Tensor, tau: float, weighting: Weighting) -> Tensor:
    """Return the members' log-weights, up to a constant."""
    variances = variances.clamp_min(VARIANCE_FLOOR)
    scores = logits / (variances * tau) if weighting == "scaled" else logits / tau - variances.log()
    if not scores.requires_grad:
        return scores
    # The softmax's gradient for a member with nearly all the weight is lost to cancellation, and that member's
    # small variance magnifies the error. With its score fixed at 0, its gradient is minus the sum of the others'.
    is_largest = scores == scores.amax(1, keepdim=True)
    is_largest = is_largest & (is_largest.cumsum(1) == 1)
    return torch.where(is_largest, 0.0, scores - torch.where(is_largest, scores, 0.0).sum(1, keepdim=True))


def fuse(
    logits: Tensor,
    depths: Tensor,
    variances: Tensor,
    tau: float,
    weighting: Weighting,
    log_space: bool = False,
    return_weights: bool = False,
    variance_map_count: int = 0,
    size: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    """Return the depth, the weights if `return_weights`, and the mixture's variance as 0, 1 or 2 maps."""
    logits, depths, variances = (
        resize(t, size) if size else t for t in upcast_tensors(logits, depths, variances)
    )
    variances = variances.exp() if log_space else variances
    weights = torch.softmax(compute_scores(logits, variances, tau, weighting), dim=1)
    depth = (weights * depths).sum(1)
    metres = depth.exp() if log_space else depth
    results = [metres, weights] if return_weights else [metres]
    if variance_map_count:
        squared_deviations = (depths - depth[:, None]).square()
        parts = (
            [variances + squared_deviations] if variance_map_count == 1 else [variances, squared_deviations]
        )
        maps = [(weights * part).sum(1) for part in parts]
        results += [variance * metres.square() for variance in maps] if log_space else maps
    return tuple(results)
