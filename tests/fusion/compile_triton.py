"""Compile every Triton kernel for a GPU that need not be present, and print its registers and spills.

    python tests/fusion/compile_triton.py ARCH MEMBERS DTYPE HEIGHT WIDTH

The kernels are specialised on the exact arguments that the public functions pass, but are not run.
"""

import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from sigmadepth import fusion
from sigmadepth.fusion.backends.triton import launcher


def call_all_operations(members, dtype, height, width):
    stacks = [torch.empty(2, members, height, width, dtype=dtype, requires_grad=True) for _ in range(3)]
    depth, variance = (torch.empty(2, height, width, dtype=dtype, requires_grad=True) for _ in range(2))
    target = torch.empty(2, height, width)
    uses_defaults = dtype == torch.float32
    backend_options = {"backend": "triton"}
    masked_options = {"mask": None if uses_defaults else target > 0, **backend_options}
    weighting = "scaled" if uses_defaults else "precision"
    output_options = {
        "return_weights": not uses_defaults,
        "return_variance": not uses_defaults,
        "log_space": not uses_defaults,
    }

    fused = fusion.fuse(*stacks, weighting=weighting, **output_options, **backend_options)
    coarse = [stack[..., ::4, ::4].contiguous() for stack in stacks]
    size = (height + 1, width + 1)
    resized_options = {"target": torch.empty(2, *size), **backend_options}
    results = [
        *fusion.fuse(*coarse, size=size, split_variance=True, **backend_options),
        fusion.meta_loss(
            coarse[0], *(stack.detach() for stack in stacks[1:]), enlarge=True, **resized_options
        ),
        *fusion.depth_loss(coarse[0][:, 0], coarse[0][:, 1], return_terms=True, **resized_options),
        fusion.depth_loss(depth, variance, target, **masked_options),
        fusion.gaussian_nll_loss(depth, target, 1.0, **backend_options)
        if uses_defaults
        else fusion.gnll(depth, variance, target, log_variance=True, **masked_options),
        *([fused] if uses_defaults else fused),
        fusion.meta_loss(*stacks, target, weighting=weighting, **masked_options),
        fusion.gnll(depth, variance, target, **masked_options),
        fusion.laplace_nll(depth, variance, target, reduction="none", **masked_options),
        fusion.gradient_loss(
            coarse[0][:, 0], target, pixel_weight=None if uses_defaults else target, **masked_options
        ),
        fusion.sirmse(depth, target, reduction="mean" if uses_defaults else "none", **masked_options),
    ]
    # With an upstream gradient of 1, the losses would launch nothing in backward.
    torch.autograd.backward(results, [torch.full_like(result, 2) for result in results])
    fusion.oracle_argmin(stacks[1], target, **masked_options)
    fusion.depth_metrics(depth, target, **masked_options)
    fusion.compare_rules(*stacks, target, weighting=weighting, **masked_options)
    head = (depth, variance) if uses_defaults else (torch.empty(2, 3, 3), variance)
    fusion.uncertainty_metrics(*head, target, log_space=not uses_defaults, **masked_options)
    image = torch.empty(2, 3, *size, dtype=dtype)
    radius = min(3, height - 1)
    filtered = fusion.joint_bilateral_filter(target, image, (radius,), **backend_options)
    fusion.steepen_edges(filtered, radius, size=size, **backend_options)
    call_multi_view_operations(members, 4 if uses_defaults else 0, size)


def call_multi_view_operations(frame_count, attribute_count, size):
    frames = torch.empty(frame_count, *size)
    cameras = (torch.empty(frame_count, 4, 4), (1, 1, 0, 0))
    fusion.fuse_views(frames[0], frames[0], frames, frames, *cameras, backend="triton")
    volume = torch.empty(2 + attribute_count, *((16, 16, 32) if attribute_count else (1, 1, 1)))
    attributes = torch.empty(frame_count, attribute_count, *size)
    grid = {"origin": (0, 0, 0), "voxel_size": 1, "truncation": 1}
    fusion.integrate_tsdf(volume, frames, frames, *cameras, **grid, attributes=attributes, backend="triton")


def enable_compile_only_mode(arch):
    """Make Triton compile kernels without launching them, and return the set that collects them."""
    compiled = set()
    run = triton.JITFunction.run
    triton.JITFunction.run = lambda f, *args, **kw: compiled.add(run(f, *args, **kw | {"warmup": True}))
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    triton.runtime.driver.set_active(driver)
    launcher.get_unavailable_reason = lambda device: None
    return compiled


def get_resource_usage(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()


if __name__ == "__main__":
    arch, members, dtype, height, width = sys.argv[1:]
    kernels = enable_compile_only_mode(int(arch))
    call_all_operations(int(members), getattr(torch, dtype), int(height), int(width))
    for kernel in sorted(kernels, key=lambda kernel: kernel.name):
        print(kernel.name, *get_resource_usage(kernel))
