import math

import pytest
import torch
from torch.testing import assert_close

from sigmadepth import fusion

from .cases import LAYOUTS
from .scenes import (
    INVALID_VALUES,
    assert_mostly_close,
    make_intrinsics,
    make_pose,
    make_random_poses,
    render_noisy_frames,
    render_plane,
)

SIZE = (12, 37)
INTRINSICS = make_intrinsics(*SIZE)


def make_arguments(source_count=3, size=SIZE, seed=0, pose_scale=0.08):
    poses = torch.cat([make_pose()[None], make_random_poses(source_count, pose_scale, seed)])
    depths, variances = render_noisy_frames(poses, *size, seed)
    return [depths[0], variances[0], depths[1:], variances[1:], poses[1:]]


def fuse_one_source(run, source_depth, pose=None, source_variance=0.01, **options):
    """Fuse a frontal plane at 2 m, with a variance of 0.01 m², and one source."""
    maps = [torch.as_tensor(value).expand(SIZE) for value in (2.0, 0.01, source_depth, source_variance)]
    pose = make_pose() if pose is None else pose
    return run(fusion.fuse_views, *maps[:2], maps[2][None], maps[3][None], pose[None], INTRINSICS, **options)


def assert_filled(tensor, value):
    assert_close(tensor, torch.full_like(tensor, value), rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("source_count", "size", "pose_scale"),
    [(1, (2, 2), 0.02), (9, (23, 70), 0.08), (4, (16, 32), 0.6), (2, (1, 9), 0.01), (2, (9, 1), 0.01)],
)
def test_batch_matches_float64(run, source_count, size, pose_scale):
    items = [make_arguments(source_count, size, seed, pose_scale) for seed in range(2)]
    batch = [torch.stack(tensors) for tensors in zip(*items, strict=True)]
    results = run(fusion.fuse_views, *batch, make_intrinsics(*size), correlation=0.3)
    for index, item in enumerate(items):
        expected = fusion.fuse_views(*map(torch.Tensor.double, item), make_intrinsics(*size), correlation=0.3)
        for result, expected_result in zip(results, expected, strict=True):
            assert_mostly_close(result[index], expected_result)


@pytest.mark.parametrize("correlation", [0, 0.4, 1])
def test_inverse_variance_mean_under_correlation(run, correlation):
    depth, variance = fuse_one_source(run, 2.1, source_variance=0.04, correlation=correlation)
    assert_filled(depth, 0.8 * 2 + 0.2 * 2.1)
    assert_filled(variance, 0.8**2 * 0.01 + 0.2**2 * 0.04 + 2 * 0.8 * 0.2 * correlation * 0.1 * 0.2)


def test_other_views_of_a_slanted_plane_correct_the_target(run):
    normal = (0.3, -0.2, 1)
    true_depth = render_plane(make_pose(), *SIZE, normal)
    poses = torch.stack(
        [make_pose((0.1, 0.02, -0.9), (0, -0.04, 0.05)), make_pose((-0.2, 0, -0.8), (0.02, 0.1, 0))]
    )
    sources = torch.stack([render_plane(pose, *SIZE, normal) for pose in poses])
    variances = (torch.ones(SIZE), torch.full_like(sources, 1e-8))
    depth, variance = run(
        fusion.fuse_views, 1.02 * true_depth, variances[0], sources, variances[1], poses, INTRINSICS
    )
    assert (variance < 1e-7).all()
    assert_close(depth, true_depth, rtol=2e-3, atol=0)


