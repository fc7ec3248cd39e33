"""The interface of out-of-distribution detectors."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from sigmadepth.models.depth_net import DepthEstimate, DepthNet
from sigmadepth.store.config import Ood


class DetectorInput(NamedTuple):
    """The intermediate tensors of a prediction that detectors reuse."""

    # The base's input, and its encoder's features.
    image: Tensor
    features: list[Tensor]
    # The depths of the base and the room experts, [B, K, H, W].
    depths: Tensor | None = None
    # One feature vector for each image, [B, D]. By default it is pooled from `features`.
    embedding: Tensor | None = None


class OodScore(NamedTuple):
    """Higher means more out of distribution. `score` is [B], and `map` is [B, h, w] where the method has one."""

    score: Tensor
    map: Tensor | None = None


class Detector(nn.Module, ABC):
    """Score images with a frozen depth network, which is excluded from the detector's `state_dict`."""

    # The stem of its weight file, if any. Detectors with the same stem share weights.
    weights: ClassVar[str | None] = None
    needs_experts: ClassVar[bool] = False
    is_traceable: ClassVar[bool] = True

    def __init__(self, network: DepthNet | None, settings: Ood, *, relative: bool = False) -> None:
        super().__init__()
        self._unregistered_network = (network,)
        self.settings = settings
        self.relative = relative

    @property
    def network(self) -> DepthNet:
        assert self._unregistered_network[0] is not None
        return self._unregistered_network[0]

    @abstractmethod
    def forward(self, inputs: DetectorInput) -> OodScore: ...

    def get_output(self, estimate: DepthEstimate) -> Tensor:
        """Return the network's output as the paper defines it: depth or, if that is relative, disparity."""
        return estimate.depth.reciprocal() if self.relative else estimate.depth

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        self.load_state_dict(tensors)


class TrainedDetector(Detector):
    """A detector that the training loop fits."""

    @abstractmethod
    def compute_loss(self, inputs: DetectorInput, target: Tensor, epoch: Tensor) -> Tensor:
        """Return the loss as a mean over images."""


class EmbeddingDetector(Detector):
    """A detector whose buffers come from the training images' embeddings."""

    @abstractmethod
    def compute_buffers(self, embeddings: Tensor) -> dict[str, Tensor]:
        """Return the buffers for the unit-length embeddings [N, D] of the training images."""

    @abstractmethod
    def compute_distance(self, embeddings: Tensor) -> Tensor: ...

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, inputs: DetectorInput) -> OodScore:
        embedding = self.network.embed(inputs.features) if inputs.embedding is None else inputs.embedding
        # Autocast does not downcast float64, but few ONNX runtimes support it.
        embedding = embedding.float() if torch.compiler.is_exporting() else embedding.double()
        return OodScore(self.compute_distance(nn.functional.normalize(embedding)).float())


def compute_mean_score(maps: Tensor) -> OodScore:
    return OodScore(maps.mean((1, 2)), maps)


def normalise_min_max(maps: Tensor) -> Tensor:
    """Min-max normalise each map to [0, 1]."""
    low = maps.amin((1, 2), keepdim=True)
    high = maps.amax((1, 2), keepdim=True)
    return (maps - low) / (high - low).clamp(min=1e-30)
