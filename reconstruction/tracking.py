"""Corner tracks through consecutive frames, by OpenCV's Lucas-Kanade tracker, and the choice of keyframes."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np

_MAX_CORNER_COUNT = 1000
# New corners are detected once fewer than this fraction of the last detection's tracks survive.
_MIN_SURVIVING_FRACTION = 0.9
_CORNER_QUALITY = 0.002
# The distance between corners, as a fraction of the long side.
_CORNER_SPACING = 1 / 64
_MAX_ROUND_TRIP_PIXELS = 0.7
# A track drifts a little in each frame, so it ends after this many in which it moved, on average. The limit differs
# between tracks, so that they do not all end at once.
_MAX_TRACK_AGE = 45
_MIN_MOTION_PIXELS = 0.3
# A keyframe follows after this median displacement, as a fraction of the long side. A short clip uses less.
_KEYFRAME_DISPLACEMENT = 0.04
_MIN_KEYFRAME_COUNT = 64
_MIN_SHARED_FRACTION = 0.6
MIN_TRACK_COUNT = 12


class Observations(NamedTuple):
    """The increasing `track_ids` [K] of the tracks that one frame shows, and their `pixels` [K, 2] as x and y."""

    track_ids: np.ndarray
    pixels: np.ndarray


def track_corners(images: Iterable[np.ndarray]) -> list[Observations]:
    """Return the observations of each of the uint8 RGB `images`, which have one size."""
    frames: list[Observations] = []
    track_ids = np.empty(0, np.int32)
    pixels = np.empty((0, 2), np.float32)
    ages = np.empty(0, int)
    previous = None
    next_id = 0
    detected_count = 0
    for image in images:
        grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
        if previous is not None and len(pixels):
            moved, is_tracked = _follow_corners(previous, grey, pixels)
            ages += np.linalg.norm(moved - pixels, axis=1) > _MIN_MOTION_PIXELS
            is_tracked &= ages < _MAX_TRACK_AGE // 2 + track_ids % _MAX_TRACK_AGE
            track_ids = track_ids[is_tracked]
            pixels = moved[is_tracked]
            ages = ages[is_tracked]
        if len(pixels) <= _MIN_SURVIVING_FRACTION * detected_count:
            corners = _detect_corners(grey, pixels)
            track_ids = np.append(track_ids, np.arange(next_id, next_id + len(corners), dtype=np.int32))
            pixels = np.concatenate([pixels, corners])
            ages = np.pad(ages, (0, len(corners)))
            next_id += len(corners)
            detected_count = len(pixels)
        frames.append(Observations(track_ids, pixels))
        previous = grey
    return frames


def _detect_corners(grey: np.ndarray, existing: np.ndarray) -> np.ndarray:
    spacing = max(3, round(_CORNER_SPACING * max(grey.shape)))
    mask = np.full_like(grey, 255)
    columns, rows = np.rint(existing).astype(int).T
    mask[rows, columns] = 0
    mask = cv2.erode(mask, np.ones((2 * spacing - 1,) * 2, np.uint8))
    corners = cv2.goodFeaturesToTrack(
        grey, max(1, _MAX_CORNER_COUNT - len(existing)), _CORNER_QUALITY, spacing, mask=mask, blockSize=5
    )
    return np.empty((0, 2), np.float32) if corners is None else corners.reshape(-1, 2)


def _follow_corners(
    previous: np.ndarray, current: np.ndarray, pixels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of `pixels` in `current`, and which of them track back to their start."""
    window = (min(16, max(7, max(current.shape) // 32)),) * 2
    # The tracker assumes constant brightness, which automatic exposure violates.
    current = cv2.convertScaleAbs(current, alpha=(cv2.mean(previous)[0] + 1) / (cv2.mean(current)[0] + 1))

    def compute_flow(
        first: np.ndarray, second: np.ndarray, start: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        end, status, _ = cv2.calcOpticalFlowPyrLK(
            first, second, start, np.empty_like(start), winSize=window, maxLevel=4, minEigThreshold=1e-5
        )
        return end, status.ravel() > 0

    moved, is_found = compute_flow(previous, current, pixels)
    returned, is_found_back = compute_flow(current, previous, moved)
    is_inside = ((moved >= 0) & (moved <= np.subtract(current.shape[::-1], 1))).all(1)
    is_consistent = np.linalg.norm(returned - pixels, axis=1) < _MAX_ROUND_TRIP_PIXELS
    return moved, is_found & is_found_back & is_inside & is_consistent


def match_observations(first: Observations, second: Observations) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels [K, 2] in each frame of the tracks that both show."""
    _, first_rows, second_rows = np.intersect1d(first.track_ids, second.track_ids, True, True)
    return first.pixels[first_rows], second.pixels[second_rows]


def select_keyframes(frames: Sequence[Observations], long_side: int) -> list[int]:
    """Return the indices of the first frame, the last, and each that differs enough from the previous keyframe."""

    def measure_displacement(first: Observations, second: Observations) -> float:
        start, end = match_observations(first, second)
        if len(start) <= _MIN_SHARED_FRACTION * len(first.track_ids):
            return math.inf
        return float(np.median(np.linalg.norm(end - start, axis=1)))

    limit = _KEYFRAME_DISPLACEMENT * long_side
    path_length = sum(min(limit, measure_displacement(*pair)) for pair in pairwise(frames))
    limit = max(1.0, min(limit, path_length / _MIN_KEYFRAME_COUNT))
    keyframes = [0]
    for index in range(1, len(frames)):
        if index == len(frames) - 1 or measure_displacement(frames[keyframes[-1]], frames[index]) >= limit:
            keyframes.append(index)
    return keyframes


def measure_parallax(frames: Sequence[Observations]) -> float:
    """Return the largest image motion in pixels that no homography explains, and so no rotation of the camera.

    Each frame is compared with the last later one that still shows a third of its tracks.
    """
    residuals = [0.0]
    for index, first in enumerate(frames):
        pair = None
        for second in frames[index + 1 :]:
            start, end = match_observations(first, second)
            if len(start) < max(MIN_TRACK_COUNT, len(first.track_ids) / 3):
                break
            pair = start, end
        if pair is not None and (homography := cv2.findHomography(*pair, cv2.LMEDS)[0]) is not None:
            errors = cv2.perspectiveTransform(pair[0][None], homography)[0] - pair[1]
            residuals.append(float(np.quantile(np.linalg.norm(errors, axis=1), 0.7)))
    return max(residuals)
