import pytest
import torch
import transformers as hf

from sigmadepth.models.networks.dpt import Dpt
from sigmadepth.models.plain import build_plain_model
from sigmadepth.models.pretrained import IMAGENET_NORMALISATION
from sigmadepth.models.spec import NetworkSpec
from sigmadepth.store.weight_names import to_checkpoint_names

VIT = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4}
DINOV2 = VIT | {"patch_size": 7, "image_size": 35, "reshape_hidden_states": False}
DPT = VIT | {
    "image_size": 64,
    "intermediate_size": 48,
    "backbone_out_indices": [0, 1, 2, 3],
    "neck_hidden_sizes": [8, 12, 16, 20],
    "fusion_hidden_size": 16,
}


def build_from_config(config):
    return build_plain_model(config.to_dict() | {"out_indices": list(getattr(config, "out_indices", []))})


def perturb_parameters(model):
    for parameter in model.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def assert_outputs_close(compute_actual, expected):
    torch.testing.assert_close(compute_actual(), expected, rtol=1e-4, atol=1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        assert (compute_actual() - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("size", [(35, 35), (14, 63), (49, 21), (7, 7)])
@torch.no_grad()
def test_dinov2_features_match_transformers(size):
    torch.manual_seed(0)
    reference = perturb_parameters(hf.Dinov2Backbone(hf.Dinov2Config(**DINOV2, out_indices=[0, 2, 4])))
    model = build_from_config(reference.config)
    images = torch.randn(2, 3, *size)
    model.load_state_dict(to_checkpoint_names(reference))
    assert_outputs_close(
        lambda: torch.stack(model(images).feature_maps), torch.stack(reference(images).feature_maps)
    )


@pytest.mark.parametrize("size", [(64, 64), (32, 160), (96, 32), (48, 80)])
@torch.no_grad()
def test_dpt_output_matches_transformers(size):
    torch.manual_seed(0)
    config = hf.DPTConfig(**DPT)
    spec = NetworkSpec(backbone="Intel/dpt-large")
    reference = perturb_parameters(Dpt(spec, IMAGENET_NORMALISATION, hf.DPTForDepthEstimation(config)))
    model = Dpt(spec, IMAGENET_NORMALISATION, build_from_config(config)).eval()
    images = torch.rand(2, 3, *size)
    model.load_state_dict(to_checkpoint_names(reference))
    assert_outputs_close(
        lambda: model.decoder(model.encoder(images)), reference.decoder(reference.encoder(images))
    )


@pytest.mark.parametrize(
    "config",
    [
        hf.Dinov2Config(**DINOV2, use_swiglu_ffn=True),
        hf.Dinov2Config(**DINOV2, hidden_act="relu"),
        hf.Dinov2Config(**DINOV2, apply_layernorm=False),
        hf.DPTConfig(**DPT, readout_type="add"),
        hf.DPTConfig(**DPT, reassemble_factors=[4, 2, 1, 1]),
        hf.DPTConfig(**DPT, use_batch_norm_in_fusion_residual=True),
        hf.DPTConfig(**DPT, is_hybrid=True),
        hf.DPTConfig(**DPT, backbone_config=hf.Dinov2Config(**DINOV2)),
    ],
)
def test_unsupported_variants_return_none(config):
    assert build_from_config(config) is None
