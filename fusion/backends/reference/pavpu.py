import torch
from torch import Tensor

from ...constants import DELTA
from .metrics import is_within_ratio, load_prediction


def pavpu_counts(
    depth: Tensor, variance: Tensor, target: Tensor, mask: Tensor | None, log_space: bool
) -> Tensor:
    valid, target, depth, variance = (
        t.flatten(1) for t in load_prediction(depth, variance, target, mask, log_space)
    )
    if valid.numel() == 0:  # an empty tensor has no median
        return valid.new_zeros((len(valid), 4), dtype=torch.int64)
    variance = torch.where(variance.isnan(), torch.inf, variance.clamp_min(0))
    is_certain = variance < torch.where(valid, variance, torch.nan).nanmedian(1, keepdim=True).values
    is_accurate = is_within_ratio(depth, target, DELTA)
    cells = [
        is_accurate & is_certain,
        is_accurate & ~is_certain,
        ~is_accurate & is_certain,
        ~is_accurate & ~is_certain,
    ]
    return torch.stack([(cell & valid).sum(1) for cell in cells], dim=1)
