"""The loss for a depth network, computed directly from the two channels of its head."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from ..backends import launch, select_backend
from ..backends.reference import depth_loss as reference
from ..checks import check_factor, check_tensors, get_resize_size, merge_pixel_weight
from ..constants import BackendName, Reduction
from .autograd import (
    allocate_floats,
    allocate_gradients,
    compute_reference_gradients,
    is_gradient_required,
    needs_reference,
)
from .normaliser import PIXELS_AND_IMAGES, resolve_normaliser


@overload
def depth_loss(
    log_depth: Tensor,
    log_variance: Tensor,
    target: Tensor,
    *,
    beta: float = ...,
    sirmse_weight: float = ...,
    weight: float = ...,
    mask: Tensor | None = ...,
    pixel_weight: Tensor | None = ...,
    reduction: Reduction = ...,
    normaliser: Tensor | None = ...,
    return_terms: Literal[False] = ...,
    backend: BackendName = ...,
) -> Tensor: ...
@overload
def depth_loss(
    log_depth: Tensor,
    log_variance: Tensor,
    target: Tensor,
    *,
    beta: float = ...,
    sirmse_weight: float = ...,
    weight: float = ...,
    mask: Tensor | None = ...,
    pixel_weight: Tensor | None = ...,
    reduction: Reduction = ...,
    normaliser: Tensor | None = ...,
    return_terms: Literal[True],
    backend: BackendName = ...,
) -> tuple[Tensor, Tensor]: ...
def depth_loss(
    log_depth: Tensor,
    log_variance: Tensor,
    target: Tensor,
    *,
    beta: float = 0.5,
    sirmse_weight: float = 2.0,
    weight: float = 1.0,
    mask: Tensor | None = None,
    pixel_weight: Tensor | None = None,
    reduction: Reduction = "mean",
    normaliser: Tensor | None = None,
    return_terms: bool = False,
    backend: BackendName = "auto",
) -> Tensor | tuple[Tensor, ...]:
    """Return the Gaussian negative log-likelihood (NLL) of log depth plus `sirmse`, from a network's raw outputs.

    With the error e = log_depth − ln target and its variance σ² = exp(log_variance), the first term is the
    mean over valid pixels of ½ (e² / σ² + ln σ²) (σ²)^β. The second is `sirmse_weight` times each image's
    standard deviation of e, averaged over the images that have a valid pixel.

    Args:
        log_depth, log_variance: The predictions. Each may be coarser or finer than the target: it is read
            through bilinear interpolation without antialiasing, and its gradient has the input's size.
        target: The ground-truth depth in metres, not its logarithm.
        beta: The exponent of β-NLL, as in `gnll`. The factor (σ²)^β is not differentiated.
        sirmse_weight: The factor of the second term.
        weight: A factor of the loss, applied inside the kernel.
        mask: Excludes the pixels at which it is 0. It has the target's size.
        pixel_weight: As in `gnll`. It also weights each image's standard deviation.
        reduction: "sum" replaces the mean over pixels and the mean over images by sums. "none" returns each
            image's loss, [B], with 0 for an image that has no valid pixel.
        normaliser: Replaces the divisors of the two means. It is a result of `compute_normaliser`.
        return_terms: Return the two weighted terms instead of their sum. Each can be scaled separately before
            `backward`.
        backend: The implementation. "auto" selects the fastest that supports the inputs.

    Example:
        >>> log_depth, log_variance = head(features).unbind(1)  # [B, 2, 120, 160]
        >>> depth_loss(log_depth, log_variance, target).backward()  # the target is [B, 480, 640]
    """
    is_unbatched = isinstance(target, Tensor) and target.dim() == 2
    named_maps = {"log_depth": log_depth, "log_variance": log_variance, "target": target}
    log_depth, log_variance, target, mask = check_tensors({}, named_maps, mask, allow_resize=True)
    for name, factor in (("beta", beta), ("sirmse_weight", sirmse_weight), ("weight", weight)):
        check_factor(name, factor)
    mask = merge_pixel_weight(mask, pixel_weight, target)
    normaliser = resolve_normaliser(normaliser, reduction, PIXELS_AND_IMAGES, target)
    size = get_resize_size(target.shape, log_depth, log_variance)
    selected_backend = select_backend(backend, log_depth, log_variance, target, mask=mask, resized_to=size)
    settings = (float(beta), float(weight), float(weight * sirmse_weight))
    tensors = (log_depth, log_variance, target, mask, normaliser)
    is_reduced = reduction != "none"
    call = (selected_backend, settings, is_reduced, return_terms)
    if selected_backend == "reference":
        results = reference.depth_loss(*tensors, *settings, is_reduced, return_terms)
    elif is_gradient_required(log_depth, log_variance):
        results = _DepthLossFunction.apply(call, *tensors)
    else:
        results = _launch_forward(call, *tensors, None, None)
    if is_unbatched and not is_reduced:
        results = tuple(result[0] for result in results)
    return results if return_terms else results[0]


def _launch_forward(
    call: tuple,
    log_depth: Tensor,
    log_variance: Tensor,
    target: Tensor,
    mask: Tensor | None,
    normaliser: Tensor | None,
    statistics: Tensor | None,
    divisors: Tensor | None,
) -> tuple[Tensor, ...]:
    backend, settings, is_reduced, return_terms = call
    shape = () if is_reduced else (target.shape[0],)
    loss = allocate_floats(target, *shape)
    second_term = allocate_floats(target, *shape) if return_terms else None
    if is_reduced:
        outputs = [statistics, None, None, loss, divisors, second_term]
    else:
        outputs = [statistics, loss, second_term, None, None, None]
    launch(backend, "depth_loss", target, mask, [log_depth, log_variance, normaliser], outputs, settings)
    return (loss,) if second_term is None else (loss, second_term)


class _DepthLossFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: tuple,
        log_depth: Tensor,
        log_variance: Tensor,
        target: Tensor,
        mask: Tensor | None,
        normaliser: Tensor | None,
    ) -> tuple[Tensor, ...]:
        _, _, is_reduced, _ = call
        statistics = allocate_floats(target, target.shape[0], 3)
        divisors = allocate_floats(target, 2) if is_reduced else None
        ctx.call = call
        ctx.save_for_backward(log_depth, log_variance, target, mask, statistics, divisors)
        return _launch_forward(call, log_depth, log_variance, target, mask, normaliser, statistics, divisors)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        backend, settings, is_reduced, return_terms = ctx.call
        *maps, target, mask, statistics, divisors = ctx.saved_tensors
        needs_gradient = ctx.needs_input_grad[1:3]
        if needs_reference(*upstream):
            arguments = (target, mask, divisors, *settings, is_reduced, return_terms)
            gradients = compute_reference_gradients(
                reference.depth_loss, maps, arguments, needs_gradient, upstream
            )
        else:
            inputs = [*maps, statistics, upstream[0], upstream[-1], divisors]
            gradients = allocate_gradients(maps, needs_gradient)
            launch(backend, "depth_loss_backward", target, mask, inputs, gradients, settings)
        return None, *gradients, None, None, None
