"""Fusion of a depth map with those of other views."""

from torch import Tensor

from ..backends import launch
from ..backends.reference import fuse_views as reference
from ..checks import Numbers, check_shape, check_type, convert_poses, parse_intrinsics
from ..constants import BackendName
from .autograd import allocate_map, select_inference_backend


def fuse_views(
    depth: Tensor,
    variance: Tensor,
    source_depths: Tensor,
    source_variances: Tensor,
    relative_poses: Tensor,
    intrinsics: Numbers,
    *,
    max_deviation: float = 3.0,
    correlation: float = 0.0,
    backend: BackendName = "auto",
) -> tuple[Tensor, Tensor]:
    """Blend a view's depth with that of N source views by inverse variance, and return (depth, variance).

    Each pixel is projected into each source by its own depth. The source is sampled bilinearly where its four
    pixels are valid and within 5% of each other, and otherwise at the nearest pixel. That point's z in the target
    camera is a candidate, whose variance is scaled by the square of the slope dz / d(source depth). A source ray
    with a slope below 0.5 gives no candidate: it would repeat the target's own depth with a variance near 0.

    Cameras have x right, y down and z forward. A pixel is valid if its depth and variance are finite and positive.
    Invalid target pixels are returned unchanged. All five tensors may have a leading batch dimension.

    Args:
        depth: The target view's depth [H, W], in metres.
        variance: Its variance [H, W], in m².
        source_depths: The sources' depths [N, H, W]. N may be 0.
        source_variances: Their variances [N, H, W].
        relative_poses: Rigid transforms [N, 4, 4] from each source camera's coordinates to the target camera's.
        intrinsics: (fx, fy, cx, cy) or a 3×3 matrix, shared by all views. Pixel centres are at integer coordinates.
        max_deviation: A candidate is excluded, as occluded or moved, if it differs from `depth` by more than this
            times sqrt(`variance` + its variance).
        correlation: The correlation of any two views' errors, from 0 to 1. With W = Σ 1/σ² and S = Σ 1/σ, the
            returned variance is ((1 − correlation) W + correlation S²) / W².
        backend: The implementation. Only the reference is differentiable, and "auto" selects it where necessary.
    """
    check_type("depth", depth)
    if depth.dim() not in (2, 3):
        raise ValueError(f"depth must have shape [H, W] or [B, H, W], not {list(depth.shape)}")
    *batch, height, width = depth.shape
    check_shape("variance", variance, depth.shape, depth.device)
    check_shape("source_depths", source_depths, (*batch, "N", height, width), depth.device)
    check_shape("source_variances", source_variances, source_depths.shape, depth.device)
    poses = convert_poses("relative_poses", relative_poses, source_depths.shape[:-2], depth)
    camera = parse_intrinsics(intrinsics)
    if not max_deviation > 0:
        raise ValueError(f"max_deviation must be above 0, not {max_deviation}")
    if not 0 <= correlation <= 1:
        raise ValueError(f"correlation must be between 0 and 1, not {correlation}")

    inputs = [depth, variance, source_depths, source_variances, poses]
    selected_backend = select_inference_backend(backend, (height, width), *inputs)
    if not batch:
        inputs = [tensor[None] for tensor in inputs]
    # The kernels read 2×2 pixels of at least one source.
    if selected_backend == "reference" or poses.numel() == 0 or height < 2 or width < 2:
        fused_depth, fused_variance = reference.fuse_views(inputs, camera, max_deviation, correlation)
    else:
        depth, variance, *sources = (tensor.float().contiguous() for tensor in inputs)
        fused_depth = allocate_map(depth)
        fused_variance = allocate_map(depth)
        settings = (*camera, float(max_deviation), float(correlation))
        launch(
            selected_backend,
            "fuse_views",
            None,
            None,
            [*sources, depth, variance],
            [fused_depth, fused_variance],
            settings,
        )
    return (fused_depth, fused_variance) if batch else (fused_depth[0], fused_variance[0])
