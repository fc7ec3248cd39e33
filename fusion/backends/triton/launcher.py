"""Grid sizing and launching of the Triton kernels, and of the reductions of their partial sums."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ..views import RESIZED_TENSOR_COUNTS, Tensors, as_view, get_launch_extent, get_resized_input_sizes
from . import (
    depth_loss,
    fuse,
    fuse_views,
    gradient_loss,
    meta_loss,
    metrics,
    nll,
    oracle,
    pavpu,
    pixels,
    resize,
    sharpening,
    silog,
    tsdf,
    uncertainty,
)


class Kernel(NamedTuple):
    """A kernel with the traits of `PixelOp` in csrc/ops/op.h."""

    function: Any
    pixels_per_thread: int  # halved as the member count grows
    total_count: int = 0
    term_count: int = 0  # reduced over the batch, into the last `term_count + 1` outputs
    finalizer: Any = None  # writes the remaining outputs
    rule_count: int = 1
    warp_count: int = 4
    has_normaliser: bool = False  # as its last input
    tuple_start: int | None = None  # the settings from this index are passed as one tuple


KERNELS = {
    "valid_count": Kernel(
        pixels.valid_count, 32, total_count=1, term_count=1, finalizer=pixels.finalize_valid_count
    ),
    "fuse": Kernel(fuse.fuse, 4),
    "fuse_backward": Kernel(fuse.fuse_backward, 2, warp_count=8),
    "meta_loss": Kernel(
        meta_loss.meta_loss, 2, total_count=2, term_count=1, warp_count=8, has_normaliser=True
    ),
    "nll": Kernel(nll.nll, 8, total_count=2, term_count=1, warp_count=8, has_normaliser=True),
    "depth_loss": Kernel(
        depth_loss.depth_loss,
        8,
        total_count=4,
        term_count=2,
        finalizer=depth_loss.finalize_depth_loss,
        has_normaliser=True,
    ),
    "depth_loss_backward": Kernel(depth_loss.depth_loss_backward, 8),
    "oracle_argmin": Kernel(oracle.oracle_argmin, 4),
    "silog": Kernel(
        silog.silog, 16, total_count=3, term_count=1, finalizer=silog.finalize_silog, has_normaliser=True
    ),
    "silog_backward": Kernel(silog.silog_backward, 8),
    "depth_metrics": Kernel(
        metrics.depth_metrics, 8, metrics.TOTAL_COUNT.value, finalizer=metrics.finalize_metrics, warp_count=8
    ),
    "compare_rules": Kernel(
        metrics.compare_rules,
        4,
        metrics.TOTAL_COUNT.value,
        finalizer=metrics.finalize_metrics,
        rule_count=metrics.RULE_COUNT.value,
    ),
    "pavpu_keys": Kernel(pavpu.pavpu_keys, 8),
    "uncertainty_sums": Kernel(
        uncertainty.uncertainty_sums,
        8,
        uncertainty.TOTAL_COUNT.value,
        finalizer=uncertainty.finalize_uncertainty_sums,
        tuple_start=2,
    ),
    "uncertainty_histograms": Kernel(uncertainty.uncertainty_histograms, 4),
    "blend_edges": Kernel(sharpening.blend_edges, 4),
}
# The operations that launch several kernels. Each takes the arguments of `launch` from `target` on.
_PROGRAMS: dict[str, Callable[..., None]] = {
    "pavpu_select": lambda _target, _mask, inputs, outputs, _: pavpu.pavpu_select(*inputs, *outputs),
    "gradient_loss": gradient_loss.gradient_loss,
    "fuse_views": lambda _target, _mask, inputs, outputs, settings: fuse_views.fuse_views(
        inputs, outputs, settings
    ),
    "integrate_tsdf": lambda _target, _mask, inputs, outputs, settings: tsdf.integrate_tsdf(
        inputs, outputs[0], settings
    ),
    "joint_bilateral_filter": lambda _target, _mask, inputs, outputs, settings: (
        sharpening.joint_bilateral_filter(inputs[0], inputs[1], outputs[0], settings)
    ),
    "edge_candidates": lambda _target, _mask, inputs, outputs, settings: sharpening.edge_candidates(
        inputs[0], inputs[1], outputs[0], settings
    ),
}
_RESIZED_BLOCK = 256
_MEMBER_PIXELS_PER_THREAD = 24  # more than this spills registers
_BAND_ROWS = 16
_BAND_WARPS = 2  # narrow programs leave few threads idle at the end of a row
_GRADIENT_BLOCK = 128


def get_unavailable_reason(device: torch.device) -> str | None:
    if triton.knobs.runtime.interpret and device.type == "cpu":
        return None
    if device.type != "cuda":
        return f"the tensors are on {device}" if torch.cuda.is_available() else "torch sees no GPU"
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Triton compiles its launcher here, and may lack a compiler or headers
        return f"Triton cannot start: {error}"
    return None


def launch(
    kernel: str,
    target: Tensor | None,
    mask: Tensor | None,
    inputs: Tensors,
    outputs: Tensors,
    settings: Sequence[float],
) -> None:
    first_tensor, image_count, member_count, height, width = get_launch_extent(
        kernel, target, inputs, outputs
    )
    with torch.cuda.device(first_tensor.get_device()) if first_tensor.is_cuda else contextlib.nullcontext():
        if kernel in _PROGRAMS:
            materialised = [None if tensor is None else as_view(tensor)[0] for tensor in inputs]
            _PROGRAMS[kernel](target, mask, materialised, outputs, settings)
            return
        sizes = get_resized_input_sizes(kernel, inputs, height, width)
        input_views = [
            *([] if target is None else _create_views([target, mask])),
            *_create_views(inputs, sizes),
        ]
        output_views = _create_views(outputs)
        if not sizes or not _iterates_over_rows(KERNELS[kernel]):
            grid = _compute_flat_grid(
                KERNELS[kernel], member_count, (height, width) if sizes else (height * width,)
            )
            _run_kernel(KERNELS[kernel], first_tensor, image_count, grid, input_views, output_views, settings)
            return

        row_count = min(_BAND_ROWS, triton.next_power_of_2(height))
        band_count = triton.cdiv(height, row_count)
        block = 32 * _BAND_WARPS
        pending_reductions = []
        for index, size in sizes.items():
            if index < RESIZED_TENSOR_COUNTS[kernel][1] and output_views[index] is not None:
                sums = first_tensor.new_empty(
                    (image_count, member_count, size[0] + 2 * band_count, width), dtype=torch.float32
                )
                pending_reductions.append((sums, (*output_views[index], *size)))
                output_views[index] = (*as_view(sums), *size)
        geometry = (height, width, row_count)
        grid = Grid(
            band_count * triton.cdiv(width, block), geometry, (member_count, block, row_count), _BAND_WARPS
        )
        _run_kernel(KERNELS[kernel], first_tensor, image_count, grid, input_views, output_views, settings)
        for sums, gradient in pending_reductions:
            program_count = (
                image_count * member_count * triton.cdiv(gradient[4] * gradient[5], _GRADIENT_BLOCK)
            )
            resize.add_bands[(program_count,)](sums, gradient, geometry, member_count, _GRADIENT_BLOCK)


def _create_views(tensors: Tensors, sizes: dict[int, tuple[int, int]] | None = None) -> list[Any]:
    return [
        None if tensor is None else as_view(tensor) + (sizes.get(index, ()) if sizes else ())
        for index, tensor in enumerate(tensors)
    ]


class Grid(NamedTuple):
    chunk_count: int  # programs per image
    geometry: tuple[int, ...]  # as `locate_block` or `locate_row` takes it
    constants: tuple[int, ...]
    warp_count: int


def _iterates_over_rows(kernel: Kernel) -> bool:
    return "ROW_COUNT" in kernel.function.arg_names


def _compute_flat_grid(kernel: Kernel, member_count: int, geometry: tuple[int, ...]) -> Grid:
    per_thread = kernel.pixels_per_thread
    while member_count > 1 and per_thread > 1 and per_thread * member_count > _MEMBER_PIXELS_PER_THREAD:
        per_thread //= 2
    block = per_thread * 32 * kernel.warp_count if len(geometry) == 1 else _RESIZED_BLOCK
    constants = (member_count, block, 1) if _iterates_over_rows(kernel) else (member_count, block)
    return Grid(triton.cdiv(math.prod(geometry), block), geometry, constants, kernel.warp_count)


def _run_kernel(
    kernel: Kernel,
    like: Tensor,
    image_count: int,
    grid: Grid,
    input_views: list[Any],
    output_views: list[Any],
    settings: Sequence[Any],
) -> None:
    if kernel.tuple_start is not None:
        settings = [*settings[: kernel.tuple_start], tuple(settings[kernel.tuple_start :])]
    row_count = image_count * kernel.rule_count
    direct_output_count = len(output_views) - (kernel.term_count + 1 if kernel.term_count else 0)
    output_views, reduced_views = output_views[:direct_output_count], output_views[direct_output_count:]
    needs_reduction = any(view is not None for view in reduced_views)
    needs_sums = kernel.finalizer is not None or needs_reduction
    partials = (
        like.new_empty(row_count * grid.chunk_count * kernel.total_count, dtype=torch.float64)
        if needs_sums
        else None
    )

    arguments = [
        *input_views,
        *([] if kernel.finalizer else output_views),
        *([partials] if kernel.total_count else []),
    ]
    # A score can reach 1e11. An FMA in `score − max_score` would leave the maximum a large rounding error.
    kernel.function[(image_count * grid.chunk_count,)](
        *arguments,
        grid.geometry,
        *settings,
        *grid.constants,
        num_warps=grid.warp_count,
        enable_fp_fusion=False,
    )
    pairs = partials
    pair_count = row_count * grid.chunk_count
    if kernel.finalizer:
        pairs = (
            like.new_empty(2 * kernel.term_count * row_count, dtype=torch.float64)
            if kernel.term_count
            else None
        )
        pair_count = row_count
        kernel.finalizer[(row_count,)](partials, grid.chunk_count, pairs, *output_views, *settings)
    if needs_reduction:
        normaliser = input_views[-1] if kernel.has_normaliser else None
        pixels.reduce_batch[(1,)](
            pairs, pair_count, normaliser, *[*reduced_views, None][:3], kernel.term_count, num_warps=16
        )
