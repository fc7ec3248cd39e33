import torch
from torch import Tensor

from sigmadepth import fusion

from ..workload import Workload, is_valid


def pavpu_counts(depth: Tensor, variance: Tensor, target: Tensor) -> Tensor:
    valid = is_valid(target)
    median = torch.where(valid, variance, torch.nan).flatten(1).nanmedian(1).values
    certain, accurate = variance < median[:, None, None], torch.maximum(depth / target, target / depth) < 1.25
    return torch.stack(
        [(valid & a & c).sum((1, 2)) for a in (accurate, ~accurate) for c in (certain, ~certain)], 1
    )


WORKLOADS = [Workload("pavpu_counts", fusion.pavpu_counts, pavpu_counts, has_variants=True)]
