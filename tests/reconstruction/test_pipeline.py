import gc
import sys

import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

import sigmadepth
from sigmadepth.common.errors import InputError
from sigmadepth.data.cameras.intrinsics import unproject_depth
from sigmadepth.data.synthetic import DEFAULT_FOV, create_pose, create_walk_poses
from sigmadepth.reconstruction import mesh, tracking
from sigmadepth.reconstruction.alignment import scale_poses
from sigmadepth.reconstruction.conventions import invert_poses


def compute_errors(results, walk):
    return np.log([result.depth / truth for result, truth in zip(results, walk.depths, strict=True)])


def compute_coverage(results, walk):
    bounds = np.array([result.interval(0.9) for result in results])
    return np.mean((bounds[:, 0] <= walk.depths) & (walk.depths <= bounds[:, 1]))


def perturb_rotations(poses, sigma):
    perturbed = poses.copy()
    noise = Rotation.from_rotvec(np.random.default_rng(0).normal(0, sigma, (len(poses), 3)))
    perturbed[:, :3, :3] = poses[:, :3, :3] @ noise.as_matrix()
    return perturbed


@pytest.fixture(scope="module")
def predictor(simulate, walk):
    return simulate(walk)


@pytest.fixture(scope="module")
def scene(predictor, walk):
    return sigmadepth.reconstruct(iter(walk.images), predictor, walk.poses, fov=DEFAULT_FOV)


def test_metric_poses_set_scale_and_reduce_error_and_sigma(scene, predictor, walk):
    independent = list(predictor.stream(walk.images))
    assert (scene.message, scene.scale_source) == (None, "poses")
    np.testing.assert_allclose(scene.poses, walk.poses, atol=1e-9)
    assert abs(compute_errors(scene.results, walk)).mean() < abs(compute_errors(independent, walk)).mean() / 4
    assert compute_coverage(scene.results, walk) > 0.9
    assert np.median(scene.results[3].sigma) < 0.6 * np.median(independent[3].sigma)
    assert [result.frame_index for result in scene.results] == list(range(12))
    result = scene.results[-1]
    assert result.scale_sigma == pytest.approx(scene.scale_sigma)
    np.testing.assert_allclose(
        np.hypot(result.shape_sigma, result.scale_sigma * result.depth), result.sigma, 0.01
    )


def test_mesh_lies_on_surface_with_its_colours_and_faces_cameras(scene, walk):
    points = np.concatenate(
        [
            unproject_depth(depth, depth > 0, walk.camera) @ pose[:3, :3].T + pose[:3, 3]
            for depth, pose in zip(walk.depths, walk.poses, strict=True)
        ]
    )
    distances, nearest = KDTree(points).query(scene.mesh.vertices)
    assert np.quantile(distances, 0.9) < 0.025 * np.median(walk.depths)
    assert np.median(KDTree(scene.mesh.vertices).query(points[::50])[0]) < 0.05
    assert np.median(abs(np.reshape(walk.images, (-1, 3))[nearest].astype(int) - scene.mesh.colours)) < 15
    assert 0.01 < np.median(scene.mesh.sigmas) < 0.3
    first, second, third = scene.mesh.vertices[scene.mesh.faces.T]
    assert (
        np.mean((np.cross(second - first, third - first) * (walk.poses[6, :3, 3] - first)).sum(1) > 0) > 0.9
    )


def test_poses_in_another_unit_take_networks_scale_and_its_sigma(predictor, walk):
    poses = scale_poses(walk.poses, 7)
    with pytest.raises(InputError, match=r"6\.\d+ times as large.*--no-metric-poses"):
        sigmadepth.reconstruct(walk.images, predictor, poses, fov=DEFAULT_FOV)
    scene = sigmadepth.reconstruct(walk.images, predictor, poses, fov=DEFAULT_FOV, metric_poses=False)
    errors = compute_errors(scene.results, walk)
    assert (scene.scale_source, scene.scale_sigma) == ("network", pytest.approx(0.1))
    assert np.median(errors) == pytest.approx(np.log(1.08), abs=0.04)
    assert np.median(errors, (1, 2)).std() < 0.005
    np.testing.assert_allclose(scene.poses, scale_poses(walk.poses, np.exp(np.median(errors))), atol=0.02)
    assert compute_coverage(scene.results, walk) > 0.9


@pytest.mark.parametrize("is_relative", [False, True])
def test_measured_points_set_scale(simulate, walk, is_relative):
    predictor = simulate(walk, bias=30 if is_relative else 1.2)
    predictor.is_relative = is_relative
    points = [(x, y, walk.depths[4][y, x]) for x, y in [(30, 20), (96, 30), (150, 130), (20, 120)]]
    options = {"fov": DEFAULT_FOV, "metric_poses": False}
    scene = sigmadepth.reconstruct(
        walk.images, predictor, scale_poses(walk.poses, 3), points={4: points}, **options
    )
    assert abs(np.median(compute_errors(scene.results, walk))) < 0.03
    assert scene.scale_source == "points" and scene.scale_sigma < 0.05
    assert (scene.results[0].relative, scene.results[0].calibrated) == (False, not is_relative)


