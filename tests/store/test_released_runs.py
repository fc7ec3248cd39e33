"""Runs that earlier releases stored. Never regenerate them: users' runs cannot be regenerated either.

Those of 0.1.0 have a DINOv2 base and a DPT member, under two versions of transformers that name the layers differently.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from sigmadepth.common.errors import InputError
from sigmadepth.infer import Predictor

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=["5_17_0", "5_27_1"])
def directory(request):
    return FIXTURES / f"format1_transformers_{request.param}"


def test_format1_run_reproduces_predictions(directory):
    expected = np.load(directory / "expected.npz")
    assert expected["weights"].mean((1, 2)).min() > 0.3, "both members must have a significant weight"
    result = Predictor.from_pretrained(directory / "run", "cpu", precision="float32")(expected["image"])
    for name in ("depth", "sigma", "weights", "ood_score"):
        np.testing.assert_allclose(getattr(result, name), expected[name], rtol=1e-3, err_msg=name)
    np.testing.assert_allclose(result.interval(0.9)[1], expected["high"], rtol=1e-3)


def drop_weight(weights, name):
    del weights[name]


def reshape_weight(weights, name):
    weights[name] = weights[name][:1].clone()


def rename_weight(weights, name):
    weights[name.replace("attention", "unknown", 1)] = weights.pop(name)


def add_layer(weights, name):
    weights[name.replace(".0.", ".9.", 1)] = weights[name].clone()


@pytest.mark.parametrize("corrupt_weights", [drop_weight, reshape_weight, rename_weight, add_layer])
def test_mismatched_weights_are_rejected(corrupt_weights, directory, tmp_path):
    file = shutil.copytree(directory / "run", tmp_path / "run") / "weights/encoder0.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    corrupt_weights(weights, min(name for name in weights if ".0.attention." in name))
    save_file(weights, file)
    with pytest.raises(InputError, match=r"encoder0\.safetensors"):
        Predictor.from_pretrained(tmp_path / "run", "cpu")


@pytest.mark.parametrize("release", ["f111cb5", "format3"])
@pytest.mark.parametrize("kind", ["trained", "calibrated"])
def test_stored_run_reproduces_predictions(release, kind):
    """The trained run is a reduced `fast`. The calibrated one fuses it with a checkpoint."""
    directory = FIXTURES / f"{release}_{kind}"
    expected = np.load(directory / "expected.npz")
    assert expected["weights"].mean((1, 2)).min() > 0.3, "every member must have a significant weight"
    result = Predictor.from_pretrained(directory / "run", "cpu", precision="float32")(expected["image"])
    for name in ("depth", "sigma", "weights", "ood_score", "shape_sigma", "scale_sigma"):
        np.testing.assert_allclose(getattr(result, name), expected[name], rtol=1e-3, err_msg=name)
    np.testing.assert_allclose(result.interval(0.9)[1], expected["high"], rtol=1e-3)


@pytest.mark.parametrize("fov", [None, 30, 100])
def test_stored_lens_model_reproduces_predictions(fov):
    """The run is `format3_trained`, calibrated with a camera. The image is dark, and has another aspect ratio."""
    expected = np.load(FIXTURES / "format3_lens" / "expected.npz")
    predictor = Predictor.from_pretrained(FIXTURES / "format3_lens" / "run", "cpu", precision="float32")
    result = predictor(expected["image"], fov=fov)
    for name in ("depth", "sigma", "shape_sigma", "scale_sigma", "ood_score"):
        np.testing.assert_allclose(getattr(result, name), expected[f"{name}_{fov}"], rtol=1e-3, err_msg=name)
