import torch
from torch import Tensor

from .pixels import compute_image_mean, mask_invalid_pixels, reduce_image_losses


def compute_silog(log_error: Tensor, weights: Tensor, lam: float) -> Tensor:
    """Return sqrt(mean g² − λ (mean g)²) of each image, centred first to avoid catastrophic cancellation."""
    mean = compute_image_mean(log_error, weights)
    square = (
        compute_image_mean((log_error - mean[:, None, None]).square(), weights) + (1 - lam) * mean.square()
    )
    is_zero = square == 0  # the derivative of sqrt is infinite at 0
    return torch.where(is_zero, 0.0, torch.where(is_zero, 1.0, square).sqrt())


def silog(
    depth: Tensor,
    target: Tensor,
    mask: Tensor | None,
    normaliser: Tensor | None,
    eps: float,
    alpha: float,
    lam: float,
    is_reduced: bool,
) -> Tensor:
    weights, target, depth = mask_invalid_pixels(mask, target, depth)
    per_image = alpha * compute_silog((depth.clamp_min(eps) / target).log(), weights, lam)
    return reduce_image_losses(per_image, weights, normaliser, is_reduced)
