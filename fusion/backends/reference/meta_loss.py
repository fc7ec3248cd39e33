import torch
from torch import Tensor

from ...constants import Weighting
from .fuse import compute_scores
from .oracle import find_closest_member
from .pixels import mask_invalid_pixels, reduce_losses, resize, upcast_tensors


def meta_loss(
    logits: Tensor,
    depths: Tensor,
    variances: Tensor,
    target: Tensor,
    mask: Tensor | None,
    normaliser: Tensor | None,
    tau: float,
    weighting: Weighting,
    log_space: bool,
    alpha: float,
    beta: float,
    gamma: float,
    is_reduced: bool,
) -> Tensor:
    target, *stacks = upcast_tensors(target, logits, depths, variances)
    pixel_weights, target = mask_invalid_pixels(mask, target)
    logits, depths, variances = (
        torch.where(pixel_weights[:, None] > 0, resize(stack, target.shape[-2:]), 1.0) for stack in stacks
    )

    scores = compute_scores(logits, variances.exp() if log_space else variances, tau, weighting)
    log_weights = torch.log_softmax(scores, dim=1)
    weights = log_weights.exp()
    depth = (weights * depths).sum(1)
    squared_error = ((depth.exp() if log_space else depth) - target).square()
    closest = find_closest_member(depths.detach(), target.log() if log_space else target)
    cross_entropy = -log_weights.gather(1, closest)[:, 0]
    entropy = -(weights * log_weights).sum(1)
    losses = alpha * squared_error + beta * cross_entropy + gamma * entropy
    return reduce_losses(losses, pixel_weights, normaliser, is_reduced)
