"""The U-Net with attention gates that the meta-model uses. It follows the ensemble paper's Table 3."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sigmadepth.models.precision import run_in_float32


class AttentionUNet(nn.Module):
    """Maps [B, inputs, H, W] of any size to [B, outputs, H, W]. The defaults are the paper's."""

    def __init__(self, inputs: int, outputs: int, width: int = 64, batch_norm: bool = True) -> None:
        super().__init__()
        self.encode1 = _create_double_conv(inputs, width)
        self.encode2 = _create_double_conv(width, 2 * width)
        self.bottleneck = _create_double_conv(2 * width, 4 * width)
        self.decode2 = _AttentionUpBlock(2 * width, batch_norm)
        self.decode1 = _AttentionUpBlock(width, batch_norm)
        self.final = nn.Conv2d(width, outputs, 1)

    def forward(self, maps: Tensor) -> Tensor:
        height, width = maps.shape[-2:]
        maps = F.pad(maps, (0, -width % 4, 0, -height % 4), mode="replicate")
        skip1 = self.encode1(maps.contiguous(memory_format=torch.channels_last))
        skip2 = self.encode2(F.max_pool2d(skip1, 2))
        deep = self.bottleneck(F.max_pool2d(skip2, 2))
        return run_in_float32(self.final, self.decode1(self.decode2(deep, skip2), skip1))[
            ..., :height, :width
        ]


class _AttentionUpBlock(nn.Module):
    def __init__(self, width: int, batch_norm: bool) -> None:
        super().__init__()

        def create_pointwise_conv(in_channels: int, out_channels: int) -> nn.Module:
            conv = nn.Conv2d(in_channels, out_channels, 1)
            return nn.Sequential(conv, nn.BatchNorm2d(out_channels)) if batch_norm else conv

        self.up = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.gate = create_pointwise_conv(width, width // 2)
        self.skip = create_pointwise_conv(width, width // 2)
        self.attention = create_pointwise_conv(width // 2, 1)
        self.merge = _create_double_conv(2 * width, width)

    def forward(self, deep: Tensor, skip: Tensor) -> Tensor:
        deep = self.up(deep)
        attention = self.attention(F.relu(self.gate(deep) + self.skip(skip))).sigmoid()
        return self.merge(torch.cat([deep, skip * attention], 1))


def _create_double_conv(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(out_channels, out_channels, 3, padding=1),
        nn.ReLU(inplace=True),
    )
