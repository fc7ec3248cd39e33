"""The operations as a training loop or a predictor calls them: resized, weighted, scaled and compiled."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sigmadepth import fusion

from ..workload import FULL_HD, Scenario, Workload, compute_masked_mean, is_valid, upsample_bilinear
from .meta_loss import meta_loss
from .nll import gnll


def full_size_depth_loss(log_depth: Tensor, log_variance: Tensor, target: Tensor) -> Tensor:
    valid = is_valid(target)
    error = log_depth - torch.where(valid, target, 1).log()
    nll = 0.5 * (error * error * (-log_variance).exp() + log_variance) * (0.5 * log_variance.detach()).exp()
    sirmse = (
        compute_masked_mean(error * error, valid, (1, 2)) - compute_masked_mean(error, valid, (1, 2)) ** 2
    ).sqrt()
    return compute_masked_mean(nll, valid) + 2 * sirmse.mean()


def fuse_with_variance(logits: Tensor, depths: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    weights = torch.softmax(logits / variances, 1)
    depth = (weights * depths).sum(1)
    return depth, (weights * (variances + (depths - depth[:, None]).square())).sum(1)


def wrap_depth_loss(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def formula(log_depth: Tensor, log_variance: Tensor, target: Tensor) -> Tensor:
        maps = (
            upsample_bilinear(tensor[:, None], target.shape[-2:]).squeeze(1)
            for tensor in (log_depth, log_variance)
        )
        return loss(*maps, target)

    return formula


def wrap_meta_loss(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def formula(logits: Tensor, depths: Tensor, variances: Tensor, target: Tensor) -> Tensor:
        return loss(upsample_bilinear(logits, target.shape[-2:]), depths, variances, target)

    return formula


def wrap_fuse(fuse: Callable[..., Any]) -> Callable[..., Any]:
    def formula(logits: Tensor, depths: Tensor, variances: Tensor) -> Any:
        return fuse(*(upsample_bilinear(stack, FULL_HD) for stack in (logits, depths, variances)))

    return formula


def create_resizing_workload(
    name: str, fused: Callable, wrap_formula: Callable, full_size_formula: Callable, **options: Any
) -> Workload:
    """Return a workload with a third baseline that interpolates eagerly, since compiled interpolation is slow."""
    mixed = wrap_formula(torch.compile(full_size_formula, fullgraph=True, dynamic=False))
    return Workload(name, fused, wrap_formula(full_size_formula), extra_baselines={"mixed": mixed}, **options)


def weighted_gnll(depth: Tensor, log_variance: Tensor, target: Tensor) -> Tensor:
    loss = 0.5 * ((depth - target).square() * (-log_variance).exp() + log_variance)
    return 0.25 * compute_masked_mean(loss, is_valid(target))


def fused_weighted_gnll(depth: Tensor, log_variance: Tensor, target: Tensor, **options: Any) -> Tensor:
    return fusion.gnll(depth, log_variance, target, log_variance=True, weight=0.25, **options)


def quarter_gnll(depth: Tensor, variance: Tensor, target: Tensor) -> Tensor:
    return gnll(depth, variance, target) / 4


def torch_gaussian_nll_loss(depth: Tensor, variance: Tensor, target: Tensor) -> Tensor:
    return functional.gaussian_nll_loss(depth, target, variance)


def fused_gaussian_nll_loss(depth: Tensor, variance: Tensor, target: Tensor, **options: Any) -> Tensor:
    return fusion.gaussian_nll_loss(depth, target, variance, **options)


def reduce_batch_and_size(scenario: Scenario) -> Scenario:
    return Scenario(max(1, scenario.batch_size // 8), scenario.member_count, 213, 280)


HEAD_INPUTS = ("log_depth", "log_variance")
GAUSSIAN_INPUTS = ("depth", "variance")
WORKLOADS = [
    create_resizing_workload(
        "depth_loss f+b",
        fusion.depth_loss,
        wrap_depth_loss,
        full_size_depth_loss,
        gradients=HEAD_INPUTS,
        coarse_sizes=dict.fromkeys(HEAD_INPUTS, (120, 160)),
    ),
    create_resizing_workload(
        "meta_loss enlarged f+b",
        partial(fusion.meta_loss, enlarge=True),
        wrap_meta_loss,
        meta_loss,
        gradients=("logits",),
        coarse_sizes={"logits": (107, 140)},
    ),
    create_resizing_workload(
        "fuse to 1080p",
        partial(fusion.fuse, size=FULL_HD, return_variance=True),
        wrap_fuse,
        fuse_with_variance,
        adapt_scenario=reduce_batch_and_size,
    ),
    Workload("gnll of log variance f+b", fused_weighted_gnll, weighted_gnll, ("depth", "log_variance")),
    Workload(
        "gnll divided by 4 f+b", lambda **inputs: fusion.gnll(**inputs) / 4, quarter_gnll, GAUSSIAN_INPUTS
    ),
    Workload("gnll inside torch.compile f+b", fusion.gnll, gnll, GAUSSIAN_INPUTS, compiles_fused=True),
    # Torch's function reads the variance's values, which causes a graph break.
    Workload(
        "gaussian_nll_loss f+b",
        fused_gaussian_nll_loss,
        torch_gaussian_nll_loss,
        GAUSSIAN_INPUTS,
        is_single_graph=False,
    ),
]
