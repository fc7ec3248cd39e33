"""Argument checks. They read only shapes, dtypes and devices, so they never synchronise with a GPU."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

type Intrinsics = Sequence[float]  # fx, fy, cx and cy
type Numbers = Sequence[float] | Sequence[Sequence[float]] | Tensor


def check_tensors(
    stacks: dict[str, Tensor], maps: dict[str, Tensor], mask: Tensor | None = None, allow_resize: bool = False
) -> list[Any]:
    """Check the tensors against each other, and return the stacks, the maps and the mask as batches.

    Args:
        stacks: [B, M, H, W] tensors by parameter name. [M, H, W] is accepted if the target is [H, W].
        maps: [B, H, W], [B, 1, H, W] or [H, W] tensors by parameter name.
        mask: A bool or uint8 map, or None.
        allow_resize: Whether heights and widths may differ. `mask` must still have the target's size.
    """
    named_tensors = {**stacks, **maps} if mask is None else {**stacks, **maps, "mask": mask}
    for name, tensor in named_tensors.items():
        check_type(name, tensor)
    is_unbatched = "target" in maps and maps["target"].dim() == 2
    batches = {
        name: _as_batch(name, tensor, name in stacks, is_unbatched) for name, tensor in named_tensors.items()
    }

    first_name = next(iter(named_tensors))
    first_shape = batches[first_name].shape
    device = batches[first_name].device
    for name, tensor in batches.items():
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but {first_name} is on {device}")
        shape = tensor.shape
        if shape[0] != first_shape[0] or (name in stacks and shape[1] != first_shape[1]):
            raise _create_shape_error(named_tensors, name, first_name)
        if not allow_resize and (shape[-2] != first_shape[-2] or shape[-1] != first_shape[-1]):
            raise _create_shape_error(named_tensors, name, first_name)
        if allow_resize and _has_pixels(shape) != _has_pixels(first_shape):
            raise _create_shape_error(named_tensors, name, first_name)
    if allow_resize and mask is not None and mask.shape[-2:] != maps["target"].shape[-2:]:
        raise _create_shape_error(named_tensors, "mask", "target")
    return [*batches.values(), None] if mask is None else [*batches.values()]


def merge_pixel_weight(mask: Tensor | None, pixel_weight: Tensor | None, target: Tensor) -> Tensor | None:
    """Check `pixel_weight`, and return it with 0 where `mask` is. `mask` and `target` come from `check_tensors`."""
    if pixel_weight is None:
        return mask
    pixel_weight = check_tensors({}, {"target": target, "pixel_weight": pixel_weight})[1].detach()
    return (
        pixel_weight
        if mask is None
        else torch.where(mask.reshape(pixel_weight.shape).bool(), pixel_weight, 0)
    )


def check_type(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if name == "mask":
        if tensor.dtype not in (torch.bool, torch.uint8):
            raise TypeError(f"mask must have dtype bool or uint8, not {tensor.dtype}")
    elif tensor.dtype not in FLOATS:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, not {tensor.dtype}")


def _as_batch(name: str, tensor: Tensor, is_stack: bool, is_unbatched: bool) -> Tensor:
    shape = tensor.shape
    if not is_stack:
        if len(shape) == 3 or (len(shape) == 4 and shape[1] == 1):
            return tensor
        if len(shape) == 2:
            return tensor[None]
        raise ValueError(f"{name} must have shape [B, H, W], [B, 1, H, W] or [H, W], not {list(shape)}")
    if (len(shape) == 4 or (len(shape) == 3 and is_unbatched)) and shape[-3] > 0:
        return tensor if len(shape) == 4 else tensor[None]
    raise ValueError(f"{name} must have shape [B, M, H, W] with M >= 1, not {list(shape)}")


def _has_pixels(shape: Sequence[int]) -> bool:
    # The branch yields a Python bool: `torch.compile` cannot compare a symbolic bool with a Python one.
    return True if shape[-2] > 0 and shape[-1] > 0 else False  # noqa: SIM210


def _create_shape_error(named_tensors: dict[str, Tensor], name: str, other_name: str) -> ValueError:
    shape = list(named_tensors[name].shape)
    other_shape = list(named_tensors[other_name].shape)
    return ValueError(f"{name} has shape {shape}, which does not match {other_name}, {other_shape}")


def check_image(image: Tensor, depth: Tensor) -> None:
    check_type("image", image)
    if image.dim() != 4 or image.shape[:2] != (depth.shape[0], 3) or not _has_pixels(image.shape):
        raise ValueError(f"image must have shape [{depth.shape[0]}, 3, h, w], not {list(image.shape)}")
    if image.device != depth.device:
        raise ValueError(f"image is on {image.device}, but depth is on {depth.device}")


def check_shape(
    name: str, tensor: Tensor, shape: Sequence[int | str], device: torch.device | None = None
) -> None:
    """Require a floating-point tensor of `shape`, in which a string matches any size, and on `device` if given."""
    check_type(name, tensor)
    if tensor.dim() != len(shape) or any(
        not isinstance(expected, str) and size != expected
        for size, expected in zip(tensor.shape, shape, strict=True)
    ):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], not {list(tensor.shape)}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on {device}, not {tensor.device}")


def convert_poses(name: str, poses: Tensor, leading_shape: Sequence[int], like: Tensor) -> Tensor:
    """Check `poses`, and return them on the device of `like`, in float32 unless `like` is float64."""
    check_shape(name, poses, (*leading_shape, 4, 4))
    return poses.to(like.device, torch.promote_types(like.dtype, torch.float32))


def parse_numbers(name: str, values: Any, count: int) -> list[float]:
    """Return a sequence, array or tensor of `count` finite numbers as floats. A GPU tensor synchronises."""
    values = values.tolist() if hasattr(values, "tolist") else values
    try:
        numbers = [float(value) for value in values]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) != count or not all(-math.inf < number < math.inf for number in numbers):
        raise ValueError(f"{name} must be {count} finite numbers, not {values!r}")
    return numbers


def parse_intrinsics(intrinsics: Any) -> Intrinsics:
    """Return (fx, fy, cx, cy) from those four numbers or from a 3×3 camera matrix."""
    values = intrinsics.tolist() if hasattr(intrinsics, "tolist") else intrinsics
    match values:
        case [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]:
            values = (fx, fy, cx, cy)
        case [[*_], [*_], [*_]]:
            raise ValueError(
                f"an intrinsics matrix must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], not {values!r}"
            )
    numbers = parse_numbers("intrinsics (fx, fy, cx, cy)", values, 4)
    check_positive("the intrinsics' fx", numbers[0])
    check_positive("the intrinsics' fy", numbers[1])
    return numbers


def check_size(size: Sequence[int], source: Tensor) -> None:
    if not isinstance(size, (tuple, list)) or len(size) != 2 or any(isinstance(side, float) for side in size):
        raise TypeError(f"size must be two integers, (height, width), not {size!r}")
    if size[0] < 1 or size[1] < 1:
        raise ValueError(f"size must be at least (1, 1), not {tuple(size)}")
    if not _has_pixels(source.shape):
        raise ValueError(f"size requires inputs with at least one pixel, not shape {list(source.shape)}")


def is_exporting() -> bool:
    """Return whether `torch.export` is tracing. Torch 2.11's public function is also true under `torch.compile`."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def get_resize_size(size: Sequence[int], *tensors: Tensor) -> tuple[int, ...]:
    """Return `size[-2:]` if any of `tensors` has a different height or width, and otherwise ()."""
    height = size[-2]
    width = size[-1]
    for tensor in tensors:
        # An exported graph must support any size, so it always resizes.
        if is_exporting() or tensor.shape[-2] != height or tensor.shape[-1] != width:
            return height, width
    return ()


def check_factor(name: str, value: float) -> None:
    """Require a finite number. Converting a tensor would synchronise with the GPU and drop its gradient."""
    if isinstance(value, Tensor):
        raise TypeError(f"{name} must be a number. To use a tensor, multiply the loss by it")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, not {value}")


def check_integer(name: str, value: int, minimum: int, maximum: int) -> None:
    if isinstance(value, (float, Tensor)):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not minimum <= value <= maximum:
        raise ValueError(f"{name} must be between {minimum} and {maximum}, not {value}")


def check_positive(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be finite and above 0, not {value}")


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_weighting(tau: float, weighting: str) -> None:
    check_positive("tau", tau)
    check_choice("weighting", weighting, ("scaled", "precision"))
