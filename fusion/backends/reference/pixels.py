"""Working precision, resizing, valid pixels and reductions over them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...checks import get_resize_size


def upcast_tensors(*tensors: Tensor) -> list[Tensor]:
    """Return `tensors` in float32, or in float64 if any of them is."""
    dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
    return [tensor.to(dtype) for tensor in tensors]


def as_map(tensor: Tensor) -> Tensor:
    return tensor[:, 0] if tensor.dim() == 4 else tensor


def resize(tensor: Tensor, size: Sequence[int], antialias: bool = False) -> Tensor:
    """Resize a map or a stack to `size`, by bilinear interpolation."""
    if not get_resize_size(size, tensor):
        return tensor
    if tensor.dim() == 3:
        return resize(tensor[:, None], size, antialias)[:, 0]
    return torch.nn.functional.interpolate(
        tensor, tuple(size), mode="bilinear", align_corners=False, antialias=antialias
    )


def compute_valid_mask(target: Tensor, mask: Tensor | None) -> Tensor:
    valid = as_map((target > 0) & (target < torch.inf))
    return valid if mask is None else valid & (as_map(mask) > 0)


def mask_invalid_pixels(mask: Tensor | None, target: Tensor, *maps: Tensor) -> list[Tensor]:
    """Return the pixels' weights, then the upcast `target` and the upcast and resized `maps`.

    An invalid pixel has a weight of 0, and 1 in the others. Masking only the result would propagate a NaN at an
    invalid pixel into the gradient.
    """
    valid = compute_valid_mask(target, mask)
    weights = as_map(mask) if mask is not None and mask.is_floating_point() else valid
    weights, *tensors = upcast_tensors(weights, target.detach(), *maps)
    resized = (resize(as_map(tensor), target.shape[-2:]) for tensor in tensors)
    return [torch.where(valid, weights, 0.0), *(torch.where(valid, tensor, 1.0) for tensor in resized)]


def divide_sum(total: Tensor, weight: Tensor) -> Tensor:
    """Return `total / weight`. A sum over no valid pixel is 0, and stays 0."""
    return total / torch.where(weight == 0, 1.0, weight)


def reduce_losses(losses: Tensor, weights: Tensor, normaliser: Tensor | None, is_reduced: bool) -> Tensor:
    """Return the weighted `losses` or, if `is_reduced`, their sum over `normaliser` or over that of the weights."""
    losses = weights * losses
    if not is_reduced:
        return losses
    return divide_sum(losses.sum(), (weights if normaliser is None else normaliser).sum())


def reduce_image_losses(
    losses: Tensor, weights: Tensor, normaliser: Tensor | None, is_reduced: bool
) -> Tensor:
    """Apply `reduce_losses` to the images that have a valid pixel according to `weights` [B, H, W]."""
    return reduce_losses(losses, weights.sum((1, 2)).sign(), normaliser, is_reduced)


def compute_image_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean over each image's valid pixels, or 0 if it has none."""
    return divide_sum((weights * values).sum((1, 2)), weights.sum((1, 2)))
