"""Warping and the photometric losses, against a ray-cast sequence whose poses and depths are known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.ndimage import uniform_filter
from scipy.spatial.transform import Rotation

from sigmadepth.common.resize import resize_bilinear
from sigmadepth.data import synthetic
from sigmadepth.data.clips import create_triplets, load_clips
from sigmadepth.models.selfsup.alignment import add_ground_plane_prior, estimate_motion
from sigmadepth.models.selfsup.geometry import Motion, reproject_pixels, warp_image
from sigmadepth.models.selfsup.photometric import (
    apply_automask,
    compute_laplace_nll,
    compute_min_photometric_error,
    compute_photometric_error,
    compute_reprojection_error,
    compute_smoothness_loss,
)
from sigmadepth.train.engine.inputs import AugmentedDataset
from sigmadepth.train.engine.task import SampleKey
from sigmadepth.train.stages.video_task import TripletDataset

TARGET_INDEX = 5


def compute_true_motion(target_pose, source_pose):
    matrix = torch.from_numpy(np.linalg.inv(source_pose) @ target_pose).float()[None]
    return Motion(matrix[:, :3, :3], matrix[:, :3, 3])


class TripletScene:
    """Frame `TARGET_INDEX` of the sequence and its two neighbours, as training loads them."""

    def __init__(self, rendered_clip, size=(96, 128), mirror=False):
        samples = TripletDataset(create_triplets(load_clips([rendered_clip.directory]), gap=1), size)
        sample = AugmentedDataset(samples, mirror=mirror)[SampleKey(TARGET_INDEX - 1, seed=1)]
        before, self.target, compose_with = sample["frames"][:, None] / 255
        self.sources = (before, compose_with)
        self.intrinsics = sample["intrinsics"][None, :, 0]
        self.depth = 1 / resize_bilinear(1 / torch.from_numpy(rendered_clip.depths[TARGET_INDEX])[None], size)
        self.motions = [
            compute_true_motion(rendered_clip.poses[TARGET_INDEX], rendered_clip.poses[TARGET_INDEX + step])
            for step in (-1, 1)
        ]
        if mirror:
            signs = torch.tensor([-1.0, 1.0, 1.0])
            self.depth = self.depth.flip(-1)
            self.motions = [Motion(r * signs * signs[:, None], t * signs) for r, t in self.motions]

    def compute_error(self, depth=None, motions=None):
        depth = self.depth if depth is None else depth
        return compute_reprojection_error(
            self.target, self.sources, depth, motions or self.motions, self.intrinsics
        )


def test_rotations_match_scipy_and_invert():
    vectors = torch.randn(20, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    vectors *= torch.logspace(-9, 0.3, 20)[:, None]
    motion = Motion.from_vector(vectors)
    np.testing.assert_allclose(motion.rotation, Rotation.from_rotvec(vectors[:, :3]).as_matrix(), atol=1e-12)
    inverse = motion.inverse()
    point = torch.tensor([[1.0], [2.0], [3.0]], dtype=torch.float64)
    moved = motion.rotation @ point + motion.translation[..., None]
    torch.testing.assert_close(
        inverse.rotation @ moved + inverse.translation[..., None], point.expand(20, 3, 1)
    )


def test_motion_composition_matches_matrix_product(rendered_clip):
    first, second, third = (rendered_clip.poses[step] for step in (0, 4, 11))
    torch.testing.assert_close(
        compute_true_motion(second, third).compose_with(compute_true_motion(first, second)),
        compute_true_motion(first, third),
    )


@pytest.mark.parametrize(("mirror", "size", "unit"), [(False, (96, 128), 1.0), (True, (128, 96), 1e3)])
def test_alignment_recovers_motion_in_depth_units(mirror, size, unit, rendered_clip):
    scene = TripletScene(rendered_clip, size, mirror)
    for source, expected in zip(scene.sources, scene.motions, strict=True):
        with torch.autocast("cpu", torch.bfloat16):
            actual = estimate_motion(
                scene.target, source + 0.1, unit * scene.depth, scene.intrinsics
            )  # another exposure
        assert (actual.translation / unit - expected.translation).norm() < 0.15 * expected.translation.norm()
        torch.testing.assert_close(actual.rotation, expected.rotation, atol=0.004, rtol=0)


def test_ground_plane_prior_resolves_lateral_direction_and_preserves_real_depth(rendered_clip):
    scene = TripletScene(rendered_clip)
    assert add_ground_plane_prior(scene.depth).equal(scene.depth)
    for source, expected in zip(scene.sources, scene.motions, strict=True):
        actual = estimate_motion(
            scene.target, source, add_ground_plane_prior(torch.ones_like(scene.depth)), scene.intrinsics
        )
        assert torch.cosine_similarity(actual.translation, expected.translation) > 0.8


def test_alignment_returns_identity_for_blank_frames():
    blank = torch.zeros(1, 3, 64, 64)
    actual = estimate_motion(blank, blank, torch.ones(1, 16, 16), torch.tensor([[60.0, 60, 32, 32]]))
    torch.testing.assert_close(actual, Motion(torch.eye(3)[None], torch.zeros(1, 3)))


def test_alignment_recovers_forward_motion_with_constant_depth():
    """Upward motion with pitch fits a ground plane nearly as well, and would train inverted depth."""
    size = (64, 208)
    intrinsics = torch.tensor([[120.0, 190, 104, 10]])
    source = resize_bilinear(torch.rand(1, 3, 8, 26, generator=torch.Generator().manual_seed(0)), size)
    road = (1 / torch.linspace(0.1, 1.9, size[0]))[None, :, None].expand(1, *size)
    target = warp_image(source, road, Motion.from_vector(torch.tensor([[0, 0, 0, 0, 0, 0.1]])), intrinsics)
    [(_, down, forward)] = estimate_motion(target, source, torch.ones_like(road), intrinsics).translation
    assert abs(down) < 0.5 * forward


def test_rotation_gradient_is_correct_at_zero():
    assert torch.autograd.gradcheck(
        Motion.from_vector, torch.zeros(1, 6, dtype=torch.float64, requires_grad=True)
    )


def test_reprojected_pixels_map_to_same_world_point(rendered_clip):
    """The source frame's depth at the reprojected pixel, unprojected with NumPy, gives the same 3D point."""
    scene = TripletScene(rendered_clip)
    source_index = TARGET_INDEX + 4
    motion = compute_true_motion(rendered_clip.poses[TARGET_INDEX], rendered_clip.poses[source_index])

    def unproject_to_world(pixels, depth, pose):
        rays = (
            np.dstack([pixels, np.ones_like(depth)]) @ np.linalg.inv(synthetic.create_intrinsics((96, 128))).T
        )
        return (rays * depth[..., None]) @ pose[:3, :3].T + pose[:3, 3]

    reprojected = reproject_pixels(scene.depth, motion, scene.intrinsics)[0].numpy()
    # Disparity is linear across a plane, so bilinear sampling of it is exact.
    disparity = warp_image(
        1 / torch.from_numpy(rendered_clip.depths[source_index])[None, None],
        scene.depth,
        motion,
        scene.intrinsics,
    )
    start = unproject_to_world(
        np.dstack(np.indices((96, 128))[::-1]),
        rendered_clip.depths[TARGET_INDEX],
        rendered_clip.poses[TARGET_INDEX],
    )
    end = unproject_to_world(reprojected, 1 / disparity[0, 0].numpy(), rendered_clip.poses[source_index])
    in_view = ((reprojected >= 0) & (reprojected <= (127, 95))).all(-1)
    assert in_view.mean() > 0.7
    assert (
        np.linalg.norm(end - start, axis=-1)[in_view] < 1e-4
    ).mean() > 0.85  # the rest are edges or hidden


