import pytest
import torch

from sigmadepth.models.spec import NetworkSpec

pixelformer = pytest.importorskip("sigmadepth.models.networks.pixelformer")


@pytest.mark.parametrize(
    ("architecture", "wraps_around"), [(None, False), ({"pads_first": True}, False), ({}, True)]
)
def test_attention_wraps_around_only_for_legacy_architecture(monkeypatch, architecture, wraps_around):
    monkeypatch.setattr(pixelformer, "PUBLISHED", pixelformer.TINY)
    spec = NetworkSpec(family="pixelformer", backbone="published", pretrained=False, size=(160, 160))
    torch.manual_seed(0)
    network = pixelformer.build_network(spec, architecture).eval()
    assert network.architecture() == ({} if wraps_around else {"pads_first": True})
    shifted = next(block for block in network.modules() if any(getattr(block, "shift_size", ())))
    # 11 rows are not a multiple of the window size.
    features = torch.randn(1, 11, 8, 64, requires_grad=True)
    shifted(features)[:, 0].square().sum().backward()
    assert (features.grad[:, -1].abs().max() > 1e-20) == wraps_around
