"""timm's feature extractors, behind the encoder interface of `DepthNet`."""

from collections.abc import Sequence
from typing import Any, cast

import timm
import torch
from torch import Tensor, nn

from sigmadepth.models.spec import NetworkSpec


def is_published_size(spec: NetworkSpec) -> bool:
    """Return whether `spec` selects the published network size rather than the tiny one."""
    if spec.backbone not in ("tiny", "published"):
        raise ValueError(f'backbone "{spec.backbone}": {spec.family} takes "tiny" or "published"')
    if spec.checkpoint is not None and spec.backbone == "tiny":
        raise ValueError(f'checkpoint {spec.checkpoint}: published weights need backbone "published"')
    return spec.backbone == "published"


class TimmEncoder(nn.Module):
    body: Any
    mean: Tensor
    std: Tensor

    def __init__(
        self, name: str, *, pretrained: bool, mean: Sequence[float], std: Sequence[float], **options: Any
    ) -> None:
        super().__init__()
        try:
            self.body = timm.create_model(name, pretrained=pretrained, features_only=True, **options)
        except OSError as error:
            raise ValueError(
                f"cannot download the weights timm/{name}; set pretrained to false for random weights: {error}"
            ) from error
        self.channels: list[int] = cast(Any, self.body).feature_info.channels()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    def enable_gradient_checkpointing(self) -> None:
        self.body.set_grad_checkpointing(True)

    def forward(self, image: Tensor) -> list[Tensor]:
        return self.body((image - self.mean) / self.std)


def create_resnet_encoder(*, published: bool, pretrained: bool, frame_count: int = 1) -> TimmEncoder:
    """Create ResNet-18 or a tiny ResNet for `frame_count` images stacked along the channels. Strides are 2 to 32."""
    tiny_options = {
        "layers": (1, 1, 1, 1),
        "channels": (16, 32, 64, 96),
        "stem_type": "deep",
        "stem_width": 8,
    }
    return TimmEncoder(
        "resnet18.a1_in1k",
        pretrained=published and pretrained,
        mean=[0.45],
        std=[0.225],
        in_chans=3 * frame_count,
        **({} if published else tiny_options),
    )
