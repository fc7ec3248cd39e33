import math

import torch
from torch import Tensor

from sigmadepth import fusion

from ..workload import Workload, compute_masked_mean, is_valid
from .fuse import fuse
from .oracle import find_closest_member


def depth_metrics(depth: Tensor, target: Tensor) -> Tensor:
    error = (depth - target).abs()
    ratio = torch.maximum(depth / target, target / depth)
    log_error = (depth.clamp_min(1e-6) / target).log()
    valid = is_valid(target)
    terms = [log_error, log_error**2, error**2, error, error / target, error**2 / target, log_error.abs()]
    terms += [(ratio < 1.25**power).to(depth.dtype) for power in (1, 2, 3)]
    first_moment, second_moment, mse, mae, rel, sq_rel, log, *deltas = (
        compute_masked_mean(term, valid, (1, 2)) for term in terms
    )
    sirmse = (second_moment - first_moment**2).sqrt()
    return torch.stack(
        [sirmse, mse.sqrt(), mae, rel, sq_rel, second_moment.sqrt(), log / math.log(10), *deltas], 1
    )


def compare_rules(logits: Tensor, depths: Tensor, variances: Tensor, target: Tensor) -> Tensor:
    # The category is 0, so the compiler may share the work of two rules. The kernel does not.
    predictions = [
        fuse(logits, depths, variances),
        depths[:, 0],
        depths.mean(1),
        (torch.softmax(1 / variances, 1) * depths).sum(1),
        (depths / variances).sum(1) / (1 / variances).sum(1),
        depths[:, 0],
        depths.gather(1, find_closest_member(depths, target))[:, 0],
    ]
    return torch.stack([depth_metrics(depth, target) for depth in predictions], 1)


WORKLOADS = [
    Workload("depth_metrics", fusion.depth_metrics, depth_metrics),
    Workload("compare_rules", fusion.compare_rules, compare_rules),
]
