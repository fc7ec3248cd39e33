import torch
from torch import Tensor

from ...constants import NO_MEMBER
from .pixels import as_map, compute_valid_mask, resize, upcast_tensors


def find_closest_member(depths: Tensor, target: Tensor) -> Tensor:
    """Return the closest member's index, [B, 1, H, W]. A NaN depth has infinite distance."""
    distances = (depths - target[:, None]).abs()
    return torch.where(distances.isnan(), torch.inf, distances).min(1, keepdim=True).indices


def oracle_argmin(depths: Tensor, target: Tensor, mask: Tensor | None) -> Tensor:
    depths, target = upcast_tensors(depths, as_map(target))
    closest = find_closest_member(resize(depths, target.shape[-2:]), target)[:, 0]
    return torch.where(compute_valid_mask(target, mask), closest, NO_MEMBER).to(torch.uint8)