def test_variance_is_scaled_by_the_squared_slope(run):
    # The source's rays towards (0, 0, 2) and its neighbours have the slope cos a − x sin a.
    angle = 0.5
    pose = make_pose((-2 * math.sin(angle), 0, 2 - 2 * math.cos(angle)), (0, angle, 0))
    depth, variance = fuse_one_source(run, render_plane(pose, *SIZE), pose)
    x = 2 * (torch.arange(SIZE[1]) - INTRINSICS[2]) / INTRINSICS[0]
    slope = 2 * math.cos(angle) / (2 + x * math.sin(angle))
    assert_close(variance[6, 8:], (1 / (100 + 100 / slope**2))[8:])
    assert_close(depth[6, 8:], torch.full_like(x[8:], 2.0), rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("source_depth", "max_deviation", "expected"),
    [(2.42, 3, 2.21), (2.43, 3, 2), (1.58, 3, 1.79), (1.57, 3, 2), (2.2, 1, 2), (8.0, math.inf, 5)],
)
def test_candidates_beyond_max_deviation_are_excluded(run, source_depth, max_deviation, expected):
    assert_filled(fuse_one_source(run, source_depth, max_deviation=max_deviation)[0], expected)


@pytest.mark.parametrize(
    ("pose", "source_depth"),
    [
        (make_pose((5, 0, 0)), 2.0),
        (make_pose((0, 0, 3)), 2.0),
        (make_pose((0, 0, -1)), 0.5),
        (make_pose((-2, 0, 2), (0, math.pi / 2, 0)), 2.0),
        (make_pose((0, 0, 4), (0, math.pi, 0)), 2.0),
        (make_pose((math.nan, 0, 0)), 2.0),
        (make_pose((math.inf, 0, 0)), 2.0),
    ],
    ids=["outside", "behind-source", "behind-target", "perpendicular", "opposite", "nan", "infinite"],
)
def test_unusable_source_leaves_the_target_unchanged(run, pose, source_depth):
    depth, variance = fuse_one_source(run, source_depth, pose, max_deviation=math.inf)
    assert (depth == 2).all() and (variance == 0.01).all()


@pytest.mark.parametrize("shift", [0.3, 0.7])
def test_sampling_is_bilinear_on_a_surface_and_nearest_at_an_edge(run, shift):
    columns = torch.arange(SIZE[1])
    source = 2 + 0.01 * columns + 0.5 * (columns > 20)
    pose = make_pose((-shift * 2 / INTRINSICS[0], 0, 0))
    depth, _ = fuse_one_source(run, source, pose, source_variance=1e-10, max_deviation=math.inf)
    expected = source + 0.01 * shift
    expected[20] = source[20 + round(shift)]
    expected[-1] = source[-1] if shift < 0.5 else 2
    assert_close(depth, expected.expand(SIZE))


@pytest.mark.parametrize("is_variance", [False, True])
def test_invalid_source_pixels_affect_only_the_nearest_target_pixels(run, is_variance):
    maps = [torch.full(SIZE, 2.1), torch.full(SIZE, 0.01)]
    maps[is_variance][5, 3:28:5] = torch.tensor(INVALID_VALUES)
    depth, _ = fuse_one_source(run, maps[0], make_pose((0.01, 0.01, 0)), maps[1])
    expected = torch.full(SIZE, 2.05)
    expected[5, 3:28:5] = 2
    assert_close(depth, expected)


def test_invalid_target_pixels_are_returned_unchanged(run):
    depth, variance, *sources = make_arguments()
    is_invalid = ~(depth.isfinite() & variance.isfinite() & (depth > 0) & (variance > 0))
    results = run(fusion.fuse_views, depth, variance, *sources, INTRINSICS)
    for result, original in zip(results, (depth, variance), strict=True):
        assert_close(result[is_invalid], original[is_invalid], rtol=0, atol=0, equal_nan=True)
        assert (result[~is_invalid] > 0).all() and result[~is_invalid].isfinite().all()
    assert (results[1] < variance)[~is_invalid].float().mean() > 0.8


@pytest.mark.parametrize(("source_variance", "expected"), [(1e-36, 2.1), (1e38, 2.0)])
def test_extreme_variances_give_finite_results(run, source_variance, expected):
    depth, variance = fuse_one_source(run, 2.1, source_variance=source_variance, correlation=0.5)
    assert_filled(depth, expected)
    assert (variance > 0).all() and (variance <= 0.01).all()


