"""The multi-path vision transformer (MPViT; Lee et al., 2022), which is the encoder of MonoViT.

timm's CoaT blocks compute the same attention but require a class token, which would enter the softmax.
"""

from collections import OrderedDict
from dataclasses import dataclass

import torch
from timm.layers import DropPath, Mlp
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

# Kernel size of the relative position term, and how many attention heads use it.
HEADS_BY_KERNEL = {3: 2, 5: 3, 7: 3}
HEAD_COUNT = sum(HEADS_BY_KERNEL.values())


@dataclass(frozen=True)
class MPViTConfig:
    widths: tuple[int, ...]
    paths: tuple[int, ...]
    layers: tuple[int, ...]
    mlp_ratio: int
    drop_path: float


def create_depthwise_conv(channels: int, kernel: int, *, stride: int = 1, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(channels, channels, kernel, stride, kernel // 2, groups=channels, bias=bias)


def create_conv_bn(conv: nn.Conv2d, *, activate: bool = True) -> nn.Sequential:
    activation = nn.Hardswish() if activate else nn.Identity()
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(conv.out_channels), act=activation))


def create_pointwise_conv(in_channels: int, out_channels: int, *, activate: bool = True) -> nn.Sequential:
    return create_conv_bn(nn.Conv2d(in_channels, out_channels, 1, bias=False), activate=activate)


class RelativePosition(nn.ModuleList):
    """Depthwise convolutions over the values, with a wider kernel for later heads."""

    def __init__(self, width: int) -> None:
        self.splits = [heads * width // HEAD_COUNT for heads in HEADS_BY_KERNEL.values()]
        super().__init__(map(create_depthwise_conv, self.splits, HEADS_BY_KERNEL))

    def forward(self, values: Tensor) -> Tensor:
        parts = values.permute(0, 3, 1, 2).split(self.splits, 1)
        return torch.cat([conv(part) for conv, part in zip(self, parts, strict=True)], 1).permute(0, 2, 3, 1)


class FactorisedLayer(nn.Module):
    """A transformer layer on [B, H, W, C] whose attention, q · (softmax(k)ᵀ v), is linear in the pixels."""

    def __init__(self, width: int, mlp_ratio: int, drop_path: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.mlp = Mlp(width, mlp_ratio * width)
        self.drop_path = DropPath(drop_path)
        for linear in (self.qkv, self.proj, self.mlp.fc1, self.mlp.fc2):
            nn.init.trunc_normal_(linear.weight, std=0.02)
            assert linear.bias is not None
            nn.init.zeros_(linear.bias)

    def forward(self, x: Tensor, relative_position: nn.Module) -> Tensor:
        queries, keys, values = self.qkv(self.norm1(x)).chunk(3, -1)
        q, k, v = (
            t.flatten(1, 2).unflatten(-1, (HEAD_COUNT, -1)).transpose(1, 2) for t in (queries, keys, values)
        )
        context = k.softmax(2).mT @ v * q.shape[-1] ** -0.5
        attended = (q @ context).transpose(1, 2).reshape(x.shape)
        x = x + self.drop_path(self.proj(attended + queries * relative_position(values)))
        return x + self.drop_path(self.mlp(self.norm2(x)))


class TransformerPath(nn.Module):
    """Layers that share their two position encodings."""

    def __init__(self, width: int, mlp_ratio: int, drop_paths: list[float]) -> None:
        super().__init__()
        self.position = create_depthwise_conv(width, 3)
        self.relative_position = RelativePosition(width)
        self.layers = nn.ModuleList(FactorisedLayer(width, mlp_ratio, rate) for rate in drop_paths)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = x + self.position(x)
            x = layer(x.permute(0, 2, 3, 1), self.relative_position).permute(0, 3, 1, 2)
        return x


class MPViTStage(nn.Module):
    """Halves the resolution, and runs several transformer paths in parallel.

    Each path starts one convolution later than the previous one, so the paths have different receptive fields.
    """

    def __init__(
        self, width: int, out_width: int, paths: int, mlp_ratio: int, drop_paths: list[float]
    ) -> None:
        super().__init__()
        self.links = nn.ModuleList(
            nn.Sequential(
                create_depthwise_conv(width, 3, stride=1 if link else 2, bias=False),
                create_pointwise_conv(width, width),
            )
            for link in range(paths)
        )
        self.paths = nn.ModuleList(TransformerPath(width, mlp_ratio, drop_paths) for _ in range(paths))
        self.local = nn.Sequential(
            create_pointwise_conv(width, width),
            create_conv_bn(create_depthwise_conv(width, 3, bias=False)),
            create_pointwise_conv(width, width, activate=False),
        )
        self.aggregate = create_pointwise_conv((paths + 1) * width, out_width)

    def forward(self, x: Tensor) -> Tensor:
        branches: list[Tensor] = []
        for link, path in zip(self.links, self.paths, strict=True):
            x = link(x)
            if not branches:
                branches.append(x + self.local(x))
            branches.append(path(x))
        return self.aggregate(torch.cat(branches, 1))


class MPViT(nn.Module):
    """Maps unnormalised RGB in [0, 1] to feature maps at strides 2 to 32."""

    def __init__(self, config: MPViTConfig) -> None:
        super().__init__()
        self.channels = [*config.widths, config.widths[-1]]
        self.checkpointing = False
        stem_width = config.widths[0]
        self.stem = nn.Sequential(
            create_conv_bn(nn.Conv2d(3, stem_width // 2, 3, 2, 1, bias=False)),
            create_conv_bn(nn.Conv2d(stem_width // 2, stem_width, 3, 1, 1, bias=False)),
        )
        rates = torch.linspace(0, config.drop_path, sum(config.layers), device="cpu").split(
            list(config.layers)
        )
        self.stages = nn.ModuleList(
            MPViTStage(self.channels[i], self.channels[i + 1], paths, config.mlp_ratio, rates[i].tolist())
            for i, paths in enumerate(config.paths)
        )

    def enable_gradient_checkpointing(self) -> None:
        self.checkpointing = True

    def forward(self, image: Tensor) -> list[Tensor]:
        features = [self.stem(image)]
        recompute = self.checkpointing and torch.is_grad_enabled()
        for stage in self.stages:
            x = features[-1]
            features.append(checkpoint(stage, x, use_reentrant=False) if recompute else stage(x))
        return features
