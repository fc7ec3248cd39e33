import torch
from torch import Tensor

from sigmadepth import fusion

from ..workload import Workload, is_valid


def find_closest_member(depths: Tensor, target: Tensor) -> Tensor:
    return (depths - target[:, None]).abs().argmin(1, keepdim=True)


def oracle_argmin(depths: Tensor, target: Tensor) -> Tensor:
    return torch.where(is_valid(target), find_closest_member(depths, target)[:, 0], 255).to(torch.uint8)


WORKLOADS = [Workload("oracle_argmin", fusion.oracle_argmin, oracle_argmin, has_variants=True)]
