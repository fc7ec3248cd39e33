"""The settings of one depth network, which are a config's `network` section."""

from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveInt

from sigmadepth.common.settings import Settings

# The backbones that need no download. Only the family dpt has the second.
TINY_BACKBONES = ("tiny", "tiny-resnet")


class NetworkSpec(Settings):
    family: Literal["dpt", "monodepth2", "pixelformer", "monovit"] = "dpt"
    # "tiny" is a small variant with no download. Otherwise dpt takes a Hugging Face id or directory, and the
    # other families take "published".
    backbone: str = "tiny"
    pretrained: bool = True
    # The authors' published weights, for monodepth2 and monovit.
    checkpoint: Path | None = None
    # Height and width of the input.
    size: tuple[PositiveInt, PositiveInt] = (96, 128)
    # "log" predicts log depth and its variance. "paper" predicts metres directly, as the papers do.
    head: Literal["log", "paper"] = "log"
    # The new decoder of a bare vision transformer. "light" reads only late layers, and drops the last twelfth.
    decoder: Literal["dpt", "light"] = "dpt"
    # Channels of a new decoder.
    width: int = Field(default=64, ge=8, multiple_of=8)
    # The upper bound of PixelFormer's depth bins, in metres.
    max_depth: float = Field(default=100.0, gt=0.001)
    dropout: float = Field(default=0.0, ge=0, lt=1)
    # Depth is known only up to scale, as after self-supervised training.
    relative: bool = False

    @property
    def is_randomly_initialised(self) -> bool:
        downloads_weights = (
            self.pretrained and self.backbone not in TINY_BACKBONES and self.family != "monovit"
        )
        return not downloads_weights and self.checkpoint is None
