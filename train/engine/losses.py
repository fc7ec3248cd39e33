"""Supervised losses, indexed by their config names."""

from collections.abc import Callable

import torch
from torch import Tensor

from sigmadepth import fusion
from sigmadepth.common.resize import resize_bilinear
from sigmadepth.models.depth_net import DepthEstimate
from sigmadepth.store.config import NetworkTraining
from sigmadepth.train.engine.task import TaskLoss


def compute_log_gnll(estimate: DepthEstimate, target: Tensor, settings: NetworkTraining) -> TaskLoss:
    """Return the Gaussian negative log-likelihood (NLL) of log depth, and siRMSE. The estimate may be coarse."""
    log_depth = estimate.depth.log()
    terms = fusion.depth_loss(
        log_depth,
        estimate.variance.log() - 2 * log_depth,
        target,
        beta=settings.nll_beta,
        sirmse_weight=settings.sirmse_weight,
        return_terms=True,
    )
    return TaskLoss(*terms)


def _compute_laplace_scale(estimate: DepthEstimate) -> Tensor:
    return (estimate.variance / 2).sqrt()


def _compute_silog_laplace(estimate: DepthEstimate, target: Tensor, _settings: NetworkTraining) -> TaskLoss:
    """Return the scale-invariant log loss with each pixel's Laplace NLL in place of its log error."""
    nll = fusion.laplace_nll(
        estimate.depth, _compute_laplace_scale(estimate), target, reduction="none"
    ).flatten(1)
    pixel_counts = (target > 0).flatten(1).sum(1)
    mean = nll.sum(1) / pixel_counts.clamp(min=1)
    mean_square = nll.square().sum(1) / pixel_counts.clamp(min=1)
    per_image = 10 * (mean_square - 0.85 * mean.square()).clamp(min=1e-12).sqrt() * (pixel_counts > 0)
    return TaskLoss(per_image=per_image.sum() / (pixel_counts > 0).sum().clamp(min=1))


def _compute_l1_loss(estimate: DepthEstimate, target: Tensor, _settings: NetworkTraining) -> TaskLoss:
    # At a scale of 1, Laplace NLL is the absolute error.
    error = fusion.laplace_nll(estimate.depth, torch.ones_like(estimate.depth), target)
    return TaskLoss(error + _compute_variance_loss(estimate, target))


def _compute_variance_loss(estimate: DepthEstimate, target: Tensor) -> Tensor:
    """Return a small loss term that trains only the variance, which fusion needs and L1 and SILog ignore."""
    return 0.01 * fusion.laplace_nll(estimate.depth.detach(), _compute_laplace_scale(estimate), target)


# These losses expect an estimate at the target's resolution.
LOSSES: dict[str, Callable[[DepthEstimate, Tensor, NetworkTraining], TaskLoss]] = {
    "gnll": lambda estimate, target, settings: TaskLoss(
        fusion.gnll(*estimate, target, beta=settings.nll_beta)
    ),
    "laplace": lambda estimate, target, _: TaskLoss(
        fusion.laplace_nll(estimate.depth, _compute_laplace_scale(estimate), target)
    ),
    "silog": lambda estimate, target, _: TaskLoss(
        _compute_variance_loss(estimate, target), fusion.silog(estimate.depth, target)
    ),
    "silog_laplace": _compute_silog_laplace,
    "l1": _compute_l1_loss,
}


def compute_supervised_loss(estimate: DepthEstimate, target: Tensor, settings: NetworkTraining) -> TaskLoss:
    if settings.loss == "log_gnll":
        per_pixel, per_image = compute_log_gnll(estimate, target, settings)
    else:
        resized = DepthEstimate(*(resize_bilinear(maps, target.shape[-2:]) for maps in estimate))
        per_pixel, per_image = LOSSES[settings.loss](resized, target, settings)
        if settings.sirmse_weight:
            per_image = per_image + settings.sirmse_weight * fusion.sirmse(resized.depth, target)
    if settings.gradient_weight:
        per_image = per_image + fusion.gradient_loss(
            estimate.depth.log(), target, weight=settings.gradient_weight
        )
    return TaskLoss(per_pixel, per_image)
