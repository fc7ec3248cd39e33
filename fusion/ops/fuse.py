"""The per-pixel blend of an ensemble."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from ..backends import launch, select_backend
from ..backends.reference import fuse as reference
from ..checks import check_size, check_tensors, check_weighting, get_resize_size
from ..constants import BackendName, Weighting
from .autograd import (
    allocate_floats,
    allocate_gradients,
    compute_reference_gradients,
    is_gradient_required,
    needs_reference,
)


@overload
def fuse(
    logits: Tensor,
    depths: Tensor,
    variances: Tensor,
    *,
    size: Sequence[int] | None = ...,
    tau: float = ...,
    weighting: Weighting = ...,
    log_space: bool = ...,
    return_weights: Literal[False] = ...,
    return_variance: Literal[False] = ...,
    backend: BackendName = ...,
) -> Tensor: ...
@overload
def fuse(logits: Tensor, depths: Tensor, variances: Tensor, **options: Any) -> Any: ...
def fuse(  # type: ignore[misc]
    logits: Tensor,
    depths: Tensor,
    variances: Tensor,
    *,
    size: Sequence[int] | None = None,
    tau: float = 1.0,
    weighting: Weighting = "scaled",
    log_space: bool = False,
    return_weights: bool = False,
    return_variance: bool = False,
    split_variance: bool = False,
    backend: BackendName = "auto",
) -> Tensor | tuple[Tensor, ...]:
    """Blend the depths of an ensemble's members, pixel by pixel: d̂ = Σ λ d, of shape [B, H, W].

    The weights λ come from each member's logit z and variance σ², which is clamped to at least 1e-12.

    Args:
        logits, depths, variances: The members' z, d in metres and σ² in m², each [B, M, H, W].
        size: The (height, width) of the results. Each input may then have any size, and is read
            through bilinear interpolation. Its gradient has the input's size.
        tau: The softmax's temperature τ.
        weighting: "scaled" gives λ = softmax(z / (σ² τ)). "precision" gives λ = softmax(z / τ − ln σ²), which
            at z = 0 weights the members by their inverse variances.
        log_space: Whether `depths` and `variances` hold the log depth and the log variance that `depth_loss`
            trains. They are then interpolated and blended as Gaussians in log depth. The results are in metres
            and m² all the same: exp d̂, and each variance times the square of that.
        return_weights: Also return λ, [B, M, H, W].
        return_variance: Also return the mixture's variance Σ λ (σ² + (d − d̂)²), [B, H, W].
        split_variance: Return that variance as two maps instead of one: the members' noise Σ λ σ², and
            then their disagreement Σ λ (d − d̂)². It implies `return_variance`.
        backend: The implementation. "auto" selects the fastest that supports the inputs.

    Returns:
        d̂ alone, or a tuple of d̂ and the requested outputs, in the order above. All are differentiable.
    """
    check_tensors(
        {"logits": logits, "depths": depths, "variances": variances}, {}, allow_resize=size is not None
    )
    check_weighting(tau, weighting)
    if size is not None:
        check_size(size, depths)
    size = get_resize_size(size, logits, depths, variances) if size else ()
    variance_map_count = 2 if split_variance else 1 if return_variance else 0
    options = (tau, weighting, log_space, return_weights, variance_map_count, size)
    selected_backend = select_backend(backend, logits, depths, variances, resized_to=size)
    if selected_backend == "reference":
        results = reference.fuse(logits, depths, variances, *options)
    else:
        run_fuse = _FuseFunction.apply if is_gradient_required(logits, depths, variances) else _launch_forward
        results = run_fuse((selected_backend, *options), logits, depths, variances)
    return results if len(results) > 1 else results[0]


def pack_weighting_settings(tau: float, weighting: Weighting, log_space: bool = False) -> tuple[float, ...]:
    """Return the settings in the format of `Weighting` in csrc/ops/blend.h."""
    return 1 / tau, float(weighting == "scaled"), float(log_space)


def _launch_forward(call: tuple, logits: Tensor, depths: Tensor, variances: Tensor) -> tuple[Tensor, ...]:
    backend, tau, weighting, log_space, return_weights, variance_map_count, size = call
    image_count, member_count = depths.shape[:2]
    height, width = size or depths.shape[2:]
    weights = allocate_floats(depths, image_count, member_count, height, width) if return_weights else None
    depth, noise, disagreement = (
        allocate_floats(depths, image_count, height, width) if index <= variance_map_count else None
        for index in range(3)
    )
    outputs = [weights, depth, noise, disagreement]
    settings = pack_weighting_settings(tau, weighting, log_space)
    launch(backend, "fuse", None, None, [logits, depths, variances], outputs, settings)
    return tuple(result for result in (depth, weights, noise, disagreement) if result is not None)


class _FuseFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: tuple, logits: Tensor, depths: Tensor, variances: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.save_for_backward(logits, depths, variances)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return _launch_forward(call, logits, depths, variances)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        stacks = ctx.saved_tensors
        needs_gradient = ctx.needs_input_grad[1:]
        if all(gradient is None for gradient in upstream):
            return None, None, None, None
        if needs_reference(*upstream):
            return None, *compute_reference_gradients(
                reference.fuse, stacks, ctx.call[1:], needs_gradient, upstream
            )
        backend, tau, weighting, log_space, has_weights, variance_map_count, _ = ctx.call
        grad_weights = upstream[1] if has_weights else None
        # If the variance is not split, noise and disagreement receive the same upstream gradient.
        grad_variance_parts = (
            [upstream[-variance_map_count], upstream[-1]] if variance_map_count else [None, None]
        )
        inputs = [*stacks, grad_weights, upstream[0], *grad_variance_parts]
        gradients = allocate_gradients(stacks, needs_gradient)
        launch(
            backend,
            "fuse_backward",
            None,
            None,
            inputs,
            gradients,
            pack_weighting_settings(tau, weighting, log_space),
        )
        return None, *gradients
