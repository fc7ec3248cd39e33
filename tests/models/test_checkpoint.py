"""Each family of depth checkpoint, as a tiny random model, against transformers' own pipeline."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from PIL import ExifTags, Image
from safetensors.torch import load_file, save_file
from torch import nn

from sigmadepth.cli.predict import predict
from sigmadepth.common.errors import InputError
from sigmadepth.common.resize import resize_bilinear
from sigmadepth.infer import Predictor, PredictorModule
from sigmadepth.models.checkpoint import MIXED_PRECISION_FAMILIES, DepthCheckpoint, is_checkpoint
from sigmadepth.models.low_precision import convert_to_bfloat16
from sigmadepth.models.pretrained import infer_output_type
from sigmadepth.store.tensors import compute_digest, load_weights, save_weights
from sigmadepth.train.calibration import calibrate

VIT = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 64}
TAPS = {"out_indices": [1, 2, 3, 4], "reshape_hidden_states": False}
NECK = {"neck_hidden_sizes": [8, 8, 16, 16], "fusion_hidden_size": 8}
WIDE = {"size": {"height": 96, "width": 128}, "keep_aspect_ratio": True}


def build_dinov2_config(patch_size=14, **overrides):
    return hf.Dinov2Config(**(VIT | overrides), patch_size=patch_size)


def build_depth_anything_config(**overrides):
    return hf.DepthAnythingConfig(
        backbone_config=build_dinov2_config(**TAPS), reassemble_hidden_size=16, **NECK, **overrides
    )


def build_zoedepth_config(*domains):
    return hf.ZoeDepthConfig(
        backbone_config=hf.BeitConfig(**VIT, **TAPS, intermediate_size=16, use_relative_position_bias=True),
        bin_configurations=[{"name": name, "n_bins": 8, "min_depth": 1e-3, "max_depth": 10.0} for name in domains],
        bottleneck_features=8, num_relative_features=8, bin_embedding_dim=8, num_patch_transformer_layers=4,
        patch_transformer_hidden_size=128, patch_transformer_intermediate_size=8,
        patch_transformer_num_attention_heads=1, **NECK,
    )  # fmt: skip


def build_depth_pro_config(use_fov_model):
    encoders = {
        f"{name}_model_config": build_dinov2_config(8, image_size=32) for name in ("image", "patch", "fov")
    }
    return hf.DepthProConfig(
        patch_size=32, fusion_hidden_size=16, intermediate_hook_ids=[1], intermediate_feature_dims=[8],
        scaled_images_ratios=[0.5, 1.0], scaled_images_overlap_ratios=[0.0, 0.25],
        scaled_images_feature_dims=[8, 8], merge_padding_value=0, use_fov_model=use_fov_model, **encoders,
    )  # fmt: skip


def build_tipsv2_config():
    backbone = hf.Tipsv2VisionConfig(**(VIT | {"image_size": 56}), **TAPS)
    return hf.Tipsv2DptConfig(backbone_config=backbone, num_depth_bins=8, **NECK)


# The config, the processor's class and settings, and what the checkpoint states about its output.
FAMILIES = {
    "dpt": (
        hf.DPTConfig(**VIT, intermediate_size=16, backbone_out_indices=[0, 1, 2, 3], **NECK),
        ("DPT", {"size": 64, "resample": 2}),
        None,
    ),
    "dpt_dinov2": (
        hf.DPTConfig(backbone_config=build_dinov2_config(**TAPS), **NECK),
        ("DPT", {"do_resize": False, "do_rescale": False, "image_mean": [120] * 3, "image_std": [60] * 3,
                 "do_pad": True, "size_divisor": 14}),
        None,
    ),
    "depth_anything": (build_depth_anything_config(), ("DPT", WIDE | {"ensure_multiple_of": 14}), "inverse"),
    "depth_anything_metric": (
        build_depth_anything_config(depth_estimation_type="metric", max_depth=20),
        ("DPT", WIDE | {"ensure_multiple_of": 14}),
        "metres",
    ),
    "zoedepth": (build_zoedepth_config("nyu"), ("ZoeDepth", WIDE | {"ensure_multiple_of": 32}), "metres"),
    "zoedepth_two_domains": (
        build_zoedepth_config("nyu", "kitti"), ("ZoeDepth", WIDE | {"ensure_multiple_of": 32}), "metres"
    ),
    "depth_pro": (build_depth_pro_config(True), ("DepthPro", {"size": {"height": 64, "width": 64}}), "metres"),
    "depth_pro_without_fov": (
        build_depth_pro_config(False), ("DepthPro", {"size": {"height": 64, "width": 64}}), "relative"
    ),
    "prompt_depth_anything": (
        hf.PromptDepthAnythingConfig(
            backbone_config=build_dinov2_config(**TAPS), reassemble_hidden_size=16, depth_estimation_type="metric",
            **NECK,
        ),
        ("PromptDepthAnything", WIDE | {"ensure_multiple_of": 14}),
        "relative",
    ),
    "glpn": (
        hf.GLPNConfig(hidden_sizes=[8] * 4, depths=[1] * 4, num_attention_heads=[1] * 4, decoder_hidden_size=8),
        ("GLPN", {}),
        "metres",
    ),
}  # fmt: skip
parametrize_family = pytest.mark.parametrize("family", FAMILIES)


def save_checkpoint(family, directory):
    config, (processor, settings), _ = FAMILIES[family]
    torch.manual_seed(0)
    model = hf.AutoModelForDepthEstimation.from_config(config)
    with torch.no_grad():  # the library's initial weights give nearly the same output everywhere
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
                nn.init.normal_(layer.weight, std=layer.weight[0].numel() ** -0.5)
                if "head" in name and layer.weight.shape[0] == 1:
                    layer.bias.fill_(
                        60 if "fov" in name else 0 if "metric" in family + name or "prompt" in family else 3
                    )
    model.save_pretrained(directory)
    settings = settings | {"image_processor_type": f"{processor}ImageProcessor"}
    (directory / "preprocessor_config.json").write_text(json.dumps(settings))
    return directory


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    return {family: save_checkpoint(family, tmp_path_factory.mktemp(family)) for family in FAMILIES}


@pytest.fixture
def load_checkpoint(directories):
    return lambda family: DepthCheckpoint.from_pretrained(
        directories[family], FAMILIES[family][2] or "inverse"
    )


def create_photo(height, width, seed=0):
    coarse = torch.rand(1, 3, 6, 8, generator=torch.Generator().manual_seed(seed))
    return (255 * resize_bilinear(coarse, (height, width)))[0].byte()


def upsample_depth(depth, size, mode):
    return F.interpolate(depth[None, None], size, mode=mode)[0, 0]


@parametrize_family
@pytest.mark.parametrize("size", [(140, 210), (182, 112)])
def test_prediction_matches_transformers_pipeline(family, size, directories, load_checkpoint):
    if "zoedepth" in family or "depth_pro" in family:
        pytest.importorskip("torchvision", reason="transformers needs it for these")
    checkpoint = load_checkpoint(family)
    pixels = create_photo(*size)
    pipeline = hf.pipeline("depth-estimation", str(directories[family]), device="cpu")
    if family == "depth_pro_without_fov":  # the pipeline fails on this family, so run its steps directly
        processor = pipeline.image_processor
        result = pipeline.model(**processor(pixels, return_tensors="pt"))
        expected = processor.post_process_depth_estimation(result, [size])[0]["predicted_depth"]
    else:
        expected = pipeline(Image.fromarray(pixels.permute(1, 2, 0).numpy()))["predicted_depth"]
    (depth,), _ = checkpoint([pixels])
    if "depth_pro" in family:
        actual = 1 / upsample_depth(1 / depth, size, "bilinear")
    else:
        actual = upsample_depth(1 / depth if checkpoint.output == "inverse" else depth, size, "bicubic")
    error = (actual - expected).abs().mean()
    assert error < 0.005 * expected.mean()
    assert error < 0.1 * expected.std(), "a flat map must not pass"


@parametrize_family
def test_output_type_is_inferred_or_required(family, directories):
    if declared_output := FAMILIES[family][2]:
        assert DepthCheckpoint.from_pretrained(directories[family]).output == declared_output
    else:
        with pytest.raises(InputError, match=r"--output metres\|relative\|inverse"):
            DepthCheckpoint.from_pretrained(directories[family])


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("Intel/dpt-large", "inverse"),
        ("Intel/dpt-beit-large-512", "inverse"),
        ("facebook/dpt-dinov2-base-nyu", "metres"),
        ("someone/dpt-large-finetuned", None),
    ],
)
def test_official_dpt_output_types_are_inferred_from_ids(name, output):
    assert infer_output_type(name, hf.DPTConfig()) == output


def test_output_argument_cannot_contradict_checkpoint(directories):
    assert DepthCheckpoint.from_pretrained(directories["glpn"], "relative").output == "relative"
    for family, output in [
        ("depth_anything", "metres"),
        ("prompt_depth_anything", "metres"),
        ("depth_pro_without_fov", "metres"),
        ("glpn", "inverse"),
        ("dpt", "meters"),
    ]:
        with pytest.raises(InputError, match=output):
            DepthCheckpoint.from_pretrained(directories[family], output)


@parametrize_family
def test_batched_photos_of_any_size_match_single_predictions(family, load_checkpoint):
    checkpoint = load_checkpoint(family)
    batches = []
    sizes = [(60, 80), (1, 1), (60, 80), (90, 41), (3, 400)]
    photos = [create_photo(*size, seed) for seed, size in enumerate(sizes)]
    single_results = [checkpoint([pixels]) for pixels in photos]
    checkpoint.model.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
    maps, embedding = checkpoint(photos)
    assert batches[0] >= 2
    torch.testing.assert_close(maps, [result.maps[0] for result in single_results], rtol=1e-3, atol=0)
    torch.testing.assert_close(
        embedding, torch.cat([result.embedding for result in single_results]), atol=1e-4, rtol=0
    )
    assert all(depth.ndim == 2 and depth.isfinite().all() and depth.min() > 0 for depth in maps)
    assert (embedding[0] - embedding[2]).norm() > 0.01
    assert checkpoint([]).maps == []


def test_depth_pro_is_scaled_by_known_field_of_view(load_checkpoint):
    checkpoint = load_checkpoint("depth_pro")
    estimates = []
    checkpoint.model.register_forward_hook(
        lambda _, __, result: estimates.extend(result.field_of_view.tolist())
    )
    photos = [create_photo(60, 80)] * 4
    (estimated,), _ = checkpoint(photos[:1])
    wide, unknown, narrow, equal = checkpoint(photos, [90, None, 60, estimates[0]]).maps
    torch.testing.assert_close([unknown, equal], [estimated] * 2, rtol=1e-3, atol=0)
    # Depth is proportional to the focal length.
    torch.testing.assert_close(narrow.median() / wide.median(), torch.tensor(3**0.5))
    with pytest.raises(InputError, match="fovs"):
        checkpoint(photos, [60])


def test_all_entry_points_pass_camera_to_depth_pro(directories, tmp_path, invoke):
    predictor = Predictor.from_pretrained(directories["depth_pro"], "cpu", precision="float32")
    pixels = create_photo(60, 90).permute(1, 2, 0).numpy()
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = 18  # 90 degrees
    path = tmp_path / "a.png"
    Image.fromarray(pixels).save(path, exif=exif.tobytes())
    wide = predictor(pixels, fov=90).depth
    assert np.median(predictor(path, fov=60).depth / wide) == pytest.approx(3**0.5)
    pillarboxed = predictor(np.pad(pixels, [(0, 0), (15, 15), (0, 0)]), intrinsics=(45, 45, 59.5, 29.5))
    for depth in [predictor(path).depth, predictor(Image.open(path)).depth, pillarboxed.depth[:, 15:-15]]:
        np.testing.assert_allclose(depth, wide, rtol=1e-3)
    assert (
        invoke(predict, path, "--model", directories["depth_pro"], "--out", "out", "--fov", 60).exit_code == 0
    )
    assert np.median(np.load("out/a_depth.npy") / wide) == pytest.approx(3**0.5, rel=0.02)


@pytest.mark.parametrize("fov", [65, None])
def test_calibrated_depth_pro_takes_the_camera_only_if_calibrated_with_one(directories, tmp_path, fov):
    images = [create_photo(24 + 6 * index, 32 + 8 * index).permute(1, 2, 0).numpy() for index in range(3)]
    depths = [
        result.depth
        for result in Predictor.from_pretrained(directories["depth_pro"], views=False)(images, fov=fov)
    ]
    run = calibrate([directories["depth_pro"]], (images, depths, range(3)), tmp_path / "run", fov=fov)
    predictor = Predictor.from_pretrained(run.directory, "cpu", precision="float32")
    received = []
    predictor.model.members.entries[0].checkpoint.register_forward_pre_hook(
        lambda _, inputs: received.extend(inputs[1])
    )
    for image, photo_fov in [(images[0], 40), (images[0], None), (images[0][1:], None)]:
        predictor(image, fov=photo_fov)
    assert received == ([pytest.approx(40), pytest.approx(65), None] if fov else [None] * 3)


@pytest.mark.parametrize("model_class", ["Tipsv2DptForDensePrediction", "Tipsv2DptForDepthEstimation"])
def test_tipsv2_metric_depth_matches_transformers(model_class, tmp_path):
    pytest.importorskip("torchvision", reason="transformers needs it for this processor")
    torch.manual_seed(0)
    model = getattr(hf, model_class)(build_tipsv2_config()).eval()
    model.save_pretrained(tmp_path)
    settings = {"image_processor_type": "Tipsv2DptImageProcessor", "size": {"height": 56, "width": 56}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    pixels = create_photo(60, 80)
    inputs = hf.AutoImageProcessor.from_pretrained(tmp_path)(pixels, return_tensors="pt")
    expected = model(**inputs).predicted_depth[0].detach()
    checkpoint = DepthCheckpoint.from_pretrained(tmp_path)
    assert checkpoint.output == "metres"
    assert (checkpoint([pixels]).maps[0] - expected).abs().mean() < 0.02 * expected.std()


def test_canopy_height_model_is_rejected(tmp_path):
    hf.CHMv2Config(architectures=["CHMv2ForDepthEstimation"]).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="predicts canopy height"):
        DepthCheckpoint.from_pretrained(tmp_path, "metres")


def test_zoedepth_selects_domain_per_photo(load_checkpoint):
    checkpoint = load_checkpoint("zoedepth_two_domains")
    photos = [create_photo(60, 80, seed) for seed in range(2)]
    classifier = checkpoint.model.metric_head.mlp_classifier
    domain_logits = []
    classifier.register_forward_hook(lambda _, __, logits: domain_logits.extend(logits))
    checkpoint(photos)
    with torch.no_grad():  # moves the domain decision boundary between the two photos
        list(classifier.parameters())[-1].sub_((domain_logits[0] + domain_logits[1]) / 2)
    single_results = [checkpoint([pixels]).maps[0] for pixels in photos]
    assert domain_logits[2].argmax() != domain_logits[3].argmax()
    torch.testing.assert_close(checkpoint(photos).maps, single_results, rtol=1e-3, atol=0)


@parametrize_family
def test_bfloat16_does_not_quantise_depth(family, load_checkpoint):
    checkpoint = load_checkpoint(family)
    photos = [create_photo(70, 98)]
    raw = []
    exact = checkpoint(photos)
    checkpoint.model.register_forward_hook(lambda _, __, result: raw.append(result))
    with torch.autocast("cpu", torch.bfloat16):
        (depth,), embedding = checkpoint(photos)
    assert {values.dtype for values in raw[0].values() if torch.is_tensor(values)} == {torch.float32}
    assert depth.dtype == embedding.dtype == torch.float32
    assert depth.unique().numel() > 0.8 * depth.numel()
    error = (depth / exact.maps[0]).log().abs().median()
    assert error < 0.02
    assert (error > 0) == (checkpoint.model.config.model_type in MIXED_PRECISION_FAMILIES)


@parametrize_family
def test_bfloat16_weights_match_autocast(family, load_checkpoint):
    checkpoint = load_checkpoint(family)
    photos = [create_photo(70, 98)]
    converted = DepthCheckpoint.from_architecture(checkpoint.architecture)
    convert_to_bfloat16(converted.get_bfloat16_layers(), keep_values=False)
    converted.load_state_dict(checkpoint.state_dict())
    has_bfloat16 = torch.bfloat16 in {weight.dtype for weight in converted.parameters()}
    assert has_bfloat16 == (checkpoint.model.config.model_type in MIXED_PRECISION_FAMILIES)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(converted(photos).maps, checkpoint(photos).maps, rtol=1e-3, atol=0)


@parametrize_family
def test_checkpoint_is_rebuilt_from_architecture_and_weights(family, directories, load_checkpoint, tmp_path):
    checkpoint = load_checkpoint(family)
    photos = [create_photo(60, 80)]
    text = json.dumps(checkpoint.architecture)
    assert directories[family].name not in text and json.loads(text) == checkpoint.architecture
    save_weights(checkpoint, tmp_path / "weights.safetensors")
    rebuilt = DepthCheckpoint.from_architecture(json.loads(text))
    load_weights(rebuilt, tmp_path / "weights.safetensors")
    assert rebuilt.output == checkpoint.output
    torch.testing.assert_close(rebuilt(photos), checkpoint(photos))


@pytest.mark.parametrize("scale", [0, 1e-6, 1e4])
def test_inverse_depth_is_clamped_relative_to_maximum(scale, load_checkpoint):
    checkpoint = load_checkpoint("dpt")
    inverse = torch.linspace(0, 1, 64).expand(1, 64, 64)
    checkpoint.model.head.register_forward_hook(lambda *_: scale * inverse)
    (depth,), _ = checkpoint([create_photo(64, 64)])
    expected = 1 / (scale * inverse[0].clamp(min=1e-3)) if scale else torch.full((64, 64), 1e3)
    torch.testing.assert_close(depth, expected, rtol=1e-5, atol=0)


def remove_weights(directory, part):
    file = directory / "model.safetensors"
    remaining = {name: value.clone() for name, value in load_file(file).items() if part not in name}
    save_file(remaining, file, {"format": "pt"})
    return directory


def test_only_unused_weights_may_be_missing(load_checkpoint, tmp_path):
    directory = remove_weights(save_checkpoint("dpt", tmp_path), "fusion_stage.layers.0.residual_layer1")
    first, second = (DepthCheckpoint.from_pretrained(directory, "inverse") for _ in range(2))
    assert compute_digest(first) == compute_digest(second)
    torch.testing.assert_close(first([create_photo(64, 64)]), load_checkpoint("dpt")([create_photo(64, 64)]))
    with pytest.raises(InputError, match="weights are missing, such as head"):
        DepthCheckpoint.from_pretrained(remove_weights(directory, "head."), "inverse")


@pytest.mark.parametrize("name", ["config.json", "preprocessor_config.json", "model.safetensors"])
def test_corrupt_checkpoint_is_rejected(name, tmp_path):
    file = save_checkpoint("glpn", tmp_path) / name
    file.write_bytes(file.read_bytes()[:20])
    with pytest.raises(InputError, match="cannot be loaded as a depth checkpoint"):
        DepthCheckpoint.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        hf.Dinov2Config(),
        hf.BertConfig(),
        hf.DPTConfig(architectures=["DPTForSemanticSegmentation"]),
        hf.DepthProConfig(architectures=["DepthProModel"]),
        hf.Tipsv2DptConfig(architectures=["Tipsv2DptForNormalEstimation"]),
    ],
)
def test_non_depth_models_are_rejected(config, tmp_path):
    config.save_pretrained(tmp_path)
    assert is_checkpoint(tmp_path)
    with pytest.raises(InputError, match="predicts no depth"):
        DepthCheckpoint.from_pretrained(tmp_path, "metres")


def test_is_checkpoint_rejects_other_directories(tmp_path):
    assert not is_checkpoint(tmp_path) and not is_checkpoint(tmp_path / "gone")
    (tmp_path / "config.json").write_text('{"camera": 1}')
    assert not is_checkpoint(tmp_path)
    with pytest.raises(InputError, match="no such directory"):
        DepthCheckpoint.from_pretrained(tmp_path / "gone")


def test_photos_must_be_uint8_with_channels_first(load_checkpoint):
    for invalid_photo in (create_photo(8, 8) / 255, create_photo(8, 8).permute(1, 2, 0)):
        with pytest.raises(InputError, match=r"uint8 \[3, H, W\]"):
            load_checkpoint("glpn")([invalid_photo])


def test_no_family_requires_torchvision(directories):
    code = """
