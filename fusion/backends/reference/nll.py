import math

import torch
from torch import Tensor

from ...constants import Likelihood
from .pixels import mask_invalid_pixels, reduce_losses, upcast_tensors


def nll(
    depth: Tensor,
    spread: Tensor,
    target: Tensor,
    mask: Tensor | None,
    normaliser: Tensor | None,
    likelihood: Likelihood,
    eps: float,
    beta: float,
    weight: float,
    constant: float,
    is_reduced: bool,
) -> Tensor:
    if likelihood == "torch":
        depth, spread, target = upcast_tensors(depth, spread, target)
        losses = weight * _compute_torch_nll(depth, spread, target, eps, constant)
        return losses.sum() / (1 if normaliser is None else normaliser.sum()) if is_reduced else losses
    weights, target, depth, spread = mask_invalid_pixels(mask, target, depth, spread)
    error_term = (depth - target).abs() if likelihood == "laplace" else (depth - target).square()
    # Below eps the spread is clamped, and its gradient is kept only if descent would increase it.
    if likelihood == "log_variance":
        floor = math.log(eps)
        ratio_to_eps = (spread.clamp_max(floor) - floor).exp()
        clamped = floor + torch.where(error_term > eps, _create_straight_through_zero(ratio_to_eps), 0.0)
        log_spread = torch.where(spread < floor, clamped, spread)
        loss = error_term * (-log_spread).exp() + log_spread
    else:
        clamped = eps + torch.where(error_term > eps, _create_straight_through_zero(spread), 0.0)
        spread = torch.where(spread < eps, clamped, spread)
        log_spread = spread.log()
        loss = error_term / spread + log_spread
    if beta != 0:
        loss = loss * (beta * log_spread.detach()).exp()
    return reduce_losses(
        loss * (weight if likelihood == "laplace" else 0.5 * weight), weights, normaliser, is_reduced
    )


def _compute_torch_nll(mean: Tensor, variance: Tensor, target: Tensor, eps: float, constant: float) -> Tensor:
    """Match torch: every element is valid, and the clamp is straight-through. A negative variance gives NaN."""
    clamped = torch.where(variance < eps, eps + _create_straight_through_zero(variance), variance)
    clamped = clamped * torch.where(variance < 0, torch.nan, 1.0)
    return 0.5 * ((mean - target).square() / clamped + clamped.log()) + constant


def _create_straight_through_zero(tensor: Tensor) -> Tensor:
    return tensor - tensor.detach()
