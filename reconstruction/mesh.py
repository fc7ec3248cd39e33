"""One coloured mesh from depth maps, through a volume of truncated signed distances."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
import trimesh
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from skimage.measure import marching_cubes

from sigmadepth import fusion
from sigmadepth.common.progress import track_progress
from sigmadepth.data.cameras.intrinsics import Intrinsics, unproject_depth

log = logging.getLogger(__name__)

# Six float32 channels of this many voxels take 770 MB.
MAX_VOXEL_COUNT = 32_000_000
# The default voxel size and the smallest truncation, as fractions of the median depth.
_VOXEL_FRACTION = 0.01
TRUNCATION_FRACTION = 0.06
_MIN_TRUNCATION_VOXELS = 3
# Pixels beyond this multiple of the median depth, such as the sky, would enlarge the voxels.
_MAX_DEPTH_FACTOR = 5
# A pixel lies on a depth edge if its neighbours' depths differ by this multiple of their lateral distance.
_MAX_SURFACE_SLOPE = 12
# A larger step between two voxels, in units of the truncation, is the boundary of a shadow and not a surface.
_MAX_DISTANCE_STEP = 1.1
_MIN_COMPONENT_VERTEX_COUNT = 50
_FRAMES_PER_PASS = 8
_BOUNDS_STRIDE = 8


class MeshFrame(NamedTuple):
    """A view's `depth` and `sigma` [H, W] in metres, its uint8 RGB `image`, and its camera-to-world `pose`."""

    depth: np.ndarray
    sigma: np.ndarray
    image: np.ndarray
    pose: np.ndarray


class Mesh(NamedTuple):
    """`vertices` [V, 3] in metres, triangles `faces` [F, 3], and uint8 RGB `colours` [V, 3].

    `sigmas` [V] is the weighted mean of the shape sigma, in metres, of the pixels that show each vertex.
    """

    vertices: np.ndarray
    faces: np.ndarray
    colours: np.ndarray
    sigmas: np.ndarray
    voxel_size: float

    def write_file(self, path: Path, up: np.ndarray) -> None:
        """Write a .ply in world coordinates, or a .glb that is rotated so that `up` is glTF's +y."""
        is_gltf = path.suffix == ".glb"
        # glTF's vertex colours are linear, and its custom attributes start with an underscore.
        colours = np.rint(255 * (self.colours / 255) ** 2.2).astype(np.uint8) if is_gltf else self.colours
        mesh = trimesh.Trimesh(self.vertices, self.faces, vertex_colors=colours, process=False)
        mesh.vertex_attributes["_SIGMA" if is_gltf else "sigma"] = self.sigmas
        if is_gltf:
            mesh.apply_transform(trimesh.geometry.align_vectors(up, [0, 1, 0]))
        mesh.export(path)


def build_mesh(
    load_frame: Callable[[int], MeshFrame],
    indices: Sequence[int],
    camera: Intrinsics,
    voxel_size: float | None = None,
    device: torch.device | None = None,
) -> Mesh | None:
    """Integrate frames by inverse variance and extract their surface. Return None if they show none.

    Args:
        load_frame: Returns the frame for an index. It is called twice for each.
        indices: The frames to integrate.
        camera: The intrinsics of the frames' maps.
        voxel_size: In metres. It is increased if the volume would exceed `MAX_VOXEL_COUNT`.
        device: The device of the volume.
    """
    corners, median_depth = _measure_extent(map(load_frame, indices), camera)
    if not len(corners):
        return None
    requested_size = voxel_size
    voxel_size = voxel_size or _VOXEL_FRACTION * median_depth
    while True:
        truncation = max(TRUNCATION_FRACTION * median_depth, _MIN_TRUNCATION_VOXELS * voxel_size)
        shape = [math.ceil((side + 2 * truncation) / voxel_size) + 1 for side in np.ptp(corners, axis=0)]
        if math.prod(shape) <= MAX_VOXEL_COUNT:
            break
        voxel_size *= 1.05
    if requested_size not in (None, voxel_size):
        log.warning(
            "voxel_size (--voxel) is increased to %.3g m, so that the volume fits in memory.", voxel_size
        )
    origin = corners.min(0) - truncation
    volume = torch.zeros(6, *shape, device=device)
    for batch in batched(track_progress(indices, "Building the mesh"), _FRAMES_PER_PASS):
        depth, sigma, images, poses = map(np.stack, zip(*map(load_frame, batch), strict=True))
        poses[:, :3, 3] -= origin  # before float32, since georeferenced poses are large
        depth = np.stack([_mask_pixels(maps, camera, _MAX_DEPTH_FACTOR * median_depth) for maps in depth])
        sigmas = torch.from_numpy(sigma).to(device)
        colours = torch.from_numpy(images).to(device).permute(0, 3, 1, 2)
        fusion.integrate_tsdf(
            volume,
            torch.from_numpy(depth).to(device),
            sigmas.square(),
            torch.from_numpy(poses).to(device, torch.float32),
            (camera.fx, camera.fy, camera.cx, camera.cy),
            origin=(0, 0, 0),
            voxel_size=voxel_size,
            truncation=truncation,
            attributes=torch.cat([colours, sigmas[:, None]], 1),
        )
    return _extract_surface(volume.cpu().numpy(), origin, voxel_size)


