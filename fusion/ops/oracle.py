"""The best member at each pixel."""

import torch
from torch import Tensor

from ..backends import launch, select_backend
from ..backends.reference import oracle as reference
from ..checks import check_tensors, get_resize_size
from ..constants import NO_MEMBER, BackendName
from .autograd import allocate_map


def oracle_argmin(
    depths: Tensor, target: Tensor, *, mask: Tensor | None = None, backend: BackendName = "auto"
) -> Tensor:
    """Return the index of the member whose depth is closest to the target at each pixel, as uint8 [B, H, W].

    A tie goes to the first member, and an invalid pixel gets `NO_MEMBER`, which is 255.

    Args:
        depths: The members' depths, [B, M, h, w] with M <= 255. They are read through bilinear interpolation.
        target: The ground-truth depth.
        mask: Excludes the pixels at which it is 0.
        backend: The implementation. "auto" selects the fastest that supports the inputs.
    """
    depths, target, mask = check_tensors({"depths": depths}, {"target": target}, mask, allow_resize=True)
    if depths.shape[1] > NO_MEMBER:
        raise ValueError(f"depths has {depths.shape[1]} members, but uint8 can index only {NO_MEMBER}")
    selected_backend = select_backend(
        backend, depths, target, resized_to=get_resize_size(target.shape, depths)
    )
    if selected_backend == "reference":
        return reference.oracle_argmin(depths, target, mask)
    indices = allocate_map(target, torch.uint8)
    launch(selected_backend, "oracle_argmin", target, mask, [depths], [indices])
    return indices
