"""PixelFormer (Agarwal and Arora, 2023): a Swin encoder, skip attention, and depth bins set per image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import Mlp, RelPosBias
from timm.models.swin_transformer import SwinTransformerBlock, window_partition, window_reverse
from torch import Tensor, nn
from torch.nn import functional as F

from sigmadepth.common.resize import resize_bilinear
from sigmadepth.models.depth_net import MIN_DEPTH, DepthEstimate, DepthNet
from sigmadepth.models.networks.laplace_head import ScaleHead, convert_disparity_to_depth
from sigmadepth.models.networks.timm_encoder import TimmEncoder, is_published_size
from sigmadepth.models.precision import run_in_float32
from sigmadepth.models.spec import NetworkSpec

POOL_SIZES = (1, 2, 3, 6)
# With the "log" head, the bins range from max_depth down to this fraction of it.
MIN_DEPTH_FRACTION = 1e-3


@dataclass(frozen=True)
class PixelFormerConfig:
    """The decoder has `width` channels at stride 4, and twice as many at each coarser level."""

    swin: dict[str, Any]
    window: int
    width: int
    head_width: int
    bins: int

    @property
    def query_width(self) -> int:
        return 4 * self.width


PUBLISHED = PixelFormerConfig({"drop_path_rate": 0.3}, window=7, width=128, head_width=32, bins=256)
TINY = PixelFormerConfig(
    {"embed_dim": 16, "depths": (1, 1, 2, 1), "num_heads": (1, 2, 4, 8), "drop_path_rate": 0.0},
    window=4,
    width=16,
    head_width=16,
    bins=32,
)


class PaddedBlock(SwinTransformerBlock):
    """Pads a map to whole windows before it shifts them, as the authors' Swin does.

    timm shifts first, so that opposite edges of the image attend to each other unless no padding is needed.
    """

    def _attn(self, x: Tensor) -> Tensor:
        height, width = x.shape[1:3]
        padded = F.pad(x, (0, 0, 0, -width % self.window_size[1], 0, -height % self.window_size[0]))
        return super()._attn(padded)[:, :height, :width]


class SwinEncoder(TimmEncoder):
    def __init__(self, config: PixelFormerConfig, *, pretrained: bool, pads_first: bool) -> None:
        super().__init__(
            "swin_large_patch4_window7_224.ms_in22k",
            pretrained=pretrained,
            mean=IMAGENET_DEFAULT_MEAN,
            std=IMAGENET_DEFAULT_STD,
            window_size=config.window,
            strict_img_size=False,
            # Otherwise timm stops shifting windows in the last stage, which is one window at 224 pixels.
            always_partition=True,
            **config.swin,
        )
        self.norms = nn.ModuleList(map(nn.LayerNorm, self.channels))
        for block in self.body.modules():
            if pads_first and isinstance(block, SwinTransformerBlock):
                block.__class__ = PaddedBlock

    def forward(self, image: Tensor) -> list[Tensor]:
        maps = super().forward(image)
        return [norm(x).permute(0, 3, 1, 2) for norm, x in zip(self.norms, maps, strict=True)]


class QueryInitialiser(nn.Module):
    """Makes the initial queries, Q4 in the paper, by pyramid pooling of the encoder's deepest map."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.pools = nn.ModuleList(
            nn.Sequential(
                nn.AdaptiveAvgPool2d(size),
                nn.Conv2d(channels, width, 1, bias=False),
                nn.GroupNorm(width // 2, width),
                nn.ReLU(),
            )
            for size in POOL_SIZES
        )
        merged_channels = channels + len(POOL_SIZES) * width
        self.merge = nn.Sequential(
            nn.Conv2d(merged_channels, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()
        )

    def forward(self, deepest: Tensor) -> Tensor:
        pooled = [resize_bilinear(pool(deepest), deepest.shape[-2:]) for pool in self.pools]
        return self.merge(torch.cat([deepest, *pooled], 1))


class WindowCrossAttention(nn.Module):
    """Each query attends to the encoder's features in the same window. Maps are [B, H, W, C]."""

    def __init__(self, width: int, heads: int, window: int) -> None:
        super().__init__()
        self.heads = heads
        self.window = (window, window)
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.position = RelPosBias(self.window, heads)
        self.proj = nn.Linear(width, width)

    def forward(self, queries: Tensor, features: Tensor) -> Tensor:
        height, width = queries.shape[1:3]
        pad_bottom = -height % self.window[0]
        pad_right = -width % self.window[1]
        queries, features = (
            window_partition(F.pad(x, (0, 0, 0, pad_right, 0, pad_bottom)).contiguous(), self.window).flatten(
                1, 2
            )
            for x in (queries, features)
        )
        q, k, v = (
            x.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for x in (self.query(queries), *self.key_value(features).chunk(2, -1))
        )
        attended = F.scaled_dot_product_attention(q, k, v, self.position.get_bias().to(q.dtype))
        windows = self.proj(attended.transpose(1, 2).flatten(2))
        return window_reverse(windows, self.window, height + pad_bottom, width + pad_right)[
            :, :height, :width
        ]


class SkipAttention(nn.Module):
    def __init__(self, channels: int, width: int, config: PixelFormerConfig) -> None:
        super().__init__()
        self.query_conv = nn.Conv2d(width // 2, width, 3, padding=1)
        self.feature_conv = nn.Conv2d(channels, width, 3, padding=1)
        self.query_norm = nn.LayerNorm(width)
        self.feature_norm = nn.LayerNorm(width)
        self.attention = WindowCrossAttention(width, width // config.head_width, config.window)
        self.mlp = nn.Sequential(nn.LayerNorm(width), Mlp(width, 4 * width))
        self.norm = nn.LayerNorm(width)

    def forward(self, queries: Tensor, features: Tensor) -> Tensor:
        queries = self.query_conv(queries).permute(0, 2, 3, 1)
        features = self.feature_conv(features).permute(0, 2, 3, 1)
        x = queries + self.attention(self.query_norm(queries), self.feature_norm(features))
        x = x + self.mlp(x)
        return (self.norm(x) + queries + features).permute(0, 3, 1, 2)


class QueryTrunk(nn.Module):
    """Refines the queries level by level. Returns the initial ones, and the final ones at stride 4."""

    def __init__(self, encoder_channels: Sequence[int], config: PixelFormerConfig, dropout: float) -> None:
        super().__init__()
        self.initialiser = QueryInitialiser(encoder_channels[-1], config.query_width)
        self.skips = nn.ModuleList(
            SkipAttention(channels, config.width << level, config)
            for level, channels in enumerate(encoder_channels)
        )
        # Their outputs are the paper's Q1, Q2 and Q3.
        self.enlarge = nn.ModuleList(
            nn.Sequential(nn.PixelShuffle(2), nn.Dropout2d(dropout)) for _ in encoder_channels[1:]
        )

    def forward(self, features: list[Tensor]) -> tuple[Tensor, Tensor]:
        queries = initial = self.initialiser(features[-1])
        for level in reversed(range(len(features))):
            queries = self.skips[level](queries, features[level])
            if level:
                queries = self.enlarge[level - 1](queries)
        return initial, queries


class BinDecoder(nn.Module):
    """Divides [0, 1] into adaptive bins for each image, and maps each pixel's expected bin centre to depth."""

    def __init__(self, encoder_channels: Sequence[int], config: PixelFormerConfig, spec: NetworkSpec) -> None:
        super().__init__()
        self.spec = spec
        self.trunk = QueryTrunk(encoder_channels, config, spec.dropout)
        self.bin_widths = Mlp(config.query_width, 4 * config.query_width, config.bins)
        self.bin_head = nn.Conv2d(config.width, config.bins, 3, padding=1)
        self.scale_head = ScaleHead(config.width, spec)

    def compute_depth(self, disparity: Tensor) -> Tensor:
        if self.spec.relative:
            return convert_disparity_to_depth(disparity)
        if self.spec.head == "log":
            return self.spec.max_depth * MIN_DEPTH_FRACTION**disparity
        return MIN_DEPTH + (self.spec.max_depth - MIN_DEPTH) * (1 - disparity).clamp(min=0)

    def forward(self, features: list[Tensor]) -> list[DepthEstimate]:
        initial, refined = self.trunk(features)
        widths = run_in_float32(self.bin_widths, initial.float().mean((2, 3))).softmax(1)
        centres = widths.cumsum(1) - widths / 2
        disparity = (run_in_float32(self.bin_head, refined).softmax(1) * centres[..., None, None]).sum(1)
        return [self.scale_head.compute_estimate(refined, self.compute_depth(disparity))]


class PixelFormerImageDecoder(nn.Module):
    def __init__(self, encoder_channels: Sequence[int], config: PixelFormerConfig) -> None:
        super().__init__()
        self.trunk = QueryTrunk(encoder_channels, config, 0.0)
        self.head = nn.Conv2d(config.width, 3, 3, padding=1)

    def forward(self, features: list[Tensor]) -> Tensor:
        image = run_in_float32(self.head, self.trunk(features)[1])
        return resize_bilinear(image, [4 * side for side in image.shape[-2:]])


class PixelFormer(DepthNet):
    size_multiple = 32
    encoder: SwinEncoder

    def __init__(self, spec: NetworkSpec, architecture: dict[str, Any] | None) -> None:
        super().__init__()
        is_published = is_published_size(spec)
        self.config = PUBLISHED if is_published else TINY
        # A run without `pads_first` was trained with timm's order, and must keep it.
        self.pads_first = is_published and (architecture is None or architecture.get("pads_first", False))
        pretrained = is_published and spec.pretrained and architecture is None
        self.encoder = SwinEncoder(self.config, pretrained=pretrained, pads_first=self.pads_first)
        self.decoder = BinDecoder(self.encoder.channels, self.config, spec)

    def architecture(self) -> dict[str, Any]:
        return {"pads_first": True} if self.pads_first else {}

    def create_image_decoder(self) -> nn.Module:
        return PixelFormerImageDecoder(self.encoder.channels, self.config)


def build_network(spec: NetworkSpec, architecture: dict[str, Any] | None) -> DepthNet:
    if spec.checkpoint is not None:
        raise ValueError(f"checkpoint {spec.checkpoint}: only monodepth2 and monovit load published weights")
    return PixelFormer(spec, architecture)
