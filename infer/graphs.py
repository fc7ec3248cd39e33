"""CUDA graph replay for prediction, whose hundreds of kernels take longer to launch than to run."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from sigmadepth.common.graph_replay import CudaGraphReplayer
from sigmadepth.ensemble.model import Ensemble
from sigmadepth.ensemble.sources import NetworkMember
from sigmadepth.models.networks.dpt import Dpt
from sigmadepth.ood.detector import EmbeddingDetector
from sigmadepth.ood.detector_set import DetectorSet

type PredictFunction = Callable[..., list[Tensor]]

# A replay runs the same kernels, so only rounding may differ. This is a fraction of an output's norm.
_TOLERANCE = 1e-3


def can_capture_graph(model: Ensemble, detector_set: DetectorSet | None) -> bool:
    """Return whether prediction is known to need no host synchronisation or host copy, which a graph forbids."""
    detectors = detector_set.detectors.values() if detector_set else ()
    return all(map(_is_plain_transformer, model.members.entries)) and all(
        isinstance(detector, EmbeddingDetector) for detector in detectors
    )


def _is_plain_transformer(member: nn.Module) -> bool:
    if not (isinstance(member, NetworkMember) and isinstance(member.network, Dpt)):
        return False
    config = member.network.encoder.backbone.config
    return config.model_type == "dinov2" or (config.model_type == "dpt" and not config.is_hybrid)


class GraphCache:
    """A thread-safe and stream-safe cache of CUDA graphs of `modules`. It is cleared when weights are reallocated."""

    def __init__(self, *modules: nn.Module) -> None:
        self._modules = modules
        self._lock = threading.Lock()
        self._weights: list[Tensor] = []
        self._state: object = None
        self._last_replay: Any = None
        self.replayer: Any = None

    def __reduce__(self) -> tuple[type, tuple[nn.Module, ...]]:
        return GraphCache, self._modules

    def __call__(
        self, function: PredictFunction, inputs: dict[str, Tensor], key: Hashable, settings: object
    ) -> list[Tensor]:
        """Return `function(**inputs)`, from a graph if possible.

        Args:
            function: The computation to capture.
            inputs: Its tensor arguments, which are on one device.
            key: The cache key. Equal keys must identify equal functions.
            settings: Any other state that `function` depends on. A change clears the cache.
        """

        def predict(**tensors: Tensor) -> list[Tensor]:
            return function(**tensors)

        device = next(iter(inputs.values())).device
        with self._lock, torch.cuda.device(device):
            # A graph captures the weights' addresses, which change when a module is converted.
            if self._state != (settings, [weight.data_ptr() for weight in self._weights]):
                self.replayer = CudaGraphReplayer(device, dict, _TOLERANCE)
                self._weights = [
                    tensor for module in self._modules for tensor in (*module.parameters(), *module.buffers())
                ]
                self._state = (settings, [weight.data_ptr() for weight in self._weights])
            # The previous replay may have run on another stream.
            if self._last_replay is not None:
                self._last_replay.wait()
            outputs = self.replayer(predict, key, **inputs)
            self._last_replay = torch.cuda.current_stream().record_event()
            return outputs
