"""Helpers shared by the operations' autograd functions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import get_fallback_reason, select_backend


def is_gradient_required(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def select_inference_backend(backend: str, size: Sequence[int], *tensors: Tensor) -> str:
    """`select_backend` for an operation that resamples to `size`, and whose kernels have no backward pass."""
    selected_backend = select_backend(backend, *tensors, resized_to=size)
    if selected_backend == "reference" or not is_gradient_required(*tensors):
        return selected_backend
    if backend != "auto":
        raise RuntimeError(f"backend {backend!r} cannot run: gradients require the reference back end")
    return "reference"


def allocate_map(like: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    shape = like.shape
    return like.new_empty((shape[0], shape[-2], shape[-1]), dtype=dtype)


def allocate_floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def allocate_gradients(
    inputs: Sequence[Tensor], needs_gradient: Sequence[bool], dtype: torch.dtype | None = None
) -> list[Tensor | None]:
    """Allocate uninitialised gradients in the memory format of `inputs`, so that autograd need not copy them."""
    return [
        torch.empty_like(tensor, dtype=dtype, memory_format=_get_memory_format(tensor)) if is_needed else None
        for tensor, is_needed in zip(inputs, needs_gradient, strict=True)
    ]


def _get_memory_format(tensor: Tensor) -> torch.memory_format:
    is_channels_last = tensor.dim() == 4 and tensor.shape[1] > 1 and tensor.stride(1) == 1
    return torch.channels_last if is_channels_last else torch.contiguous_format


def reject_double_backward() -> None:
    """Raise under `create_graph=True`. `once_differentiable` would silently drop a gradient penalty's gradient."""
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError("the fused kernels do not support double backward: pass backend='reference'")


def needs_reference(*upstream: Tensor | None) -> bool:
    """Return whether the kernels cannot read `upstream`, as under `is_grads_batched=True`."""
    reject_double_backward()
    return not torch.compiler.is_compiling() and get_fallback_reason(upstream) is not None


def compute_reference_gradients(
    reference: Callable[..., Any],
    inputs: Sequence[Tensor],
    arguments: Sequence[Any],
    needs_gradient: Sequence[bool],
    upstream: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Recompute `reference(*inputs, *arguments)`, and return its vector-Jacobian product with `upstream`."""
    backward = torch.func.vjp(
        lambda *tensors: _select_used_outputs(reference(*tensors, *arguments), upstream), *inputs
    )[1]
    gradients = backward(tuple(to_dense(gradient) for gradient in upstream if gradient is not None))
    return [
        gradient if is_needed else None for gradient, is_needed in zip(gradients, needs_gradient, strict=True)
    ]


def _select_used_outputs(results: Any, upstream: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """Return the `results` that have an upstream gradient."""
    results = results if isinstance(results, tuple) else (results,)
    return tuple(result for result, gradient in zip(results, upstream, strict=True) if gradient is not None)


def to_dense(gradient: Tensor) -> Tensor:
    """Return `gradient` in strided layout. `to_dense` fails under `torch.vmap`, and `layout` is not traceable."""
    return (
        gradient if torch.compiler.is_compiling() or gradient.layout == torch.strided else gradient.to_dense()
    )
