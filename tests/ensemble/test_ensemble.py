import pytest
import torch
from pydantic import ValidationError

from sigmadepth.ensemble.members import Images
from sigmadepth.ensemble.meta import MetaModel, MetaSpec
from sigmadepth.evaluate.metrics.collapse import (
    compute_weight_metrics,
    diagnose_collapse,
    label_weight_metrics,
)
from sigmadepth.models.transforms import KERNELS, apply_filter
from sigmadepth.models.unet import AttentionUNet
from sigmadepth.store.networks import load_members
from sigmadepth.store.run import Run
from sigmadepth.train.caches.predictions import dequantise_predictions, quantise_predictions


@pytest.fixture
def maps():
    torch.manual_seed(0)
    return torch.rand(2, 3, 13, 18), 1 + torch.rand(2, 4, 13, 18), 0.1 + torch.rand(2, 4, 13, 18)


def compute_weights(model, image, depths, variances):
    return model(image, depths, variances).weights


def test_unet_matches_table_3_and_accepts_any_size():
    unet = AttentionUNet(4, 6)
    shapes = [
        tuple(module.weight.shape[:2])
        for module in unet.modules()
        if getattr(module, "kernel_size", None) == (3, 3)
    ]
    assert shapes == [
        (64, 4),
        (64, 64),
        (128, 64),
        (128, 128),
        (256, 128),
        (256, 256),
        (128, 256),
        (128, 128),
        (64, 128),
        (64, 64),
    ]
    assert unet(torch.rand(2, 4, 7, 10)).shape == (2, 6, 7, 10)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("unet", lambda variances: (1 / variances) / (1 / variances).sum(1, keepdim=True)),
        ("inverse_variance", lambda variances: (1 / variances) / (1 / variances).sum(1, keepdim=True)),
        ("mean", lambda variances: torch.full_like(variances, 0.25)),
        ("softmax_precision", lambda variances: (1 / variances).softmax(1)),
        ("base", lambda variances: torch.tensor([1.0, 0, 0, 0])[:, None, None].expand_as(variances)),
    ],
)
def test_rule_weights_match_formulas(rule, expected, maps):
    torch.testing.assert_close(compute_weights(MetaModel(MetaSpec(), 4, rule=rule), *maps), expected(maps[2]))


@pytest.mark.parametrize("weighting", ["scaled", "precision"])
def test_base_is_selected_below_variance_threshold(weighting, maps):
    weights = compute_weights(MetaModel(MetaSpec(weighting=weighting, keep_base_below=0.5), 4), *maps)[:, 0]
    is_below_threshold = maps[2][:, 0] < 0.5
    assert (weights[is_below_threshold] == 1).all() and (weights[~is_below_threshold] < 0.99).all()


def test_rescale_variances_normalises_each_map(maps):
    model = MetaModel(MetaSpec(rescale_variances=True), 4)
    variances = model.build_fuse_arguments(*maps)["variances"]
    fused = model(*maps)
    torch.testing.assert_close(fused.noise, (fused.weights * maps[2]).sum(1))
    torch.testing.assert_close(variances.amin((2, 3)), torch.full((2, 4), 1e-8), atol=0, rtol=1e-5)
    torch.testing.assert_close(variances.amax((2, 3)), torch.ones(2, 4))


def test_inactive_members_have_zero_weight(maps):
    image, depths, variances = maps
    model = MetaModel(MetaSpec(), 4, unets=0, rule="weighted_mean", active=[0, 2])
    model.mean_weights.copy_(torch.tensor([0.75, 1, 0.25, 1]))
    model.depth_scales.copy_(torch.tensor([1.0, 9, 2, 9]))
    expected = 0.75 * depths[:, 0] + 0.5 * depths[:, 2]
    torch.testing.assert_close(model(image, *model.apply_scales(depths, variances)).depth, expected)
    model.select_members([0, 2])
    torch.testing.assert_close(
        model(image, *model.apply_scales(depths[:, ::2], variances[:, ::2])).depth, expected
    )


def test_filters_match_appendix_b_and_preserve_colours():
    assert KERNELS["blur"](torch.arange(-2.0, 3.0))[2].tolist() == pytest.approx(
        [0.02194, 0.09832, 0.16210, 0.09832, 0.02194], abs=1e-5
    )
    flat = torch.tensor([0.9, 0.5, 0.1]).view(1, 3, 1, 1).expand(1, 3, 8, 8)
    for name in KERNELS:
        torch.testing.assert_close(apply_filter(flat, name), flat)
    impulse = torch.full((1, 3, 5, 5), 0.5)
    impulse[..., 2, 2] = 0.55
    assert apply_filter(impulse, "sharpen")[0, 0, 2].tolist() == pytest.approx([0.5, 0.45, 0.75, 0.45, 0.5])


def test_shared_encoder_runs_once_and_is_stored_once(trained_run):
    members = load_members(Run.open(trained_run))
    calls = []
    members.entries[0].network.encoder.register_forward_hook(lambda *_: calls.append(1))
    image = torch.rand(1, 3, 32, 64)
    depths = members(Images(image)).depths
    assert depths.shape[1] == 7 and len(calls) == 1
    assert [file.name for file in trained_run.glob("weights/encoder*")] == ["encoder0.safetensors"]
    torch.testing.assert_close(depths[:, -1], members(Images(image.flip(-1)))[0][:, 0].flip(-1))


def test_cache_quantises_to_two_bytes_per_pixel():
    torch.manual_seed(0)
    depths = 0.5 * 20 ** torch.rand(2, 3, 40, 50)
    depths[0, 0] = 2.0
    variances = (depths * 0.02 * 20 ** torch.rand_like(depths)) ** 2
    packed = quantise_predictions(depths, variances)
    assert packed["codes"].nbytes == 2 * depths.numel()
    restored = dequantise_predictions(packed)
    torch.testing.assert_close(restored[0], depths, rtol=1.5e-3, atol=0)
    torch.testing.assert_close(restored[1], variances, rtol=0.06, atol=0)


@pytest.mark.parametrize(
    ("logits", "diagnosis"),
    [
        ([[9.0, 9], [0, 0]], "one member always: 'a'"),
        ([[0.0, 0], [0, 0]], "flat weights"),
        ([[9.0, 0], [0, 9]], None),
    ],
)
def test_diagnose_collapse_distinguishes_both_modes(logits, diagnosis):
    weights = torch.tensor(logits).view(1, 2, 1, 2).softmax(1)
    advice = diagnose_collapse(label_weight_metrics(compute_weight_metrics(weights)[0].tolist(), ["a", "b"]))
    assert advice is None if diagnosis is None else diagnosis in advice


@pytest.mark.parametrize("name", ["tau", "keep_base_below"])
def test_meta_spec_rejects_infinite_values(name):
    with pytest.raises(ValidationError, match="finite"):
        MetaSpec(**{name: float("inf")})
