"""Runs any depth estimation model of transformers on photos, without training it."""

import inspect
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import Any, NamedTuple, Self, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sigmadepth.common.errors import InputError
from sigmadepth.models.attention import enable_fast_attention
from sigmadepth.models.depth_net import MIN_DEPTH
from sigmadepth.models.low_precision import NECK_LAYERS, enable_packing, find_layers
from sigmadepth.models.precision import keep_in_float32
from sigmadepth.models.preprocessing import Preprocessing, remove_padding
from sigmadepth.models.pretrained import (
    NO_REMOTE_CODE,
    OutputType,
    build_config,
    infer_output_type,
    load_processor_settings,
    sanitise_config,
)
from sigmadepth.models.zoedepth import run_metric_head

# The output layers of these families are known. Any other family runs entirely in float32.
MIXED_PRECISION_FAMILIES = ("depth_anything", "depth_pro", "dpt", "glpn", "zoedepth")
# A unitless output is clamped to this fraction of its image's maximum. The inverse depth of the
# sky is often exactly 0, so the sky's depth becomes 1,000 times the minimum depth.
MIN_OUTPUT_FRACTIONS = {"inverse": 1e-3, "relative": 1e-6}
# Published checkpoints leave out these weights, which no prediction uses.
UNUSED_WEIGHT_PATTERN = re.compile(r"\.0\.residual_layer1\.|mask_token")
_MAX_BATCH_SIZE = 16
# transformers lists these model types under depth estimation, but they predict another quantity.
_OTHER_QUANTITIES = {"chmv2": "canopy height from satellite images"}


class UnknownOutputError(InputError):
    """The output type is specified neither by the checkpoint nor by the `output` argument."""


class CheckpointOutput(NamedTuple):
    # One float32 depth map per photo, [h, w], positive and finite. It covers exactly the photo's view, at the
    # model's output resolution, which need not have the photo's aspect ratio.
    maps: list[Tensor]
    # The encoder's last features, averaged over each photo: float32, [B, D].
    embedding: Tensor


