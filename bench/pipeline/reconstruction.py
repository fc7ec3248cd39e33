"""The accuracy, time and memory of `reconstruct`, and the fit of its constants."""

import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import numpy as np

from sigmadepth.data import synthetic
from sigmadepth.data.cameras.intrinsics import FieldOfView, Intrinsics
from sigmadepth.data.formats.video import write_video
from sigmadepth.data.pairs import load_pairs, read_pair
from sigmadepth.data.splits import select_round_robin, split_scenes
from sigmadepth.infer import Predictor, Result
from sigmadepth.reconstruction import geometry, uncertainty
from sigmadepth.reconstruction.mesh import Mesh, MeshFrame, build_mesh
from sigmadepth.reconstruction.pipeline import reconstruct
from sigmadepth.reconstruction.scene import Scene

from .clip_scores import compute_f_score, read_seven_scenes_depth, score_clip
from .common import print_table
from .walks import Walk, render_walk

_SEVEN_SCENES_CAMERA = Intrinsics(525, 525, 319.5, 239.5, (480, 640))
_SEVEN_SCENES_DEPTH_FOCAL = 585
_SCORE_TITLES = ["REL", "REL after one scale", "Scale", "Flicker", "90% coverage", "Width"]


class ReplayedPredictor:
    """Stands in for `predictor` with its earlier `results`, so that the network runs and is timed only once."""

    def __init__(self, predictor: Predictor, results: Sequence[Result]) -> None:
        self._predictor = predictor
        self._results = results

    def __getattr__(self, name: str) -> Any:
        return getattr(self._predictor, name)

    def stream(self, *_: Any, **__: Any) -> Iterator[Result]:
        return iter(self._results)


def reconstruct_clip(model: str, directory: Path) -> None:
    """Score a clip of 7-Scenes, with its poses and without. Times are processor seconds a frame."""
    camera = _SEVEN_SCENES_CAMERA
    paths = sorted(directory.glob("*.depth.png"))
    truths = [read_seven_scenes_depth(str(path), camera.fx / _SEVEN_SCENES_DEPTH_FOCAL) for path in paths]
    predictor = Predictor.from_pretrained(model)
    start = time.process_time()
    results = list(predictor.stream(directory, intrinsics=camera))
    network_seconds = time.process_time() - start
    replayed: Any = ReplayedPredictor(predictor, results)
    estimate_poses = geometry.estimate_poses
    pose_seconds = []

    def time_poses(*arguments: Any) -> Any:
        start = time.process_time()
        model = estimate_poses(*arguments)
        pose_seconds.append(time.process_time() - start)
        return model

    rows = []
    scenes = []
    for name, poses in [("The data set's poses", directory), ("No poses", None)]:
        pose_seconds.clear()
        start = time.process_time()
        with mock.patch.object(geometry, "estimate_poses", time_poses), tempfile.TemporaryDirectory() as out:
            scenes.append(reconstruct(directory, replayed, poses, camera))
            scenes[-1].save(out)
        seconds = np.array(
            [network_seconds, sum(pose_seconds), time.process_time() - start - sum(pose_seconds)]
        )
        scores = score_clip(scenes[-1].results, truths, scenes[-1].poses, camera)
        rows.append([name, *scores.values(), *(seconds / len(truths))])
    independent = score_clip(results, truths, scenes[0].poses, camera)
    print_table(
        ["", *_SCORE_TITLES, "Network", "pycolmap", "The rest"],
        [["Independent", *independent.values()], *rows],
    )
    print_table(["Mesh from", "F-score, weighted", "Unweighted"], _score_meshes(scenes[0], results, truths))


def _score_meshes(
    scene: Scene, independent: Sequence[Result], truths: Sequence[np.ndarray]
) -> Iterator[list[Any]]:
    """Integrate each kind of depth with the scene's poses and voxels, at the pixels that the sensor measured."""
    assert scene.mesh is not None and scene.intrinsics is not None
    settings = (scene.keyframes, scene.intrinsics, scene.mesh.voxel_size)

    def integrate_maps(
        depths: Sequence[np.ndarray], sigmas: Sequence[np.ndarray] | None = None
    ) -> Mesh | None:
        def load_frame(index: int) -> MeshFrame:
            depth = np.where(truths[index] > 0, depths[index], 0)
            sigma = np.ones_like(depth) if sigmas is None else sigmas[index]
            return MeshFrame(depth, sigma, scene.clip.load_image(index), scene.poses[index])

        return build_mesh(load_frame, *settings)

    truth = integrate_maps(truths)
    assert truth is not None
    for name, results in [("Independent frames", independent), ("Fused frames", list(scene.results))]:
        depths = [result.depth for result in results]
        weightings = ([result.shape_sigma for result in results], None)
        yield [name, *(compute_f_score(integrate_maps(depths, sigmas), truth) for sigmas in weightings)]