def _measure_extent(frames: Iterable[MeshFrame], camera: Intrinsics) -> tuple[np.ndarray, float]:
    """Return the corners [K, 3] of each frame's bounding box, and the median depth."""
    corners = [np.empty((0, 3))]
    median_depths = []
    for frame in frames:
        mask = np.zeros(frame.depth.shape, bool)
        mask[::_BOUNDS_STRIDE, ::_BOUNDS_STRIDE] = True
        points = unproject_depth(frame.depth, mask & (frame.depth > 0), camera)
        if len(points):
            median_depths.append(np.median(points[:, 2]))
            points = points[points[:, 2] < _MAX_DEPTH_FACTOR * median_depths[-1]]
            corners.append(
                np.quantile(points @ frame.pose[:3, :3].T + frame.pose[:3, 3], [0.002, 0.998], axis=0)
            )
    return np.concatenate(corners), float(np.median(median_depths or [np.nan]))


def _mask_pixels(depth: np.ndarray, camera: Intrinsics, max_depth: float) -> np.ndarray:
    """Return `depth` with 0 at distant pixels and on depth edges, where pixels float between two surfaces."""
    depth = np.nan_to_num(depth)
    depth_range = cv2.morphologyEx(depth, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    return depth * ((depth_range < 2 * _MAX_SURFACE_SLOPE / camera.fx * depth) & (depth < max_depth))


def _extract_surface(volume: np.ndarray, origin: np.ndarray, voxel_size: float) -> Mesh | None:
    distances, weights, *attributes = volume
    if not distances.min() < 0 < distances.max():
        return None
    # Unobserved voxels count as free space. The false surfaces that this gives are removed below.
    distances[weights == 0] = 1
    positions, faces, _, _ = marching_cubes(distances, 0, allow_degenerate=True)
    first, second = (
        tuple(round_positions(positions).astype(int).T) for round_positions in (np.floor, np.ceil)
    )
    is_valid = (weights[first] > 0) & (weights[second] > 0)
    is_valid &= abs(distances[first] - distances[second]) < _MAX_DISTANCE_STEP
    faces = faces[is_valid[faces].all(1)]
    edges = (faces[:, :2].ravel(), faces[:, 1:].ravel())
    graph = coo_array((np.ones(len(edges[0]), bool), edges), (len(positions),) * 2)
    components = connected_components(graph, directed=False)[1]
    is_used = np.bincount(components)[components] >= _MIN_COMPONENT_VERTEX_COUNT
    if not is_used.any():
        return None
    fractions = (positions % 1).max(1)
    values = np.stack(
        [channel[first] * (1 - fractions) + channel[second] * fractions for channel in attributes], 1
    )
    return Mesh(
        origin + voxel_size * positions[is_used].astype(float),
        (is_used.cumsum() - 1)[faces[is_used[faces[:, 0]]]],
        np.rint(values[is_used, :3]).clip(0, 255).astype(np.uint8),
        values[is_used, 3].astype(np.float32),
        voxel_size,
    )
