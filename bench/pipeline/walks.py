"""Render a walk through one RGB-D frame, so that a real network sees real texture from known poses."""

from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
from scipy.ndimage import distance_transform_edt

from sigmadepth.data.cameras.intrinsics import Intrinsics, unproject_depth
from sigmadepth.data.synthetic import create_pose

# The views are narrower than the frame, so that they stay inside it.
_ZOOM = 1.25
_OVERSAMPLING = 2
# The largest offset of the camera along x, y and z, as a fraction of the median depth.
_AMPLITUDE = (0.1, 0.04, 0.05)
_PIXEL_NOISE = 2.0
# Standard deviations of what a handheld camera's pinhole model omits: the relative error of the stated focal length,
# the radial distortion coefficient, and the rotation in radians during a frame's exposure and its row-by-row readout.
_FOCAL_SIGMA = 0.015
_DISTORTION_SIGMA = 0.04
_EXPOSURE_ROTATION_SIGMA = 0.004
_READOUT_ROTATION_SIGMA = 0.003


class Walk(NamedTuple):
    """N uint8 `images`, their `depths` with 0 where the frame hid the surface, and camera-to-world `poses`."""

    images: list[np.ndarray]
    depths: list[np.ndarray]
    poses: np.ndarray
    camera: Intrinsics


def render_walk(
    image: np.ndarray, depth: np.ndarray, camera: Intrinsics, frame_count: int, rng: np.random.Generator
) -> Walk:
    """Render `frame_count` views along an arc, each turned towards the centre of the scene."""
    height, width = depth.shape
    dense_size = (_OVERSAMPLING * height, _OVERSAMPLING * width)
    dense_depth = cv2.resize(depth, dense_size[::-1], interpolation=cv2.INTER_LINEAR)
    points = unproject_depth(dense_depth, dense_depth > 0, camera.resize_to(depth.shape, dense_size))
    view = Intrinsics(
        camera.fx * _ZOOM, camera.fx * _ZOOM, (width - 1) / 2, (height - 1) / 2, (height, width)
    )
    distance = float(np.median(depth))
    phases = rng.uniform(0, 2 * np.pi, 2)
    focal = view.fx * rng.normal(1, _FOCAL_SIGMA)
    distortion = rng.normal(0, _DISTORTION_SIGMA)
    walk = Walk([], [], np.empty((frame_count, 4, 4)), replace(view, fx=focal, fy=focal))
    for index, progress in enumerate(np.linspace(-1, 1, frame_count)):
        position = distance * np.multiply(_AMPLITUDE, [progress, *np.sin(2 * progress + phases)])
        yaw, pitch = rng.normal(-position[:2] / distance, 0.01)
        pose = walk.poses[index] = create_pose(position, yaw, pitch)
        view_depth = _splat_points((points - position) @ pose[:3, :3], view)
        nearest = distance_transform_edt(view_depth == 0, return_distances=False, return_indices=True)
        filled = view_depth[*nearest]
        x, y, z = (unproject_depth(filled, filled > 0, view) @ pose[:3, :3].T + position).T
        source = np.stack([x / z * camera.fx + camera.cx, y / z * camera.fy + camera.cy]).astype(np.float32)
        colours = cv2.remap(
            image, *source.reshape(2, height, width), cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
        )
        colours, view_depth = _apply_camera_faults(colours, view_depth, view, distortion, rng)
        walk.images.append(colours)
        walk.depths.append(view_depth)
    return walk


def _apply_camera_faults(
    image: np.ndarray, depth: np.ndarray, camera: Intrinsics, distortion: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Add radial distortion, a rolling shutter, motion blur and noise to a pinhole view."""
    rows, columns = np.indices(depth.shape)
    rays = np.stack(camera.compute_rays(columns, rows))
    rays *= 1 + distortion * np.square(rays).sum(0)
    velocity = rng.normal(size=(2, 1, 1))
    rays += velocity * _READOUT_ROTATION_SIGMA * (rows / len(rows) - 0.5)

    def sample_maps(maps: np.ndarray, time: float, interpolation: int) -> np.ndarray:
        x, y = (rays + time * velocity * _EXPOSURE_ROTATION_SIGMA).astype(np.float32) * np.float32(camera.fx)
        return cv2.remap(maps, x + camera.cx, y + camera.cy, interpolation, borderMode=cv2.BORDER_REPLICATE)

    blurred = np.mean([sample_maps(image, time, cv2.INTER_LINEAR) for time in np.linspace(-1, 1, 5)], 0)
    noisy = rng.normal(blurred, _PIXEL_NOISE).clip(0, 255).round().astype(np.uint8)
    return noisy, sample_maps(depth, 0, cv2.INTER_NEAREST)


def _splat_points(points: np.ndarray, camera: Intrinsics) -> np.ndarray:
    """Return the depth of the nearest of `points` [N, 3] at each pixel, or 0."""
    assert camera.size is not None
    x, y, z = points.T
    columns = np.rint(x / z * camera.fx + camera.cx).astype(int)
    rows = np.rint(y / z * camera.fy + camera.cy).astype(int)
    is_inside = (rows >= 0) & (rows < camera.size[0]) & (columns >= 0) & (columns < camera.size[1])
    depth = np.full(np.prod(camera.size), np.inf)
    np.minimum.at(depth, (rows * camera.size[1] + columns)[is_inside], z[is_inside])
    return np.nan_to_num(depth, posinf=0).reshape(camera.size).astype(np.float32)
