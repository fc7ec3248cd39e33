"""Classifies the room type of an image with Places365's ResNet18 or any Hugging Face image classifier."""

from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AutoModelForImageClassification

from sigmadepth.common.resize import resize_bilinear
from sigmadepth.models.precision import keep_in_float32
from sigmadepth.models.pretrained import (
    IMAGENET_NORMALISATION,
    NO_REMOTE_CODE,
    build_config,
    compute_normalisation,
    load_processor_settings,
    sanitise_config,
)
from sigmadepth.models.torch_files import load_torch_file

PLACES365_CLASS_COUNT = 365


class RoomClassifier(nn.Module):
    """An image classifier with its preprocessing.

    `architecture` is the JSON that rebuilds it: its labels, normalisation and input sizes and, for a Hugging
    Face model, its config.
    """

    def __init__(self, architecture: dict[str, Any], model: Any = None) -> None:
        super().__init__()
        self.architecture = architecture
        if model is None and "config" in architecture:
            config = build_config(architecture["config"])
            model = AutoModelForImageClassification.from_config(config, dtype=torch.float32)
        elif model is None:
            import timm  # an optional extra

            model = timm.create_model("resnet18", num_classes=PLACES365_CLASS_COUNT)
        self.model = model
        # In bfloat16 the two highest logits could be equal.
        for layer in model.modules():
            if isinstance(layer, nn.Linear) and layer.out_features == len(architecture["labels"]):
                keep_in_float32(layer)

    @classmethod
    def from_hub(cls, name: str) -> Self:
        model = AutoModelForImageClassification.from_pretrained(name, dtype=torch.float32, **NO_REMOTE_CODE)
        labels = [model.config.id2label[index] for index in range(model.config.num_labels)]
        side = getattr(model.config, "image_size", 224)
        sizes = {"resize": side, "crop": side}
        processor = load_processor_settings(name)
        return cls(
            {
                "config": sanitise_config(model.config.to_dict()),
                "labels": labels,
                **sizes,
                **compute_normalisation(processor),
                "bgr": processor.get("do_flip_channel_order", False),
            },
            model,
        )

    @classmethod
    def from_places365(cls, checkpoint: Path, classes: Path) -> Self:
        # Rows look like "/a/airfield 0".
        labels = [row.split()[0][3:] for row in classes.read_text("utf-8-sig").splitlines() if row.strip()]
        if len(labels) != PLACES365_CLASS_COUNT:
            raise ValueError(f"{classes} has {len(labels)} class names, not {PLACES365_CLASS_COUNT}")
        # Places365's own demo crops to 224 pixels, but the ensemble paper's code classifies the whole image.
        classifier = cls({"labels": labels, "resize": 256, "crop": 256, **IMAGENET_NORMALISATION})
        state_dict = load_torch_file(checkpoint)["state_dict"]
        classifier.model.load_state_dict(
            {name.removeprefix("module."): value for name, value in state_dict.items()}
        )
        return classifier

    def forward(self, image: Tensor) -> list[str]:
        """Return the top-1 label of each RGB image in [0, 1]."""
        side = self.architecture["resize"]
        crop = self.architecture["crop"]
        window = slice((side - crop) // 2, (side + crop) // 2)
        mean, std = (image.new_tensor(self.architecture[name]).view(3, 1, 1) for name in ("mean", "std"))
        pixels = (resize_bilinear(image, (side, side), antialias=True)[..., window, window] - mean) / std
        output = self.model(pixels.flip(1) if self.architecture.get("bgr") else pixels)
        logits = output if isinstance(output, Tensor) else output.logits
        return [self.architecture["labels"][index] for index in logits.argmax(1).tolist()]
