"""The loss that trains a meta-model to weight an ensemble."""

from torch import Tensor

from ..backends import select_backend
from ..backends.reference import meta_loss as reference
from ..checks import check_factor, check_tensors, check_weighting, get_resize_size, merge_pixel_weight
from ..constants import BackendName, Reduction, Weighting
from .fuse import pack_weighting_settings
from .normaliser import PIXELS, resolve_normaliser
from .pixel_loss import LossCall, compute_pixel_loss


def meta_loss(
    logits: Tensor,
    depths: Tensor,
    variances: Tensor,
    target: Tensor,
    *,
    enlarge: bool = False,
    tau: float = 1.0,
    weighting: Weighting = "scaled",
    log_space: bool = False,
    alpha: float = 1.0,
    beta: float = 0.01,
    gamma: float = 1e-4,
    weight: float = 1.0,
    mask: Tensor | None = None,
    pixel_weight: Tensor | None = None,
    reduction: Reduction = "mean",
    normaliser: Tensor | float | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """Return the loss for a meta-model, a network whose `logits` weight the members of an ensemble.

    With λ and d̂ the weights and the depth that `fuse` returns, it is the mean over valid pixels of three terms:
    the squared error α (d̂ − target)², the cross-entropy −β ln λ of the member closest to the target (the one
    that `oracle_argmin` selects), and the weights' entropy −γ Σ λ ln λ.

    Args:
        logits, depths, variances: As in `fuse`, each [B, M, H, W].
        target: The ground-truth depth.
        enlarge: Whether `logits`, `depths` and `variances` may each have a size other than the target's. They
            are then read through bilinear interpolation, and their gradients have the inputs' sizes.
        tau, weighting, log_space: As in `fuse`. With `log_space`, the closest member is the closest in log depth.
        alpha, beta, gamma: The factors α, β and γ of the three terms.
        weight: A factor of the loss, applied inside the kernel.
        mask, pixel_weight, reduction, normaliser: As in `gnll`.
        backend: The implementation. "auto" selects the fastest that supports the inputs.
    """
    is_unbatched = isinstance(target, Tensor) and target.dim() == 2
    named_stacks = {"logits": logits, "depths": depths, "variances": variances}
    logits, depths, variances, target, mask = check_tensors(named_stacks, {"target": target}, mask, enlarge)
    check_weighting(tau, weighting)
    check_factor("weight", weight)
    mask = merge_pixel_weight(mask, pixel_weight, target)
    divisor = resolve_normaliser(normaliser, reduction, PIXELS, target)
    stacks = (logits, depths, variances)
    factors = (float(weight * alpha), float(weight * beta), float(weight * gamma))
    is_reduced = reduction != "none"
    options = (tau, weighting, log_space, *factors, is_reduced)
    size = get_resize_size(target.shape, *stacks) if enlarge else ()
    selected_backend = select_backend(backend, *stacks, target, mask=mask, resized_to=size)
    if selected_backend == "reference":
        loss = reference.meta_loss(logits, depths, variances, target, mask, divisor, *options)
    else:
        settings = (*pack_weighting_settings(tau, weighting, log_space), *factors)
        call = LossCall(selected_backend, "meta_loss", settings, options, is_reduced)
        loss = compute_pixel_loss(call, target, mask, divisor, *stacks, is_resized=len(size) > 0)
    return loss[0] if is_unbatched and not is_reduced else loss
