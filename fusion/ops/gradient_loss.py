"""The multi-scale loss on the spatial gradient of the error in log depth."""

from typing import Any

import torch
from torch import Tensor

from ..backends import launch, select_backend
from ..backends.reference import gradient_loss as reference
from ..backends.reference.pixels import as_map
from ..checks import check_factor, check_integer, check_tensors, merge_pixel_weight
from ..constants import BackendName, Reduction
from .autograd import allocate_floats, is_gradient_required, reject_double_backward, to_dense
from .normaliser import IMAGES, resolve_normaliser

_MAX_SCALE_COUNT = 8  # `kMaxScaleCount` in csrc/ops/gradient_loss.h


def gradient_loss(
    log_depth: Tensor,
    target: Tensor,
    *,
    scale_count: int = 4,
    weight: float = 1.0,
    mask: Tensor | None = None,
    pixel_weight: Tensor | None = None,
    reduction: Reduction = "mean",
    normaliser: Tensor | float | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """Return the multi-scale gradient matching loss, which sharpens edges and smooths surfaces.

    At each scale, it is the mean absolute difference between the errors log_depth − ln target of vertically
    adjacent cells, plus that of horizontally adjacent ones. An image's loss is the mean over the scales.

    The finest scale has the size of `log_depth`, and each next one is half as large. A cell averages the valid
    pixels under it, with antialiasing, and a pair counts if both cells have one. A sparse target therefore still
    gives pairs at the coarser scales.

    Args:
        log_depth: The prediction, of any size.
        target: The ground-truth depth in metres, not its logarithm.
        scale_count: The number of scales, from 1 to 8.
        weight: A factor of the loss, applied inside the kernel.
        mask: Excludes the pixels at which it is 0. It has the target's size.
        pixel_weight: Weights the pixels within a cell, as in `gnll`. A cell has its pixels' mean weight, and a pair
            has the smaller of its cells' weights.
        reduction, normaliser: As in `silog`.
        backend: The implementation. "auto" selects the fastest that supports the inputs.

    Example:
        >>> loss = depth_loss(log_depth, log_variance, target) + gradient_loss(log_depth, target, weight=8)
    """
    is_unbatched = isinstance(log_depth, Tensor) and log_depth.dim() == 2
    named_maps = {"log_depth": log_depth, "target": target}
    log_depth, target, mask = check_tensors({}, named_maps, mask, allow_resize=True)
    check_integer("scale_count", scale_count, 1, _MAX_SCALE_COUNT)
    check_factor("weight", weight)
    mask = merge_pixel_weight(mask, pixel_weight, target)
    divisor = resolve_normaliser(normaliser, reduction, IMAGES, target)
    selected_backend = select_backend(backend, log_depth, target, mask=mask, resized_to=target.shape[-2:])
    is_reduced = reduction != "none"
    if selected_backend == "reference":
        loss = reference.gradient_loss(log_depth, target, mask, divisor, scale_count, weight, is_reduced)
    else:
        call = (selected_backend, (float(scale_count), float(weight)), is_reduced)
        tensors = (as_map(log_depth).float().contiguous(), target, mask, divisor)
        if is_gradient_required(log_depth):
            loss = _GradientLossFunction.apply(call, *tensors)
        else:
            loss = _launch_forward(call, *tensors, None, None)
    return loss[0] if is_unbatched and not is_reduced else loss


def _launch_forward(
    call: tuple,
    log_depth: Tensor,
    target: Tensor,
    mask: Tensor | None,
    normaliser: Tensor | None,
    gradient: Tensor | None,
    divisor: Tensor | None,
) -> Tensor:
    backend, settings, is_reduced = call
    loss = allocate_floats(target) if is_reduced else allocate_floats(target, target.shape[0])
    outputs = [gradient, None, loss, divisor] if is_reduced else [gradient, loss, None, None]
    launch(backend, "gradient_loss", target, mask, [log_depth, normaliser], outputs, settings)
    return loss


class _GradientLossFunction(torch.autograd.Function):
    """Write the gradient of the per-image losses in forward, while the pyramid exists, and scale it in backward."""

    @staticmethod
    def forward(
        ctx: Any,
        call: tuple,
        log_depth: Tensor,
        target: Tensor,
        mask: Tensor | None,
        normaliser: Tensor | None,
    ) -> Tensor:
        _, _, is_reduced = call
        gradient = allocate_floats(log_depth, *log_depth.shape)
        divisor = allocate_floats(target) if is_reduced else None
        ctx.save_for_backward(gradient, divisor)
        return _launch_forward(call, log_depth, target, mask, normaliser, gradient, divisor)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        reject_double_backward()
        gradient, divisor = ctx.saved_tensors
        upstream = to_dense(upstream)
        scale = upstream[:, None, None] if divisor is None else upstream / divisor
        return None, gradient * scale, None, None, None
