"""MonoViT (Zhao et al., 2022): MPViT-small and a decoder with nested skip connections."""

import warnings
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from timm.layers import SEModule
from torch import Tensor, nn

from sigmadepth.models.depth_net import DepthNet
from sigmadepth.models.networks.mpvit import MPViT, MPViTConfig
from sigmadepth.models.networks.multiscale import (
    SCALE_COUNT,
    MultiScaleNet,
    Trunk,
    create_conv_block,
    upsample_nearest,
)
from sigmadepth.models.networks.published import load_monovit
from sigmadepth.models.networks.timm_encoder import is_published_size
from sigmadepth.models.spec import NetworkSpec

PUBLISHED_ENCODER = MPViTConfig((64, 128, 216, 288), (2, 3, 3, 3), (1, 3, 6, 3), mlp_ratio=4, drop_path=0.2)
TINY_ENCODER = MPViTConfig((16, 32, 48, 64), (1, 2, 2, 2), (1, 1, 1, 1), mlp_ratio=2, drop_path=0.0)
PUBLISHED_WIDTHS = (16, 32, 64, 128, 256)
TINY_WIDTHS = (8, 8, 16, 24, 32)


def create_gated_conv(in_channels: int, out_channels: int, kernel: int) -> nn.Sequential:
    gate = SEModule(in_channels, rd_channels=max(in_channels // 16, 2), bias=False)
    conv = nn.Conv2d(in_channels, out_channels, kernel, padding=kernel // 2)
    return nn.Sequential(OrderedDict(gate=gate, conv=conv, act=nn.ReLU()))


def create_merge_block(in_channels: int, width: int, dropout: float, *, squeeze: bool) -> nn.Sequential:
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    if squeeze:
        layers["squeeze"] = nn.Conv2d(in_channels, 2 * width, 1, bias=False)
    layers["block"] = create_conv_block(2 * width if squeeze else in_channels, width, dropout)
    return nn.Sequential(layers)


class NestedTrunk(Trunk):
    """A triangle of nodes. Row i has stride 2^(i + 1), and column 0 holds the encoder's maps.

    A node merges the last map of the next coarser row with all earlier maps of its own row.
    """

    def __init__(self, encoder_channels: Sequence[int], widths: Sequence[int], dropout: float) -> None:
        super().__init__()
        self.channels = tuple(widths[:SCALE_COUNT])
        entries = [encoder_channels[0], *(2 * width for width in widths[1:])]
        self.entries = nn.ModuleList(
            create_gated_conv(channels, entry, 3) if row else nn.Identity()
            for row, (channels, entry) in enumerate(zip(encoder_channels, entries, strict=True))
        )
        max_level = len(widths) - 1
        self.order = [
            (row, column) for column in range(1, max_level + 1) for row in range(max_level + 1 - column)
        ]
        self.nodes: Any = nn.ModuleDict()
        for row, column in self.order:
            width = widths[row + 1]
            coarse_channels = entries[row + 1] if column == 1 else widths[row + 2]
            merged_channels = entries[row] + column * width
            narrow = create_conv_block(coarse_channels, width, dropout)
            if row + column == max_level:
                merge = create_gated_conv(merged_channels, width, 1)
            else:
                merge = create_merge_block(merged_channels, width, dropout, squeeze=column > 1)
            self.nodes[f"{row}_{column}"] = nn.ModuleDict({"narrow": narrow, "merge": merge})
        self.narrow = create_conv_block(widths[1], widths[0], dropout)
        self.finish = create_conv_block(widths[0], widths[0], dropout)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        rows = [[entry(x)] for entry, x in zip(self.entries, features, strict=True)]
        for row, column in self.order:
            node = self.nodes[f"{row}_{column}"]
            coarse = upsample_nearest(node["narrow"](rows[row + 1][column - 1]))
            rows[row].append(node["merge"](torch.cat([coarse, *rows[row]], 1)))
        full_size = self.finish(upsample_nearest(self.narrow(rows[0][-1])))
        return [full_size, *(row[-1] for row in rows[: SCALE_COUNT - 1])]


def build_network(spec: NetworkSpec, architecture: dict[str, Any] | None) -> DepthNet:
    is_published = is_published_size(spec)
    encoder = MPViT(PUBLISHED_ENCODER if is_published else TINY_ENCODER)
    widths = PUBLISHED_WIDTHS if is_published else TINY_WIDTHS
    network = MultiScaleNet(encoder, partial(NestedTrunk, encoder.channels, widths), spec)
    if architecture is None and spec.checkpoint:
        load_monovit(network, spec.checkpoint)
    elif architecture is None and is_published and spec.pretrained:
        warnings.warn(
            "timm has no ImageNet weights for MPViT, so MonoViT starts from random ones. "
            "Set checkpoint to its authors' mpvit_small.pth, or pretrained to false.",
            stacklevel=2,
        )
    return network