def test_frames_between_keyframes_and_without_poses_are_located(predictor, walk, monkeypatch):
    monkeypatch.setattr(tracking, "_MIN_KEYFRAME_COUNT", 6)
    poses = walk.poses.copy()
    poses[5] = np.nan
    scene = sigmadepth.reconstruct(walk.images, predictor, poses, fov=DEFAULT_FOV)
    assert len(scene.keyframes) < 9 and scene.message is None
    np.testing.assert_allclose(scene.poses, walk.poses, atol=0.03)
    assert abs(compute_errors(scene.results, walk)).mean((1, 2)).max() < 0.04


def test_reduced_frames_with_bars_keep_size_and_mask(simulate, walk):
    images = [image.repeat(2, 0).repeat(2, 1) for image in walk.images]
    for image in images:
        image[:, :32] = image[:, -32:] = 0
    scene = sigmadepth.reconstruct(images, simulate(walk), walk.poses, fov=DEFAULT_FOV, max_side=192)
    result = scene.results[6]
    assert np.array_equal(np.isfinite(result.depth), images[6].any(2))
    assert np.nanmean(abs(result.depth[::2, ::2] / walk.depths[6] - 1)) < 0.04
    assert scene.intrinsics.fx == pytest.approx(2 * walk.camera.fx)


def test_volume_is_limited(predictor, walk, monkeypatch, caplog):
    monkeypatch.setattr(mesh, "MAX_VOXEL_COUNT", 100_000)
    scene = sigmadepth.reconstruct(
        walk.images, predictor, walk.poses[::2], fov=DEFAULT_FOV, every=2, voxel_size=1e-4
    )
    assert scene.mesh.voxel_size > 0.05 and "voxel_size (--voxel) is increased" in caplog.text
    assert [result.frame_index for result in scene.results] == [0, 2, 4, 6, 8, 10]
    directory = scene.clip.directory
    del scene
    gc.collect()
    assert not directory.exists()


@pytest.mark.parametrize("has_poses", [False, True])
@pytest.mark.parametrize("turn", [0, 0.03])
def test_camera_without_translation_gives_independent_frames(simulate, render, has_poses, turn):
    walk = render([create_pose(np.array([0, -1.4, 0]), turn * index, 0.2) for index in range(8)])
    predictor = simulate(walk)
    scene = sigmadepth.reconstruct(walk.images, predictor, walk.poses if has_poses else None, fov=DEFAULT_FOV)
    assert "turns or stands still" in scene.message
    assert scene.mesh is None and np.isnan(scene.poses).all()
    for actual, expected in zip(scene.results, predictor.stream(walk.images), strict=True):
        assert np.array_equal(actual.depth, expected.depth) and np.array_equal(actual.sigma, expected.sigma)


@pytest.mark.parametrize("convention", ["opengl", "opencv-inverse"])
def test_wrong_convention_is_named(predictor, walk, convention):
    matrices = walk.poses @ np.diag([1, -1, -1, 1]) if convention == "opengl" else invert_poses(walk.poses)
    with pytest.raises(InputError, match=f"--pose-convention {convention}\\)"):
        sigmadepth.reconstruct(walk.images, predictor, matrices, fov=DEFAULT_FOV)
    scene = sigmadepth.reconstruct(
        walk.images, predictor, matrices, fov=DEFAULT_FOV, pose_convention=convention
    )
    np.testing.assert_allclose(scene.poses, walk.poses, atol=1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fov": None}, "The poses have no camera"),
        ({"poses": create_walk_poses(11)}, "11 poses for 12 frames"),
        ({"poses": create_walk_poses(12).mT}, "pose 0 is not a rotation"),
        ({"poses": np.eye(4)}, r"shape \[N, 4, 4\]"),
        ({"poses": None, "metric_poses": True}, "not given"),
        ({"points": {0: [(1, 1, 2)]}}, "Both points and metric poses"),
        ({"points": {99: [(1, 1, 2)]}, "metric_poses": False}, "99 is neither"),
        ({"voxel_size": 0}, "above 0"),
        ({"frames": []}, "empty"),
        ({"frames": [np.full((40, 60, 3), 99, np.uint8), np.full((60, 40, 3), 99, np.uint8)]}, "one camera"),
    ],
)
def test_invalid_input_is_refused(predictor, walk, options, message):
    with pytest.raises(InputError, match=message):
        sigmadepth.reconstruct(
            **{"frames": walk.images, "predictor": predictor, "poses": walk.poses, "fov": DEFAULT_FOV}
            | options
        )


