"""Scores of a clip's depth maps and mesh against measured depth."""

from collections.abc import Sequence

import cv2
import numpy as np
from scipy.spatial import KDTree

from sigmadepth.data.cameras.intrinsics import Intrinsics, unproject_depth
from sigmadepth.infer import Result
from sigmadepth.reconstruction.conventions import invert_poses
from sigmadepth.reconstruction.mesh import Mesh
from sigmadepth.reconstruction.scale import sample_map
from sigmadepth.reconstruction.triangulation import project_points

_STRIDE = 3
_F_SCORE_METRES = 0.05


def score_clip(
    results: Sequence[Result], truths: Sequence[np.ndarray], poses: np.ndarray, camera: Intrinsics
) -> dict[str, float]:
    """Score `results` at the pixels where `truths` is above 0. Flicker is measured with `poses`."""
    columns = []
    flickers = []
    previous = None
    for index, (result, truth) in enumerate(zip(results, truths, strict=True)):
        mask = np.zeros(truth.shape, bool)
        mask[::_STRIDE, ::_STRIDE] = True
        is_measured = mask & (truth > 0)
        columns.append([maps[is_measured] for maps in (result.depth, truth, *result.interval(0.9))])
        if previous is not None:
            transform = invert_poses(poses[index - 1]) @ poses[index]
            points = unproject_depth(result.depth, mask, camera) @ transform[:3, :3].T + transform[:3, 3]
            pixels, is_inside = project_points(points, camera)
            flickers.append(np.mean(abs(points[is_inside, 2] / sample_map(previous, pixels[is_inside]) - 1)))
        previous = result.depth
    depth, truth, low, high = np.concatenate(columns, 1)
    scale = np.median(truth / depth)
    scores = {
        "rel": np.mean(abs(depth / truth - 1)),
        "scaled_rel": np.mean(abs(scale * depth / truth - 1)),
        "scale": scale,
        "flicker": np.mean(flickers),
        "coverage90": np.mean((low <= truth) & (truth <= high)),
        "width90": np.mean(np.log(high / low)),
    }
    return {name: float(value) for name, value in scores.items()}


def compute_f_score(mesh: Mesh | None, truth: Mesh) -> float:
    """Return the harmonic mean of the fractions of each mesh's vertices that are within 5 cm of the other's."""
    if mesh is None:
        return 0.0
    precision, recall = (
        np.isfinite(
            KDTree(second.vertices).query(first.vertices, distance_upper_bound=_F_SCORE_METRES)[0]
        ).mean()
        for first, second in ((mesh, truth), (truth, mesh))
    )
    return float(2 * precision * recall / max(precision + recall, 1e-9))


def read_seven_scenes_depth(path: str, focal_ratio: float) -> np.ndarray:
    """Read a depth map of 7-Scenes in metres, rescaled about its centre to the colour camera's focal length."""
    stored = cv2.imread(path, cv2.IMREAD_UNCHANGED)
    assert stored is not None
    depth = np.where(stored == 65535, 0, stored / 1000).astype(np.float32)
    centre = np.array(depth.shape[::-1]) / 2
    matrix = np.column_stack([focal_ratio * np.eye(2), (1 - focal_ratio) * centre])
    return cv2.warpAffine(depth, matrix, depth.shape[::-1], flags=cv2.INTER_NEAREST)
