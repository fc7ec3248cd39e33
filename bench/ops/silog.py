import torch
from torch import Tensor

from sigmadepth import fusion

from ..workload import Workload, compute_masked_mean, is_valid


def compute_log_deviation(depth: Tensor, target: Tensor, lam: float) -> Tensor:
    valid = is_valid(target)
    error = (depth.clamp_min(1e-6) / torch.where(valid, target, 1)).log()
    return (
        compute_masked_mean(error * error, valid, (1, 2))
        - lam * compute_masked_mean(error, valid, (1, 2)) ** 2
    ).sqrt()


def sirmse(depth: Tensor, target: Tensor) -> Tensor:
    return compute_log_deviation(depth, target, 1).mean()


def silog(depth: Tensor, target: Tensor) -> Tensor:
    return 10 * compute_log_deviation(depth, target, 0.85).mean()


WORKLOADS = [
    Workload("sirmse", fusion.sirmse, sirmse, has_variants=True),
    Workload("sirmse f+b", fusion.sirmse, sirmse, ("depth",)),
    Workload("silog f+b", fusion.silog, silog, ("depth",)),
]
