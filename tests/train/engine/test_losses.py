import pytest
import torch

from sigmadepth.models.depth_net import DepthEstimate
from sigmadepth.store.config import NetworkTraining
from sigmadepth.train.engine.losses import compute_supervised_loss


def test_gradient_weight_adds_the_slope_of_the_error_to_the_per_image_term():
    target = (0.01 * torch.arange(64.0)).exp().expand(1, 32, 64)
    estimate = DepthEstimate(torch.ones_like(target), torch.ones_like(target))
    plain, weighted = (
        compute_supervised_loss(estimate, target, NetworkTraining(gradient_weight=weight))
        for weight in (0, 8)
    )
    assert weighted.per_pixel == plain.per_pixel
    assert float(weighted.per_image - plain.per_image) == pytest.approx(
        8 * 0.01 * (1 + 2 + 4 + 8) / 4, rel=1e-3
    )
