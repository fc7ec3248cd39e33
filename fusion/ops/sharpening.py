"""Edge-preserving filtering and upsampling of depth."""

from collections.abc import Sequence

from torch import Tensor

from ..backends import launch
from ..backends.reference import sharpening as reference
from ..backends.reference.pixels import as_map
from ..checks import check_image, check_integer, check_positive, check_size, check_tensors
from ..constants import BackendName
from .autograd import allocate_floats, allocate_map, select_inference_backend

_MAX_PASS_COUNT = 8
_EDGE_MAP_COUNT = 5  # `EdgeMap` in csrc/ops/sharpening.h
# The gradient at the centre of an edge is multiplied by a quarter of this value.
_STEEPNESS = 12.0


def joint_bilateral_filter(
    depth: Tensor,
    image: Tensor,
    dilations: Sequence[int] = (4, 2, 1),
    *,
    colour_distance: float = 0.15,
    backend: BackendName = "auto",
) -> Tensor:
    """Move the edges of `depth` to those of `image`, and return the depth as [B, H, W].

    Each pass replaces a pixel's log depth by the weighted mean of its dilated 3×3 window. A neighbour at colour
    distance c has the weight (1 + c² / colour_distance²)⁻². The colours are averaged over 3×3 pixels first, which
    keeps fine texture out of the depth. Log depth is extrapolated past the border, which preserves slopes.

    Args:
        depth: The positive depth.
        image: The guide image [B, 3, h, w], of any size. It is resized to that of `depth` with antialiasing.
        dilations: The dilation of each of 1 to 8 passes, in pixels of `depth`. Each is less than its shorter side.
        colour_distance: The distance at which a weight falls to a quarter. The default suits RGB in [0, 1].
        backend: The implementation. Only the reference is differentiable, and "auto" selects it where necessary.
    """
    depth = as_map(check_tensors({}, {"depth": depth})[0])
    check_image(image, depth)
    check_positive("colour_distance", colour_distance)
    if not 1 <= len(dilations) <= _MAX_PASS_COUNT:
        raise ValueError(f"dilations must have 1 to {_MAX_PASS_COUNT} entries, not {len(dilations)}")
    for dilation in dilations:
        check_integer("dilations", dilation, 0, min(depth.shape[1:]) - 1)
    selected_backend = select_inference_backend(backend, depth.shape[1:], depth, image)
    if selected_backend == "reference":
        return reference.joint_bilateral_filter(depth, image, dilations, colour_distance)
    result = allocate_map(depth)
    inputs = [image, depth.float().contiguous()]
    settings = [float(setting) for setting in (colour_distance, len(dilations), *dilations)]
    launch(selected_backend, "joint_bilateral_filter", None, None, inputs, [result], settings)
    return result


def steepen_edges(
    depth: Tensor,
    radius: int = 3,
    *,
    size: Sequence[int] | None = None,
    threshold: float = 0.1,
    backend: BackendName = "auto",
) -> Tensor:
    """Upsample `depth` with steep edges, and return it as [B, H, W].

    Near an edge, each pixel is blended towards the closer of its window's minimum and maximum. The blend is of
    inverse depth, where a pixel on a plane is the midpoint of the two extremes and is therefore unchanged.

    Args:
        depth: The positive depth.
        radius: The radius of the window, in pixels of `depth`. It is less than its shorter side.
        size: The (height, width) of the result. None keeps that of `depth`.
        threshold: The range of log depth within a window above which it contains an edge.
        backend: As in `joint_bilateral_filter`.
    """
    depth = as_map(check_tensors({}, {"depth": depth})[0])
    size = depth.shape[1:] if size is None else size
    check_size(size, depth)
    check_integer("radius", radius, 0, min(depth.shape[1:]) - 1)
    check_positive("threshold", threshold)
    selected_backend = select_inference_backend(backend, size, depth)
    if selected_backend == "reference":
        return reference.steepen_edges(depth, size, radius, _STEEPNESS, threshold)
    depth = depth.float().contiguous()
    image_count, height, width = depth.shape
    maps = allocate_floats(depth, image_count, _EDGE_MAP_COUNT, height, width)
    result = allocate_floats(depth, image_count, *size)
    settings = (float(radius), _STEEPNESS, float(threshold))
    launch(selected_backend, "edge_candidates", None, None, [depth.amax((1, 2)), depth], [maps], settings)
    launch(selected_backend, "blend_edges", None, None, [maps], [result])
    return result
