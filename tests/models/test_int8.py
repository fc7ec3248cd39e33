"""int8 linear layers, and runs that are calibrated with them."""

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn

from sigmadepth.common.errors import InputError
from sigmadepth.common.precision import autocast
from sigmadepth.infer import Predictor
from sigmadepth.models.low_precision import enable_packing
from sigmadepth.train.pipeline import train

CPU = torch.device("cpu")


def create_layer(bias=True):
    torch.manual_seed(0)
    layer = nn.Linear(256, 320, bias)
    enable_packing([layer])
    return layer


def run_int8(layer, inputs):
    with torch.no_grad(), autocast(CPU, "int8"):
        return layer(inputs)


def compute_errors(layer, inputs):
    """Return each token's error as a fraction of its norm."""
    expected = layer(inputs)
    return (run_int8(layer, inputs) - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)


@pytest.mark.parametrize("bias", [True, False])
def test_tokens_of_any_scale_with_outlier_channels_are_accurate(bias):
    layer = create_layer(bias)
    inputs = torch.randn(2, 9, 256) * torch.logspace(-4, 4, 9)[:, None]
    inputs[..., 7] *= 60
    inputs[0, 0] = 0
    errors = compute_errors(layer, inputs)
    assert 1e-4 < errors.max() < 0.025
    assert run_int8(layer, inputs[1:]).equal(run_int8(layer, inputs)[1:])


def test_largest_codes_do_not_saturate():
    """After the rotation, every input and weight has the largest magnitude."""
    layer = create_layer(bias=False)
    impulses = (torch.arange(256) % 32 == 0).float()
    layer.weight.data[:] = impulses
    assert compute_errors(layer, torch.stack([impulses, -impulses])).max() < 1e-5


def test_changed_weights_are_quantised_again_and_training_stays_exact():
    layer = create_layer()
    inputs = torch.randn(4, 256)
    run_int8(layer, inputs)
    with torch.no_grad():
        layer.weight.neg_()
    assert compute_errors(layer, inputs).max() < 0.025
    with autocast(CPU, "int8"):
        outputs = layer(inputs)
    assert outputs.requires_grad and outputs.equal(nn.functional.linear(inputs, layer.weight, layer.bias))


@pytest.mark.usefixtures("on_cpu")
def test_run_predicts_in_int8_only_after_it_is_calibrated_in_it(
    pairs, quick_config, base_only_settings, recorded_steps, read_run_weights, tmp_path
):
    torch.manual_seed(0)
    config = hf.Dinov2Config(
        hidden_size=256, num_hidden_layers=4, num_attention_heads=2, mlp_ratio=1, image_size=28
    )
    hf.Dinov2Model(config).save_pretrained(tmp_path / "encoder")
    (tmp_path / "encoder" / "preprocessor_config.json").write_text(
        '{"image_processor_type": "BitImageProcessor"}'
    )
    base = {
        "network": {"backbone": str(tmp_path / "encoder"), "size": [28, 42], "decoder": "light"},
        "training": {"encoder_learning_rate": 0, "epochs": 3},
    }
    settings = base_only_settings | {"base": base, "ood": {"accept": 0.6}}
    first = train(pairs[:20], tmp_path / "run", quick_config(**settings))
    with pytest.raises(InputError, match="not calibrated in it"):
        Predictor.from_pretrained(tmp_path / "run", "cpu", precision="int8")
    expected = Predictor.from_pretrained(tmp_path / "run", "cpu")(pairs[0].rgb)
    whitening = read_run_weights(first.directory)["ood_mahalanobis/whitening"]

    recorded_steps.clear()
    second = train(pairs[:20], tmp_path / "run", quick_config(**settings, runtime={"precision": "int8"}))
    assert not recorded_steps and second.meta.calibration.quantiles != first.meta.calibration.quantiles
    assert not whitening.equal(read_run_weights(second.directory)["ood_mahalanobis/whitening"])
    result = Predictor.from_pretrained(tmp_path / "run", "cpu")(pairs[0].rgb)
    assert 1e-5 < np.abs(result.depth / expected.depth - 1).max() < 0.05