def test_resized_and_mirrored_intrinsics_preserve_rays(rendered_clip):
    [clip] = load_clips([rendered_clip.directory])
    intrinsics = clip.resize_intrinsics((48, 64))
    assert [intrinsics.fx, intrinsics.fy, intrinsics.cx, intrinsics.cy] == pytest.approx(
        synthetic.create_intrinsics((48, 64))[[0, 1, 0, 1], [0, 1, 2, 2]]
    )
    off_centre = replace(clip, intrinsics=replace(clip.intrinsics, cx=40.0))
    inputs = AugmentedDataset(TripletDataset(create_triplets([off_centre], 1), (96, 128)), mirror=True)
    assert [inputs[SampleKey(0, seed)]["intrinsics"][2, 0] for seed in (0, 1)] == [40, 87]


@pytest.mark.parametrize(("size", "mirror"), [((96, 128), False), ((64, 128), True)])
def test_true_depth_and_motion_minimise_reprojection_error(rendered_clip, size, mirror):
    scene = TripletScene(rendered_clip, size, mirror)
    true_error = scene.compute_error().mean()
    assert true_error < compute_min_photometric_error(scene.sources, scene.target).mean() / 4
    assert true_error < scene.compute_error(motions=scene.motions[::-1]).mean() / 4
    for wrong_depth in (
        scene.depth * 0.8,
        scene.depth * 1.25,
        torch.full_like(scene.depth, scene.depth.median()),
    ):
        assert true_error < scene.compute_error(wrong_depth).mean() / 1.5


def test_gradient_descent_from_identity_recovers_motion(rendered_clip):
    """The camera has constant velocity, so the motion to the previous frame is the inverse of that to the next."""
    scene = TripletScene(rendered_clip)
    expected = scene.motions[1]
    vector = torch.zeros(1, 6, requires_grad=True)
    optimiser = torch.optim.Adam([vector], 0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 100)
    gains = torch.tensor([0.1, 0.1, 0.1, 1, 1, 1])
    for _ in range(100):
        actual = Motion.from_vector(vector * gains)
        optimiser.zero_grad()
        scene.compute_error(motions=[actual.inverse(), actual]).mean().backward()
        optimiser.step()
        schedule.step()
    assert (actual.translation - expected.translation).norm() < 0.1 * expected.translation.norm()
    # Pixels move by about 3, and the renderer places edges only to the nearest one.
    reprojected, expected_pixels = (
        reproject_pixels(scene.depth, motion, scene.intrinsics) for motion in (actual, expected)
    )
    assert (reprojected - expected_pixels).norm(dim=-1).mean() < 0.3


