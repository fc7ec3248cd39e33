"""Keeps a network's last layers in float32 under mixed precision.

bfloat16 has 8 significant bits, so it quantises depth in steps of up to 0.8%, and log depth in larger steps.
Every layer whose output is a prediction therefore runs in float32.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def run_in_float32[Output](layer: Callable[[Tensor], Output], features: Tensor) -> Output:
    """Call `layer` in float32, even under autocast."""
    if features.is_meta:  # autocast does not support this device
        return layer(features.float())
    with torch.autocast(features.device.type, enabled=False):
        return layer(features.float())


def keep_in_float32(layer: nn.Module) -> None:
    """Make every call of `layer` run in float32. This is for layers that a library's model calls itself."""
    layer.forward = partial(_forward_in_float32, layer)


def _forward_in_float32(layer: nn.Module, features: Tensor) -> Any:
    return run_in_float32(partial(type(layer).forward, layer), features)
