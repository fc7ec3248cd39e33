"""Negative log-likelihoods of a depth under a predicted spread."""

import math
from typing import get_args

from torch import Tensor

from ..backends import select_backend
from ..backends.reference import nll as reference
from ..checks import check_factor, check_positive, check_tensors, get_resize_size, merge_pixel_weight
from ..constants import BackendName, Likelihood, Reduction
from .normaliser import PIXELS, resolve_normaliser
from .pixel_loss import LossCall, compute_pixel_loss

_LIKELIHOODS = get_args(Likelihood)


def gnll(
    depth: Tensor,
    variance: Tensor,
    target: Tensor,
    *,
    log_variance: bool = False,
    eps: float = 1e-6,
    beta: float = 0.0,
    weight: float = 1.0,
    mask: Tensor | None = None,
    pixel_weight: Tensor | None = None,
    reduction: Reduction = "mean",
    normaliser: Tensor | float | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """Return the Gaussian negative log-likelihood (NLL) of a depth map: ½ ((depth − target)² / σ² + ln σ²).

    The variance comes before the target. For torch's argument order, use `gaussian_nll_loss`.

    Args:
        depth, variance: The predicted depth and its variance σ². Each may have any size: it is read through
            bilinear interpolation, and its gradient has the input's size.
        target: The ground-truth depth.
        log_variance: Whether `variance` holds ln σ². The result is that of passing `variance.exp()`, without
            the extra pass over memory, and without overflow.
        eps: The minimum σ². A smaller variance gets the gradient at `eps`, and only if descent would increase it.
        beta: Multiplies each pixel's loss by (σ²)^β, a factor that is not differentiated. This is β-NLL, which
            keeps a network from underfitting the pixels with high predicted variance.
        weight: A factor of the loss, applied inside the kernel.
        mask: Excludes the pixels at which it is 0.
        pixel_weight: A map of the target's size that multiplies each pixel's loss, and is not differentiated. A
            pixel is excluded unless its weight is above 0, and the mean divides by the sum of the weights.
        reduction: The mean or the sum over valid pixels, or "none" for a map with 0 at invalid pixels.
        normaliser: Replaces the divisor of the mean: a scalar, or a result of `compute_normaliser`.
        backend: The implementation. "auto" selects the fastest that supports the inputs.
    """
    maps = {"depth": depth, "variance": variance, "target": target}
    likelihood: Likelihood = "log_variance" if log_variance else "gaussian"
    return _compute_nll(
        maps, likelihood, eps, beta, weight, mask, pixel_weight, reduction, normaliser, backend
    )


def laplace_nll(
    depth: Tensor,
    scale: Tensor,
    target: Tensor,
    *,
    eps: float = 1e-6,
    weight: float = 1.0,
    mask: Tensor | None = None,
    pixel_weight: Tensor | None = None,
    reduction: Reduction = "mean",
    normaliser: Tensor | float | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """Return the Laplace negative log-likelihood, |depth − target| / scale + ln scale.

    Args:
        depth, scale, target: The predicted depth, its Laplace scale and the ground-truth depth.
        eps: The minimum scale.
        weight, mask, pixel_weight, reduction, normaliser, backend: As in `gnll`.
    """
    maps = {"depth": depth, "scale": scale, "target": target}
    return _compute_nll(maps, "laplace", eps, 0.0, weight, mask, pixel_weight, reduction, normaliser, backend)


def _compute_nll(
    maps: dict[str, Tensor],
    likelihood: Likelihood,
    eps: float,
    beta: float,
    weight: float,
    mask: Tensor | None,
    pixel_weight: Tensor | None,
    reduction: Reduction,
    normaliser: Tensor | float | None,
    backend: str,
) -> Tensor:
    depth, spread, target, mask = check_tensors({}, maps, mask, allow_resize=True)
    check_positive("eps", eps)
    check_factor("weight", weight)
    mask = merge_pixel_weight(mask, pixel_weight, target)
    divisor = resolve_normaliser(normaliser, reduction, PIXELS, target)
    size = get_resize_size(target.shape, depth, spread)
    selected_backend = select_backend(backend, depth, spread, target, mask=mask, resized_to=size)
    options = (likelihood, float(eps), float(beta), float(weight), 0.0, reduction != "none")
    if selected_backend == "reference":
        loss = reference.nll(depth, spread, target, mask, divisor, *options)
    else:
        call = create_nll_call(selected_backend, *options)
        loss = compute_pixel_loss(call, target, mask, divisor, depth, spread, is_resized=len(size) > 0)
    return loss[0] if reduction == "none" and maps["depth"].dim() == 2 else loss


def create_nll_call(
    backend: str,
    likelihood: Likelihood,
    eps: float,
    beta: float,
    weight: float,
    constant: float,
    is_reduced: bool,
) -> LossCall:
    """Return a call of the `nll` kernel, with the settings of `Nll` in csrc/ops/nll.h."""
    floor = math.log(eps) if likelihood == "log_variance" else eps
    factor = weight if likelihood == "laplace" else 0.5 * weight
    likelihood_index = float(_LIKELIHOODS.index(likelihood))
    settings = (likelihood_index, eps, floor, beta, factor, weight * constant)
    return LossCall(
        backend, "nll", settings, (likelihood, eps, beta, weight, constant, is_reduced), is_reduced
    )
