"""Detectors that need no fitting. Each scores an image by the mean of a map of its uncertainty."""

import copy
from typing import Any

import torch
from torch import nn

from sigmadepth.ood.detector import Detector, DetectorInput, OodScore, compute_mean_score, normalise_min_max

DROPOUT_PASSES = 8
DROPOUT_PROBABILITY = 0.2


class LogLikelihood(Detector):
    """Score by the sigma that the network predicts. It is the paper's "Log" if the network had the Laplace loss."""

    def forward(self, inputs: DetectorInput) -> OodScore:
        return compute_mean_score(normalise_min_max(self.network.decode(inputs.features)[0].variance.sqrt()))


class Mirror(Detector):
    """Score by the difference between the predictions for the image and for its mirror image."""

    def forward(self, inputs: DetectorInput) -> OodScore:
        unmirrored = self.get_output(self.network.decode(inputs.features)[0])
        return compute_mean_score(
            (unmirrored - self.get_output(self.network(inputs.image.flip(-1))).flip(-1)).abs()
        )


class McDropout(Detector):
    """Monte Carlo dropout: score by the variance over several decoder passes with dropout enabled."""

    is_traceable = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The decoder is copied, so that dropout stays disabled for predictions.
        dropout_network = copy.deepcopy(self.network, {id(self.network.encoder): self.network.encoder}).eval()
        for layer in dropout_network.decoder.modules():
            if isinstance(layer, nn.Dropout2d):
                layer.train().p = DROPOUT_PROBABILITY
        self._unregistered_network = (dropout_network,)

    def forward(self, inputs: DetectorInput) -> OodScore:
        device = inputs.image.device
        variances = []
        self.network.decoder.to(device)
        # Every image uses the same masks, so its score depends on neither its batch nor the caller's seed.
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            for index in range(len(inputs.image)):
                torch.manual_seed(0)
                copies = [level[index].expand(DROPOUT_PASSES, -1, -1, -1) for level in inputs.features]
                variances.append(self.get_output(self.network.decode(copies)[0]).var(0))
        return compute_mean_score(normalise_min_max(torch.stack(variances)))


class Disagreement(Detector):
    """Score by the standard deviation of log depth over the base and the room experts."""

    needs_experts = True

    def forward(self, inputs: DetectorInput) -> OodScore:
        assert inputs.depths is not None
        return compute_mean_score(inputs.depths.log().std(1))
