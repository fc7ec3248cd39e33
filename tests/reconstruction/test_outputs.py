import json
from fractions import Fraction

import cv2
import numpy as np
import pytest
import trimesh

import sigmadepth
from sigmadepth.cli import reconstruct as command
from sigmadepth.common.errors import InputError
from sigmadepth.data.formats.video import write_video
from sigmadepth.data.synthetic import DEFAULT_FOV
from sigmadepth.reconstruction.trajectory import load_poses


@pytest.fixture(scope="module")
def scene(simulate, walk, frames_directory):
    return sigmadepth.reconstruct(frames_directory, simulate(walk), walk.poses, fov=DEFAULT_FOV)


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_saved_files_hold_scene(scene, tmp_path):
    scene.save(tmp_path, interval=0.9)
    assert np.array_equal(np.load(tmp_path / "poses.npy"), scene.poses)
    result = scene.results[3]
    for suffix, expected in [
        ("depth", result.depth),
        ("sigma", result.sigma),
        ("low", result.interval(0.9)[0]),
    ]:
        assert np.array_equal(np.load(tmp_path / f"frame_003_{suffix}.npy"), expected)
    assert json.loads((tmp_path / "frame_003_info.json").read_text())["frame_index"] == 3
    ply = trimesh.load(tmp_path / "mesh.ply", process=False)
    np.testing.assert_allclose(ply.vertices, scene.mesh.vertices, atol=1e-6)
    assert np.array_equal(ply.visual.vertex_colors[:, :3], scene.mesh.colours)
    assert np.array_equal(ply.metadata["_ply_raw"]["vertex"]["data"]["sigma"], scene.mesh.sigmas)
    (glb,) = trimesh.load(tmp_path / "mesh.glb", process=False).geometry.values()
    assert np.array_equal(glb.faces, scene.mesh.faces)
    assert np.array_equal(glb.vertex_attributes["_SIGMA"].ravel(), scene.mesh.sigmas)
    assert np.corrcoef(glb.vertices[:, 1], scene.mesh.vertices[:, 1])[0, 1] < -0.7  # the room's y points down


def test_colmap_model_has_poses_and_inverse_depth(scene, tmp_path):
    scene.save(tmp_path, depth_maps=False)
    parameters = json.loads((tmp_path / "colmap/sparse/0/depth_params.json").read_text())["000011"]
    inverse = cv2.imread(tmp_path / "colmap/depths/000011.png", -1) / 2**16 * parameters["scale"]
    np.testing.assert_allclose(1 / inverse, scene.results[11].depth, 2e-3)
    pytest.importorskip("pycolmap")
    file = load_poses(tmp_path / "colmap")
    np.testing.assert_allclose(file.matrices, scene.poses[scene.keyframes], atol=1e-9)
    assert file.image_names == sorted(path.name for path in (tmp_path / "colmap/images").iterdir())


def test_only_unedited_files_of_same_source_are_replaced(scene, simulate, walk, frames_directory, tmp_path):
    scene.save(tmp_path)
    scene.save(tmp_path, colmap=False)
    before = read_tree(tmp_path)
    assert not any("colmap" in path.parts or "-2_" in path.name for path in before)
    with pytest.raises(InputError, match="holds the reconstruction of"):
        sigmadepth.reconstruct(walk.images[:1], simulate(walk)).save(tmp_path)
    with pytest.raises(InputError, match="holds a mesh"):
        sigmadepth.reconstruct(frames_directory, simulate(walk), every=12).save(tmp_path)
    with pytest.raises(InputError, match="is inside"):
        scene.save(frames_directory / "room")
    assert read_tree(tmp_path) == before
    (tmp_path / "mesh.ply").write_text("edited")
    with pytest.raises(InputError, match=r"mesh\.ply: exists"):
        scene.save(tmp_path)
    assert (tmp_path / "mesh.ply").read_text() == "edited"


def test_command_keeps_indices_and_timestamps_of_video(cli, simulate, walk, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "load_predictor", lambda *_: simulate(walk))
    write_video(tmp_path / "walk.mp4", walk.images, Fraction(10))
    np.save(tmp_path / "walk.npy", walk.poses)
    out = tmp_path / "room"
    options = ["--poses", tmp_path / "walk.npy", "--fov", DEFAULT_FOV, "--every", 2, "--interval", 0.9]
    outcome = cli("reconstruct", tmp_path / "walk.mp4", "--out", out, *options)
    assert outcome.exit_code == 0 and "The scale is from the poses" in outcome.output
    assert abs(np.load(out / "walk_depth.npy") / walk.depths[::2] - 1).mean() < 0.04
    for name in ("walk_info.json", "scene.json"):
        record = json.loads((out / name).read_text())
        assert record["frame_indices"] == [0, 2, 4, 6, 8, 10]
        assert record["timestamps"] == pytest.approx([0, 0.2, 0.4, 0.6, 0.8, 1])
    assert (out / "walk_high.npy").exists() and not list(out.glob(".*"))


def test_command_with_trained_run(cli, trained_run, walk, frames_directory, tmp_path):
    np.save(tmp_path / "walk.npy", walk.poses)
    options = [
        "--poses",
        tmp_path / "walk.npy",
        "--metric-poses",
        "--fov",
        DEFAULT_FOV,
        "--out",
        tmp_path / "room",
    ]
    assert cli("reconstruct", frames_directory, "--model", trained_run, *options).exit_code == 0
    assert np.median(abs(np.load(tmp_path / "room/frame_006_depth.npy") / walk.depths[6] - 1)) < 0.05
    assert (tmp_path / "room/mesh.ply").exists()
