import pytest
import torch
import torch.nn.functional as F

from sigmadepth.models.networks.light_decoder import LightDecoder
from sigmadepth.models.registry import build_network
from sigmadepth.models.spec import NetworkSpec


@pytest.mark.parametrize(("use_autocast", "tolerance"), [(False, 1e-5), (True, 1e-2)])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_tap_projection_matches_concatenated_reference(dtype, training, use_autocast, tolerance):
    torch.manual_seed(0)
    decoder = LightDecoder([24, 24], 16, "log", 0.3).train(training)
    taps = [(torch.randn(3, 24, 4, 5) + 2 * torch.randn(24, 1, 1)).to(dtype) for _ in range(2)]
    decoder.fit_statistics([torch.randn(3, 24, 2, 1), *taps])
    concatenated = torch.cat([F.layer_norm(tap.float().permute(0, 2, 3, 1), [24]) for tap in taps], -1)
    standardised = ((concatenated - decoder.means[1]) * decoder.inverse_spreads).permute(0, 3, 1, 2)
    torch.manual_seed(1)
    expected = decoder.patches(decoder.dropout(standardised).permute(0, 2, 3, 1))
    torch.manual_seed(1)
    with torch.autocast("cpu", enabled=use_autocast):
        actual = decoder._project_taps(taps)
    assert (actual - expected).norm() < tolerance * expected.norm()


def test_variance_smoothing_removes_patch_grid_and_preserves_slope():
    torch.manual_seed(0)
    decoder = LightDecoder([8], 16, "log", 0).eval()
    grid = torch.randn(4, 4)
    slope = 0.1 * torch.arange(20.0) - 0.05 * torch.arange(16.0)[:, None]
    raw = torch.stack([torch.randn(16, 20), slope + (grid - grid.mean()).tile(4, 5)])[None]
    depth, variance = decoder.compute_estimate(raw)
    raw[0, 1] = slope
    expected = decoder.train().compute_estimate(raw)
    torch.testing.assert_close(depth, expected.depth)
    torch.testing.assert_close(variance[:, 2:-2, 2:-2], expected.variance[:, 2:-2, 2:-2])


def test_refitting_output_scale_preserves_feature_statistics():
    torch.manual_seed(0)
    network = build_network(NetworkSpec(backbone="tiny", decoder="light"))
    target = torch.ones(2, 8, 8)
    network.fit_output_scale(torch.rand(2, 3, 32, 32), target)
    means = network.decoder.means.clone()
    network.fit_output_scale(torch.rand(2, 3, 32, 32) / 4, target)
    assert means.any() and network.decoder.means.equal(means)
