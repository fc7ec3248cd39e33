"""A fused replacement for torch's Gaussian negative log-likelihood, for any regression."""

import math

import torch
from torch import Tensor

from ..backends import select_backend
from ..backends.reference import nll as reference
from ..checks import FLOATS
from ..constants import BackendName
from .nll import create_nll_call
from .pixel_loss import compute_pixel_loss

_MIN_EPS = torch.finfo(torch.float32).tiny  # the kernels' logarithm needs a normal number
_MIN_ROW_LENGTH = 4096  # kernels partition by row first, so shorter rows underfill their chunks


def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
    *,
    backend: BackendName = "auto",
) -> Tensor:
    """Return the Gaussian NLL, as a drop-in replacement for `torch.nn.functional.gaussian_nll_loss`.

    It has torch's argument order, shapes, broadcasting, values, gradients and result dtype. Unlike `gnll`, it
    takes the target before the variance, and every element is valid, regardless of its target.

    A negative variance raises `ValueError` on the CPU, as it does in torch. On a GPU and in compiled code it gives
    a loss and gradients of NaN instead, because the check would synchronise with the device.

    Args:
        input: The predicted means.
        target: The observed values, broadcastable to `input`.
        var: The predicted variances, or one number. A tensor may lack the last dimension of `input`, or have
            size 1 in one dimension.
        full: Whether to add the constant ½ ln 2π.
        eps: The minimum variance.
        reduction: "none", "mean" or "sum".
        backend: The implementation. "auto" selects the fastest that supports the inputs.

    Example:
        >>> mean, log_variance = model(features).unbind(-1)
        >>> gaussian_nll_loss(mean, target, log_variance.exp()).backward()
    """
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{reduction} is not valid: reduction must be none, mean or sum")
    if isinstance(var, Tensor):
        var = _align_variance(var, input)
    elif var < 0:
        raise ValueError("var has negative entry/entries")
    else:
        var = input.new_full((), var, dtype=torch.result_type(input, 1.0)).expand(input.shape)

    tensors = [input, var, target]
    if not input.shape == var.shape == target.shape:
        tensors = list(torch.broadcast_tensors(*tensors))
    dtype = _get_result_dtype(input, target, var)
    tensors = [
        t if t.dtype in FLOATS and t.device == input.device else t.to(input.device, dtype) for t in tensors
    ]
    constant = 0.5 * math.log(2 * math.pi) if full else 0.0
    loss = _compute_loss(tensors[0], tensors[1], tensors[2], float(eps), constant, reduction, backend)

    can_read_values = loss.is_cpu and not torch.compiler.is_compiling()
    if can_read_values and (reduction == "none" or math.isnan(loss.item())) and (var < 0).any():
        raise ValueError("var has negative entry/entries")
    return loss if loss.dtype == dtype else loss.to(dtype)


def _align_variance(var: Tensor, input: Tensor) -> Tensor:
    """Make `var` broadcastable. As in torch, it may lack the last dimension or have size 1 in one dimension."""
    if var.shape == input.shape:
        return var
    if var.shape == input.shape[:-1]:
        return var.unsqueeze(-1)
    if (
        var.dim() == input.dim()
        and sum(v for v, i in zip(var.shape, input.shape, strict=True) if v != i) == 1
    ):
        return var
    raise ValueError(f"var is of incorrect size: {list(var.shape)} does not match input, {list(input.shape)}")


def _get_result_dtype(input: Tensor, target: Tensor, var: Tensor) -> torch.dtype:
    dtype = input.dtype
    if not dtype == target.dtype == var.dtype:
        # In type promotion, a 0-dimensional float does not widen a tensor with dimensions.
        is_weak = target.dim() == 0 and input.dim() > 0 and input.is_floating_point()
        dtype = torch.promote_types(dtype if is_weak else torch.promote_types(dtype, target.dtype), var.dtype)
    if dtype.is_complex:
        raise TypeError(f"input, target and var must be real, not {dtype}")
    if not dtype.is_floating_point:
        return torch.get_default_dtype()
    is_widened = input.is_cuda and torch.is_autocast_enabled("cuda")  # as autocast runs `log` and `pow`
    return torch.promote_types(dtype, torch.float32) if is_widened else dtype


def _compute_loss(
    mean: Tensor, variance: Tensor, target: Tensor, eps: float, constant: float, reduction: str, backend: str
) -> Tensor:
    """Return the loss of three tensors of the same shape."""
    selected_backend = select_backend(backend, mean, variance, target)
    element_count = mean.numel()
    if selected_backend == "reference" or eps < _MIN_EPS:
        loss = reference.nll(
            mean, variance, target, None, None, "torch", eps, 0.0, 1.0, constant, reduction != "none"
        )
        return loss / element_count if reduction == "mean" else loss

    if target.requires_grad and torch.is_grad_enabled():  # the kernel has no gradient for its target
        mean = mean.float() - target.float()
        target = target.new_zeros(()).expand(target.shape)
    call = create_nll_call(selected_backend, "torch", eps, 0.0, 1.0, constant, reduction != "none")
    maps = _as_maps(target, mean, variance)
    if reduction == "none":
        return compute_pixel_loss(call, maps[0], None, None, *maps[1:]).view(mean.shape)
    normaliser = target.new_full((1,), element_count if reduction == "mean" else 1, dtype=torch.float32)
    return compute_pixel_loss(call, maps[0], None, normaliser, *maps[1:])


def _as_maps(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Reshape `tensors` to [rows, H, W] for the kernels. Channel slices of a network's output are not copied."""
    shape = tensors[0].shape
    row_count = shape[0] if len(shape) > 1 and tensors[0].numel() >= _MIN_ROW_LENGTH * shape[0] else 1
    if len(shape) == 3 and row_count == shape[0]:
        return tensors
    return tuple(tensor.reshape(row_count, 1, -1) for tensor in tensors)
