import json

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from sigmadepth import fusion
from sigmadepth.common.errors import InputError
from sigmadepth.common.resize import resize_bilinear
from sigmadepth.infer import Predictor
from sigmadepth.models.registry import build_network
from sigmadepth.models.spec import NetworkSpec
from sigmadepth.store.networks import create_network

VIT = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
NECK = {"neck_hidden_sizes": [8, 8, 16, 16], "fusion_hidden_size": 8}
TAPS = {"out_indices": [1, 2, 3, 4]}
SWIN = {"embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4, "window_size": 2, "image_size": 64}


def create_dinov2_config(**overrides):
    return hf.Dinov2Config(**VIT, patch_size=16, image_size=64, **overrides)


def create_dpt(**overrides):
    return hf.DPTForDepthEstimation(hf.DPTConfig(**(NECK | overrides)))


def create_hybrid_dpt():
    stem = hf.BitConfig(
        hidden_sizes=[8, 16, 32], depths=[1, 1, 1], embedding_size=8, num_groups=2, layer_type="bottleneck",
        global_padding="same", embedding_dynamic_padding=True, out_features=["stage1", "stage2", "stage3"],
    )  # fmt: skip
    return create_dpt(
        **VIT, intermediate_size=16, image_size=64, is_hybrid=True, backbone_config=stem,
        backbone_featmap_shape=[1, 32, 4, 4], backbone_out_indices=[0, 1, 2, 3], neck_ignore_stages=[0, 1],
        neck_hidden_sizes=[8, 16, 16, 16],
    )  # fmt: skip


DEPTH_MODELS = {
    "dpt": lambda: create_dpt(**VIT, intermediate_size=16, image_size=64, backbone_out_indices=[0, 1, 2, 3]),
    "hybrid": create_hybrid_dpt,
    "dpt_dinov2": lambda: create_dpt(
        backbone_config=create_dinov2_config(reshape_hidden_states=False, **TAPS)
    ),
    "dpt_swinv2": lambda: create_dpt(
        backbone_config=hf.Swinv2Config(**SWIN, **TAPS), neck_hidden_sizes=[8, 16, 32, 64]
    ),
    "depth_anything": lambda: hf.DepthAnythingForDepthEstimation(
        hf.DepthAnythingConfig(
            backbone_config=create_dinov2_config(reshape_hidden_states=False, **TAPS),
            reassemble_hidden_size=16,
            patch_size=16,
            **NECK,
        )
    ),
}
BACKBONES = {
    "dinov2": lambda: hf.Dinov2Model(create_dinov2_config()),
    "registers": lambda: hf.Dinov2WithRegistersModel(
        hf.Dinov2WithRegistersConfig(**VIT, patch_size=16, image_size=64)
    ),
    "convnext": lambda: hf.ConvNextModel(hf.ConvNextConfig(hidden_sizes=[4, 8, 8, 8], depths=[1] * 4)),
    "resnet": lambda: hf.ResNetModel(
        hf.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8, 8, 8], depths=[1] * 4, layer_type="basic")
    ),
    "swin": lambda: hf.SwinModel(hf.SwinConfig(**SWIN)),
}


def save_model(kind, directory):
    torch.manual_seed(0)
    model = (DEPTH_MODELS | BACKBONES)[kind]().eval()
    with torch.no_grad():  # the library's initial weights give an output of nearly 0 everywhere
        for name, parameter in model.named_parameters():
            if parameter.ndim == 4 and name.startswith(("neck", "head")):
                torch.nn.init.kaiming_normal_(parameter)
        if kind in DEPTH_MODELS:
            list(model.head.parameters())[-2].abs_()
    model.save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(
        json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3})
    )
    return model, NetworkSpec(backbone=str(directory), size=(64, 64), width=8)


@pytest.mark.parametrize("kind", DEPTH_MODELS)
def test_checkpoint_initially_matches_pretrained_prediction(kind, tmp_path):
    model, spec = save_model(kind, tmp_path)
    network = build_network(spec).eval()
    image = torch.rand(2, 3, 64, 64)
    with torch.no_grad():
        output = model(2 * image - 1).predicted_depth
        assert output.std() > 0.01
        if kind == "dpt_dinov2":  # the published ones predict metres
            torch.testing.assert_close(network(image).depth - 0.001, output, atol=1e-3, rtol=1e-3)
        else:
            torch.testing.assert_close(1 / network(image).depth - 0.01, output, atol=1e-3, rtol=1e-3)


