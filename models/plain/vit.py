"""The parts that the vision transformers (ViT) of DINOv2 and DPT have in common."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import BaseModel, PositiveInt
from torch import Tensor, nn

from sigmadepth.models.attention import compute_attention


class VitSettings(BaseModel):
    """The entries of a stored config that determine the forward pass."""

    hidden_act: Literal["gelu"]
    qkv_bias: Literal[True]
    head_dim: None = None
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    layer_norm_eps: float
    image_size: PositiveInt
    patch_size: PositiveInt

    def create_layer_norm(self) -> nn.LayerNorm:
        return nn.LayerNorm(self.hidden_size, self.layer_norm_eps)


class Features(NamedTuple):
    # The tokens [B, 1 + patches, C] of each tap, with the class token first.
    feature_maps: list[Tensor]


class Vit(nn.Module):
    """A backbone that returns the tokens after some of its layers. Tap 0 is the embeddings."""

    def __init__(
        self,
        config: VitSettings,
        embeddings: nn.Module,
        layers: Iterable[nn.Module],
        taps: Sequence[int],
        *,
        normalise: bool,
    ) -> None:
        super().__init__()
        self.config = config
        self.taps = taps
        self.channels = [config.hidden_size] * len(taps)
        self.embeddings = embeddings
        self.encoder = nn.ModuleDict({"layer": nn.ModuleList(layers)})
        self.layernorm = config.create_layer_norm()
        self.normalise = normalise

    def forward(self, pixels: Tensor) -> Features:
        tokens = pixels
        taps = []
        for index, layer in enumerate([self.embeddings, *self.encoder["layer"].children()]):
            tokens = layer(tokens)
            if index in self.taps:
                taps.append(self.layernorm(tokens) if self.normalise else tokens)
        return Features(taps)


class Embeddings(nn.Module):
    """Converts an image to tokens. `resizing` is the interpolation mode of the position embeddings."""

    def __init__(self, config: VitSettings, resizing: Literal["bilinear", "bicubic"]) -> None:
        super().__init__()
        width = config.hidden_size
        patch = config.patch_size
        side = config.image_size // config.patch_size
        self.resizing = resizing
        self.cls_token = nn.Parameter(torch.empty(1, 1, width))
        self.position_embeddings = nn.Parameter(torch.empty(1, 1 + side**2, width))
        self.patch_embeddings = nn.ModuleDict({"projection": Conv(3, width, patch, patch)})

    def forward(self, pixels: Tensor) -> Tensor:
        patches = self.patch_embeddings["projection"](pixels)
        class_token = (self.cls_token + self.position_embeddings[:, :1]).expand(patches.shape[0], -1, -1)
        return torch.cat(
            [class_token, patches.flatten(2).mT + self._interpolate_position_embeddings(*patches.shape[2:])],
            1,
        )

    def _interpolate_position_embeddings(self, rows: int, columns: int) -> Tensor:
        """Resize the patches' position embeddings. Two matrix products are faster than `interpolate`."""
        grid = self.position_embeddings[0, 1:]
        side = round(len(grid) ** 0.5)  # torch.compile cannot trace `math.isqrt` on Python 3.15
        with torch.autocast(grid.device.type, enabled=False):
            identity = torch.eye(side, dtype=grid.dtype, device=grid.device)[None, None]
            row_weights, column_weights = (
                F.interpolate(identity, (n, side), mode=self.resizing)[0, 0] for n in (rows, columns)
            )
            return (column_weights @ (row_weights @ grid.view(side, -1)).view(rows, side, -1)).flatten(0, 1)


class SelfAttention(nn.Module):
    def __init__(self, config: VitSettings) -> None:
        super().__init__()
        width = config.hidden_size
        self.heads = config.num_attention_heads
        self.attention = nn.ModuleDict({name: Linear(width, width) for name in ("query", "key", "value")})
        self.output = nn.ModuleDict({"dense": Linear(width, width)})

    def forward(self, tokens: Tensor) -> Tensor:
        # Cast once here, since autocast would cast the tokens for each of the three projections.
        tokens = tokens.to(next(self.parameters()).dtype)
        query, key, value = (
            projection(tokens).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for projection in self.attention.values()
        )
        return self.output["dense"](compute_attention(query, key, value).flatten(2))


class _Uninitialised:
    def reset_parameters(self) -> None:
        """Skip initialisation, since sampling random weights takes longer than loading the stored ones."""


class Linear(_Uninitialised, nn.Linear): ...


class Conv(_Uninitialised, nn.Conv2d): ...


class TransposedConv(_Uninitialised, nn.ConvTranspose2d): ...
