"""Stored weights do not depend on what the installed transformers calls its layers."""

import hashlib

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn
from transformers import conversion_mapping
from transformers.core_model_loading import WeightRenaming

from sigmadepth.common.errors import InputError
from sigmadepth.models.networks.dpt_decoders import PretrainedDecoder
from sigmadepth.models.registry import build_network
from sigmadepth.models.spec import NetworkSpec
from sigmadepth.store.tensors import load_weights, save_tensors, save_weights
from sigmadepth.store.weight_names import from_checkpoint_names, to_checkpoint_names

VIT = {"hidden_size": 8, "num_hidden_layers": 4, "num_attention_heads": 1, "image_size": 32}
MODELS = {
    "dinov2": lambda: hf.Dinov2Backbone(hf.Dinov2Config(**VIT)),
    "dinov2_giant": lambda: hf.Dinov2Backbone(hf.Dinov2Config(**VIT, use_swiglu_ffn=True)),
    "beit": lambda: hf.BeitBackbone(
        hf.BeitConfig(**VIT, intermediate_size=8, use_relative_position_bias=True)
    ),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**VIT, intermediate_size=8)),
    "swin": lambda: hf.SwinForImageClassification(hf.SwinConfig(embed_dim=4, depths=[1], num_heads=[1])),
}


def randomise_weights(module):
    """Randomise all parameters, so that swapped weights are detected."""
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module


def create_wrapped_model(kind):
    return randomise_weights(nn.ModuleDict({"inner": MODELS[kind](), "own": nn.Linear(2, 2)}))


def create_dpt_decoder():
    config = hf.DPTConfig(**VIT, intermediate_size=8, neck_hidden_sizes=[4] * 4, fusion_hidden_size=4)
    return randomise_weights(PretrainedDecoder(hf.DPTForDepthEstimation(config), "log", 0, inverse=True))


def assert_same_weights(first, second):
    torch.testing.assert_close(list(first.parameters()), list(second.parameters()), rtol=0, atol=0)


@pytest.fixture
def add_conversion(monkeypatch):
    """Add an entry to transformers' conversion table, as a release that renames a layer does."""

    def add(model_class, model_type, old, new):
        lookup = conversion_mapping.get_checkpoint_conversion_mapping

        def get_extended_mapping(name):
            conversions = lookup(name)
            if name == model_type or (name == model_class and conversions is not None):
                return [*(conversions or []), WeightRenaming(old, new)]
            return conversions

        monkeypatch.setattr(conversion_mapping, "get_checkpoint_conversion_mapping", get_extended_mapping)

    return add


def rename_child(module, old, new):
    for name, child in list(module.named_children()):
        delattr(module, name)
        module.add_module(new if name == old else name, child)


@pytest.mark.parametrize("kind", MODELS)
def test_saved_names_match_save_pretrained(kind, tmp_path):
    module = create_wrapped_model(kind)
    restored = create_wrapped_model(kind)
    file = tmp_path / "ours.safetensors"
    save_weights(module, file)
    module["inner"].save_pretrained(tmp_path)
    actual = {
        name.removeprefix("inner."): value for name, value in load_file(file).items() if "inner." in name
    }
    torch.testing.assert_close(actual, load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)
    load_weights(restored, file)
    assert_same_weights(restored, module)


@pytest.mark.parametrize("released", [False, True])
def test_encoder_loads_after_layer_rename(released, add_conversion, tmp_path):
    module = create_wrapped_model("dinov2")
    restored = create_wrapped_model("dinov2")
    file = tmp_path / "weights.safetensors"
    if released:
        save_tensors(file, module.state_dict())
    else:
        save_weights(module, file)
    before = to_checkpoint_names(module).keys()
    for layer in restored["inner"].encoder.layer:
        rename_child(layer, "norm1", "input_norm")
    with pytest.raises(InputError, match="input_norm"):
        load_weights(restored, file)
    add_conversion("Dinov2Backbone", "dinov2", "norm1", "input_norm")
    load_weights(restored, file)
    assert_same_weights(restored, module)
    assert to_checkpoint_names(restored).keys() == before, "the older version must read what the newer writes"


def test_dpt_neck_loads_after_layer_rename(add_conversion, tmp_path):
    decoder = create_dpt_decoder()
    restored = create_dpt_decoder()
    file = tmp_path / "weights.safetensors"
    save_weights(decoder, file)
    rename_child(restored.neck, "convs", "projections")
    add_conversion("DPTForDepthEstimation", "dpt", r"neck\.convs", "neck.projections")
    load_weights(restored, file)
    assert_same_weights(restored, decoder)
    assert to_checkpoint_names(restored).keys() == load_file(file).keys()


def test_partial_state_of_shared_model_round_trips():
    model = MODELS["dinov2_giant"]()
    task = randomise_weights(nn.ModuleDict({"student": model, "teacher": model}))
    trained = {name: value for name, value in task.state_dict().items() if ".layer.3." in name}
    stored = to_checkpoint_names(task, trained)
    assert {f"{owner}.encoder.layer.3.attention.attention.query.weight" for owner in task} <= stored.keys()
    torch.testing.assert_close(from_checkpoint_names(task, stored), trained, rtol=0, atol=0)


def test_weight_stored_under_two_names_is_rejected(tmp_path):
    module = create_wrapped_model("vit")
    file = tmp_path / "weights.safetensors"
    save_tensors(file, to_checkpoint_names(module) | create_wrapped_model("vit").state_dict())
    with pytest.raises(InputError, match=r"weights\.safetensors"):
        load_weights(module, file)


@pytest.mark.parametrize(
    ("family", "released"),
    [("monodepth2", "85239e46faab"), ("monovit", "12c6bb0300f1"), ("pixelformer", "4811bd3a9423")],
)
def test_timm_weight_names_match_release(family, released):
    """If timm renames a layer, this fails, and `weight_names` needs a conversion for the old name."""
    pytest.importorskip("timm")
    weights = to_checkpoint_names(build_network(NetworkSpec(family=family)))
    listing = str(sorted((name, tuple(value.shape)) for name, value in weights.items()))
    assert hashlib.sha256(listing.encode()).hexdigest()[:12] == released
