"""DINOv2, with the features of transformers' `Dinov2Backbone`."""

from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt
from torch import Tensor, nn

from sigmadepth.models.plain.vit import Embeddings, Linear, SelfAttention, Vit, VitSettings


class Dinov2Settings(VitSettings):
    model_type: Literal["dinov2"]
    use_swiglu_ffn: Literal[False]
    reshape_hidden_states: Literal[False]
    apply_layernorm: Literal[True]
    mlp_ratio: float
    out_indices: list[NonNegativeInt]


def build_dinov2(config: Dinov2Settings) -> Vit:
    embeddings = Embeddings(config, "bicubic")
    embeddings.mask_token = nn.Parameter(torch.empty(1, config.hidden_size))  # only pretraining uses it
    layers = (_Dinov2Layer(config) for _ in range(config.num_hidden_layers))
    return Vit(config, embeddings, layers, config.out_indices, normalise=True)


class _Dinov2Layer(nn.Module):
    def __init__(self, config: Dinov2Settings) -> None:
        super().__init__()
        width = config.hidden_size
        hidden_width = int(config.hidden_size * config.mlp_ratio)
        self.norm1 = config.create_layer_norm()
        self.norm2 = config.create_layer_norm()
        self.attention = SelfAttention(config)
        self.mlp = nn.ModuleDict({"fc1": Linear(width, hidden_width), "fc2": Linear(hidden_width, width)})
        self.layer_scale1 = _LayerScale(width)
        self.layer_scale2 = _LayerScale(width)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = self.layer_scale1(tokens, self.attention(self.norm1(tokens)))
        return self.layer_scale2(tokens, self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(tokens)))))


class _LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lambda1 = nn.Parameter(torch.empty(width))

    def forward(self, tokens: Tensor, update: Tensor) -> Tensor:
        return tokens.addcmul(update, self.lambda1)
