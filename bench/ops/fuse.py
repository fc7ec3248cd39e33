import torch
from torch import Tensor

from sigmadepth import fusion

from ..workload import Workload


def fuse(logits: Tensor, depths: Tensor, variances: Tensor) -> Tensor:
    return (torch.softmax(logits / variances, 1) * depths).sum(1)


WORKLOADS = [
    Workload("fuse", fusion.fuse, fuse, has_variants=True),
    Workload("fuse f+b", fusion.fuse, fuse, ("logits",)),
]
