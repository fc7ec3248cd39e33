"""Attention for vision transformers, with the faster implementation for each device."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_IMPLEMENTATION_NAME = "sigmadepth"
# These models of transformers pass no mask or bias to their attention.
_MODEL_TYPES = ("dinov2", "dinov2_with_registers", "dpt")
# The attention scores' memory is quadratic in the token count.
_MAX_INFERENCE_TOKENS = 1400
# Outside this range, the fused attention has the faster backward pass.
_TRAINING_TOKEN_RANGE = (256, 1000)
_HAS_AMX = bool(torch.cpu.get_capabilities().get("amx_bf16"))


def compute_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
    """Compute attention over inputs [B, heads, tokens, C], and return [B, tokens, heads, C].

    On a CPU without Intel's matrix extensions (AMX), two bfloat16 matrix multiplications take half the time of
    PyTorch's fused attention.
    """
    token_count = query.shape[2]
    needs_gradient = query.requires_grad or key.requires_grad
    is_in_range = (
        _TRAINING_TOKEN_RANGE[0] <= token_count <= _TRAINING_TOKEN_RANGE[1]
        if needs_gradient
        else token_count <= _MAX_INFERENCE_TOKENS
    )
    if not (query.is_cpu and query.dtype == torch.bfloat16 and is_in_range) or _HAS_AMX:
        return F.scaled_dot_product_attention(query, key, value, scale=scale).transpose(1, 2)
    # Softmax is invariant to a shift of all keys, and centring them reduces the scores' rounding error.
    query = query * (scale or query.shape[-1] ** -0.5)
    key = key - key.mean(2, keepdim=True)
    # One image's scores fit in the CPU cache. The backward pass recomputes them instead of storing them.
    attend_image = (
        partial(checkpoint, _compute_unfused_attention, use_reentrant=False, preserve_rng_state=False)
        if needs_gradient
        else _compute_unfused_attention
    )
    return torch.stack([attend_image(*image) for image in zip(query, key, value, strict=True)])


def _compute_unfused_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return ((query @ key.mT).softmax(-1) @ value).transpose(0, 1)


def enable_fast_attention(backbone: Any) -> None:
    """Register `compute_attention` as the attention implementation of a transformers `backbone`."""
    from transformers import AttentionInterface

    if backbone.config.model_type in _MODEL_TYPES:
        AttentionInterface.register(_IMPLEMENTATION_NAME, _forward_attention)
        backbone.set_attn_implementation(_IMPLEMENTATION_NAME)


def _forward_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if options.get("dropout") or mask is not None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    return compute_attention(query, key, value, options.get("scaling")).contiguous(), None
