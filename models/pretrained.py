"""Reads the metadata of a Hugging Face model: its config, its input normalisation and its output type.

transformers is imported only where it is called, here and in the other modules that prediction loads. It takes
seconds, and a run on DINOv2 or DPT-Large predicts without it.
"""

import copy
import re
from typing import Any, Literal

import numpy as np

IMAGENET_NORMALISATION = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
# By default transformers may fetch kernels from the Hub and run them.
NO_REMOTE_CODE: dict[str, Any] = {"use_kernels": False, "trust_remote_code": False}

# Depth in metres, depth up to a scale, or inverse depth up to a scale and a shift.
OutputType = Literal["metres", "relative", "inverse"]

# A DPT config does not specify the output type, so the official checkpoints are listed by their ids.
_OFFICIAL_OUTPUT_TYPES: dict[str, OutputType] = {
    r"Intel/dpt-(large|hybrid-midas|(beit|swinv2)-(tiny|base|large)-\d+)": "inverse",
    r"facebook/dpt-dinov2-(small|base|large|giant)-(nyu|kitti)": "metres",
}


def infer_output_type(name: str, config: Any) -> OutputType | None:
    """Return the output type of the checkpoint `name`, or None if neither `config` nor the id determines it."""
    # transformers states a model type's output only in the documentation of its classes.
    match config.model_type:
        case "zoedepth" | "glpn" | "tipsv2_dpt":
            return "metres"
        case "depth_pro":  # the scale comes from the field of view
            return "metres" if config.use_fov_model else "relative"
        case "depth_anything":
            return "metres" if config.depth_estimation_type == "metric" else "inverse"
        case "prompt_depth_anything":
            # Its scale and shift come from a measured depth map, the prompt, even if its config says "metric".
            return "relative"
    for pattern, output in _OFFICIAL_OUTPUT_TYPES.items():
        if re.fullmatch(pattern, name, re.I):
            return output
    return None


def load_processor_settings(model: str) -> dict[str, Any]:
    """Load the settings of the image processor of `model`. This does not need torchvision."""
    from transformers import ImageProcessingMixin

    return ImageProcessingMixin.get_image_processor_dict(model)[0]


def compute_normalisation(processor: dict[str, Any]) -> dict[str, list[float]]:
    """Return `mean` and `std` such that (image − mean) / std, for RGB in [0, 1], equals the processor's output."""
    mean = np.zeros(3)
    std = np.ones(3)
    if processor.get("do_normalize", "image_mean" in processor):
        mean += processor.get("image_mean", IMAGENET_NORMALISATION["mean"])
        std *= processor.get("image_std", IMAGENET_NORMALISATION["std"])
    # The processor starts from values of 0 to 255.
    max_value = 255 * processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 255
    # These two settings are EfficientNet's.
    if processor.get("rescale_offset") and processor.get("do_rescale", True):
        mean += 1
    if processor.get("include_top"):
        std *= processor["image_std"]
    return {"mean": (mean / max_value).tolist(), "std": (std / max_value).tolist()}


def sanitise_config(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings`, a config's `to_dict()`, without local paths and entries that could reference remote code.

    Default values are kept, so that a later change of a default cannot alter a stored network.
    """
    return {
        name: sanitise_config(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if not _is_unsafe_setting(str(name))
    }


def build_config(settings: dict[str, Any]) -> Any:
    """Rebuild a config. `settings` may come from an untrusted run, so they are sanitised again."""
    from transformers import AutoConfig

    return AutoConfig.for_model(**copy.deepcopy(sanitise_config(settings)))


def _is_unsafe_setting(setting: str) -> bool:
    return (
        setting.startswith("_") or setting.endswith("_implementation") or setting in ("auto_map", "backbone")
    )