def render_held_out_walks(
    predictor: Predictor, data: Path, fov: float, scene_count: int
) -> Iterator[tuple[Walk, list[Result]]]:
    """Yield a walk through each of `scene_count` scenes that training with seed 0 holds out, and its predictions."""
    pairs = load_pairs(data)
    _, held_out = split_scenes(pairs.scenes, None, 0)
    scenes = [pairs.scenes[index] for index in held_out]
    indices = [held_out[row] for row in select_round_robin(scenes, len(set(scenes)))]
    rng = np.random.default_rng(0)
    for index in rng.permutation(indices)[:scene_count]:
        image, depth = read_pair(pairs[index])
        walk = render_walk(image, depth, FieldOfView(fov).get_intrinsics(*depth.shape), 12, rng)
        yield walk, predictor(walk.images, intrinsics=walk.camera)


def fit_walks(model: str, data: Path, fov: float = 56.7, scene_count: int = 14) -> None:
    """Score values of `VARIANCE_FACTOR` on rendered walks with metric poses. A lower interval score is better."""
    predictor = Predictor.from_pretrained(model)
    samples = []
    with mock.patch.object(uncertainty, "VARIANCE_FACTOR", 1):
        for walk, results in render_held_out_walks(predictor, data, fov, scene_count):
            replayed: Any = ReplayedPredictor(predictor, results)
            scene = reconstruct(walk.images, replayed, walk.poses, walk.camera)
            samples += [_sample_errors(scene, walk)] if scene.mesh else []

    def score_factor(factor: float) -> list[float]:
        scores = []
        for errors, variances, shape_quantiles, scale_half_width in samples:
            half_widths = np.hypot(shape_quantiles * np.sqrt(factor * variances), scale_half_width)
            excess = (errors - half_widths).clip(min=0)
            scores.append(
                [np.mean(excess == 0), np.mean(2 * half_widths), np.mean(2 * half_widths + 20 * excess)]
            )
        return [factor, *np.mean(scores, 0), np.min(scores, 0)[0]]

    print(
        f"{len(samples)} walks have a mesh. Their mean log error is {np.mean([s[0].mean() for s in samples]):.4f}."
    )
    print_table(
        ["VARIANCE_FACTOR", "90% coverage", "Width", "Interval score", "Worst coverage"],
        map(score_factor, [1.0, 1.5, 2.0, 3.0, 4.0]),
    )


def _sample_errors(scene: Scene, walk: Walk) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Return absolute log errors, their shape variances and quantiles, and the half-width of the scale's interval."""
    columns = []
    for result, truth in zip(scene.results, walk.depths, strict=True):
        maps = [truth / result.depth, np.square(result.shape_sigma / result.depth)]
        maps.append(np.full_like(truth, result.calibration.get_half_width(0.9, "shape")))
        columns.append(np.stack(maps)[:, truth > 0][:, ::23])
    ratios, variances, quantiles = np.concatenate(columns, 1)
    return abs(np.log(ratios)), variances, quantiles, float(np.log(scene.results[0].scale_interval(0.9)[1]))


def reconstruct_memory(
    model: str, frame_count: int = 3000, use_poses: bool = True, depth_maps: bool = False
) -> None:
    """Run the command on a full HD video that crosses a rendered room every 300 frames. Report its peak memory."""
    room = synthetic.generate_room("office", np.random.default_rng(0))
    poses = synthetic.create_walk_poses(300)
    order = abs((np.arange(frame_count) + 299) % 598 - 299)
    images = [
        synthetic.render_room(room, pose, (216, 384), textured=True)[0] for pose in poses[: order.max() + 1]
    ]
    with tempfile.TemporaryDirectory() as directory:
        video = Path(directory, "walk.mp4")
        write_video(video, (cv2.resize(images[index], (1920, 1080)) for index in order), Fraction(30))
        np.save(video.with_suffix(".npy"), poses[order])
        options = ["--out", f"{directory}/room", "--model", model, "--fov", str(synthetic.DEFAULT_FOV)]
        options += ["--poses", str(video.with_suffix(".npy")), "--metric-poses"] * use_poses
        options += ["--no-depth-maps"] * (not depth_maps)
        subprocess.run([sys.executable, "-m", "sigmadepth.cli", "reconstruct", video, *options], check=True)
        assert Path(directory, "room", "mesh.ply").exists()
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print_table(
        ["Frames", "Peak MB", "Processor seconds"],
        [[frame_count, usage.ru_maxrss // 1024, usage.ru_utime + usage.ru_stime]],
    )