def test_large_outputs_are_not_clamped(tmp_path):
    model, spec = save_model("dpt", tmp_path)
    image = torch.rand(1, 3, 64, 64)
    with torch.no_grad():
        weight, bias = list(model.head.parameters())[-2:]
        weight *= 1e4 / model(2 * image - 1).predicted_depth.mean()
        bias += 2000
        model.save_pretrained(tmp_path)
        network = build_network(spec).eval()
        expected = model(2 * image - 1).predicted_depth
        torch.testing.assert_close(1 / network(image).depth, expected, atol=0, rtol=1e-3)

        legacy_architecture = {name: network.architecture()[name] for name in ("config", "mean", "std")}
        stored = build_network(spec, legacy_architecture).eval()
        stored.load_state_dict(network.state_dict())
        torch.testing.assert_close(stored(image).depth, torch.full_like(expected, 1e-3))


@pytest.mark.parametrize(
    "settings",
    [
        {"do_rescale": False, "image_mean": [123.7, 116.3, 103.5], "image_std": [58.4, 57.1, 57.4]},
        {"do_normalize": False},
        {"do_rescale": False, "do_normalize": False},
        {"rescale_factor": 1 / 127.5},
    ],
)
def test_backbone_input_matches_image_processor(settings, tmp_path):
    _, spec = save_model("dpt_dinov2", tmp_path)
    processor = hf.DPTImageProcessorPil(do_resize=False, **settings)
    processor.save_pretrained(tmp_path)
    network = build_network(spec)
    photo = torch.randint(256, (3, 64, 64), dtype=torch.uint8)
    backbone_inputs = []
    network.encoder.backbone.register_forward_pre_hook(lambda _, inputs: backbone_inputs.append(inputs[0]))
    network(photo[None] / 255)
    expected = processor(photo.numpy(), return_tensors="pt").pixel_values.float()
    torch.testing.assert_close(backbone_inputs[0], expected, atol=1e-4, rtol=1e-5)


