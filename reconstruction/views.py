"""Correction of each frame by its triangulated points, and fusion with the keyframes that overlap it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import cv2
import numpy as np
import torch
from torch import Tensor

from sigmadepth import fusion
from sigmadepth.common.errors import InputError
from sigmadepth.data.cameras.intrinsics import unproject_depth
from sigmadepth.data.points.measurements import MeasuredPoints
from sigmadepth.ensemble.meta import Fused
from sigmadepth.infer.result import Result
from sigmadepth.reconstruction.conventions import invert_poses
from sigmadepth.reconstruction.geometry import Geometry
from sigmadepth.reconstruction.scale import sample_map
from sigmadepth.reconstruction.triangulation import FramePoints, project_points

# A point's relative sigma beyond that of its triangulation.
POINT_SIGMA = 0.02
# A corner near a depth edge moves with either side. Its sigma includes this multiple of the depth's local range.
EDGE_FACTOR = 0.4
_EDGE_RADIUS_FRACTION = 1 / 80
MAX_DEVIATION = 2.0
# The correlation of two views' errors, after each was corrected by the same points. `VARIANCE_FACTOR` is fitted to it.
VIEW_CORRELATION = 0.8
_MIN_OVERLAP = 0.25
_MIN_VIEW_COSINE = 0.5
_OVERLAP_SAMPLE_SIDE = 8
_MAX_CACHED_FRAME_COUNT = 48


def rescale_result(result: Result, factor: float) -> Result:
    fused = result.fused
    scaled = fused._replace(
        depth=fused.depth * factor, noise=fused.noise * factor**2, disagreement=fused.disagreement * factor**2
    )
    return replace(result, fused=scaled)


def correct_result(result: Result, frame: FramePoints | None, photo: np.ndarray) -> Result:
    """Return `result`, which has about the scale of `frame`, corrected by its points if there are any.

    Relative depth that the points cannot convert to their unit becomes NaN.
    """
    if frame is not None:
        noise = np.sqrt(
            frame.sigmas**2 + POINT_SIGMA**2 + (EDGE_FACTOR * _measure_edges(result.depth, frame)) ** 2
        )
        measured = MeasuredPoints(frame.points, is_unit_stated=True, noise=noise)
        with suppress(InputError):  # only relative depth can contradict the points
            corrected = replace(result, photo=photo).with_measurements(measured)
            return replace(result, fused=corrected.fused, calibration=corrected.calibration, relative=False)
    if result.relative:
        calibration = result.calibration.model_copy(update={"scenes": 0})
        return replace(rescale_result(result, np.nan), relative=False, calibration=calibration)
    return result


def _measure_edges(depth: np.ndarray, frame: FramePoints) -> np.ndarray:
    """Return the range of log `depth` in the tracker's window around each point of `frame`."""
    side = 2 * round(max(depth.shape) * _EDGE_RADIUS_FRACTION) + 1
    ranges = cv2.morphologyEx(np.log(depth), cv2.MORPH_GRADIENT, np.ones((side, side), np.uint8))
    return np.nan_to_num(sample_map(ranges, frame.points[:, :2]))


def get_maps(result: Result) -> Tensor:
    """Return the depth and the variance [2, H, W] of `result`, with NaN where it shows no scene."""
    return torch.from_numpy(np.stack([result.depth, np.square(result.sigma)]))


def replace_maps(result: Result, maps: Tensor) -> Result:
    """Return `result` with `maps` in the form of `get_maps`. Its variance has no part from disagreement."""
    if result.region is not None:
        maps = maps[:, *result.region.scale_box(result.size)]
        # NaN would spread to valid pixels when the maps are resized.
        maps = maps.where(maps.isfinite(), maps.flatten(1).nanmedian(1).values[:, None, None])
    return replace(result, fused=Fused.from_single_member(maps[:1].clone(), maps[1:].clone()))


class ViewFuser:
    """Fuses frames with the keyframes of `geometry`, whose results at the working size `load_result` returns."""

    def __init__(
        self, geometry: Geometry, load_result: Callable[[int], Result], device: torch.device
    ) -> None:
        self._geometry = geometry
        self._device = device
        self._keyframes = np.array(geometry.keyframes)
        self._world_to_keyframes = invert_poses(geometry.poses[geometry.keyframes])
        self._load_maps = lru_cache(_MAX_CACHED_FRAME_COUNT)(
            lambda index: get_maps(load_result(index)).to(device)
        )

    def fuse_frame(
        self, index: int, result: Result, source_count: int, correlation: float, *, spread: bool
    ) -> Result:
        """Return the `result` of frame `index`, fused with up to `source_count` keyframes.

        Args:
            index: The frame's index in the clip.
            result: Its result at the working size.
            source_count: The largest number of keyframes to read.
            correlation: The correlation of any two of the views' errors.
            spread: Choose among all overlapping keyframes, whose errors differ more, instead of the closest.
        """
        sources = self._find_overlapping_keyframes(index, result.depth)
        if spread and len(sources) > source_count:
            sources = sources[np.linspace(0, len(sources) - 1, source_count).round().astype(int)]
        sources = sources[:source_count]
        if not len(sources):
            return result
        poses = self._geometry.poses
        camera = self._geometry.camera
        source_maps = [self._load_maps(source) for source in sources.tolist()]
        depth, variance = get_maps(result).to(self._device)
        source_depths, source_variances = torch.stack(source_maps, 1)
        fused = fusion.fuse_views(
            depth,
            variance,
            source_depths,
            source_variances,
            torch.from_numpy(invert_poses(poses[index]) @ poses[sources]).to(self._device, torch.float32),
            (camera.fx, camera.fy, camera.cx, camera.cy),
            max_deviation=MAX_DEVIATION,
            correlation=correlation,
        )
        return replace_maps(result, torch.stack(fused).cpu())

    def _find_overlapping_keyframes(self, index: int, depth: np.ndarray) -> np.ndarray:
        """Return the other keyframes that see this frame's scene from a similar direction, the closest first."""
        camera = self._geometry.camera
        step = max(1, min(depth.shape) // _OVERLAP_SAMPLE_SIDE)
        mask = np.zeros(depth.shape, bool)
        mask[step // 2 :: step, step // 2 :: step] = True
        points = unproject_depth(depth, mask & np.isfinite(depth), camera)
        if not len(points):
            return self._keyframes[:0]
        transforms = self._world_to_keyframes @ self._geometry.poses[index]
        overlaps = project_points(points @ transforms[:, :3, :3].mT + transforms[:, None, :3, 3], camera)[
            1
        ].mean(1)
        cosines = transforms[:, 2, 2]
        distances = np.linalg.norm(transforms[:, :3, 3], axis=1) / np.median(points[:, 2]) + (1 - overlaps)
        is_used = (overlaps >= _MIN_OVERLAP) & (cosines >= _MIN_VIEW_COSINE) & (self._keyframes != index)
        return self._keyframes[is_used][np.argsort(distances[is_used], kind="stable")]
