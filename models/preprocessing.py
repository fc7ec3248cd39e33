"""Prepares a photo for a depth checkpoint as the checkpoint's image processor in transformers would.

The processors themselves are not called. Some need torchvision, most do not return the photo's offset
within their padding, and none limits the size of its output.
"""

import math
from typing import Any, Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from sigmadepth.common.errors import InputError
from sigmadepth.common.settings import Settings
from sigmadepth.models.pretrained import compute_normalisation
from sigmadepth.models.resampling import resize_8_bit_values

# Memory grows up to quadratically with the input's area. A model that does not resize photos gets at
# most MAX_PIXELS, and one that keeps their aspect ratio gets at most MAX_GROWTH times its default area.
MAX_PIXELS = 2**21
MAX_GROWTH = 4
# The coarsest stride of these models.
MIN_SIDE = 32

_PIL_BILINEAR = 2
_PIL_BICUBIC = 3
_CENTRED = {"do_normalize": True, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
# Each family's defaults for the settings that its processor file omits. The other families use DPT's.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "dpt": _CENTRED | {"size": 384, "resample": _PIL_BICUBIC},
    "depth_pro": _CENTRED | {"size": 1536},
    "glpn": {"size_divisor": 32},
    "tipsv2_dpt": {"size": 448},
    "zoedepth": _CENTRED | {"size": {"height": 384, "width": 512}, "keep_aspect_ratio": True, "do_pad": True},
}


class ModelInput(NamedTuple):
    # Normalised, [3, h, w] or [B, 3, h, w].
    pixels: Tensor
    # The photo's left, top, right and bottom edges, as fractions of the width and height. The rest is padding.
    view: tuple[float, float, float, float]


class Preprocessing(Settings):
    """The settings of one image processor. A run stores them, so later changes of defaults do not affect it."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    # The height and width to resize to. None keeps the photo's original size, rounded down to `multiple`.
    size: tuple[PositiveInt, PositiveInt] | None
    keep_aspect_ratio: bool
    multiple: PositiveFloat
    interpolation: Literal["bilinear", "bicubic"]
    antialias: bool
    align_corners: bool
    # Apply reflection padding before resizing, as ZoeDepth requires.
    reflect: bool
    # After resizing and normalisation, zero-pad each side to a multiple of this value.
    pad_to: PositiveInt

    @classmethod
    def from_processor(cls, processor: dict[str, Any], model_type: str) -> Self:
        """Read the content of a `preprocessor_config.json`."""
        specified = {name: value for name, value in processor.items() if value is not None}
        settings = _DEFAULTS.get(model_type, _DEFAULTS["dpt"]) | specified
        is_zoedepth = model_type == "zoedepth"
        is_glpn = model_type == "glpn"
        size = None
        multiple = 1
        if settings.get("do_resize", True):
            size = None if is_glpn else _parse_size(settings["size"])
            multiple = settings.get("size_divisor" if is_glpn else "ensure_multiple_of", 1)
        has_padding = settings.get("do_pad", False)
        return cls(
            **compute_normalisation(settings),  # type: ignore[arg-type]
            size=size,
            keep_aspect_ratio=settings.get("keep_aspect_ratio", False),
            multiple=multiple,
            interpolation="bilinear"
            if settings.get("resample", _PIL_BILINEAR) == _PIL_BILINEAR
            else "bicubic",
            antialias=model_type not in ("zoedepth", "depth_pro"),
            align_corners=is_zoedepth,
            reflect=is_zoedepth and has_padding,
            pad_to=settings.get("size_divisor", 1) if has_padding else 1,
        )

    def __call__(self, photo: Tensor, device: torch.device | str = "cpu") -> ModelInput:
        """Convert a uint8 `photo` [3, H, W] to the model's input on `device`."""
        # The processors that antialias resize the 8-bit values, which PyTorch does only on the CPU.
        pixels, view = self.convert_batch(
            photo[None].cpu() if self.antialias else photo[None].to(device), device
        )
        return ModelInput(pixels[0], view)

    def convert_batch(self, photos: Tensor, device: torch.device | str) -> ModelInput:
        """Convert `photos` [B, 3, H, W], which are uint8 or floats from 0 to 255."""
        height, width = map(int, photos.shape[2:])
        border_height, border_width = (
            min(int(3 * math.sqrt(side / 2)), side - 1) * self.reflect for side in (height, width)
        )
        pixels = photos if self.antialias else photos.float()
        if self.reflect:
            pixels = F.pad(pixels, (border_width, border_width, border_height, border_height), mode="reflect")
        padded_height, padded_width = map(int, pixels.shape[2:])
        rows, columns = self._compute_resized_size(padded_height, padded_width)
        top = border_height * rows / padded_height
        left = border_width * columns / padded_width
        if self.antialias:
            pixels = resize_8_bit_values(pixels, (rows, columns), self.interpolation)
        else:
            pixels = F.interpolate(
                pixels, (rows, columns), mode=self.interpolation, align_corners=self.align_corners
            )
        pixels = pixels.to(device, torch.float32)
        mean, std = (pixels.new_tensor(values).view(3, 1, 1) for values in (self.mean, self.std))
        pad_height = -rows % self.pad_to
        pad_width = -columns % self.pad_to
        pad_top = pad_height // 2
        pad_left = pad_width // 2
        padding = (pad_left, pad_width - pad_left, pad_top, pad_height - pad_top)
        pixels = F.pad((pixels / 255 - mean) / std, padding)
        full_height = rows + pad_height
        full_width = columns + pad_width
        view = (
            (pad_left + left) / full_width,
            (pad_top + top) / full_height,
            (pad_left + columns - left) / full_width,
            (pad_top + rows - top) / full_height,
        )
        return ModelInput(pixels, view)

    def _compute_resized_size(self, height: int, width: int) -> list[int]:
        if self.size and not self.keep_aspect_ratio:
            return [int(round(side / self.multiple) * self.multiple) for side in self.size]
        scale = 1.0
        max_pixels = MAX_PIXELS
        if self.size:
            # Use the side whose scale factor is closer to 1.
            scale = min(self.size[0] / height, self.size[1] / width, key=lambda factor: abs(1 - factor))
            max_pixels = MAX_GROWTH * math.prod(self.size)
        scale = min(scale, math.sqrt(max_pixels / (height * width)))
        round_function = round if self.size else math.floor
        min_multiple_count = math.ceil(MIN_SIDE / self.multiple)
        return [
            int(max(round_function(scale * side / self.multiple), min_multiple_count) * self.multiple)
            for side in (height, width)
        ]


