"""Converts the raw outputs of Monodepth2, MonoViT and PixelFormer to depth and variance."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sigmadepth.models.depth_net import MIN_DEPTH, DepthEstimate
from sigmadepth.models.precision import run_in_float32
from sigmadepth.models.spec import NetworkSpec

# The depth range of the published Monodepth2 and MonoViT weights.
MIN_RELATIVE_DEPTH = 0.1
MAX_RELATIVE_DEPTH = 100.0
# Untrained networks predict a typical indoor depth in metres, with a Laplace scale of 0.25.
INITIAL_DEPTH = 2.5
INITIAL_SCALE = 0.25
# Keeps the variance finite and above 0 in float32.
LOG_LIMIT = 10.0


def convert_disparity_to_depth(disparity: Tensor) -> Tensor:
    """Return relative depth for a `disparity` that is scaled to [0, 1]."""
    return 1 / (1 / MAX_RELATIVE_DEPTH + (1 / MIN_RELATIVE_DEPTH - 1 / MAX_RELATIVE_DEPTH) * disparity)


def convert_logit_to_depth(logit: Tensor, spec: NetworkSpec) -> Tensor:
    """Convert a head's output to depth, with the parameterisation that `spec` selects.

    Depth decreases with `logit` in every parameterisation, so weights trained on video transfer to metric depth.
    """
    if spec.relative:
        return convert_disparity_to_depth(logit.sigmoid())
    if spec.head == "log":
        return INITIAL_DEPTH * torch.exp(-logit.clamp(-LOG_LIMIT, LOG_LIMIT))
    return F.softplus(INITIAL_DEPTH - logit) + MIN_DEPTH


class ScaleHead(nn.Conv2d):
    """Predicts the scale u of a Laplace distribution around the depth, whose variance is 2u².

    The convolution's output is ln u for the "paper" head, and ln(u / depth) for the "log" head.
    """

    def __init__(self, channels: int, spec: NetworkSpec) -> None:
        super().__init__(channels, 1, 3, padding=1, padding_mode="reflect")
        self.is_relative_to_depth = spec.head == "log"

    def reset_parameters(self) -> None:
        super().reset_parameters()
        assert self.bias is not None
        nn.init.zeros_(self.weight)
        nn.init.constant_(self.bias, math.log(INITIAL_SCALE))

    def compute_estimate(self, features: Tensor, depth: Tensor) -> DepthEstimate:
        scale = run_in_float32(self, features)[:, 0].clamp(-LOG_LIMIT, LOG_LIMIT).exp()
        if self.is_relative_to_depth:
            scale = scale * depth
        return DepthEstimate(depth, 2 * scale.square())


def compute_unitless_scale(estimate: DepthEstimate, spec: NetworkSpec) -> Tensor:
    """Recover the scale head's prediction. In training from video it is the expected photometric error."""
    scale = (estimate.variance / 2).sqrt()
    return scale / estimate.depth if spec.head == "log" else scale