class DepthCheckpoint(nn.Module):
    """A pretrained depth model of transformers, with its preprocessing.

    `output` is the model's output type: depth in `"metres"`, `"relative"` depth (known up to a scale), or
    `"inverse"` depth (known up to a scale and a shift). The maps are always depth, so larger is farther.

    Example:
        checkpoint = DepthCheckpoint.from_pretrained("Intel/zoedepth-nyu-kitti")
        (depth,), embedding = checkpoint([photo])  # the photo is uint8, [3, H, W]
    """

    def __init__(self, model: Any, preprocessing: Preprocessing, output: OutputType) -> None:
        super().__init__()
        self.model = model
        self.preprocessing = preprocessing
        self.output = output
        self._mixed_precision = model.config.model_type in MIXED_PRECISION_FAMILIES
        if self._mixed_precision:
            _keep_head_in_float32(model)
        if (backbone := self._backbone) is not None:
            enable_fast_attention(backbone)
            enable_packing(backbone.modules())
        self.eval()

    @property
    def _backbone(self) -> nn.Module | None:
        """The vision transformer of a DPT, a Depth Anything or a ZoeDepth model."""
        if not self._mixed_precision:
            return None
        return getattr(self.model, "backbone", None) or getattr(self.model, "dpt", None)

    @property
    def takes_fov(self) -> bool:
        """Whether the depth depends on the `fovs` that are passed to `forward`."""
        return bool(self.model.config.model_type == "depth_pro")

    @property
    def supports_dynamic_batch(self) -> bool:
        """Whether a trace is valid for any batch size. DepthPro derives its patch grid from that size."""
        return bool(self.model.config.model_type != "depth_pro")

    def get_bfloat16_layers(self) -> list[nn.Module]:
        """Return the large layers that autocast always runs in bfloat16."""
        if self._backbone is None:
            return find_layers(self.model.base_model, nn.Linear) if self._mixed_precision else []
        return find_layers(self._backbone, nn.Linear) + find_layers(self.model.neck, *NECK_LAYERS)

    @classmethod
    def from_pretrained(cls, id_or_directory: str | Path, output: OutputType | None = None) -> Self:
        """Load a depth checkpoint of transformers.

        Args:
            id_or_directory: A Hub id or a local directory.
            output: "metres", "relative" or "inverse". It is required only if the checkpoint does not specify it.
        """
        name = str(id_or_directory)
        try:
            if isinstance(id_or_directory, Path) and not id_or_directory.is_dir():
                raise InputError("no such directory")
            config = _load_depth_config(name)
            output = _resolve_output(infer_output_type(name, config), output)
            preprocessing = _load_preprocessing(name, config)
            model = _load_model(name, config)
        except InputError as error:
            raise type(error)(f"{name}: {error}") from error
        except Exception as error:  # transformers, huggingface_hub and safetensors raise unrelated types
            raise InputError(f"{name}: cannot be loaded as a depth checkpoint ({error})") from error
        return cls(model, preprocessing, output)

    @classmethod
    def from_architecture(cls, architecture: dict[str, Any]) -> Self:
        """Rebuild the model that `architecture` describes, offline. Its weights must then be loaded."""
        from transformers import AutoModelForDepthEstimation
        from transformers.initialization import no_init_weights

        output = _resolve_output(None, architecture["output"])
        with no_init_weights():
            config = build_config(architecture["config"])
            model = AutoModelForDepthEstimation.from_config(config, dtype=torch.float32)
        return cls(model, Preprocessing.model_validate(architecture["processor"]), output)

    @property
    def architecture(self) -> dict[str, Any]:
        """The JSON that rebuilds the model, without weights or local paths."""
        return {
            "config": sanitise_config(json.loads(self.model.config.to_json_string(use_diff=False))),
            "processor": self.preprocessing.model_dump(mode="json"),
            "output": self.output,
        }

    @torch.no_grad()
    def forward(
        self, photos: Sequence[Tensor], fovs: Sequence[float | None] | None = None
    ) -> CheckpointOutput:
        """Predict each photo's depth, which does not depend on the other photos.

        Args:
            photos: uint8 RGB, [3, H, W], of any sizes.
            fovs: Each photo's horizontal field of view in degrees, or None where it is unknown. DepthPro's scale
                uses it instead of the model's estimate. The other families ignore it.
        """
        fovs = [None] * len(photos) if fovs is None else fovs
        if len(fovs) != len(photos) or not all(fov is None or 0 < fov < 180 for fov in fovs):
            raise InputError(
                f"fovs must contain None or 0 to 180 degrees for each of {len(photos)} photos, but got {fovs}"
            )
        device = self.model.device
        for photo in photos:
            if photo.dtype != torch.uint8 or photo.ndim != 3 or len(photo) != 3 or not photo.numel():
                raise InputError(
                    f"photos: expected uint8 [3, H, W], but got {photo.dtype} {list(photo.shape)}"
                )
        inputs = [self.preprocessing(photo, device) for photo in photos]
        batches = defaultdict(list)
        for index, (pixels, _) in enumerate(inputs):
            batches[pixels.shape].append(index)
        maps = {}
        embeddings = {}
        for indices in chain.from_iterable(batched(group, _MAX_BATCH_SIZE) for group in batches.values()):
            pixels = torch.stack([inputs[index].pixels for index in indices])
            outputs, pooled = self._predict(
                pixels, pixels.new_tensor([fovs[index] or 0 for index in indices])
            )
            if not outputs.isfinite().all():
                raise InputError(
                    "The checkpoint predicts values that are not finite; its weights may be corrupt"
                )
            for index, output, embedding in zip(indices, outputs, pooled, strict=True):
                maps[index] = self._convert_to_depth(remove_padding(output, inputs[index].view))
                embeddings[index] = embedding
        order = range(len(photos))
        return CheckpointOutput(
            [maps[index] for index in order],
            torch.stack([embeddings[index] for index in order]) if maps else torch.empty(0, 0, device=device),
        )

    def predict_batch(self, photos: Tensor, fovs: Tensor) -> tuple[Tensor, Tensor]:
        """Return depth [B, h, w] and the embedding as `forward` does, in operations that can be traced.

        Args:
            photos: RGB from 0 to 255, [B, 3, H, W], on the model's device.
            fovs: The horizontal fields of view [B] in degrees, or 0 where unknown.
        """
        pixels, view = self.preprocessing.convert_batch(photos, photos.device)
        outputs, embedding = self._predict(pixels, fovs)
        return self._convert_to_depth(remove_padding(outputs, view)), embedding

    def _predict(self, pixels: Tensor, fovs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the prediction [B, h, w], of the type `output`, and the embedding [B, D]."""
        with nullcontext() if self._mixed_precision else torch.autocast(pixels.device.type, enabled=False):
            result = self.model(pixels, output_hidden_states=True, return_dict=True)
        prediction = result.predicted_depth
        if self.takes_fov:
            prediction = _convert_canonical_depth(prediction, result.field_of_view, fovs)
        features = result.hidden_states[-1].float()
        tokens = features if features.ndim == 3 else features.flatten(2).mT
        # A few tokens of a vision transformer have very high norms, and would otherwise dominate the mean.
        return prediction, F.layer_norm(tokens, tokens.shape[-1:]).mean(1)

    def _convert_to_depth(self, prediction: Tensor) -> Tensor:
        if self.output == "metres":
            return prediction.clamp(min=MIN_DEPTH)
        max_value = prediction.amax((-2, -1), keepdim=True)
        clamped = prediction.clamp(
            min=MIN_OUTPUT_FRACTIONS[self.output] * torch.where(max_value > 1e-30, max_value, 1)
        )
        return clamped.reciprocal() if self.output == "inverse" else clamped


def _convert_canonical_depth(inverse: Tensor, estimated_fovs: Tensor | None, fovs: Tensor) -> Tensor:
    """Return depth from DepthPro's `inverse` depth [B, h, w], which is for a focal length of the image's width."""
    if estimated_fovs is not None:
        degrees = fovs.where(fovs > 0, estimated_fovs)
        inverse = inverse * 2 * (degrees.deg2rad() / 2).tan()[:, None, None]
    return inverse.clamp(1e-4, 1e4).reciprocal()


def is_checkpoint(directory: Path) -> bool:
    """Return whether `directory` contains a transformers model. `from_pretrained` checks that it predicts depth."""
    try:
        config = json.loads((directory / "config.json").read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(config, dict) and "model_type" in config


def _load_depth_config(name: str) -> Any:
    from transformers import MODEL_FOR_DEPTH_ESTIMATION_MAPPING, AutoConfig

    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type in _OTHER_QUANTITIES:
        cause = f"predicts {_OTHER_QUANTITIES[config.model_type]}, and no depth from the camera"
    elif type(config) not in MODEL_FOR_DEPTH_ESTIMATION_MAPPING or not _has_depth_head(config):
        cause = "predicts no depth"
    else:
        return config
    raise InputError(
        f"this is a {', '.join(config.architectures or []) or config.model_type} model, which {cause}. "
        "Pass a depth checkpoint, such as DPT, Depth Anything, ZoeDepth, DepthPro or GLPN."
    )


def _has_depth_head(config: Any) -> bool:
    """Return whether a class that `config` was saved from declares `predicted_depth` in its output type.

    Heads for segmentation or normals share a config type with the depth head. For a class that transformers
    does not have, `_load_model` decides by the weights.
    """
    import transformers

    model_classes: list[Any] = [getattr(transformers, name, None) for name in config.architectures or []]
    if not model_classes or None in model_classes:
        return True
    annotations = [inspect.signature(model_class.forward).return_annotation for model_class in model_classes]
    output_types = [member for annotation in annotations for member in get_args(annotation) or [annotation]]
    return any(hasattr(output_type, "predicted_depth") for output_type in output_types)


def _resolve_output(known_type: OutputType | None, requested_type: OutputType | None) -> OutputType:
    if requested_type is None:
        if known_type is None:
            raise UnknownOutputError(
                "its config does not specify the output type. Look it up in the model card, and pass "
                "--output metres|relative|inverse (output= from Python): depth in metres, depth up to a "
                "scale, or inverse depth up to a scale and a shift."
            )
        return known_type
    if requested_type not in get_args(OutputType):
        raise InputError(f"output must be metres, relative or inverse, but got {requested_type!r}")
    # Metric depth is also valid as relative depth.
    if known_type not in (None, requested_type) and (known_type, requested_type) != ("metres", "relative"):
        raise InputError(
            f"its output type is '{known_type}', but output (--output) is '{requested_type}'. Omit the argument."
        )
    return requested_type


def _load_preprocessing(name: str, config: Any) -> Preprocessing:
    processor = load_processor_settings(name)
    if config.model_type == "dpt" and (config.is_hybrid or config.backbone_config is None):
        # With its built-in vision transformer, DPT accepts only square images.
        processor |= {"keep_aspect_ratio": False}
    return Preprocessing.from_processor(processor, config.model_type)


def _load_model(name: str, config: Any) -> Any:
    from transformers import AutoModelForDepthEstimation

    model, loading_info = AutoModelForDepthEstimation.from_pretrained(
        name, config=config, dtype=torch.float32, output_loading_info=True, **NO_REMOTE_CODE
    )
    # transformers initialises missing weights randomly.
    if missing_keys := sorted(
        key for key in loading_info["missing_keys"] if not UNUSED_WEIGHT_PATTERN.search(key)
    ):
        raise InputError(
            f"{len(missing_keys)} of the depth model's weights are missing, such as {missing_keys[0]}"
        )
    weights = model.state_dict()
    for key in loading_info["missing_keys"]:
        weights[key].zero_()  # so that every load has the same digest
    return model


def _keep_head_in_float32(model: Any) -> None:
    is_zoedepth = model.config.model_type == "zoedepth"
    if is_zoedepth:
        model.metric_head.forward = partial(run_metric_head, model.metric_head)
    for head in (model.relative_head if is_zoedepth else model.head, getattr(model, "fov_model", None)):
        if head is not None:
            keep_in_float32([layer for layer in head.modules() if isinstance(layer, nn.Conv2d)][-1])
