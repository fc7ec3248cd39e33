"""Each file is written here from the conventions that its format's source states."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from sigmadepth.common.errors import InputError
from sigmadepth.data.cameras.intrinsics import Intrinsics
from sigmadepth.data.synthetic import create_walk_poses
from sigmadepth.reconstruction import trajectory
from sigmadepth.reconstruction.clip import FrameLabel
from sigmadepth.reconstruction.trajectory import load_poses, match_poses

POSES = create_walk_poses(6)
EXTRINSICS = np.linalg.inv(POSES)
TUM_ROWS = np.column_stack([POSES[:, :3, 3], Rotation.from_matrix(POSES[:, :3, :3]).as_quat()])
NAMES = [f"frame-{index:06}.color.jpg" for index in range(6)]


class StubClip(SimpleNamespace):
    def __len__(self):
        return len(self.labels)


def match_images(path, names=NAMES, every=1):
    labels = [FrameLabel(index, None, Path(name)) for index, name in enumerate(names)][::every]
    return match_poses(load_poses(path), StubClip(labels=labels, video_path=None, every=every), None).poses


def match_video(path, frame_count, every=1):
    labels = [FrameLabel(index, index / 10, None) for index in range(0, frame_count, every)]
    clip = StubClip(labels=labels, video_path=Path("rgb.mp4"), every=every, source_frame_count=frame_count)
    return match_poses(load_poses(path), clip, None).poses


def write_tum(path, start=0.0):
    rows = np.column_stack([start + np.arange(6) / 10, TUM_ROWS])
    np.savetxt(path, rows, "%.6f", header="ground truth trajectory\ntimestamp tx ty tz qx qy qz qw")
    return path


def test_tum_trajectory_is_interpolated_to_image_times(tmp_path):
    write_tum(tmp_path / "groundtruth.txt", 1305031102)
    poses = match_images(tmp_path, [f"{1305031102 + time:.6f}.png" for time in (0, 0.15, 0.3, 0.51, 0.9)])
    np.testing.assert_allclose(poses[[0, 2, 3]], POSES[[0, 3, 5]], atol=1e-5)
    np.testing.assert_allclose(poses[1], POSES[1:3].mean(0), atol=1e-3)
    assert np.isnan(poses[4]).all()


def test_tum_trajectory_matches_video_by_count_or_time(tmp_path):
    path = write_tum(tmp_path / "poses.txt", 1305031102)
    np.testing.assert_allclose(match_video(path, 6, every=2), POSES[::2], atol=1e-5)
    with pytest.raises(InputError, match=r"timestamps run from 1305031102\.00"):
        match_video(path, 5)
    np.testing.assert_allclose(match_video(write_tum(path), 5), POSES[:5], atol=1e-5)


@pytest.mark.parametrize("hidden_count", [0, 1])
@pytest.mark.parametrize("camera_header", ["", ", fx, fy, cx, cy, distortion_center_x, distortion_center_y"])
def test_stray_scanner_odometry_counts_hidden_frames(tmp_path, monkeypatch, hidden_count, camera_header):
    monkeypatch.setattr(trajectory, "count_frames", lambda _: 6)
    camera = ", 500.0, 500.0, 320.0, 240.0, , " * bool(camera_header)
    rows = [
        f"{900 + index / 60}, {index:06}, {', '.join(map(str, row))}{camera}"
        for index, row in enumerate(TUM_ROWS)
    ]
    (tmp_path / "odometry.csv").write_text(
        "\n".join([f"timestamp, frame, x, y, z, qx, qy, qz, qw{camera_header}", *rows])
    )
    (tmp_path / "camera_matrix.csv").write_text("510.0, 0.0, 320.0\n0.0, 510.0, 240.0\n0.0, 0.0, 1.0")
    np.testing.assert_allclose(match_video(tmp_path, 6 - hidden_count), POSES[hidden_count:], atol=1e-9)
    assert Intrinsics.parse(load_poses(tmp_path).camera).fx == (500 if camera_header else 510)


def test_arkitscenes_trajectory_maps_world_to_camera(tmp_path):
    times = 57.352 + np.arange(6) / 10
    rows = np.column_stack(
        [times, Rotation.from_matrix(EXTRINSICS[:, :3, :3]).as_rotvec(), EXTRINSICS[:, :3, 3]]
    )
    np.savetxt(tmp_path / "lowres_wide.traj", rows, "%.8f")
    poses = match_images(tmp_path / "lowres_wide.traj", [f"47333462_{time:.3f}.png" for time in times])
    np.testing.assert_allclose(poses, POSES, atol=1e-6)


def test_nerfstudio_transforms_have_opengl_axes_and_no_unit(tmp_path):
    frames = [
        {"file_path": f"./images/{name}", "transform_matrix": (pose * [1, -1, -1, 1]).tolist()}
        for name, pose in zip(NAMES, POSES, strict=True)
    ]
    camera = {"fl_x": 500, "fl_y": 500, "cx": 320, "cy": 240, "w": 640, "h": 480, "camera_model": "OPENCV"}
    (tmp_path / "transforms.json").write_text(json.dumps(camera | {"frames": frames[:0:-1]}))
    poses = match_images(tmp_path)
    np.testing.assert_allclose(poses[1:], POSES[1:], atol=1e-9)
    assert np.isnan(poses[0]).all()
    file = load_poses(tmp_path)
    assert not file.is_metric and Intrinsics.parse(file.camera) == Intrinsics(500, 500, 319.5, 239.5)


def test_colmap_model_is_read_as_text_and_binary(tmp_path):
    pycolmap = pytest.importorskip("pycolmap")
    quaternions = Rotation.from_matrix(EXTRINSICS[:, :3, :3]).as_quat()[:, [3, 0, 1, 2]]
    rows = [" ".join(map(str, row)) for row in np.column_stack([quaternions, EXTRINSICS[:, :3, 3]])]
    (tmp_path / "images.txt").write_text(
        "".join(f"{9 - index} {row} 1 {NAMES[index]}\n\n" for index, row in enumerate(rows))
    )
    (tmp_path / "cameras.txt").write_text("1 SIMPLE_RADIAL 640 480 500 320 240 0.001\n")
    (tmp_path / "points3D.txt").write_text("")
    (tmp_path / "project/sparse/0").mkdir(parents=True)
    pycolmap.Reconstruction(tmp_path).write_binary(tmp_path / "project/sparse/0")
    for path in (tmp_path / "images.txt", tmp_path / "project"):
        np.testing.assert_allclose(match_images(path), POSES, atol=1e-9)
        assert Intrinsics.parse(load_poses(path).camera) == Intrinsics(500, 500, 319.5, 239.5)


def test_importing_pycolmap_keeps_handler_of_sigterm():
    if find_spec("pycolmap") is None:
        pytest.skip("pycolmap is not installed")
    script = (
        "import signal, sys; from sigmadepth.reconstruction.colmap import import_pycolmap;"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(7)); import_pycolmap(); signal.raise_signal(signal.SIGTERM)"
    )
    outcome = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert (outcome.returncode, outcome.stderr) == (7, b"")


def test_matrix_files_match_by_number_and_may_be_lost(tmp_path):
    (tmp_path / "camera-intrinsics.txt").write_text("585 0 320\n0 585 240\n0 0 1\n")
    for index in (0, 1, 2, 3, 5):
        np.savetxt(tmp_path / f"{index}.txt", np.full((4, 4), -np.inf) if index == 1 else POSES[index])
    for poses in (match_images(tmp_path), match_video(tmp_path, 6)):
        np.testing.assert_allclose(poses[[0, 2, 3, 5]], POSES[[0, 2, 3, 5]], atol=1e-9)
        assert np.isnan(poses[[1, 4]]).all()


@pytest.mark.parametrize("rows", [POSES.reshape(6, 16), POSES[:, :3].reshape(6, 12), POSES.reshape(24, 4)])
@pytest.mark.parametrize(("delimiter", "decimal"), [(" ", "."), (",", "."), (";", ","), ("\t", ",")])
def test_matrices_in_one_file(tmp_path, rows, delimiter, decimal):
    text = "\r\n".join(delimiter.join(map(str, row)) for row in rows).replace(".", decimal)
    (tmp_path / "poses.txt").write_text(text, "utf-8-sig")
    np.testing.assert_allclose(match_images(tmp_path / "poses.txt", every=4), POSES[::4], atol=1e-9)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("poses.csv", "#DIV/0!,0,0,0\n", "is not a number"),
        ("poses.txt", "", "has no poses"),
        ("poses.txt", "1 2 3 4 5\n", "a row of 5 values"),
        ("poses.txt", "0 1 2 3 4 5 6 7\n", "no unit quaternion"),
        ("poses.txt", "1 0 0 0\n0 1 0 0\n0 0 -1 0\n0 0 0 1\n", "mirrored"),
        ("odometry.csv", "timestamp,frame,x,y,z,qx,qy,qz,qw\n1.5,0" + ",nan" * 7, "no valid pose"),
        ("transforms.json", '{"frames": [{}]}', "transform_matrix"),
        ("poses.npy", "text", "damaged"),
    ],
)
def test_invalid_file_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        load_poses(tmp_path / name)
