"""Shared components of Monodepth2 and MonoViT: convolution blocks, and a depth head at each of four scales."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sigmadepth.common.resize import resize_bilinear
from sigmadepth.models.depth_net import DepthEstimate, DepthNet
from sigmadepth.models.networks.laplace_head import ScaleHead, convert_logit_to_depth
from sigmadepth.models.precision import run_in_float32
from sigmadepth.models.spec import NetworkSpec

SCALE_COUNT = 4


def create_reflect_conv(in_channels: int, out_channels: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, padding=1, padding_mode="reflect")


def create_conv_block(in_channels: int, out_channels: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(create_reflect_conv(in_channels, out_channels), nn.ELU(), nn.Dropout2d(dropout))


def upsample_nearest(features: Tensor) -> Tensor:
    return F.interpolate(features, scale_factor=2.0, mode="nearest")


class Trunk(nn.Module):
    """Maps encoder features to one map per scale, finest first. `channels` lists their widths."""

    channels: tuple[int, ...]


class DepthDecoder(nn.Module):
    def __init__(self, trunk: Trunk, spec: NetworkSpec) -> None:
        super().__init__()
        self.spec = spec
        self.trunk = trunk
        self.depth_heads: Any = nn.ModuleList(create_reflect_conv(width, 1) for width in trunk.channels)
        self.scale_heads: Any = nn.ModuleList(ScaleHead(width, spec) for width in trunk.channels)

    def forward(self, features: list[Tensor]) -> list[DepthEstimate]:
        levels = zip(self.trunk(features), self.depth_heads, self.scale_heads, strict=True)
        return [
            scale_head.compute_estimate(
                level, convert_logit_to_depth(run_in_float32(depth_head, level)[:, 0], self.spec)
            )
            for level, depth_head, scale_head in levels
        ]


class MultiScaleImageDecoder(nn.Module):
    def __init__(self, trunk: Trunk) -> None:
        super().__init__()
        self.trunk = trunk
        self.head = create_reflect_conv(trunk.channels[0], 3)

    def forward(self, features: list[Tensor]) -> Tensor:
        return run_in_float32(self.head, self.trunk(features)[0])


class MultiScaleNet(DepthNet):
    """A network with a depth head at four scales. `create_trunk` builds its trunk, given the dropout probability."""

    size_multiple = 32
    # Reflection padding needs two pixels per side at stride 32.
    min_side = 64
    decoder: DepthDecoder

    def __init__(self, encoder: nn.Module, create_trunk: Callable[[float], Trunk], spec: NetworkSpec) -> None:
        super().__init__()
        self.create_trunk = create_trunk
        self.encoder = encoder
        self.decoder = DepthDecoder(create_trunk(spec.dropout), spec)

    @torch.no_grad()
    def fit_output_scale(self, image: Tensor, target: Tensor) -> None:
        spec = self.decoder.spec
        valid = target > 0
        if spec.relative or not valid.any():
            return
        for estimate, head in zip(self.decode(self.encoder(image)), self.decoder.depth_heads, strict=True):
            depth = resize_bilinear(estimate.depth, target.shape[-2:])[valid]
            target_depth = target[valid]
            head.bias += ((depth / target_depth).log() if spec.head == "log" else depth - target_depth).mean()

    def create_image_decoder(self) -> nn.Module:
        return MultiScaleImageDecoder(self.create_trunk(0.0))