def test_minimum_reprojection_error_ignores_occlusion(rendered_clip):
    scene = TripletScene(rendered_clip)
    warped = [
        warp_image(s, scene.depth, m, scene.intrinsics)
        for s, m in zip(scene.sources, scene.motions, strict=True)
    ]
    errors = torch.stack([compute_photometric_error(image, scene.target) for image in warped])
    torch.testing.assert_close(scene.compute_error(), errors.amin(0))
    assert scene.compute_error().mean() < 0.6 * errors.mean()


def test_automask_ignores_static_pixels(rendered_clip):
    scene = TripletScene(rendered_clip)
    static_patch = torch.rand(3, 20, 128, generator=torch.Generator().manual_seed(0))
    for frame in (scene.target, *scene.sources):
        frame[..., -20:, :] = static_patch
    depth = scene.depth.requires_grad_()
    apply_automask(
        scene.compute_error(), compute_min_photometric_error(scene.sources, scene.target)
    ).sum().backward()
    assert depth.grad[:, -18:].count_nonzero() == 0
    assert (depth.grad[:, :-20] != 0).float().mean() > 0.5


def test_guarded_automask_preserves_gradient_of_wrong_motion(rendered_clip):
    scene = TripletScene(rendered_clip)

    def compute_gradient(motion_fraction, guarded):
        fraction = torch.tensor(motion_fraction, requires_grad=True)
        compute_error = scene.compute_error(
            motions=[Motion(torch.eye(3)[None], fraction * t) for _, t in scene.motions]
        )
        apply_automask(
            compute_error, compute_min_photometric_error(scene.sources, scene.target), guarded=guarded
        ).mean().backward()
        return fraction.grad

    assert compute_gradient(-0.05, guarded=False) > 0 > compute_gradient(-0.05, guarded=True)
    assert compute_gradient(0.5, guarded=False) == compute_gradient(0.5, guarded=True) < 0


def test_warping_is_exact_under_autocast_and_finite_behind_the_camera(rendered_clip):
    scene = TripletScene(rendered_clip)
    with torch.autocast("cpu", torch.bfloat16):
        autocast_error = scene.compute_error()
    assert torch.equal(autocast_error, scene.compute_error())
    scene.depth.requires_grad_()
    large_forward_motion = Motion.from_vector(torch.tensor([[0, 0, 0, 0, 0, -scene.depth.median().item()]]))
    scene.compute_error(motions=[large_forward_motion] * 2).mean().backward()
    assert scene.depth.grad.isfinite().all()


def test_photometric_error_matches_formula():
    x, y = np.random.default_rng(0).random((2, 1, 3, 9, 11))

    def compute_local_mean(values):
        return uniform_filter(values, (1, 1, 3, 3), mode="mirror")

    luminance = (2 * compute_local_mean(x) * compute_local_mean(y) + 1e-4) / (
        compute_local_mean(x) ** 2 + compute_local_mean(y) ** 2 + 1e-4
    )
    variance_sum = (
        compute_local_mean(x * x)
        - compute_local_mean(x) ** 2
        + compute_local_mean(y * y)
        - compute_local_mean(y) ** 2
    )
    ssim = (
        luminance
        * (2 * (compute_local_mean(x * y) - compute_local_mean(x) * compute_local_mean(y)) + 9e-4)
        / (variance_sum + 9e-4)
    )
    expected = (0.85 * (1 - ssim) / 2 + 0.15 * np.abs(x - y)).mean(1)
    np.testing.assert_allclose(compute_photometric_error(torch.from_numpy(x), torch.from_numpy(y)), expected)


def test_smoothness_is_scale_invariant_and_edge_aware():
    depth = torch.tensor([1.0, 1.0, 1 / 3, 1 / 3]).expand(1, 4, 4)
    uniform = torch.zeros(1, 3, 8, 8)
    edge = uniform.index_fill(3, torch.arange(4, 8), 1)
    # Disparity over its mean steps from 0.5 to 1.5, at one of three gaps in each row.
    assert compute_smoothness_loss(depth, uniform) == pytest.approx(1 / 3)
    assert compute_smoothness_loss(7 * depth.mT, uniform) == pytest.approx(1 / 3)
    assert compute_smoothness_loss(depth, edge) == pytest.approx(np.exp(-1) / 3)


def test_laplace_nll_is_minimal_where_scale_equals_error():
    scales = torch.tensor([0.05, 0.1, 0.2]).view(3, 1, 1)
    values = compute_laplace_nll(torch.full((3, 2, 2), 0.1), scales).mean((1, 2))
    assert values.argmin() == 1
    assert values[1] == pytest.approx(1 + np.log(0.1))
