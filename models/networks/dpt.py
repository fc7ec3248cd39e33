"""Dense prediction transformers (DPT) that predict depth and variance, built on Hugging Face models."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sigmadepth.common.errors import InputError
from sigmadepth.models.attention import enable_fast_attention
from sigmadepth.models.depth_net import MIN_DEPTH, DepthEstimate, DepthNet
from sigmadepth.models.low_precision import NECK_LAYERS, enable_packing, find_layers
from sigmadepth.models.networks.dpt_decoders import DptDecoder, FusionDecoder, PretrainedDecoder
from sigmadepth.models.networks.light_decoder import TAP_LAYER_FRACTIONS, LightDecoder
from sigmadepth.models.plain.vit import Vit
from sigmadepth.models.pretrained import (
    IMAGENET_NORMALISATION,
    NO_REMOTE_CODE,
    build_config,
    compute_normalisation,
    infer_output_type,
    load_processor_settings,
    sanitise_config,
)
from sigmadepth.models.spec import TINY_BACKBONES, NetworkSpec

DEPTH_MODEL_TYPES = ("dpt", "depth_anything")
# An untrained checkpoint's depth is in its own units, and MiDaS 3.1 gives inverse depths of over 10,000.
MIN_CHECKPOINT_DEPTH = 1e-9


class DptEncoder(nn.Module):
    """Returns the outputs of selected backbone layers (the taps) as feature maps.

    If the backbone has class tokens, those of all taps come first in the list, as one [B, C, taps, 1] map.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Any, mean: list[float], std: list[float]) -> None:
        super().__init__()
        self.backbone = backbone
        enable_packing(backbone.modules())
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1))
        if self.is_dpt_vit and backbone.config.is_hybrid:
            # Its embeddings accept any size, but only with an argument that the model does not forward.
            backbone.embeddings.register_forward_pre_hook(
                lambda _, args, kwargs: (args, kwargs | {"interpolate_pos_encoding": True}), with_kwargs=True
            )

    @property
    def is_dpt_vit(self) -> bool:
        return self.backbone.config.model_type == "dpt"

    def forward(self, image: Tensor) -> list[Tensor]:
        taps = self._extract_taps((image - self.mean) / self.std)
        maps = [tap if tap.ndim == 4 else self._reshape_to_map(tap, image) for tap in taps]
        class_tokens = [tap[:, 0] for tap in taps if tap.ndim == 3]
        return [torch.stack(class_tokens, 2).unsqueeze(3), *maps] if class_tokens else maps

    def _reshape_to_map(self, tokens: Tensor, image: Tensor) -> Tensor:
        rows, columns = (side // self.backbone.config.patch_size for side in image.shape[-2:])
        return tokens[:, -rows * columns :].unflatten(1, (rows, columns)).permute(0, 3, 1, 2)

    def _extract_taps(self, pixels: Tensor) -> list[Tensor]:
        if not self.is_dpt_vit or isinstance(self.backbone, Vit):
            return list(self.backbone(pixels).feature_maps)
        output = self.backbone(pixels, output_hidden_states=True)
        taps = [output.hidden_states[index + 1] for index in self.backbone.config.backbone_out_indices]
        return [*output.intermediate_activations, *taps[2:]] if self.backbone.config.is_hybrid else taps


class Dpt(DepthNet):
    """A depth checkpoint with its pretrained decoder, or a bare backbone such as DINOv2 with a new decoder."""

    encoder: DptEncoder
    decoder: DptDecoder

    def __init__(self, spec: NetworkSpec, architecture: dict[str, Any], model: Any) -> None:
        super().__init__()
        self.width = spec.width
        self._architecture = architecture
        config = model.config
        has_decoder = config.model_type in DEPTH_MODEL_TYPES
        backbone = (model.backbone or model.dpt) if has_decoder else model
        self.encoder = DptEncoder(backbone, architecture["mean"], architecture["std"])
        hierarchical = hasattr(backbone.config, "depths")
        if hierarchical or (has_decoder and config.model_type == "dpt" and self.encoder.is_dpt_vit):
            self.size_multiple = 32
        else:
            self.size_multiple = backbone.config.patch_size
        self._tap_channels = config.neck_hidden_sizes if has_decoder else list(backbone.channels)
        if has_decoder and not hierarchical:
            self._tap_channels = [backbone.config.hidden_size] * len(self._tap_channels)
            if getattr(config, "is_hybrid", False):
                self._tap_channels[:2] = config.neck_hidden_sizes[:2]
        self._hierarchical = hierarchical
        if has_decoder:
            inverse = _predicts_inverse_depth(spec.backbone, config)
            self.decoder = PretrainedDecoder(model, spec.head, spec.dropout, inverse=inverse)
            # Runs of format 1 store no min_depth, and were calibrated with MIN_DEPTH.
            self.decoder.min_depth = architecture.get("min_depth", MIN_DEPTH)
        elif spec.decoder == "light" and not hierarchical:
            self.decoder = LightDecoder(self._tap_channels, spec.width, spec.head, spec.dropout)
        else:
            self.decoder = FusionDecoder(
                self._tap_channels, hierarchical, spec.width, spec.head, spec.dropout
            )

    def decode(self, features: list[Tensor]) -> list[DepthEstimate]:
        return [self.decoder.compute_estimate(self.decoder(features))]

    def fit_output_scale(self, image: Tensor, target: Tensor) -> None:
        features = self.encoder(image)
        # A decoder that was trained on video depends on its initial feature statistics.
        if isinstance(self.decoder, LightDecoder) and not self.decoder.means.any():
            self.decoder.fit_statistics(features)
        self.decoder.fit_output_scale(self.decoder(features), target)

    def embed(self, features: list[Tensor]) -> Tensor:
        pooled = super().embed(features)
        return pooled if self._hierarchical else torch.cat([features[0][:, :, -1, 0].float(), pooled], 1)

    def create_image_decoder(self) -> nn.Module:
        if isinstance(self.decoder, LightDecoder):
            decoder = LightDecoder(self._tap_channels, self.width, "log", 0.0, outputs=3)
            decoder.load_state_dict(dict(self.decoder.named_buffers()), strict=False)
            return decoder
        return FusionDecoder(self._tap_channels, self._hierarchical, self.width, "log", 0.0, outputs=3)

    def architecture(self) -> dict[str, Any]:
        return self._architecture

    def get_bfloat16_layers(self) -> list[nn.Module]:
        if not isinstance(self.decoder, PretrainedDecoder):
            return super().get_bfloat16_layers()
        return super().get_bfloat16_layers() + find_layers(self.decoder.neck, *NECK_LAYERS)

    def check_size(self, size: Sequence[int]) -> None:
        super().check_size(size)
        # Backbones have constraints that their configs omit, such as a fixed size, so run one forward pass.
        modes = {module: module.training for module in self.modules()}
        try:
            with torch.no_grad():
                self.eval()(self.encoder.mean.new_zeros(1, 3, *size))
        except (RuntimeError, ValueError) as error:
            model_type = self.encoder.backbone.config.model_type
            raise InputError(
                f"size {list(size)}: this {model_type} backbone does not support it ({error})"
            ) from error
        finally:
            for module, training in modes.items():
                module.training = training

    def enable_gradient_checkpointing(self) -> None:
        backbone = self.encoder.backbone
        # Some backbones declare support, but have no layer that implements it.
        if not backbone.supports_gradient_checkpointing or not any(
            hasattr(module, "gradient_checkpointing") for module in backbone.modules()
        ):
            raise InputError(
                f"a {backbone.config.model_type} backbone has no gradient checkpointing; "
                "set runtime.gradient_checkpointing to false"
            )
        # Newer versions of transformers deprecate the second name.
        enable = getattr(backbone, "activation_checkpointing_enable", backbone.gradient_checkpointing_enable)
        enable({"use_reentrant": False})


def build_network(spec: NetworkSpec, architecture: dict[str, Any] | None) -> DepthNet:
    if architecture is not None:
        return Dpt(spec, architecture, _load_transformers_model(architecture, None))
    architecture = _build_architecture(spec.backbone, spec.decoder)
    model = _load_transformers_model(architecture, None if spec.is_randomly_initialised else spec.backbone)
    return Dpt(spec, architecture, model)


def _load_transformers_model(architecture: dict[str, Any], weights_source: str | None) -> Any:
    from transformers import MODEL_FOR_BACKBONE_MAPPING, AutoBackbone, AutoModelForDepthEstimation

    config = build_config(architecture["config"])
    has_decoder = config.model_type in DEPTH_MODEL_TYPES
    loader: Any = AutoModelForDepthEstimation if has_decoder else AutoBackbone
    if weights_source is None:
        model = loader.from_config(config, dtype=torch.float32)
    else:
        if not has_decoder:  # AutoBackbone queries the Hub first, which fails offline and for a directory
            loader = MODEL_FOR_BACKBONE_MAPPING[type(config)]
        model = loader.from_pretrained(weights_source, config=config, dtype=torch.float32, **NO_REMOTE_CODE)
    enable_fast_attention((model.backbone or model.dpt) if has_decoder else model)
    return model


def _predicts_inverse_depth(name: str, config: Any) -> bool:
    """Return whether a checkpoint's output is inverse depth. `fit_output_scale` later refits this to measured depth."""
    if output := infer_output_type(name, config):
        return output == "inverse"
    # Of the published DPT checkpoints, those on DINOv2 predict metres, and all others inverse depth.
    return getattr(config.backbone_config, "model_type", None) != "dinov2"


def _build_architecture(backbone: str, decoder: str) -> dict[str, Any]:
    """Return the model's config and input normalisation. A bare backbone gets the taps that `decoder` reads."""
    import transformers

    config: Any
    if backbone == "tiny":
        config = transformers.Dinov2Config(
            hidden_size=64,
            num_hidden_layers=4,
            num_attention_heads=2,
            mlp_ratio=2,
            patch_size=16,
            image_size=128,
        )
    elif backbone == "tiny-resnet":
        config = transformers.ResNetConfig(
            embedding_size=16, hidden_sizes=[16, 32, 48, 64], depths=[1, 1, 1, 1], layer_type="basic"
        )
    else:
        config = transformers.AutoConfig.from_pretrained(backbone, trust_remote_code=False)
    settings = sanitise_config(config.to_dict())
    if config.model_type not in DEPTH_MODEL_TYPES:
        if type(config) not in transformers.MODEL_FOR_BACKBONE_MAPPING:
            raise ValueError(f"{backbone} is a {config.model_type} model: neither DPT nor a vision backbone")
        stage_count = len(config.stage_names) - 1
        taps = [round(stage_count * quarter / 4) for quarter in (1, 2, 3, 4)]
        if decoder == "light" and not hasattr(config, "depths"):
            taps = sorted({round(stage_count * depth) for depth in TAP_LAYER_FRACTIONS})
            settings |= {"num_hidden_layers": taps[-1], "stage_names": config.stage_names[: taps[-1] + 1]}
        settings |= {"out_indices": taps, "out_features": None, "reshape_hidden_states": False}
    return {
        "config": settings,
        **({"min_depth": MIN_CHECKPOINT_DEPTH} if config.model_type in DEPTH_MODEL_TYPES else {}),
        **(
            IMAGENET_NORMALISATION
            if backbone in TINY_BACKBONES
            else compute_normalisation(load_processor_settings(backbone))
        ),
    }
