from torch import Tensor

from .pixels import compute_image_mean, mask_invalid_pixels, reduce_image_losses, reduce_losses
from .silog import compute_silog


def depth_loss(
    log_depth: Tensor,
    log_variance: Tensor,
    target: Tensor,
    mask: Tensor | None,
    normaliser: Tensor | None,
    beta: float,
    nll_weight: float,
    sirmse_weight: float,
    is_reduced: bool,
    return_terms: bool,
) -> tuple[Tensor, ...]:
    weights, target, log_depth, log_variance = mask_invalid_pixels(mask, target, log_depth, log_variance)
    pixel_divisor, image_divisor = (None, None) if normaliser is None else normaliser.unbind()

    error = log_depth - target.log()
    log_beta_weight = beta * log_variance.detach()
    per_pixel = 0.5 * (
        error.square() * (log_beta_weight - log_variance).exp() + log_variance * log_beta_weight.exp()
    )
    if is_reduced:
        nll = nll_weight * reduce_losses(per_pixel, weights, pixel_divisor, is_reduced)
    else:
        nll = nll_weight * compute_image_mean(per_pixel, weights)
    per_image = compute_silog(error, weights, 1.0)
    sirmse = sirmse_weight * reduce_image_losses(per_image, weights, image_divisor, is_reduced)
    return (nll, sirmse) if return_terms else (nll + sirmse,)
