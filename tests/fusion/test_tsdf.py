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
# A column of voxels on the optical axis, from z = 1.52 to 2.47.
AXIS_GRID = {"origin": (0, 0, 1.52), "voxel_size": 0.05, "truncation": 0.2}
AXIS_Z = 1.52 + 0.05 * torch.arange(20)
ROOM_GRID = {"origin": (-0.9, -0.3, -1.5), "voxel_size": 0.11, "truncation": 0.3}
ROOM_SHAPE = (14, 7, 37)


def make_frames(frame_count=3, attribute_count=4, size=SIZE, pose_scale=0.15):
    poses = make_random_poses(frame_count, pose_scale)
    depth, variance = render_noisy_frames(poses, *size)
    attributes = torch.rand(frame_count, attribute_count, *size, generator=torch.Generator().manual_seed(1))
    attributes = attributes.where(((depth > 0) & (variance > 0))[:, None], torch.nan)
    frames = {"depth": depth, "variance": variance, "poses": poses, "attributes": attributes}
    return frames, {"intrinsics": make_intrinsics(*size), **ROOM_GRID}


def integrate_planes(run, depths, variances, colours):
    """Integrate frontal planes into the column of voxels, one call for each."""
    volume = torch.zeros(3, 1, 1, len(AXIS_Z))
    for values in zip(depths, variances, colours, strict=True):
        depth, variance, colour = (torch.full(SIZE, float(value)) for value in values)
        volume = run(
            fusion.integrate_tsdf,
            volume,
            depth,
            variance,
            make_pose(),
            INTRINSICS,
            attributes=colour[None],
            **AXIS_GRID,
        )
    return volume[:, 0, 0]


@pytest.mark.parametrize(
    ("frame_count", "attribute_count", "size", "shape", "pose_scale"),
    [
        (3, 4, SIZE, ROOM_SHAPE, 0.15),
        (2, 3, (35, 16), (16, 8, 64), 0.15),
        (5, 0, (20, 20), ROOM_SHAPE, 1.0),
        (35, 1, (9, 8), (11, 3, 35), 0.15),
        (2, 2, (1, 1), ROOM_SHAPE, 0.15),
    ],
)
def test_volume_matches_float64(run, frame_count, attribute_count, size, shape, pose_scale):
    frames, options = make_frames(frame_count, attribute_count, size, pose_scale)
    volume = torch.zeros(2 + attribute_count, *shape)
    expected = fusion.integrate_tsdf(volume.double(), **frames, **options)
    assert (expected[0] < 0).any() and (expected[0] == 1).any() and (expected[1] == 0).any()
    actual = run(fusion.integrate_tsdf, volume, **frames, **options)
    for channel, expected_channel in zip(actual, expected, strict=True):
        assert_mostly_close(channel, expected_channel)


def test_culling_keeps_every_observed_voxel(run_fused):
    """Cameras inside the volume, in any orientation, cut its bricks with all six planes."""
    shape = (12, 12, 40) if run_fused.is_interpreted else (40, 40, 72)
    options = {"origin": [-0.05 * side for side in shape], "voxel_size": 0.1, "truncation": 0.25}
    poses = make_random_poses(12, 1.5)
    poses[:, :3, 3] *= 0.2
    frames = (
        torch.full((12, *SIZE), 1.1),
        2.0 ** -torch.arange(12.0)[:, None, None].expand(-1, *SIZE),
        poses,
    )
    expected = fusion.integrate_tsdf(torch.zeros(2, *shape).double(), *frames, INTRINSICS, **options)
    actual = run_fused(fusion.integrate_tsdf, torch.zeros(2, *shape), *frames, INTRINSICS, **options)
    assert (expected[1] > 0).sum() > 500
    assert ((actual[1] - expected[1]).abs() > 0.5).sum() <= 1


def test_distance_and_weight_are_inverse_variance_means(run):
    distance, weight, colour = integrate_planes(run, (2, 2.1), (0.01, 0.04), (1, 0))
    distances = (torch.tensor([[2], [2.1]]) - AXIS_Z) / 0.2
    weights = torch.tensor([[100], [25]]) * (distances >= -1)
    distances = distances.clamp(max=1)
    assert_close(weight, weights.sum(0).float())
    assert_close(distance, ((weights * distances).sum(0) / weights.sum(0)).nan_to_num())
    surface_weights = weights * (1 - distances)
    assert_close(colour, (surface_weights[0] / surface_weights.sum(0)).nan_to_num())


@pytest.mark.parametrize("order", [1, -1], ids=["surface-first", "free-space-first"])
def test_free_space_removes_a_surface_but_does_not_colour_it(run, order):
    frames = (values[::order] for values in ((2, 5), (0.04, 0.01), (0.7, math.nan)))
    distance, _, colour = integrate_planes(run, *frames)
    assert (distance >= 0.6).all()
    assert_close(colour, 0.7 * ((AXIS_Z - 2).abs() < 0.2))


def test_zero_crossing_is_on_a_plane_seen_by_moved_cameras(run):
    poses = torch.stack(
        [make_pose((0.5, 0.1, 0.3), (0, -0.3, 0.2)), make_pose((-0.4, 0, -1), (0.03, 0.1, 0))]
    )
    depth = torch.stack([render_plane(pose, 120, 160) for pose in poses])
    volume = torch.zeros(2, 3, 2, len(AXIS_Z))
    volume = run(
        fusion.integrate_tsdf,
        volume,
        depth,
        torch.ones_like(depth),
        poses,
        make_intrinsics(120, 160),
        **AXIS_GRID,
    )
    front, back = volume[0, ..., 9], volume[0, ..., 10]
    assert (volume[1, ..., 9:11] == 2).all()
    assert_close(AXIS_Z[9] + 0.05 * front / (front - back), torch.full((3, 2), 2.0), rtol=0, atol=2e-3)