def test_no_sources_return_the_target(run):
    depth, variance, *sources = make_arguments()
    results = run(
        fusion.fuse_views, depth, variance, *(tensor[:0] for tensor in sources), INTRINSICS, correlation=0.3
    )
    assert_close(results, (depth, variance), rtol=0, atol=0, equal_nan=True)


def test_strided_inputs_float64_poses_and_intrinsics_tensors(run_fused):
    *maps, poses = make_arguments()
    fx, fy, cx, cy = INTRINSICS
    expected = run_fused(fusion.fuse_views, *maps, poses, INTRINSICS)
    matrix = torch.tensor([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
    for layout, intrinsics in (
        ("cropped", matrix),
        ("transposed", matrix.numpy()),
        ("misaligned", torch.tensor(INTRINSICS)),
    ):
        actual = run_fused(fusion.fuse_views, *map(LAYOUTS[layout], (*maps, poses.double())), intrinsics)
        assert_close(actual, expected, equal_nan=True)


def test_gradients_use_the_reference_and_ignore_invalid_pixels():
    arguments = [tensor.double().requires_grad_() for tensor in make_arguments(2, (6, 7), pose_scale=0.03)]

    def compute_finite_results(*tensors):
        return tuple(
            result.nan_to_num(0, 0, 0) for result in fusion.fuse_views(*tensors, make_intrinsics(6, 7))
        )

    gradients = torch.autograd.grad(sum(compute_finite_results(*arguments)).sum(), arguments)
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)
    assert torch.autograd.gradcheck(
        lambda poses: compute_finite_results(*arguments[:4], poses), arguments[4:]
    )
    with pytest.raises(RuntimeError, match="gradients require the reference"):
        fusion.fuse_views(*(tensor.float() for tensor in arguments), INTRINSICS, backend="cpu")


def test_fuse_views_compiles_to_one_graph():
    arguments = (*make_arguments(), INTRINSICS)
    compiled = torch.compile(fusion.fuse_views, fullgraph=True, backend="aot_eager")
    assert_close(compiled(*arguments), fusion.fuse_views(*arguments), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("depth", torch.ones(5), r"depth must have shape \[H, W\] or \[B, H, W\], not \[5\]"),
        ("depth", torch.ones(SIZE, dtype=torch.int32), "depth must be float32"),
        ("variance", torch.ones(12, 36), r"variance must have shape \[12, 37\], not \[12, 36\]"),
        ("variance", torch.ones(SIZE, device="meta"), "variance must be on cpu, not meta"),
        ("source_depths", torch.ones(SIZE), r"source_depths must have shape \[N, 12, 37\]"),
        ("source_variances", torch.ones(2, *SIZE), r"source_variances must have shape \[3, 12, 37\]"),
        ("relative_poses", torch.ones(3, 3, 4), r"relative_poses must have shape \[3, 4, 4\]"),
        ("relative_poses", [], "relative_poses must be a tensor"),
        ("intrinsics", (1, 1, 0, math.nan), "must be 4 finite numbers"),
        ("intrinsics", None, "must be 4 finite numbers"),
        ("intrinsics", (1, 1, 0), "must be 4 finite numbers"),
        ("intrinsics", (0, 1, 0, 0), "fx must be finite and above 0"),
        ("intrinsics", torch.tensor([[9, 0, 0], [0, 9, 0], [5, 5, 1]]), "intrinsics matrix must be"),
        ("max_deviation", math.nan, "max_deviation must be above 0"),
        ("correlation", 1.5, "correlation must be between 0 and 1"),
    ],
)
def test_invalid_argument_is_named(name, value, message):
    names = ("depth", "variance", "source_depths", "source_variances", "relative_poses", "intrinsics")
    arguments = dict(zip(names, (*make_arguments(), INTRINSICS), strict=True))
    with pytest.raises((TypeError, ValueError), match=message):
        fusion.fuse_views(**arguments | {name: value})
