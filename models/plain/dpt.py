"""The DPT of `Intel/dpt-large`, with the parts that `Dpt` takes from transformers' `DPTForDepthEstimation`."""

from collections import OrderedDict
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from sigmadepth.models.plain.vit import (
    Conv,
    Embeddings,
    Linear,
    SelfAttention,
    TransposedConv,
    Vit,
    VitSettings,
)

_HEAD_CHANNELS = 32


class DptSettings(VitSettings):
    model_type: Literal["dpt"]
    backbone_config: None
    is_hybrid: Literal[False]
    readout_type: Literal["project"]
    add_projection: Literal[False]
    use_batch_norm_in_fusion_residual: Literal[False]
    use_bias_in_fusion_residual: Literal[True] | None
    neck_ignore_stages: tuple[()] | None
    reassemble_factors: tuple[Literal[4], Literal[2], Literal[1], Annotated[float, Field(ge=0.5, le=0.5)]]
    intermediate_size: PositiveInt
    backbone_out_indices: list[NonNegativeInt]
    neck_hidden_sizes: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]
    fusion_hidden_size: PositiveInt


class DptModel(nn.Module):
    """A container for the backbone, the neck and the head's convolutions."""

    def __init__(self, config: DptSettings) -> None:
        super().__init__()
        self.config = config
        width = config.fusion_hidden_size
        layers = (_DptLayer(config) for _ in range(config.num_hidden_layers))
        taps = [index + 1 for index in config.backbone_out_indices]
        self.backbone = Vit(config, Embeddings(config, "bilinear"), layers, taps, normalise=False)
        self.neck = _Neck(config)
        self.head = nn.ModuleList(
            [
                _create_conv3x3(width, width // 2),
                _create_conv3x3(width // 2, _HEAD_CHANNELS),
                Conv(_HEAD_CHANNELS, 1, 1),
            ]
        )


class _DptLayer(nn.Module):
    def __init__(self, config: DptSettings) -> None:
        super().__init__()
        self.layernorm_before = config.create_layer_norm()
        self.layernorm_after = config.create_layer_norm()
        self.attention = SelfAttention(config)
        self.intermediate = nn.ModuleDict({"dense": Linear(config.hidden_size, config.intermediate_size)})
        self.output = nn.ModuleDict({"dense": Linear(config.intermediate_size, config.hidden_size)})

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.attention(self.layernorm_before(tokens))
        return tokens + self.output["dense"](F.gelu(self.intermediate["dense"](self.layernorm_after(tokens))))


class _Neck(nn.Module):
    """Reassembles each tap's tokens into a feature map, and fuses the maps from the coarsest to the finest."""

    def __init__(self, config: DptSettings) -> None:
        super().__init__()
        sizes = config.neck_hidden_sizes
        width = config.fusion_hidden_size
        self.reassemble_stage = _Reassemble(config)
        self.convs = nn.ModuleList(Conv(size, width, 3, padding=1, bias=False) for size in sizes)
        self.fusion_stage = nn.ModuleDict({"layers": nn.ModuleList(_Fusion(width) for _ in sizes)})

    def forward(self, taps: list[Tensor], rows: int, columns: int) -> list[Tensor]:
        maps = self.reassemble_stage(taps, rows, columns)
        fused: Any = None
        for layer, conv in zip(self.fusion_stage["layers"].children(), reversed(self.convs), strict=True):
            fused = layer(conv(maps.pop()), fused)
        return [fused]


class _Reassemble(nn.Module):
    def __init__(self, config: DptSettings) -> None:
        super().__init__()
        width = config.hidden_size
        first, second, _, last = config.neck_hidden_sizes
        resizers = [
            TransposedConv(first, first, 4, 4),
            TransposedConv(second, second, 2, 2),
            nn.Identity(),
            Conv(last, last, 3, 2, padding=1),
        ]
        self.readout_projects = nn.ModuleList(
            nn.Sequential(Linear(2 * width, width), nn.GELU()) for _ in resizers
        )
        self.layers = nn.ModuleList(
            nn.Sequential(OrderedDict(projection=Conv(width, size, 1), resize=resizer))
            for size, resizer in zip(config.neck_hidden_sizes, resizers, strict=True)
        )

    def forward(self, taps: list[Tensor], rows: int, columns: int) -> list[Tensor]:
        maps = []
        for tokens, readout, layer in zip(taps, self.readout_projects, self.layers, strict=True):
            patches = tokens[:, 1:]
            patches = readout(torch.cat([patches, tokens[:, :1].expand_as(patches)], 2))
            maps.append(layer(patches.unflatten(1, (rows, columns)).permute(0, 3, 1, 2)))
        return maps


class _Fusion(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.residual_layer1 = _Residual(width)
        self.residual_layer2 = _Residual(width)
        self.projection = Conv(width, width, 1)

    def forward(self, maps: Tensor, coarser: Tensor | None) -> Tensor:
        if coarser is not None:
            if maps.shape != coarser.shape:
                maps = F.interpolate(maps, coarser.shape[-2:], mode="bilinear")
            maps = coarser + self.residual_layer1(maps)
        # A 1×1 convolution commutes with upsampling, and costs a quarter as much before it.
        maps = self.projection(self.residual_layer2(maps))
        return F.interpolate(maps, scale_factor=2, mode="bilinear", align_corners=True)


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolution1 = _create_conv3x3(width, width)
        self.convolution2 = _create_conv3x3(width, width)

    def forward(self, maps: Tensor) -> Tensor:
        return maps + self.convolution2(F.relu(self.convolution1(F.relu(maps))))


def _create_conv3x3(in_channels: int, out_channels: int) -> Conv:
    return Conv(in_channels, out_channels, 3, padding=1)
