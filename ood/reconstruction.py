"""The paper's detector.

A second decoder reconstructs the image from the frozen encoder's features. Its error is higher out of distribution.
"""

from typing import Any

from torch import Tensor

from sigmadepth.common.resize import resize_bilinear
from sigmadepth.ood.detector import (
    DetectorInput,
    OodScore,
    TrainedDetector,
    compute_mean_score,
    normalise_min_max,
)


class RawReconstruction(TrainedDetector):
    """Score by the mean over pixels of the maximum reconstruction error over colour channels."""

    weights = "reconstruction"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.decoder = self.network.create_image_decoder()

    def reconstruct_image(self, inputs: DetectorInput) -> Tensor:
        return resize_bilinear(self.decoder(inputs.features).float(), inputs.image.shape[-2:])

    def compute_error(self, inputs: DetectorInput) -> Tensor:
        return (self.reconstruct_image(inputs) - inputs.image).abs()

    def compute_loss(self, inputs: DetectorInput, target: Tensor, epoch: Tensor) -> Tensor:
        return self.compute_error(inputs).mean()

    def forward(self, inputs: DetectorInput) -> OodScore:
        return compute_mean_score(self.compute_error(inputs).amax(1))


class Reconstruction(RawReconstruction):
    """Min-max normalise each error map before taking its mean."""

    def forward(self, inputs: DetectorInput) -> OodScore:
        return compute_mean_score(normalise_min_max(self.compute_error(inputs).amax(1)))