@pytest.mark.parametrize("rotation_sigma", [0.008, 0.04])
def test_without_pycolmap_only_slightly_noisy_poses_are_used(
    predictor, walk, monkeypatch, caplog, rotation_sigma
):
    monkeypatch.setitem(sys.modules, "pycolmap", None)
    poses = perturb_rotations(walk.poses, rotation_sigma)
    if rotation_sigma > 0.01:
        with pytest.raises(ModuleNotFoundError, match="pycolmap"):
            sigmadepth.reconstruct(walk.images, predictor, poses, fov=DEFAULT_FOV)
    else:
        scene = sigmadepth.reconstruct(walk.images, predictor, poses, fov=DEFAULT_FOV)
        assert "used as they are" in caplog.text and compute_coverage(scene.results, walk) > 0.85


def test_moving_object_keeps_its_depth_and_stays_out_of_mesh(simulate, render, walk):
    moving = render(walk.poses)
    box = np.s_[50:90, 80:110]
    moving.images[6][box] = 255
    moving.depths[6][box] = 1.0
    scene = sigmadepth.reconstruct(moving.images, simulate(moving), walk.poses, fov=DEFAULT_FOV)
    assert np.median(scene.results[6].depth[box]) == pytest.approx(1, abs=0.25)
    assert np.median(abs(compute_errors(scene.results, walk)[[5, 7]][:, *box])) < 0.03
    assert KDTree(scene.mesh.vertices).query((walk.poses[6] @ [0, 0, 1, 1])[:3])[0] > 0.3


class TestWithPycolmap:
    @pytest.fixture(autouse=True)
    def require_pycolmap(self):
        pytest.importorskip("pycolmap")

    @pytest.mark.parametrize("fov", [DEFAULT_FOV, None])
    def test_poses_are_estimated(self, predictor, walk, fov, monkeypatch):
        monkeypatch.setattr(tracking, "_MIN_KEYFRAME_COUNT", 10)
        scene = sigmadepth.reconstruct(walk.images, predictor, fov=fov)
        errors = compute_errors(scene.results, walk)
        assert scene.message is None and scene.scale_source == "network"
        assert abs(errors - np.median(errors)).mean() < 0.03
        assert scene.intrinsics.fov == pytest.approx(DEFAULT_FOV, abs=5)
        expected = scale_poses(invert_poses(walk.poses[0]) @ walk.poses, np.exp(np.median(errors)))
        np.testing.assert_allclose(invert_poses(scene.poses[0]) @ scene.poses, expected, atol=0.1)

    def test_noisy_poses_are_refined_in_their_world(self, predictor, walk):
        poses = perturb_rotations(walk.poses, 0.012)
        scene = sigmadepth.reconstruct(walk.images, predictor, poses, fov=DEFAULT_FOV)
        assert abs(compute_errors(scene.results, walk)).mean() < 0.04
        assert scene.scale_source == "poses" and scene.scale_sigma > 0.025
        np.testing.assert_allclose(scene.poses, walk.poses, atol=0.08)
        with pytest.raises(InputError, match="do not describe the motion"):
            sigmadepth.reconstruct(
                walk.images, predictor, np.random.default_rng(0).permutation(poses), fov=DEFAULT_FOV
            )

    def test_cut_gives_independent_frames(self, simulate, render, walk):
        other = render(create_walk_poses(8), seed=5)
        scene = sigmadepth.reconstruct(walk.images + other.images, simulate(walk, other), fov=DEFAULT_FOV)
        assert "a cut or a lost track at frame 12" in scene.message
        assert scene.mesh is None and len(scene.results) == 20

    def test_few_lost_frames_keep_independent_depth(self, simulate, render, walk):
        other = render(create_walk_poses(1), seed=5)
        scene = sigmadepth.reconstruct(walk.images + other.images, simulate(walk, other), fov=DEFAULT_FOV)
        assert "1 of 13 frames, starting at frame 12" in scene.message
        assert scene.mesh is not None and np.isnan(scene.poses).any((1, 2)).tolist() == [False] * 12 + [True]

    def test_geometry_that_network_contradicts_gives_no_mesh(self, simulate, walk):
        predictor = simulate(walk)
        predictor.depths = [10 / depth for depth in walk.depths]
        scene = sigmadepth.reconstruct(walk.images, predictor, fov=DEFAULT_FOV)
        assert scene.mesh is None and "do not resemble" in scene.message


def test_tracks_end_after_limited_motion_but_survive_pauses(walk, monkeypatch):
    monkeypatch.setattr(tracking, "_MAX_TRACK_AGE", 4)
    still = tracking.track_corners(walk.images[:1] * 8)
    assert np.isin(still[0].track_ids, still[-1].track_ids).mean() > 0.9
    moving = tracking.track_corners([np.roll(walk.images[0], shift, 1) for shift in range(8)])
    assert np.isin(moving[0].track_ids, moving[-1].track_ids).mean() < 0.02
    assert np.isin(moving[-2].track_ids, moving[-1].track_ids).mean() > 0.5