def remove_padding(output: Tensor, view: tuple[float, float, float, float]) -> Tensor:
    """Crop the model's `output` [..., h, w] to the `view` of its `ModelInput`, at the output's resolution."""
    if view == (0, 0, 1, 1):
        return output
    # The view's edges have subpixel coordinates, so the crop must resample.
    left, top, right, bottom = view
    centres = []
    height, width = map(int, output.shape[-2:])
    for start, end, side in [(left, right, width), (top, bottom, height)]:
        count = max(round((end - start) * side), 1)
        centres.append(start + (end - start) * (torch.arange(count, device=output.device) + 0.5) / count)
    grid = 2 * torch.stack(torch.meshgrid(*centres, indexing="xy"), -1) - 1
    maps = output.reshape(-1, 1, height, width)
    grid = grid.expand(maps.shape[0], -1, -1, -1)
    cropped = F.grid_sample(maps, grid, "bicubic", "border", align_corners=False)[:, 0]
    # Bicubic interpolation keeps edges sharp, but overshoots beside them.
    padded = F.pad(maps, (1, 1, 1, 1), mode="replicate")
    bounds = F.max_pool2d(torch.cat([-padded, padded], 1), 3, stride=1)
    low, high = F.grid_sample(bounds, grid, "nearest", "border", align_corners=False).unbind(1)
    return cropped.clamp(-low, high).reshape(*output.shape[:-2], *grid.shape[1:3])


def _parse_size(size: Any) -> tuple[int, int]:
    match size:
        case int():
            return size, size
        case {"height": int(height), "width": int(width)} | [int(height), int(width)]:
            return height, width
    raise InputError(f"its image processor's size must be a height and a width, but got {size}")
