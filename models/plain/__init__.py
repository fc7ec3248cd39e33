"""The forward passes of DINOv2 and DPT in plain PyTorch, for predicting with a stored run.

Importing any model of transformers takes twice as long as importing torch, and far longer than a prediction.
These modules name their weights as the checkpoints do, and leave them uninitialised until they are loaded.
Training, and any variant that their settings do not describe, use transformers.
"""

from contextlib import suppress
from typing import Any

from pydantic import ValidationError
from torch import nn

from sigmadepth.models.plain.dinov2 import Dinov2Settings, build_dinov2
from sigmadepth.models.plain.dpt import DptModel, DptSettings


def build_plain_model(config: Any) -> nn.Module | None:
    """Build the model that a stored transformers `config` describes, or return None if it is unsupported."""
    with suppress(ValidationError):
        return build_dinov2(Dinov2Settings.model_validate(config))
    with suppress(ValidationError):
        return DptModel(DptSettings.model_validate(config))
    return None
