"""The divisor of a loss's mean, which gradient accumulation and several processes must share."""

import math

import torch
from torch import Tensor

from ..backends import launch, select_backend
from ..backends.reference.pixels import mask_invalid_pixels
from ..checks import check_choice, check_tensors, merge_pixel_weight
from ..constants import BackendName
from .autograd import allocate_floats

# The entries of `compute_normaliser`'s result that a loss divides by.
PIXELS = slice(0, 1)
IMAGES = slice(1, 2)
PIXELS_AND_IMAGES = slice(0, 2)


def compute_normaliser(
    target: Tensor,
    *,
    mask: Tensor | None = None,
    pixel_weight: Tensor | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """Return the two divisors of the losses: the valid pixels' total weight, and the number of images with one.

    Sum the results over the parts of a batch, and pass that sum as the `normaliser` of each part's loss. The
    parts' losses and gradients then add up to those of the whole batch.

    Args:
        target, mask, pixel_weight: As they are passed to the loss.
        backend: The implementation. "auto" selects the fastest that supports the inputs.

    Example:
        >>> normaliser = sum(compute_normaliser(target) for _, target in micro_batches)
        >>> torch.distributed.all_reduce(normaliser)
        >>> normaliser /= torch.distributed.get_world_size()  # DistributedDataParallel averages gradients
        >>> for image, target in micro_batches:
        ...     depth_loss(*model(image).unbind(1), target, normaliser=normaliser).backward()
    """
    target, mask = check_tensors({}, {"target": target}, mask)
    mask = merge_pixel_weight(mask, pixel_weight, target)
    selected_backend = select_backend(backend, target, mask=mask)
    if selected_backend == "reference":
        image_weights = mask_invalid_pixels(mask, target)[0].sum((1, 2))
    else:
        image_weights = allocate_floats(target, target.shape[0])
        launch(selected_backend, "valid_count", target, mask, [], [image_weights, None, None])
    return torch.stack([image_weights, image_weights.sign()]).sum(1)


def resolve_normaliser(
    normaliser: Tensor | float | None, reduction: str, entries: slice, target: Tensor
) -> Tensor | None:
    """Return the divisor of each term of a loss, or None if the loss counts its own or is not reduced.

    Args:
        normaliser, reduction: The caller's arguments.
        entries: `PIXELS`, `IMAGES` or `PIXELS_AND_IMAGES`, according to what the loss's terms average over.
        target: Provides the device.
    """
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    if normaliser is None and reduction != "sum":
        return None
    term_count = entries.stop - entries.start
    dtype = torch.promote_types(target.dtype, torch.float32)
    if normaliser is None:
        return target.new_ones(term_count, dtype=dtype)
    if reduction != "mean":
        raise ValueError(f"normaliser requires reduction='mean', not {reduction!r}")
    if not isinstance(normaliser, Tensor):
        if not 0 <= normaliser < math.inf:
            raise ValueError(f"normaliser must be finite and at least 0, not {normaliser}")
        normaliser = target.new_full((), normaliser, dtype=dtype)
    if normaliser.device != target.device:
        raise ValueError(f"normaliser is on {normaliser.device}, but target is on {target.device}")
    if normaliser.shape == (2,):
        return normaliser.detach()[entries].to(dtype)
    if normaliser.dim() > 0 or term_count > 1:
        expected = "be a scalar or have" if term_count == 1 else "have"
        raise ValueError(
            f"normaliser must {expected} shape [2], as from compute_normaliser, not {list(normaliser.shape)}"
        )
    return normaliser.detach()[None].to(dtype)
