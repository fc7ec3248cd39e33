"""The autograd functions of every loss that is a sum over pixels.

Such a loss can write its gradient in the same pass that computes it. The upstream gradient is not yet known at
that point, so one function rescales in backward while the other speculates on its value.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import launch
from ..backends.reference.meta_loss import meta_loss
from ..backends.reference.nll import nll
from .autograd import (
    allocate_floats,
    allocate_gradients,
    allocate_map,
    compute_reference_gradients,
    is_gradient_required,
    needs_reference,
    reject_double_backward,
    to_dense,
)

_REFERENCES: dict[str, Callable[..., Tensor]] = {"meta_loss": meta_loss, "nll": nll}


class LossCall(NamedTuple):
    """A kernel built on `LossOp` in csrc/ops/op.h, and its launch settings."""

    backend: str
    kernel: str
    settings: tuple[float, ...]
    options: tuple  # the same settings, as the reference takes them
    is_reduced: bool


def compute_pixel_loss(
    call: LossCall,
    target: Tensor,
    mask: Tensor | None,
    normaliser: Tensor | None,
    *inputs: Tensor,
    is_resized: bool = False,
) -> Tensor:
    tensors = (target, mask, normaliser)
    if not is_gradient_required(*inputs):
        loss = _allocate_loss(call, target)
        _launch_loss(call, *tensors, inputs, [None] * len(inputs), loss)
        return loss
    if call.is_reduced and (
        is_resized or (torch.compiler.is_compiling() and _should_rescale_when_compiled(call, inputs))
    ):
        return RescaledGradientLoss.apply(call, *tensors, *inputs)
    return SpeculativeGradientLoss.apply(call, *tensors, *inputs)


def _should_rescale_when_compiled(call: LossCall, inputs: Sequence[Tensor]) -> bool:
    """Return whether a compiled graph, which cannot speculate, should rescale instead of running a second pass.

    Rescaling moves fewer bytes if only one of three stacks requires a gradient. For two maps it moves slightly
    more, but is measured to be faster on the CPU, because it repeats no arithmetic.
    """
    if call.kernel == "nll":
        return inputs[0].device.type == "cpu"
    return sum(tensor.requires_grad for tensor in inputs) == 1


def _allocate_loss(call: LossCall, target: Tensor) -> Tensor:
    return allocate_floats(target) if call.is_reduced else allocate_map(target)


def _launch_loss(
    call: LossCall,
    target: Tensor,
    mask: Tensor | None,
    normaliser: Tensor | None,
    inputs: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    loss: Tensor | None = None,
    *,
    upstream: Tensor | None = None,
    divisor: Tensor | None = None,
    speculated_upstream: Tensor | None = None,
    out_divisor: Tensor | None = None,
) -> None:
    """Launch the kernel. Its input and output lists have four slots for stacks and maps, followed by scalars."""
    padding = [None] * (3 - len(inputs))
    if call.is_reduced:
        kernel_inputs = [*inputs, None, *padding, upstream, divisor, speculated_upstream, normaliser]
        kernel_outputs = [*gradients, None, *padding, loss, out_divisor]
    else:
        kernel_inputs = [*inputs, upstream, *padding, None, None, None, None]
        kernel_outputs = [*gradients, loss, *padding, None, None]
    launch(call.backend, call.kernel, target, mask, kernel_inputs, kernel_outputs, call.settings)


class RescaledGradientLoss(torch.autograd.Function):
    """Write unscaled float32 gradients in forward, and scale them in backward, which is cheap at low resolution."""

    @staticmethod
    def forward(
        ctx: Any,
        call: LossCall,
        target: Tensor,
        mask: Tensor | None,
        normaliser: Tensor | None,
        *inputs: Tensor,
    ) -> Tensor:
        loss = allocate_floats(target)
        divisor = allocate_floats(target)
        gradients = allocate_gradients(inputs, ctx.needs_input_grad[4:], torch.float32)
        _launch_loss(call, target, mask, normaliser, inputs, gradients, loss, out_divisor=divisor)
        ctx.save_for_backward(divisor, *gradients)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        reject_double_backward()
        divisor, *gradients = ctx.saved_tensors
        scale = to_dense(upstream) / divisor
        # Autograd rounds each gradient to its input's dtype.
        return (
            None,
            None,
            None,
            None,
            *(None if gradient is None else gradient * scale for gradient in gradients),
        )


@functools.cache
def _get_last_upstream(kernel: str, device: torch.device) -> Tensor:
    """Return the buffer of the last upstream gradient. It is never freed: a captured CUDA graph may write to it."""
    return torch.ones((), dtype=torch.float32, device=device)


class SpeculativeGradientLoss(torch.autograd.Function):
    """Write the gradient in the forward pass, speculating that the upstream gradient equals the previous one.

    With gradient accumulation, loss scaling or a constant weight, the speculation is correct from the second step.
    Backward launches the kernel again, which compares the two values on the device and exits early if they are
    equal. Otherwise it recomputes the gradient, so speculation never changes a result. Rescaling instead could not
    recover a gradient that had underflowed in float16, which would defeat loss scaling.
    """

    @staticmethod
    def forward(
        ctx: Any,
        call: LossCall,
        target: Tensor,
        mask: Tensor | None,
        normaliser: Tensor | None,
        *inputs: Tensor,
    ) -> Tensor:
        tensors = (target, mask, normaliser)
        loss = _allocate_loss(call, target)
        divisor = normaliser
        ctx.call = call
        ctx.speculation = None
        # A compiled graph cannot transfer ownership of a buffer, so it computes the gradient in backward.
        if not call.is_reduced or torch.compiler.is_compiling():
            divisor = allocate_floats(target) if call.is_reduced else None
            _launch_loss(call, *tensors, inputs, [None] * len(inputs), loss, out_divisor=divisor)
        else:
            if divisor is None:
                divisor = allocate_floats(target)
                launch(call.backend, "valid_count", target, mask, [], [None, None, divisor])
            speculated_upstream = _get_last_upstream(call.kernel, target.device).clone()
            gradients = allocate_gradients(inputs, ctx.needs_input_grad[4:])
            _launch_loss(
                call, *tensors, inputs, gradients, loss, upstream=speculated_upstream, divisor=divisor
            )
            ctx.speculation = speculated_upstream, gradients
        ctx.save_for_backward(target, mask, divisor, *inputs)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        target, mask, divisor, *inputs = ctx.saved_tensors
        call = ctx.call
        needs_gradient = ctx.needs_input_grad[4:]
        if needs_reference(upstream):
            arguments = (target, mask, divisor, *call.options)
            gradients = compute_reference_gradients(
                _REFERENCES[call.kernel], inputs, arguments, needs_gradient, [upstream]
            )
            return None, None, None, None, *gradients
        if ctx.speculation is None:
            speculated_upstream = None
            gradients = allocate_gradients(inputs, needs_gradient)
        else:
            speculated_upstream, gradients = ctx.speculation
            ctx.speculation = None  # autograd may accumulate in place
            if upstream.is_cpu and upstream.item() == speculated_upstream.item():
                return None, None, None, None, *gradients
            _get_last_upstream(call.kernel, target.device).copy_(upstream)
        _launch_loss(
            call,
            target,
            mask,
            None,
            inputs,
            gradients,
            upstream=upstream,
            divisor=divisor,
            speculated_upstream=speculated_upstream,
        )
        return None, None, None, None, *gradients
