"""The standard depth metrics, of one prediction or of every rule for fusing an ensemble."""

import torch
from torch import Tensor

from ..backends import launch, select_backend
from ..backends.reference import metrics as reference
from ..checks import check_tensors, check_weighting, get_resize_size
from ..constants import METRIC_NAMES, RULE_NAMES, BackendName, Weighting
from .autograd import allocate_floats
from .fuse import pack_weighting_settings


def depth_metrics(
    depth: Tensor,
    target: Tensor,
    *,
    log_space: bool = False,
    mask: Tensor | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """Return each image's metrics over its valid pixels: [B, 10] in the order of `METRIC_NAMES`, with no gradient.

    With the error e = depth − target and the log error g = ln max(depth, 1e-6) − ln target, the columns are:

    - `sirmse`: the standard deviation of g.
    - `rmse` and `mae`: sqrt(mean e²) and mean |e|.
    - `rel` and `sq_rel`: the means of |e| / target and of e² / target.
    - `rmse_log` and `log10`: sqrt(mean g²) and mean |g| / ln 10.
    - `delta1` to `delta3`: the fractions of pixels within a factor of 1.25, 1.25² and 1.25³ of the target.

    An image with no valid pixel gets a row of NaN.

    Args:
        depth, target: The predicted and the ground-truth depth. `depth` may have any size, and is read through
            bilinear interpolation.
        log_space: Whether `depth` holds log depth. `target` is in metres all the same.
        mask: Excludes the pixels at which it is 0.
        backend: The implementation. "auto" selects the fastest that supports the inputs.
    """
    depth, target, mask = check_tensors({}, {"depth": depth, "target": target}, mask, allow_resize=True)
    selected_backend = select_backend(backend, depth, target, resized_to=get_resize_size(target.shape, depth))
    if selected_backend == "reference":
        return reference.depth_metrics(depth, target, mask, log_space)
    metrics = allocate_floats(target, target.shape[0], len(METRIC_NAMES))
    launch(selected_backend, "depth_metrics", target, mask, [depth], [metrics], [float(log_space)])
    return metrics


def compare_rules(
    logits: Tensor,
    depths: Tensor,
    variances: Tensor,
    target: Tensor,
    *,
    tau: float = 1.0,
    weighting: Weighting = "scaled",
    category: Tensor | None = None,
    mask: Tensor | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """Return `depth_metrics` of seven rules for fusing an ensemble, computed in one pass, as [B, 7, 10].

    The rules, in the order of `RULE_NAMES`, are:

    - `meta`: `fuse` with `logits`.
    - `base`: member 0 alone.
    - `mean`: the members' mean.
    - `softmax_precision`: weights of softmax(1 / σ²).
    - `inverse_variance`: weights in proportion to 1 / σ².
    - `category_oracle`: the member at index `category`, or NaN if that index is out of range.
    - `pixel_oracle`: the member that is closest to the target at each pixel.

    Args:
        logits, depths, variances: As in `fuse`, each [B, M, h, w] of any size.
        target: The ground-truth depth.
        tau, weighting: As in `fuse`. They apply to the `meta` rule.
        category: A member index per image, as integers of shape [B]. None selects member 0.
        mask: Excludes the pixels at which it is 0.
        backend: The implementation. "auto" selects the fastest that supports the inputs.
    """
    named_stacks = {"logits": logits, "depths": depths, "variances": variances}
    logits, depths, variances, target, mask = check_tensors(
        named_stacks, {"target": target}, mask, allow_resize=True
    )
    check_weighting(tau, weighting)
    category = _validate_category(category, depths)
    size = get_resize_size(target.shape, logits, depths, variances)
    selected_backend = select_backend(backend, logits, depths, variances, target, resized_to=size)
    if selected_backend == "reference":
        return reference.compare_rules(logits, depths, variances, target, mask, category, tau, weighting)
    metrics = allocate_floats(target, target.shape[0], len(RULE_NAMES), len(METRIC_NAMES))
    inputs = [logits, depths, variances, category]
    launch(
        selected_backend,
        "compare_rules",
        target,
        mask,
        inputs,
        [metrics],
        pack_weighting_settings(tau, weighting),
    )
    return metrics


def _validate_category(category: Tensor | None, depths: Tensor) -> Tensor:
    if category is None:
        return depths.new_zeros(depths.shape[0], dtype=torch.int64)
    if not isinstance(category, Tensor) or category.is_floating_point():
        raise TypeError("category must be a tensor of integers")
    if category.shape != depths.shape[:1]:
        raise ValueError(f"category must have shape [{depths.shape[0]}], not {list(category.shape)}")
    if category.device != depths.device:
        raise ValueError(f"category is on {category.device}, but depths is on {depths.device}")
    return category.long()
