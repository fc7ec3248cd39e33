"""Under bfloat16 autocast, every output layer still runs in float32."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn

from sigmadepth.models.precision import keep_in_float32
from sigmadepth.models.registry import build_network
from sigmadepth.models.room_classifier import RoomClassifier
from sigmadepth.models.spec import NetworkSpec
from sigmadepth.models.unet import AttentionUNet
from sigmadepth.ood.bayescap import BayesCap
from sigmadepth.ood.detector import DetectorInput
from sigmadepth.store.config import Ood


@pytest.fixture(autouse=True)
def bfloat16():
    torch.manual_seed(0)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        yield


def compute_unique_fraction(maps):
    """Return the fraction of values that are unique. It is small if they were quantised to bfloat16."""
    return maps.unique().numel() / maps.numel()


def record_output_dtypes(*layers):
    dtypes = []
    for layer in layers:
        layer.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    return dtypes


@pytest.mark.parametrize("family", ["dpt", "monodepth2", "monovit", "pixelformer"])
def test_depth_variance_and_reconstruction_are_not_quantised(family):
    if family != "dpt":
        pytest.importorskip("timm")
    network = build_network(NetworkSpec(family=family, size=(64, 96), width=16)).eval()
    image_decoder = network.create_image_decoder().eval()
    for parameter in [*network.decoder.parameters(), *image_decoder.parameters()]:
        if not parameter.any():
            parameter.normal_(std=0.05)
    features = network.encoder(torch.rand(2, 3, 64, 96))
    depth, variance = network.decode(features)[0]
    assert compute_unique_fraction(depth) > 0.5
    # Rounded, since dividing by the depth adds noise to the last bits.
    assert compute_unique_fraction((variance / depth.square()).log().mul(1e6).round()) > 0.2
    assert compute_unique_fraction(image_decoder(features)) > 0.8


def test_meta_model_logits_are_not_quantised():
    assert compute_unique_fraction(AttentionUNet(3, 2, width=8).eval()(torch.rand(1, 3, 32, 32))) > 0.8


def test_pose_output_is_float32():
    pytest.importorskip("timm")
    from sigmadepth.models.selfsup.pose import PoseNet

    network = PoseNet(NetworkSpec(family="monodepth2")).eval()
    dtypes = record_output_dtypes(network.head[0], network.head[-1])
    network(torch.rand(1, 3, 3, 64, 64))
    assert dtypes == [torch.bfloat16, torch.float32]


def test_bayescap_predicts_in_float32():
    network = build_network(NetworkSpec(width=8)).eval()
    image = torch.rand(1, 3, 32, 32)
    detector = BayesCap(network, Ood(bayescap={"width": 4, "blocks": 1})).eval()
    dtypes = record_output_dtypes(detector.mean, detector.inverse_scale[-2], detector.shape[-2])
    detector(DetectorInput(image, network.encoder(image)))
    assert dtypes == [torch.float32] * 3


def test_room_logits_are_float32(tmp_path):
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
    hf.ResNetForImageClassification(config).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text("{}")
    model = RoomClassifier.from_hub(str(tmp_path)).model
    assert model(torch.rand(1, 3, 32, 32)).logits.dtype == torch.float32


def test_copied_float32_layer_uses_copied_weights():
    layer = nn.Linear(2, 1, bias=False)
    keep_in_float32(layer)
    layer_copy = copy.deepcopy(layer)
    layer_copy.weight.fill_(1.001)
    torch.testing.assert_close(layer_copy(torch.ones(2).bfloat16()), torch.tensor([2.002]))
