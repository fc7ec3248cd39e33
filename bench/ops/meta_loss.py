import torch
from torch import Tensor

from sigmadepth import fusion

from ..workload import Workload, compute_masked_mean, is_valid
from .oracle import find_closest_member


def meta_loss(logits: Tensor, depths: Tensor, variances: Tensor, target: Tensor) -> Tensor:
    log_weights = torch.log_softmax(logits / variances, 1)
    weights = log_weights.exp()
    error = (weights * depths).sum(1) - target
    cross_entropy = -log_weights.gather(1, find_closest_member(depths, target))[:, 0]
    entropy = -(weights * log_weights).sum(1)
    return compute_masked_mean(error * error + 0.01 * cross_entropy + 1e-4 * entropy, is_valid(target))


WORKLOADS = [Workload("meta_loss f+b", fusion.meta_loss, meta_loss, ("logits",), has_variants=True)]
