"""Monodepth2 (Godard et al., 2019): a ResNet-18 and a U-Net decoder."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sigmadepth.models.depth_net import DepthNet
from sigmadepth.models.networks.multiscale import (
    SCALE_COUNT,
    MultiScaleNet,
    Trunk,
    create_conv_block,
    upsample_nearest,
)
from sigmadepth.models.networks.published import load_monodepth2
from sigmadepth.models.networks.timm_encoder import create_resnet_encoder, is_published_size
from sigmadepth.models.spec import NetworkSpec

PUBLISHED_WIDTHS = (16, 32, 64, 128, 256)
TINY_WIDTHS = (8, 16, 24, 32, 64)


class UNetTrunk(Trunk):
    """Level i has stride 2^i. It reduces the next coarser level's channels, upsamples and merges map i − 1."""

    def __init__(self, encoder_channels: Sequence[int], widths: Sequence[int], dropout: float) -> None:
        super().__init__()
        self.channels = tuple(widths[:SCALE_COUNT])
        input_widths = [*widths[1:], encoder_channels[-1]]
        skip_widths = [0, *encoder_channels[:-1]]
        self.narrow = nn.ModuleList(
            create_conv_block(input_width, width, dropout)
            for input_width, width in zip(input_widths, widths, strict=True)
        )
        self.merge = nn.ModuleList(
            create_conv_block(width + skip_width, width, dropout)
            for skip_width, width in zip(skip_widths, widths, strict=True)
        )

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        x = features[-1]
        levels: list[Tensor] = []
        for level in reversed(range(len(features))):
            x = upsample_nearest(self.narrow[level](x))
            x = self.merge[level](torch.cat([x, features[level - 1]], 1) if level else x)
            levels.insert(0, x)
        return levels[:SCALE_COUNT]


def build_network(spec: NetworkSpec, architecture: dict[str, Any] | None) -> DepthNet:
    is_published = is_published_size(spec)
    is_new = architecture is None
    encoder = create_resnet_encoder(
        published=is_published, pretrained=is_new and spec.pretrained and not spec.checkpoint
    )
    widths = PUBLISHED_WIDTHS if is_published else TINY_WIDTHS
    network = MultiScaleNet(encoder, partial(UNetTrunk, encoder.channels, widths), spec)
    if is_new and spec.checkpoint:
        load_monodepth2(network, spec.checkpoint)
    return network
