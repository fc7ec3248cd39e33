"""Tests that require a GPU. `bench/check_gpu.sh` also runs the tests under compute-sanitizer."""

import pytest
import torch

from sigmadepth import fusion

from .cases import (
    OPERATIONS,
    REPRESENTATIVE_OPERATIONS,
    RESIZING_OPERATIONS,
    SHARPENING_OPERATIONS,
    BackendRunner,
    allow_sign_changes,
    as_tuple,
    assert_close,
    assert_matches_float64,
    get_resizing_operation,
    make_inputs,
    make_resized_inputs,
)
from .scenes import assert_mostly_close, make_intrinsics, make_random_poses, render_noisy_frames

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
each_operation = pytest.mark.parametrize(
    "name",
    [
        *REPRESENTATIVE_OPERATIONS,
        *(f"{name} resized" for name in [*RESIZING_OPERATIONS, *SHARPENING_OPERATIONS]),
    ],
)


@pytest.fixture(params=["cuda", "triton"])
def gpu(request):
    if reason := fusion.backend_status()[request.param]:
        pytest.skip(reason)
    return BackendRunner(request.param, "cuda")


def make_case(name, images, size, seed=0):
    """Return a function and its inputs, with six members."""
    if name in OPERATIONS:
        return OPERATIONS[name], make_inputs(images, 6, *size, seed)
    sizes = [(size[0] // 4, size[1] // 4), (size[0] // 3, size[1] // 2), size]
    return get_resizing_operation(name.removesuffix(" resized"), size), make_resized_inputs(
        size, sizes, images, 6, seed
    )


def get_gradient_inputs(name):
    return [] if name.removesuffix(" resized") in SHARPENING_OPERATIONS else None


def make_step(gpu, name, seed=0):
    """Return a function that runs forward and backward on the device, and its tensor arguments."""
    function, inputs = make_case(name, 3, (120, 161), seed)
    arguments, leaves = gpu.create_leaves(function, inputs, get_gradient_inputs(name))

    def step():
        outputs = as_tuple(function(**arguments))
        if not outputs[0].requires_grad:
            return outputs
        gradients = torch.autograd.grad(sum(output.sum() for output in outputs), list(leaves.values()))
        return *(output.detach() for output in outputs), *gradients

    return step, {key: value for key, value in arguments.items() if isinstance(value, torch.Tensor)}


def overwrite_tensors(arguments, other_arguments):
    with torch.no_grad():
        for name, tensor in arguments.items():
            tensor.copy_(other_arguments[name])


def assert_bitwise_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@each_operation
def test_full_size_images(gpu, name, monkeypatch):
    if name.startswith("gradient_loss"):
        allow_sign_changes(monkeypatch)
    assert_matches_float64(gpu, *make_case(name, 2, (426, 560)), gradient_inputs=get_gradient_inputs(name))


@each_operation
def test_steps_are_deterministic_and_do_not_synchronise(gpu, name):
    step, _ = make_step(gpu, name)
    first = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        repeats = [step() for _ in range(5)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_bitwise_equal(repeats, [first] * 5)


@each_operation
def test_work_is_queued_on_the_current_stream(gpu, name):
    (step, arguments) = make_step(gpu, name)
    (other_step, other_arguments) = make_step(gpu, name, seed=1)
    expected = other_step()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would read the old inputs
        overwrite_tensors(arguments, other_arguments)
        actual = step()
    torch.cuda.synchronize()
    assert_bitwise_equal(actual, expected)


@each_operation
def test_graph_capture(gpu, name):
    (step, arguments) = make_step(gpu, name)
    (other_step, other_arguments) = make_step(gpu, name, seed=1)
    expected = other_step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = step()
    graph.replay()
    overwrite_tensors(arguments, other_arguments)
    graph.replay()
    assert_bitwise_equal(actual, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_operation
def test_tensors_on_a_device_that_is_not_current(gpu, name):
    with torch.cuda.device(0):
        assert_matches_float64(
            BackendRunner(gpu.backend, "cuda:1"),
            *make_case(name, 2, (12, 16)),
            gradient_inputs=get_gradient_inputs(name),
        )
        assert torch.cuda.current_device() == 0


def require_memory(gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB")


def test_batch_element_count_exceeds_int32(gpu):
    require_memory(16)
    images = 2**31 // (16 * 2**20) + 1
    logits, depths = (
        torch.rand(images, 16, 1024, 1024, device="cuda", dtype=torch.bfloat16) for _ in range(2)
    )
    variances = (0.5 + depths[:1]).expand_as(depths)
    target = torch.zeros(images, 1024, 1024, device="cuda")
    target[-1] = 1

    def compute_loss_and_last_gradient(first, backend):
        leaf = logits[first:].requires_grad_()
        loss = fusion.meta_loss(leaf, depths[first:], variances[first:], target[first:], backend=backend)
        return loss.detach(), torch.autograd.grad(loss, leaf)[0][-1]

    for pair in zip(
        compute_loss_and_last_gradient(0, gpu.backend),
        compute_loss_and_last_gradient(-1, "reference"),
        strict=True,
    ):
        assert_close(*pair)


def test_image_pixel_count_exceeds_int32(gpu):
    require_memory(20)
    depth = torch.rand(1, 2**15 + 1, 2**16, device="cuda", dtype=torch.bfloat16).add_(0.5)
    target = torch.zeros_like(depth)
    target[:, -1] = 1
    for function, tensors in [
        (fusion.sirmse, (depth, target)),
        (fusion.pavpu_counts, (depth, depth, target)),
    ]:
        expected = function(*(tensor[:, -1:] for tensor in tensors), backend="reference")
        assert_close(function(*tensors, backend=gpu.backend), expected)


def test_full_size_views_and_volume_match_float64_without_synchronising(gpu):
    poses = make_random_poses(9, 0.1)
    frames = (
        *render_noisy_frames(poses, 240, 320),
        torch.rand(9, 4, 240, 320),
        poses,
        poses[0].inverse() @ poses,
    )
    intrinsics = make_intrinsics(240, 320)
    grid = {"origin": (-2.55, -1.27, -2.55), "voxel_size": 0.02, "truncation": 0.08}

    def fuse_and_integrate(depth, variance, attributes, poses, relative_poses, backend):
        sources = (depth[1:], variance[1:], relative_poses[1:])
        fused = fusion.fuse_views(depth[0], variance[0], *sources, intrinsics, backend=backend)
        volume = depth.new_zeros(6, 256, 128, 256)
        fusion.integrate_tsdf(
            volume, depth, variance, poses, intrinsics, **grid, attributes=attributes, backend=backend
        )
        return (*fused, *volume)

    frames = [tensor.cuda() for tensor in frames]
    expected = fuse_and_integrate(*(tensor.double() for tensor in frames), "reference")
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = fuse_and_integrate(*frames, gpu.backend)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for result, expected_result in zip(actual, expected, strict=True):
        assert_mostly_close(result, expected_result)
