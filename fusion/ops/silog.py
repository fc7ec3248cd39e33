"""Losses on the spread of the logarithmic error within each image."""

from typing import Any

import torch
from torch import Tensor

from ..backends import launch, select_backend
from ..backends.reference import silog as reference
from ..checks import check_positive, check_tensors, get_resize_size, merge_pixel_weight
from ..constants import BackendName, Reduction
from .autograd import (
    allocate_floats,
    allocate_gradients,
    compute_reference_gradients,
    is_gradient_required,
    needs_reference,
)
from .normaliser import IMAGES, resolve_normaliser


def sirmse(
    depth: Tensor,
    target: Tensor,
    *,
    eps: float = 1e-6,
    mask: Tensor | None = None,
    pixel_weight: Tensor | None = None,
    reduction: Reduction = "mean",
    normaliser: Tensor | float | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """Return the scale-invariant RMSE: each image's standard deviation of ln depth − ln target.

    It is `silog` with α = λ = 1.

    Args:
        depth, target, eps, mask, pixel_weight, reduction, normaliser, backend: As in `silog`.
    """
    return silog(
        depth,
        target,
        alpha=1.0,
        lam=1.0,
        eps=eps,
        mask=mask,
        pixel_weight=pixel_weight,
        reduction=reduction,
        normaliser=normaliser,
        backend=backend,
    )


def silog(
    depth: Tensor,
    target: Tensor,
    *,
    alpha: float = 10.0,
    lam: float = 0.85,
    eps: float = 1e-6,
    mask: Tensor | None = None,
    pixel_weight: Tensor | None = None,
    reduction: Reduction = "mean",
    normaliser: Tensor | float | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """Return the scale-invariant logarithmic (SILog) loss, α sqrt(mean g² − λ (mean g)²).

    Here g = ln depth − ln target, and the means are taken over each image's valid pixels.

    Args:
        depth, target: The predicted and the ground-truth depth. `depth` may have any size, as in `gnll`.
        alpha: The factor α.
        lam: The degree of scale invariance λ, from 0 (log RMSE) to 1 (fully scale-invariant).
        eps: The minimum depth. A smaller depth is clamped to `eps`, and gets no gradient.
        mask: Excludes the pixels at which it is 0.
        pixel_weight: A map of the target's size that weights the means within each image, as in `gnll`.
        reduction: The mean or the sum over the images that have a valid pixel. "none" returns each image's loss,
            [B], with 0 for an image that has none.
        normaliser: Replaces the divisor of the mean over images: a scalar, or a result of `compute_normaliser`.
        backend: The implementation. "auto" selects the fastest that supports the inputs.
    """
    is_unbatched = isinstance(depth, Tensor) and depth.dim() == 2
    depth, target, mask = check_tensors({}, {"depth": depth, "target": target}, mask, allow_resize=True)
    check_positive("eps", eps)
    if not 0 <= lam <= 1:
        raise ValueError(f"lam must be between 0 and 1, not {lam}")
    mask = merge_pixel_weight(mask, pixel_weight, target)
    tensors = (depth, target, mask, resolve_normaliser(normaliser, reduction, IMAGES, target))
    size = get_resize_size(target.shape, depth)
    selected_backend = select_backend(backend, depth, target, mask=mask, resized_to=size)
    settings = (float(eps), float(alpha), float(lam))
    is_reduced = reduction != "none"
    call = (selected_backend, settings, is_reduced)
    if selected_backend == "reference":
        loss = reference.silog(*tensors, *settings, is_reduced)
    elif is_gradient_required(depth):
        loss = _SilogFunction.apply(call, *tensors)
    else:
        loss = _launch_forward(call, *tensors, None, None)
    return loss[0] if is_unbatched and not is_reduced else loss


def _launch_forward(
    call: tuple,
    depth: Tensor,
    target: Tensor,
    mask: Tensor | None,
    normaliser: Tensor | None,
    statistics: Tensor | None,
    divisor: Tensor | None,
) -> Tensor:
    backend, settings, is_reduced = call
    loss = allocate_floats(depth) if is_reduced else allocate_floats(depth, depth.shape[0])
    outputs = [None, statistics, loss, divisor] if is_reduced else [loss, statistics, None, None]
    launch(backend, "silog", target, mask, [depth, normaliser], outputs, settings)
    return loss


class _SilogFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: tuple, depth: Tensor, target: Tensor, mask: Tensor | None, normaliser: Tensor | None
    ) -> Tensor:
        _, _, is_reduced = call
        statistics = allocate_floats(depth, depth.shape[0], 3)
        divisor = allocate_floats(depth) if is_reduced else None
        ctx.call = call
        ctx.save_for_backward(depth, target, mask, statistics, divisor)
        return _launch_forward(call, depth, target, mask, normaliser, statistics, divisor)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        backend, settings, is_reduced = ctx.call
        depth, target, mask, statistics, divisor = ctx.saved_tensors
        if needs_reference(upstream):
            arguments = (target, mask, divisor, *settings, is_reduced)
            gradients = compute_reference_gradients(reference.silog, [depth], arguments, [True], [upstream])
        else:
            inputs = [depth, statistics, upstream, divisor]
            gradients = allocate_gradients([depth], [True])
            launch(backend, "silog_backward", target, mask, inputs, gradients, settings)
        return None, gradients[0], None, None, None
