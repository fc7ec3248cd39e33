from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from sigmadepth import fusion

from ..workload import Workload, is_valid

SCALE_COUNT = 4


def stack_valid_log_depth(target: Tensor) -> Tensor:
    valid = is_valid(target)
    return torch.stack([target.where(valid, 1).log(), valid.to(target.dtype)], 1)


def compute_pyramid_loss(log_depth: Tensor, sums: Tensor) -> Tensor:
    sums = torch.stack([log_depth * sums[:, 1] - sums[:, 0], sums[:, 1]], 1)
    total = log_depth.new_zeros(len(log_depth))
    for _ in range(SCALE_COUNT):
        errors = sums[:, 0] / sums[:, 1].clamp(min=1e-6)
        has_depth = sums[:, 1] > 1e-6
        for maps, mask in ((errors, has_depth), (errors.mT, has_depth.mT)):
            pair_mask = mask[:, 1:] & mask[:, :-1]
            total = total + (maps.diff(dim=1).abs() * pair_mask).sum((1, 2)) / pair_mask.sum((1, 2)).clamp(
                min=1
            )
        sums = functional.avg_pool2d(sums, 2, ceil_mode=True)
    return total.mean() / SCALE_COUNT


def create_formula(wrap: Callable[[Callable], Callable]) -> Callable[..., Tensor]:
    """Return the formula, with `wrap` applied to its parts before and after the interpolation."""
    stack = wrap(stack_valid_log_depth)
    compute_loss = wrap(compute_pyramid_loss)

    def formula(log_depth: Tensor, target: Tensor) -> Tensor:
        sums = functional.interpolate(stack(target), log_depth.shape[-2:], mode="bilinear", antialias=True)
        return compute_loss(log_depth, sums)

    return formula


gradient_loss = create_formula(lambda function: function)
WORKLOADS = [
    Workload(
        "gradient_loss f+b",
        fusion.gradient_loss,
        gradient_loss,
        ("log_depth",),
        extra_baselines={"mixed": create_formula(torch.compile(fullgraph=True, dynamic=False))},
        coarse_sizes={"log_depth": (120, 160)},
        tolerance=2e-2,
    )
]
