"""The interface that every depth network implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from sigmadepth.common.errors import InputError
from sigmadepth.common.resize import MAX_ASPECT_RATIO, match_aspect_ratio
from sigmadepth.models.low_precision import find_layers

# The smallest depth that a network predicts, in metres.
MIN_DEPTH = 1e-3


class DepthEstimate(NamedTuple):
    """A positive depth and its variance, in squared units of depth. Both are float32, [B, h, w], at any size."""

    depth: Tensor
    variance: Tensor


class DepthNet(nn.Module, ABC):
    """A depth network made of an encoder and a decoder.

    Every parameter belongs to one of the two, so that members of an ensemble can share an encoder.

    `encoder` maps RGB in [0, 1], [B, 3, H, W], to a list of [B, C, h, w] maps, shallowest first. It normalises
    its input. `decoder` has an `nn.Dropout2d` layer at each site of Monte Carlo dropout.
    """

    encoder: Any
    decoder: nn.Module
    # The input's height and width must be multiples of `size_multiple`, and at least `min_side`.
    size_multiple: int
    min_side = 1

    def decode(self, features: list[Tensor]) -> list[DepthEstimate]:
        """Return one estimate for each resolution at which the network is trained, the finest first."""
        return self.decoder(features)

    @abstractmethod
    def create_image_decoder(self) -> nn.Module:
        """Build an untrained copy of the decoder that reconstructs the image, [B, 3, h, w], instead of depth."""

    def fit_output_scale(self, image: Tensor, target: Tensor) -> None:
        """Before training, scale the output to fit the measured depth `target`, [B, H, W], 0 where missing."""

    def embed(self, features: list[Tensor]) -> Tensor:
        """Pool the encoder's features into one float32 vector per image, [B, D]."""
        return features[-1].float().mean((2, 3))

    def architecture(self) -> dict[str, Any]:
        """Return the JSON from which, with its spec, this network can be rebuilt without any download."""
        return {}

    def get_bfloat16_layers(self) -> list[nn.Module]:
        """Return the large layers that autocast always runs in bfloat16."""
        return find_layers(self.encoder, nn.Linear)

    def check_size(self, size: Sequence[int]) -> None:
        """Raise an `InputError` unless the network accepts inputs of `size` (height, width)."""
        if any(side % self.size_multiple for side in size):
            raise InputError(f"size {list(size)}: this network requires multiples of {self.size_multiple}")
        if min(size) < self.min_side:
            raise InputError(
                f"size {list(size)}: this network requires at least {self.min_side} pixels per side"
            )

    def supports_any_aspect_ratio(self, size: Sequence[int]) -> bool:
        """Return whether the network accepts about the pixel count of `size` at other aspect ratios."""
        try:
            self.check_size(match_aspect_ratio(size, (MAX_ASPECT_RATIO, 1)))
        except InputError:
            return False
        return True

    def enable_gradient_checkpointing(self) -> None:
        """Make the encoder recompute its activations to save memory, or raise an `InputError` if it cannot."""
        self.encoder.enable_gradient_checkpointing()

    def forward(self, image: Tensor) -> DepthEstimate:
        return self.decode(self.encoder(image))[0]