import sys
sys.modules["torchvision"] = sys.modules["timm"] = None
import torch
from sigmadepth.models.checkpoint import DepthCheckpoint
for directory in sys.argv[1:]:
    print(DepthCheckpoint.from_pretrained(directory)([torch.zeros(3, 40, 50, dtype=torch.uint8)]).maps[0].ndim)
"""
    checkpoint_directories = [
        directories[family] for family in ("depth_anything", "zoedepth", "depth_pro", "glpn")
    ]
    assert (
        subprocess.check_output([sys.executable, "-c", code, *checkpoint_directories], text=True).split()
        == ["2"] * 4
    )


@parametrize_family
@pytest.mark.parametrize("views", [True, False])
def test_module_matches_predictor(family, views, directories):
    output = FAMILIES[family][2] or "inverse"
    predictor = Predictor.from_pretrained(
        directories[family], "cpu", precision="float32", output=output, views=views
    )
    size = (70, 125) if views else (99, 66)
    photos = torch.stack([create_photo(*size, seed) for seed in range(2)])
    depths, sigmas = PredictorModule(predictor)(photos / 255, torch.tensor([0.0, 40.0]))
    for photo, fov, depth, sigma in zip(photos, [None, 40], depths, sigmas, strict=True):
        expected = predictor(photo, fov=fov)
        np.testing.assert_allclose(depth, expected.depth, rtol=1e-3)
        np.testing.assert_allclose(sigma / depth, expected.sigma / expected.depth, rtol=1e-3, atol=1e-3)


def test_traceable_zoedepth_head_selects_a_domain_for_each_image(directories, monkeypatch):
    predictor = Predictor.from_pretrained(
        directories["zoedepth_two_domains"], "cpu", precision="float32", views=False
    )
    photos = torch.stack([create_photo(45, 80, seed) for seed in range(3)])
    classifier = predictor.model.members.entries[0].checkpoint.model.metric_head.mlp_classifier
    logits = []
    with classifier.register_forward_hook(lambda _module, _inputs, output: logits.append(output[0])):
        predictor(photos)
    # Put the decision boundary between the two photos whose logits differ most.
    margins = torch.stack(logits).diff()[:, 0]
    classifier.linear2.bias[0] += (margins.min() + margins.max()) / 2
    expected = [result.depth for result in predictor(photos)]
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)
    np.testing.assert_allclose(PredictorModule(predictor)(photos / 255)[0], expected, rtol=1e-3)
