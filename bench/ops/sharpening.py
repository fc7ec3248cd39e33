"""Sharpening at the sizes of the preset `fast`. The reference back end is the plain formula."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from sigmadepth import fusion
from sigmadepth.fusion.backends.reference import sharpening as reference

from ..workload import FULL_HD, Scenario, Workload, upsample_bilinear

DILATIONS = (4, 2, 1)
RADIUS = 3


def fused_sharpen(depth: Tensor, image: Tensor, backend: str) -> Tensor:
    filtered = fusion.joint_bilateral_filter(depth, image, DILATIONS, backend=backend)
    return fusion.steepen_edges(filtered, RADIUS, size=FULL_HD, backend=backend)


def compute_candidates(depth: Tensor, image: Tensor) -> Tensor:
    filtered = reference.joint_bilateral_filter(depth, image, DILATIONS, 0.15)
    return reference.compute_edge_candidates(filtered, RADIUS, 12, 0.1)


def sharpen(depth: Tensor, image: Tensor) -> Tensor:
    return reference.blend_edges(upsample_bilinear(compute_candidates(depth, image), FULL_HD))


def create_mixed_baseline() -> Callable[..., Tensor]:
    compile_function = partial(torch.compile, fullgraph=True, dynamic=False)
    compute = compile_function(compute_candidates)
    blend = compile_function(reference.blend_edges)
    return lambda depth, image: blend(upsample_bilinear(compute(depth, image), FULL_HD))


WORKLOADS = [
    Workload(
        "sharpening to 1080p",
        fused_sharpen,
        sharpen,
        extra_baselines={"mixed": create_mixed_baseline()},
        coarse_sizes={"depth": (216, 288)},
        adapt_scenario=lambda scenario: Scenario(max(1, scenario.batch_size // 8), height=252, width=336),
    )
]