def test_result_is_independent_of_order_and_batching(run):
    frames, options = make_frames()
    expected = run(fusion.integrate_tsdf, torch.zeros(6, *ROOM_SHAPE), **frames, **options)
    volume = torch.zeros_like(expected)
    for index in (2, 0, 1):
        frame = {name: tensor[index] for name, tensor in frames.items()}
        volume = run(fusion.integrate_tsdf, volume, **frame, **options)
    assert_close(volume, expected, rtol=1e-3, atol=1e-4)


def test_unobserved_voxels_keep_their_values(run):
    frames, options = make_frames()
    observed = run(fusion.integrate_tsdf, torch.zeros(6, *ROOM_SHAPE), **frames, **options)
    initial = torch.rand(6, *ROOM_SHAPE)
    volume = run(fusion.integrate_tsdf, initial.clone(), **frames, **options)
    assert torch.equal(volume[1] == initial[1], observed[1] == 0)
    assert (volume == initial)[:, observed[1] == 0].all()
    assert (volume == initial)[2:, observed[2] == 0].all()


def test_invalid_pixels_and_poses_change_nothing(run):
    valid = [2] * len(INVALID_VALUES)
    assert not integrate_planes(
        run, [*INVALID_VALUES, *valid], [*valid, *INVALID_VALUES], [math.nan] * 10
    ).any()
    frames, options = make_frames(2)
    frames["poses"][:, 0, 3] = torch.tensor([math.nan, math.inf])
    assert not run(fusion.integrate_tsdf, torch.zeros(6, 5, 5, 33), **frames, **options).any()


def test_extreme_variances_give_finite_results(run):
    distance, weight, colour = integrate_planes(run, (2, 2, 2), (1e30, 1e-36, 1e-36), (0, 1, 1))
    assert weight.isfinite().all()
    assert_close((distance[9], colour[9]), ((2 - AXIS_Z[9]) / 0.2, torch.tensor(1.0)))


def test_strided_frames_and_float64_poses(run_fused):
    frames, options = make_frames(2)
    expected = run_fused(fusion.integrate_tsdf, torch.zeros(6, *ROOM_SHAPE), **frames, **options)
    frames = {
        name: LAYOUTS["cropped"](tensor)
        for name, tensor in (frames | {"poses": frames["poses"].double()}).items()
    }
    volume = LAYOUTS["misaligned"](torch.zeros_like(expected))
    assert torch.equal(run_fused(fusion.integrate_tsdf, volume, **frames, **options), expected)


def test_no_frames_or_voxels_are_accepted(run):
    frames, options = make_frames()
    assert run(fusion.integrate_tsdf, torch.zeros(6, 2, 0, 2), **frames, **options).shape == (6, 2, 0, 2)
    frames = {name: tensor[:0] for name, tensor in frames.items()}
    assert not run(fusion.integrate_tsdf, torch.zeros(6, 2, 2, 2), **frames, **options).any()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_volume_is_updated_in_place_without_gradients(backend):
    frames, options = make_frames()
    frames["depth"].requires_grad_()
    volume = torch.zeros(6, *ROOM_SHAPE)
    product = (volume * torch.ones((), requires_grad=True)).sum()
    assert fusion.integrate_tsdf(volume, **frames, **options, backend=backend) is volume
    assert volume.any() and not volume.requires_grad
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_compiled_and_threaded_results_are_identical():
    frames, options = make_frames()
    shape = (6, 30, 40, 37)
    expected = fusion.integrate_tsdf(torch.zeros(shape), **frames, **options)
    volume = torch.zeros(shape)
    thread_count = torch.get_num_threads()
    try:
        torch.set_num_threads(thread_count + 2)
        torch.compile(fusion.integrate_tsdf, fullgraph=True, backend="aot_eager")(volume, **frames, **options)
    finally:
        torch.set_num_threads(thread_count)
    assert torch.equal(volume, expected)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("volume", torch.zeros(7, 2, 2, 2), r"volume must have shape \[2 \+ A, X, Y, Z\] with A from 0 to 4"),
        ("volume", torch.zeros(6, 2, 2), "volume must have shape"),
        ("volume", torch.zeros(6, 2, 2, 2).half(), "volume must be float32"),
        ("volume", torch.zeros(6, 2, 2, 2).mT, "volume must be contiguous"),
        ("volume", torch.zeros(6, 2, 2, 2, device="meta"), "depth must be on meta"),
        ("depth", torch.ones(3, 1, *SIZE), r"depth must have shape \[N, H, W\] or \[H, W\]"),
        ("variance", torch.ones(SIZE), r"variance must have shape \[3, 12, 37\]"),
        ("poses", make_pose(), r"poses must have shape \[3, 4, 4\]"),
        ("attributes", None, "attributes is None, but volume has 4 attribute channels"),
        ("attributes", torch.ones(3, 3, *SIZE), r"attributes must have shape \[3, 4, 12, 37\]"),
        ("origin", (0, 0), "origin must be 3 finite numbers"),
        ("voxel_size", 0, "voxel_size must be finite and above 0"),
        ("truncation", math.inf, "truncation must be finite and above 0"),
    ],
)
def test_invalid_argument_is_named(name, value, message):
    frames, options = make_frames()
    with pytest.raises((TypeError, ValueError), match=message):
        fusion.integrate_tsdf(**{"volume": torch.zeros(6, 2, 2, 2), **frames, **options, name: value})
