"""Find the sky and far planes in a depth map, which renderers and sensors fill with a placeholder distance."""

import cv2
import numpy as np

# The minimum depth, in metres, at which each of these is classified as sky:
_MIN_FRAME_DEPTH = 5000  # a frame without any nearer value
_MIN_GAP_DEPTH = 500  # anything behind a gap
_MIN_PLATEAU_DEPTH = 64  # a plateau, which is an area of constant depth behind all other pixels
_MIN_GAP_PLATEAU_DEPTH = 32  # a plateau behind a gap
# A gap is a jump in depth by this factor with nothing in between.
_GAP_RATIO = 3
# Relative depth ranges of a plateau, and of its middle half. A real wall at that distance is rarely
# this flat and this perpendicular to the optical axis.
_PLATEAU_WIDTH = 0.01
_PLATEAU_NOISE = 0.0015
_MIN_PLATEAU_PIXELS = 16
_KERNEL = np.ones((3, 3), np.uint8)


def find_sky(depth: np.ndarray) -> np.ndarray:
    """Return the mask of sky and far planes in `depth`, which is in metres with 0 where invalid.

    Large values alone are not masked, so that the caller can still reject a map in the wrong unit.
    """
    if depth.max() < _MIN_GAP_PLATEAU_DEPTH:
        return np.zeros(depth.shape, bool)
    values = np.sort(depth[depth > 0])
    threshold = _find_sky_threshold(values)
    sky = depth >= threshold
    sky |= _find_far_plane(depth * ~sky, values[values < threshold])
    # Antialiasing leaves a rim of values between the scene and the sky.
    border = _dilate_mask(sky)
    farthest = depth.max(where=~border, initial=0)
    return sky | (depth > _GAP_RATIO * farthest) if farthest else sky


def _find_sky_threshold(values: np.ndarray) -> float:
    """Return the depth at which the sorted `values` jump to a sky, which need not be planar, or infinity."""
    # Ignore the nearest 1% as outliers.
    values = values[values.size // 100 :]
    if values[0] >= max(_MIN_FRAME_DEPTH, values[-1] / 2):
        return float(values[-1] / 2)
    behind = values[1:][(values[1:] >= _MIN_GAP_DEPTH) & (values[1:] >= _GAP_RATIO * values[:-1])]
    return float(behind[0]) if behind.size else np.inf


def _find_far_plane(depth: np.ndarray, values: np.ndarray) -> np.ndarray | bool:
    """Return the mask of the farthest pixels if they are a far plane. `values` are the sorted valid depths."""
    if not values.size or (top := values[-1 - values.size // 5000]) < _MIN_GAP_PLATEAU_DEPTH:
        return False
    plateau = depth >= (1 - _PLATEAU_WIDTH) * top
    count = np.count_nonzero(plateau)
    is_flat = values[-1 - count // 4] - values[-1 - 3 * count // 4] <= _PLATEAU_NOISE * top
    # The last row of a level floor is flat too, and so are a few LiDAR points, but they cover no area.
    is_area = count >= 0.1 * values.size or np.count_nonzero(~_dilate_mask(~plateau)) >= count / 4
    in_front = depth.max(where=~_dilate_mask(plateau), initial=0)
    behind_gap = count >= _MIN_PLATEAU_PIXELS and top >= _GAP_RATIO * in_front > 0
    return plateau if is_flat and (behind_gap or (top >= _MIN_PLATEAU_DEPTH and is_area)) else False


def _dilate_mask(mask: np.ndarray) -> np.ndarray:
    return cv2.dilate(mask.view(np.uint8), _KERNEL).view(bool)
