"""All depth and uncertainty metrics. The formula orders pixels by histograms, which is faster than sorting."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from sigmadepth import fusion

from ..workload import Workload, compute_masked_mean, is_valid
from .metrics import depth_metrics
from .pavpu import pavpu_counts

Z_SCORE = 1.645
# 256 bins per octave from 2⁻⁴⁰. Fewer bins would make a GPU's atomic additions collide.
BIN_COUNT = 64 * 256
FIRST_BIN = (127 - 40) * 256


def compute_curves(key: Tensor, valid: Tensor, *errors: Tensor) -> list[Tensor]:
    """Return the mean of each of `errors` [B, N] over the pixels with the lowest 100%, 98%, ... 0% of `key`."""
    bins = ((key.float().view(torch.int32) >> 15) - FIRST_BIN).clamp(0, BIN_COUNT - 1).long()
    counts, *sums = (
        key.new_zeros(len(key), BIN_COUNT).scatter_add(1, bins, torch.where(valid, values, 0))
        for values in (torch.ones_like(key), *errors)
    )
    cumulative = counts.cumsum(1)
    retained = (cumulative[:, -1:] * torch.arange(50, 0, -1, device=key.device) / 50).round()
    last = torch.searchsorted(cumulative, retained).clamp_max(BIN_COUNT - 1)
    excess = (cumulative.gather(1, last) - retained) / counts.gather(1, last)
    return [
        functional.pad((part.cumsum(1).gather(1, last) - excess * part.gather(1, last)) / retained, (0, 1))
        for part in sums
    ]


def all_metrics(depth: Tensor, variance: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    results = (depth_metrics(depth, target), pavpu_counts(depth, variance, target))
    depth, variance, target = (maps.flatten(1) for maps in (depth, variance, target))
    valid = is_valid(target)
    relative_sigma = variance.sqrt() / depth
    relative = (depth / target - 1).abs()
    squared = (depth - target).square()
    log_error = (depth / target).log().abs()
    inaccurate = (log_error >= math.log(1.25)).to(depth.dtype)
    half_width = Z_SCORE * relative_sigma
    terms = [
        0.5 * (squared / variance + variance.log() + math.log(2 * math.pi)),
        (log_error <= half_width).to(depth.dtype),
        2 * half_width,
        2 * half_width + 20 * (log_error - half_width).relu(),
    ]
    means = torch.stack([compute_masked_mean(term, valid, (1,)) for term in terms], 1)

    rel, delta1 = compute_curves(relative_sigma, valid, relative, inaccurate)
    by_sigma = torch.stack([rel, compute_curves(variance, valid, squared)[0].sqrt(), delta1], 1)
    removed = torch.arange(51, device=depth.device) / 50
    oracles = [
        compute_curves(relative, valid, relative)[0],
        compute_curves(squared, valid, squared)[0].sqrt(),
        (delta1[:, :1] - removed).relu() / (1 - removed).clamp_min(0.02),
    ]
    return *results, means, torch.trapezoid(by_sigma - torch.stack(oracles, 1), dx=0.02)


def fused_all_metrics(depth: Tensor, variance: Tensor, target: Tensor, backend: str) -> tuple[Tensor, ...]:
    scores = fusion.uncertainty_metrics(depth, variance, target, z_scores=(Z_SCORE,), backend=backend)
    means = torch.cat([scores.nll[:, None], scores.coverage, scores.interval_width, scores.interval_score], 1)
    return fusion.depth_metrics(depth, target, backend=backend), scores.pavpu_counts, means, scores.ause


WORKLOADS = [Workload("all metrics", fused_all_metrics, all_metrics, tolerance=2e-3)]
