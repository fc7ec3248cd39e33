"""The `DepthNet` contract, for every network family."""

import pytest
import torch
from torch import nn

from sigmadepth.common.errors import InputError
from sigmadepth.models.networks.laplace_head import compute_unitless_scale
from sigmadepth.models.registry import build_network
from sigmadepth.models.spec import NetworkSpec

timm = pytest.importorskip("timm")

FAMILIES = ["monodepth2", "monovit", "pixelformer"]
FORMS = [{"head": "log"}, {"head": "paper"}, {"relative": True}]
parametrize_family = pytest.mark.parametrize("family", FAMILIES)


def build_tiny_network(family, **settings):
    torch.manual_seed(0)
    return build_network(NetworkSpec(family=family, size=(64, 96), **settings))


def create_images(batch_size=2):
    return torch.rand(batch_size, 3, 64, 96, generator=torch.Generator().manual_seed(1))


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def run_backward(network):
    estimates = network.decode(network.encoder(create_images()))
    sum(estimate.depth.mean() + estimate.variance.log().mean() for estimate in estimates).backward()


@pytest.mark.parametrize(
    ("family", "channels", "strides", "encoder_size"),
    [
        # The published classifiers' parameter counts, minus their last layers.
        ("monodepth2", [64, 64, 128, 256, 512], [1, 2, 4, 8], 11_689_512 - 513_000),
        ("monovit", [64, 128, 216, 288, 288], [1, 2, 4, 8], 22_892_400 - 289_000),
        # Swin-L gains a layer norm on each of its first three outputs.
        ("pixelformer", [192, 384, 768, 1536], [4], 196_532_476 - 1_537_000 + 2 * (192 + 384 + 768)),
    ],
)
def test_published_networks_have_expected_sizes(family, channels, strides, encoder_size):
    with torch.device("meta"):
        network = build_network(NetworkSpec(family=family, backbone="published"), architecture={}).eval()
        features = network.encoder(torch.empty(1, 3, 480, 640))
        estimates = network.decode(features)
    assert count_parameters(network.encoder) == encoder_size
    assert [feature.shape[1] for feature in features] == channels
    assert [estimate.depth.shape for estimate in estimates] == [
        (1, 480 // stride, 640 // stride) for stride in strides
    ]


@parametrize_family
def test_every_parameter_is_in_encoder_or_decoder_and_has_gradient(family):
    network = build_tiny_network(family)
    assert count_parameters(network) == count_parameters(network.encoder) + count_parameters(network.decoder)
    run_backward(network)
    assert [name for name, parameter in network.named_parameters() if parameter.grad is None] == []


@parametrize_family
@pytest.mark.parametrize("form", FORMS)
def test_estimates_stay_positive_and_finite_when_the_heads_saturate(family, form):
    network = build_tiny_network(family, **form).eval()
    with torch.no_grad():
        for name, parameter in network.decoder.named_parameters():
            if "head" in name:
                parameter.normal_(std=1e3)
        estimate = network(create_images())
    for values in estimate:
        assert values.isfinite().all() and (values > 0).all()
    if form.get("relative"):
        assert estimate.depth.min() > 0.0999 and estimate.depth.max() < 100.01


@parametrize_family
def test_check_size_rejects_non_multiples(family):
    network = build_tiny_network(family)
    network.check_size((128, 160))
    with pytest.raises(InputError, match=r"size \[252, 336\].*multiples of 32"):
        network.check_size((252, 336))


@pytest.mark.parametrize("head", ["log", "paper"])
def test_variance_is_twice_the_squared_laplace_scale(head):
    network = build_tiny_network("monodepth2", head=head).eval()
    with torch.no_grad():
        network.decoder.scale_heads[0].bias.fill_(-2.0)
        estimate = network(create_images())
    predicted = torch.full_like(estimate.depth, -2.0).exp()
    scale = predicted * estimate.depth if head == "log" else predicted
    torch.testing.assert_close(estimate.variance, 2 * scale**2)
    torch.testing.assert_close(compute_unitless_scale(estimate, network.decoder.spec), predicted)


@parametrize_family
@pytest.mark.parametrize("head", ["log", "paper"])
def test_relative_weights_preserve_depth_order_in_metric_head(family, head):
    relative = build_tiny_network(family, relative=True).eval()
    metric = build_tiny_network(family, head=head).eval()
    metric.load_state_dict(relative.state_dict())
    with torch.no_grad():
        order = relative(create_images(1)).depth.flatten().argsort()
        in_order = metric(create_images(1)).depth.flatten()[order]
    assert in_order[-1] > in_order[0] + 1e-3
    assert (in_order.diff() > -1e-4).all()


@pytest.mark.parametrize("head", ["log", "paper"])
def test_fit_output_scale_matches_valid_targets_at_every_scale(head):
    network = build_tiny_network("monodepth2", head=head).eval()
    target = torch.full((2, 30, 40), 25.0)
    target[:, :20] = 0
    network.fit_output_scale(create_images(), target)
    for estimate in network.decode(network.encoder(create_images())):
        assert estimate.depth.mean().item() == pytest.approx(25, rel=0.03)


@pytest.mark.parametrize(("head", "nearest"), [("log", 0.01), ("paper", 0.001)])
def test_pixelformer_bins_span_depth_range(head, nearest):
    decoder = build_tiny_network("pixelformer", head=head, max_depth=10).decoder
    torch.testing.assert_close(decoder.compute_depth(torch.tensor([0.0, 1.0])), torch.tensor([10, nearest]))


def test_window_attention_is_local_to_window():
    attention = build_tiny_network("pixelformer").decoder.trunk.skips[0].attention
    queries, features = torch.randn(2, 1, 6, 9, 16)
    changed = features.clone()
    changed[0, 5, 4] += 1
    is_affected = (attention(queries, changed) - attention(queries, features)).abs().sum(-1)[0] > 0
    expected = torch.zeros(6, 9, dtype=torch.bool)
    expected[4:, 4:8] = True
    assert torch.equal(is_affected, expected)


@pytest.mark.parametrize(
    ("family", "follows", "count"),
    [("monodepth2", nn.ELU, 10), ("monovit", nn.ELU, 18), ("pixelformer", nn.PixelShuffle, 3)],
)
def test_dropout_follows_each_block_at_zero_probability(family, follows, count):
    layers = list(build_tiny_network(family).decoder.modules())
    dropout_indices = [index for index, layer in enumerate(layers) if isinstance(layer, nn.Dropout2d)]
    assert dropout_indices == [index + 1 for index, layer in enumerate(layers) if isinstance(layer, follows)]
    assert len(dropout_indices) == count


@parametrize_family
def test_dropout_makes_depth_stochastic(family):
    network = build_tiny_network(family, dropout=0.2).eval()
    with torch.no_grad():
        features = network.encoder(create_images(1))
        assert torch.equal(network.decode(features)[0].depth, network.decode(features)[0].depth)
        for layer in network.decoder.modules():
            if isinstance(layer, nn.Dropout2d):
                assert layer.p == 0.2
                layer.train()
        assert not torch.equal(network.decode(features)[0].depth, network.decode(features)[0].depth)


@parametrize_family
def test_image_decoder_is_independent_and_uses_every_skip(family):
    network = build_tiny_network(family)
    decoder = network.create_image_decoder()
    features = [feature.detach().requires_grad_() for feature in network.encoder(create_images())]
    reconstruction = decoder(features)
    reconstruction.square().mean().backward()
    assert reconstruction.shape == (2, 3, 64, 96)
    assert all(feature.grad.abs().sum() > 0 for feature in features)
    assert all(parameter.grad is not None for parameter in decoder.parameters())
    assert all(parameter.grad is None for parameter in network.parameters())


@parametrize_family
def test_gradient_checkpointing_saves_memory_and_preserves_gradients(family):
    baseline = build_tiny_network(family)
    checkpointed = build_tiny_network(family)
    checkpointed.enable_gradient_checkpointing()

    def count_saved_elements(network):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            network.encoder(create_images())
        run_backward(network)
        return sum(sizes)

    assert count_saved_elements(checkpointed) < 0.8 * count_saved_elements(baseline)
    for expected, actual in zip(baseline.parameters(), checkpointed.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad)


@pytest.mark.parametrize("family", ["monodepth2", "pixelformer"])
def test_imagenet_weights_are_fetched_only_for_a_new_published_network(family, monkeypatch):
    create = timm.create_model

    def create_offline(name, pretrained, **options):
        if pretrained:
            raise OSError("no network")
        return create(name, **options)

    monkeypatch.setattr(timm, "create_model", create_offline)
    spec = NetworkSpec(family=family, backbone="published")
    with torch.device("meta"):
        build_network(spec, architecture={})
        build_network(NetworkSpec(family=family))
        with pytest.raises(ValueError, match="set pretrained to false"):
            build_network(spec)


def test_monovit_warns_without_imagenet_weights():
    with torch.device("meta"), pytest.warns(UserWarning, match="mpvit_small.pth"):
        build_network(NetworkSpec(family="monovit", backbone="published"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"family": "monovit", "backbone": "resnet50"}, '"tiny" or "published"'),
        ({"family": "monodepth2", "checkpoint": "weights"}, 'need backbone "published"'),
        ({"family": "pixelformer", "checkpoint": "weights"}, "only monodepth2 and monovit"),
        ({"family": "monodepth2", "size": (32, 64)}, "at least 64"),
        ({"family": "pixelformer", "size": (64, 80)}, "multiples of 32"),
    ],
)
def test_invalid_specs_are_rejected(settings, message):
    with pytest.raises(ValueError, match=message):
        build_network(NetworkSpec(**settings))
