"""Patch accuracy versus patch uncertainty (PAvPU): how well a variance separates accurate from inaccurate pixels."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..backends import launch, select_backend
from ..backends.reference import pavpu as reference
from ..checks import check_tensors, get_resize_size
from ..constants import BackendName
from .autograd import allocate_map


class PavpuScores(NamedTuple):
    pa: Tensor  # p(accurate | certain)
    pu: Tensor  # p(uncertain | inaccurate)
    pavpu: Tensor  # p(accurate and certain, or inaccurate and uncertain)


def pavpu_counts(
    depth: Tensor,
    variance: Tensor,
    target: Tensor,
    *,
    log_space: bool = False,
    mask: Tensor | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """Count each image's valid pixels by whether they are accurate and whether they are certain, as int64 [B, 4].

    A pixel is accurate if its depth is within a factor of 1.25 of the target. It is certain if its variance is
    below the image's median, which for an even count is the lower middle value. A negative variance counts as 0,
    and NaN counts as infinite.

    The columns are: accurate and certain, accurate and uncertain, inaccurate and certain, and inaccurate and
    uncertain.

    Args:
        depth, variance: The predicted depth and its variance. Each may have any size, and is read through
            bilinear interpolation.
        target: The ground-truth depth.
        log_space: Whether `depth` and `variance` hold the log depth and the log variance that `depth_loss` trains.
        mask: Excludes the pixels at which it is 0.
        backend: The implementation. "auto" selects the fastest that supports the inputs.
    """
    named_maps = {"depth": depth, "variance": variance, "target": target}
    depth, variance, target, mask = check_tensors({}, named_maps, mask, allow_resize=True)
    size = get_resize_size(target.shape, depth, variance)
    selected_backend = select_backend(backend, depth, variance, target, resized_to=size)
    if selected_backend == "reference":
        return reference.pavpu_counts(depth, variance, target, mask, log_space)
    keys = allocate_map(target)
    counts = target.new_empty((target.shape[0], 4), dtype=torch.int64)
    launch(selected_backend, "pavpu_keys", target, mask, [depth, variance], [keys], [float(log_space)])
    launch(selected_backend, "pavpu_select", None, None, [keys], [counts])
    return counts


def pavpu_scores(counts: Tensor) -> PavpuScores:
    """Reduce the results of `pavpu_counts` to three probabilities.

    They are p(accurate | certain), p(uncertain | inaccurate), and the fraction of pixels on which accuracy and
    certainty agree (PAvPU). A probability with a denominator of 0 is NaN.

    Args:
        counts: Pixel counts, [..., 4]. They are summed over the leading dimensions.
    """
    if counts.shape[-1:] != (4,):
        raise ValueError(f"counts must have shape [..., 4], not {list(counts.shape)}")
    totals = counts.reshape(-1, 4).sum(0)
    accurate_certain, _, inaccurate_certain, inaccurate_uncertain = totals.unbind()
    return PavpuScores(
        accurate_certain / (accurate_certain + inaccurate_certain),
        inaccurate_uncertain / (inaccurate_certain + inaccurate_uncertain),
        (accurate_certain + inaccurate_uncertain) / totals.sum(),
    )


def pavpu(
    depth: Tensor,
    variance: Tensor,
    target: Tensor,
    *,
    log_space: bool = False,
    mask: Tensor | None = None,
    backend: BackendName = "auto",
) -> PavpuScores:
    """Return `pavpu_scores` of `pavpu_counts`.

    Args:
        depth, variance, target, log_space, mask, backend: As in `pavpu_counts`.
    """
    return pavpu_scores(
        pavpu_counts(depth, variance, target, log_space=log_space, mask=mask, backend=backend)
    )
