"""Integration of depth maps into a truncated signed distance function (TSDF)."""

import torch
from torch import Tensor

from ..backends import launch, select_backend
from ..backends.reference import tsdf as reference
from ..checks import (
    Numbers,
    check_positive,
    check_shape,
    check_type,
    convert_poses,
    parse_intrinsics,
    parse_numbers,
)
from ..constants import MAX_ATTRIBUTE_COUNT, BackendName


@torch.no_grad()
def integrate_tsdf(
    volume: Tensor,
    depth: Tensor,
    variance: Tensor,
    poses: Tensor,
    intrinsics: Numbers,
    *,
    origin: Numbers,
    voxel_size: float,
    truncation: float,
    attributes: Tensor | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """Add N frames to `volume` in place, in one pass, and return `volume`. This is not differentiable.

    A frame observes a voxel at the nearest pixel, with the weight 1 / variance and the distance
    min(1, (depth − the voxel's z) / `truncation`), which is positive in front of the surface. It does not observe
    distances below −1, nor through pixels whose depth or variance is not finite and positive.

    Attributes have the weight (1 − distance) / variance, so free space does not affect them. The result depends on
    neither the order nor the batching of the frames, except by rounding.

    Args:
        volume: A contiguous float32 tensor [2 + A, X, Y, Z], initially zeros. Its channels are the weighted mean of
            the distance, the sum of its weights, and the weighted means of the A attributes.
        depth: The frames' depth [N, H, W], in metres. For one frame, every tensor may omit N.
        variance: Its variance [N, H, W], in m².
        poses: Rigid transforms [N, 4, 4] from camera (x right, y down, z forward) to world coordinates.
        intrinsics: (fx, fy, cx, cy) or a 3×3 matrix, shared by all frames. Pixel centres are at integer coordinates.
        origin: The world coordinates of the centre of voxel (0, 0, 0).
        voxel_size: The distance between voxel centres, in metres.
        truncation: The unit and limit of the distance, in metres.
        attributes: Values [N, A, H, W] such as colours, with A at most 4. None means that A is 0.
        backend: The implementation.
    """
    _check_volume(volume)
    check_type("depth", depth)
    if depth.dim() not in (2, 3):
        raise ValueError(f"depth must have shape [N, H, W] or [H, W], not {list(depth.shape)}")
    *frames, height, width = depth.shape
    attribute_count = len(volume) - 2
    if attributes is None:
        if attribute_count:
            raise ValueError(f"attributes is None, but volume has {attribute_count} attribute channels")
        attributes = depth.new_empty((*frames, 0, height, width))
    check_shape("depth", depth, depth.shape, volume.device)
    check_shape("variance", variance, depth.shape, volume.device)
    if not frames:
        depth = depth[None]
        variance = variance[None]
        poses = _add_frame_axis(poses, 2)
        attributes = _add_frame_axis(attributes, 3)
    check_shape("attributes", attributes, (len(depth), attribute_count, height, width), volume.device)
    poses = convert_poses("poses", poses, depth.shape[:1], volume)
    camera = parse_intrinsics(intrinsics)
    origin = parse_numbers("origin", origin, 3)
    check_positive("voxel_size", voxel_size)
    check_positive("truncation", truncation)

    inputs = [attributes, poses, depth, variance]
    selected_backend = select_backend(backend, volume, *inputs, resized_to=volume.shape[1:3])
    if depth.numel() == 0:
        return volume
    if selected_backend == "reference":
        reference.integrate_tsdf(
            volume, depth, variance, attributes, poses, camera, origin, voxel_size, truncation
        )
        return volume
    inputs = [tensor.float().contiguous() for tensor in inputs]
    settings = [float(value) for value in (*camera, *origin, voxel_size, truncation, *volume.shape[1:])]
    launch(selected_backend, "integrate_tsdf", None, None, inputs, [volume], settings)
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(volume)  # as in-place torch operations do
    return volume


def _add_frame_axis(tensor: Tensor, frame_dim_count: int) -> Tensor:
    return tensor[None] if isinstance(tensor, Tensor) and tensor.dim() == frame_dim_count else tensor


def _check_volume(volume: Tensor) -> None:
    check_type("volume", volume)
    if volume.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"volume must be float32 or float64, not {volume.dtype}")
    if volume.dim() != 4 or not 2 <= len(volume) <= 2 + MAX_ATTRIBUTE_COUNT:
        raise ValueError(
            f"volume must have shape [2 + A, X, Y, Z] with A from 0 to {MAX_ATTRIBUTE_COUNT}, not {list(volume.shape)}"
        )
    if not volume.is_contiguous():
        raise ValueError(f"volume must be contiguous, but has strides {volume.stride()}")
