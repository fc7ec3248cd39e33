from torch import Tensor
from torch.nn.functional import gaussian_nll_loss

from sigmadepth import fusion

from ..workload import Workload, compute_masked_mean, is_valid


def gnll(depth: Tensor, variance: Tensor, target: Tensor) -> Tensor:
    variance = variance.clamp_min(1e-6)
    return compute_masked_mean(
        0.5 * ((depth - target).square() / variance + variance.log()), is_valid(target)
    )


def torch_gnll(depth: Tensor, variance: Tensor, target: Tensor) -> Tensor:
    return compute_masked_mean(gaussian_nll_loss(depth, target, variance, reduction="none"), is_valid(target))


def laplace_nll(depth: Tensor, scale: Tensor, target: Tensor) -> Tensor:
    scale = scale.clamp_min(1e-6)
    return compute_masked_mean((depth - target).abs() / scale + scale.log(), is_valid(target))


WORKLOADS = [
    Workload("gnll f+b", fusion.gnll, gnll, ("depth", "variance"), True, {"F.gaussian_nll_loss": torch_gnll}),
    Workload("laplace_nll f+b", fusion.laplace_nll, laplace_nll, ("depth", "scale")),
]
