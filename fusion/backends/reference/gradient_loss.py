import torch
from torch import Tensor
from torch.nn import functional

from ...constants import MIN_COVERAGE
from .pixels import as_map, divide_sum, mask_invalid_pixels, reduce_image_losses, resize, upcast_tensors


def gradient_loss(
    log_depth: Tensor,
    target: Tensor,
    mask: Tensor | None,
    normaliser: Tensor | None,
    scale_count: int,
    weight: float,
    is_reduced: bool,
) -> Tensor:
    log_depth, target = upcast_tensors(as_map(log_depth), target)
    weights, target = mask_invalid_pixels(mask, target)
    losses = log_depth[:, :0].sum((1, 2))
    if weights.numel() == 0:
        return reduce_image_losses(losses, weights, normaliser, is_reduced)
    planes = torch.stack([weights * target.log(), weights, weights.sign()], 1)
    planes = resize(planes, log_depth.shape[-2:], antialias=True)
    log_target, mass, coverage = planes.unbind(1)
    mass = torch.where(coverage > MIN_COVERAGE, mass, 0.0)
    errors = torch.where(mass > 0, log_depth - divide_sum(log_target, mass), 0.0)
    cell_weights = divide_sum(mass, coverage)
    for _ in range(scale_count):
        for axis in (1, 2):
            length = errors.shape[axis] - 1
            pair_weights = cell_weights.narrow(axis, 0, length).minimum(cell_weights.narrow(axis, 1, length))
            differences = errors.narrow(axis, 0, length) - errors.narrow(axis, 1, length)
            losses = losses + divide_sum(
                (pair_weights * differences.abs()).sum((1, 2)), pair_weights.sum((1, 2))
            )
        errors, cell_weights = (
            divide_sum(_pool(mass * values), _pool(mass)) for values in (errors, cell_weights)
        )
        mass = _pool(mass)
    return reduce_image_losses(weight / scale_count * losses, mass, normaliser, is_reduced)


def _pool(maps: Tensor) -> Tensor:
    return functional.avg_pool2d(maps[:, None], 2, ceil_mode=True)[:, 0]