def test_metric_depth_anything_starts_in_metres(tmp_path):
    model, spec = save_model("depth_anything", tmp_path)
    model.config.update({"depth_estimation_type": "metric", "max_depth": 20})
    model.save_pretrained(tmp_path)
    image = torch.rand(1, 3, 64, 64)
    with torch.no_grad():
        expected = type(model).from_pretrained(tmp_path)(2 * image - 1).predicted_depth
        torch.testing.assert_close(build_network(spec).eval()(image).depth, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", [*DEPTH_MODELS, *BACKBONES])
def test_gradient_checkpointing_saves_memory_or_raises(kind, tmp_path):
    network = build_network(save_model(kind, tmp_path)[1]).train()

    def count_saved_elements():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            estimate = network(torch.rand(2, 3, 64, 64))
        estimate.depth.sum().backward()
        return sum(sizes)

    baseline_count = count_saved_elements()
    try:
        network.enable_gradient_checkpointing()
    except InputError as error:
        assert kind in ("convnext", "resnet") and "gradient_checkpointing" in str(error)
    else:
        assert count_saved_elements() < baseline_count


def test_check_size_detects_undeclared_backbone_constraint(tmp_path):
    hf.HieraConfig(embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, image_size=[64, 64]).save_pretrained(
        tmp_path
    )
    (tmp_path / "preprocessor_config.json").write_text("{}")
    network = build_network(NetworkSpec(backbone=str(tmp_path), pretrained=False, width=8)).train()
    network.encoder.eval()
    network.check_size((64, 64))
    with pytest.raises(InputError, match=r"size \[96, 128\]: this hiera backbone"):
        network.check_size((96, 128))
    assert network.decoder.training and not network.encoder.training


@pytest.mark.parametrize("power", [-1, 1])
def test_checkpoint_output_scale_is_fitted_to_target(power, tmp_path):
    model, spec = save_model("dpt", tmp_path)
    network = build_network(spec).eval()
    image = torch.rand(2, 3, 64, 64)
    with torch.no_grad():
        output = model(2 * image - 1).predicted_depth
        target = 3 * (output / output.mean() + 1) ** power
        network.fit_output_scale(image, target)
        torch.testing.assert_close(network(image).depth, target, rtol=1e-3, atol=0)


@pytest.mark.parametrize("kind", [*DEPTH_MODELS, *BACKBONES])
def test_wide_images_train_and_rebuild_offline(kind, tmp_path):
    _, spec = save_model(kind, tmp_path)
    network = build_network(spec)
    image = torch.rand(2, 3, 64, 128)
    network.check_size((64, 128))
    estimate = network.train()(image)
    assert estimate.depth.shape[-1] == 2 * estimate.depth.shape[-2]
    assert (estimate.depth > 0).all() and (estimate.variance > 0).all()
    fusion.gnll(*estimate, torch.ones_like(estimate.depth)).backward()
    assert all(next(part.parameters()).grad is not None for part in (network.encoder, network.decoder.output))

    rebuilt = build_network(
        spec.model_copy(update={"backbone": "gone"}), json.loads(json.dumps(network.architecture()))
    )
    rebuilt.load_state_dict(network.state_dict())
    torch.testing.assert_close(rebuilt.eval()(image), network.eval()(image))
    assert network.create_image_decoder()(network.encoder(image)).shape[:2] == (2, 3)


def test_square_token_count_preserves_grid_layout(tmp_path):
    network = build_network(save_model("dpt", tmp_path)[1]).eval()
    image = torch.zeros(1, 3, 32, 128)
    marked = image.clone()
    marked[..., 16:, 112:] = 1
    change = (network.encoder(marked)[1] - network.encoder(image)[1]).abs().sum(1)[0]
    assert change.shape == (2, 8) and change.argmax() == 15


@pytest.mark.parametrize("head", ["log", "paper"])
def test_depth_is_positive_for_extreme_weights(head):
    network = build_network(NetworkSpec(head=head, width=8))
    for bias in (-1e4, 1e4):
        torch.nn.init.constant_(network.decoder.output.bias, bias)
        estimate = network(torch.rand(1, 3, 32, 32))
        assert estimate.depth.min() >= 0.999e-3 and estimate.variance.min() > 0
        assert all(maps.isfinite().all() for maps in estimate)


def test_unsupported_backbone_or_size_raises(tmp_path):
    hf.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="neither DPT nor a vision backbone"):
        create_network(NetworkSpec(backbone=str(tmp_path)))
    with pytest.raises(InputError, match="multiples of 16"):
        create_network(NetworkSpec(size=(50, 64)))


def test_untrained_checkpoint_predicts_relative_depth(tmp_path):
    model, _ = save_model("dpt", tmp_path)
    image = F.interpolate(torch.rand(1, 3, 6, 6), (384, 384), mode="bilinear").mul(255).round()
    pixels = image[0].permute(1, 2, 0).byte().numpy()
    single = Predictor.relative(str(tmp_path), views=False, precision="float32")(pixels)
    with torch.no_grad():
        expected = resize_bilinear(model(image / 127.5 - 1).predicted_depth, (384, 384))[0]
    torch.testing.assert_close(1 / torch.from_numpy(single.depth) - 0.01, expected, atol=1e-3, rtol=1e-3)
    result = Predictor.relative(str(tmp_path))(pixels[:100])
    assert result.relative and result.depth.shape == (100, 384)
    assert result.sigma.mean() > 0 and not result.noise_sigma.any()


def test_paper_head_has_gradient_after_scale_fit():
    network = create_network(NetworkSpec(backbone="tiny", size=(32, 32), width=8, head="paper"))
    image = torch.rand(2, 3, 32, 32)
    target = torch.full((2, 32, 32), 3.0)
    network.decoder.output.bias.data[0] = -100
    assert network(image).depth.max() < 0.002
    network.fit_output_scale(image, target)
    depth = network(image).depth.mean()
    depth.backward()
    assert depth.item() == pytest.approx(3, abs=0.01) and network.decoder.output.weight.grad[0].any()
