"""Render furnished rooms with exact depth, by casting a ray per pixel at boxes."""

import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

DEFAULT_FOV = 65.0  # horizontal, in degrees
DEPTH_SCALE = 1000
_TEXTURE_WAVES = np.random.default_rng(0).normal(0, 14, (3, 16))  # radians per metre

# By category: the walls' tint, and (width, height, length, count) of each kind of furniture, in metres.
ROOM_TYPES = {
    "bedroom": ((0.75, 0.70, 0.90), [(1.6, 0.55, 2.0, 1), (1.1, 2.0, 0.6, 1), (0.45, 0.5, 0.45, 2)]),
    "living_room": ((0.90, 0.78, 0.62), [(2.1, 0.8, 0.9, 2), (1.0, 0.4, 0.6, 1), (0.3, 1.6, 0.3, 1)]),
    "kitchen": ((0.92, 0.92, 0.70), [(2.4, 0.9, 0.6, 2), (0.7, 1.8, 0.7, 1), (1.2, 0.75, 0.8, 1)]),
    "office": ((0.68, 0.78, 0.85), [(1.4, 0.75, 0.7, 3), (0.9, 1.9, 0.35, 2), (0.5, 1.0, 0.5, 2)]),
    "bathroom": ((0.68, 0.90, 0.84), [(1.7, 0.55, 0.75, 1), (0.6, 0.85, 0.5, 1), (0.4, 0.45, 0.6, 1)]),
}


class RoomGeometry(NamedTuple):
    """Boxes, given by their low and high corners [N, 3]. The first box is the room itself.

    The x axis points right, y down and z ahead.
    """

    low: np.ndarray
    high: np.ndarray
    colours: np.ndarray


def generate_room(category: str, rng: np.random.Generator) -> RoomGeometry:
    tint, furniture = ROOM_TYPES[category]
    half_width = rng.uniform(1.6, 3.0)
    length = rng.uniform(4.0, 7.5)
    low = [np.array([-half_width, -2.6, -1.0])]
    high = [np.array([half_width, 0.0, length])]
    for *size, count in furniture:
        for _ in range(int(count)):
            width, height, extent = np.array(size) * rng.uniform(0.9, 1.1, 3)
            x = rng.uniform(-half_width, half_width - width)
            z = rng.uniform(1.6, length - extent)
            low.append(np.array([x, -height, z]))
            high.append(np.array([x + width, 0.0, z + extent]))
    colours = rng.uniform(0.25, 0.9, (len(low), 3))
    colours[0] = np.array(tint) * rng.uniform(0.9, 1.05, 3)
    return RoomGeometry(np.stack(low), np.stack(high), colours)


def create_pose(position: np.ndarray, yaw: float = 0.0, pitch: float = 0.0) -> np.ndarray:
    """Return the 4×4 camera-to-world matrix. Positive angles turn right and look down."""
    r_yaw = np.array([[np.cos(yaw), 0, np.sin(yaw)], [0, 1, 0], [-np.sin(yaw), 0, np.cos(yaw)]])
    r_pitch = np.array([[1, 0, 0], [0, np.cos(pitch), np.sin(pitch)], [0, -np.sin(pitch), np.cos(pitch)]])
    pose = np.eye(4)
    pose[:3, :3] = r_yaw @ r_pitch
    pose[:3, 3] = position
    return pose


def create_intrinsics(size: tuple[int, int], fov: float = DEFAULT_FOV) -> np.ndarray:
    """Return the 3×3 camera matrix, with pixel centres at whole numbers."""
    height, width = size
    focal = width / 2 / np.tan(np.radians(fov) / 2)
    return np.array([[focal, 0, (width - 1) / 2], [0, focal, (height - 1) / 2], [0, 0, 1]])


def render_room(
    room: RoomGeometry,
    pose: np.ndarray,
    size: tuple[int, int],
    fov: float = DEFAULT_FOV,
    *,
    textured: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 RGB [H, W, 3], and float32 depth along the camera's axis in metres.

    With `textured`, surfaces get an irregular pattern that feature matching can use.
    """
    rows, columns = np.indices(size).reshape(2, -1)
    pixels = np.stack([columns, rows, np.ones_like(rows)])
    rays = (pose[:3, :3] @ np.linalg.inv(create_intrinsics(size, fov)) @ pixels).T
    origin = pose[:3, 3]
    with np.errstate(divide="ignore", invalid="ignore"):
        to_low, to_high = ((corner - origin)[:, None] / rays for corner in (room.low, room.high))
    entries = np.fmin(to_low, to_high)
    exits = np.fmax(to_low, to_high)
    distances = entries.max(2)
    distances[(distances > exits.min(2)) | (distances <= 0)] = np.inf
    distances[0] = exits[0].min(1)  # the room is seen from inside
    box = distances.argmin(0)
    pixel = np.arange(len(rays))
    depth = distances[box, pixel]
    axis = np.where(box == 0, exits[0].argmin(1), entries[box, pixel].argmax(1))
    points = origin + rays * depth[:, None]
    colour = room.colours[box]
    colour[(box == 0) & (points[:, 1] > -1e-6)] = (0.55, 0.42, 0.3)
    # The pattern and the lamp are fixed in the room, so that a point looks the same from every pose.
    pattern = 0.88 + 0.04 * np.sin(9 * points).sum(1)
    if textured:
        pattern *= 1 + 0.1 * np.sin(points @ _TEXTURE_WAVES + np.arange(_TEXTURE_WAVES.shape[1])).sum(1)
    lamp = 1.25 / (1 + 0.03 * np.square(points - (0, -2, 0.5)).sum(1))
    shade = np.array([0.78, 1.0, 0.9])[axis] * pattern * lamp
    image = (255 * colour * shade[:, None]).clip(0, 255).round().astype(np.uint8)
    return image.reshape(*size, 3), depth.reshape(size).astype(np.float32)


def create_walk_poses(frame_count: int) -> np.ndarray:
    """Return the poses [N, 4, 4] of a camera that passes the front of a room from left to right, looking into it."""
    return np.stack(
        [
            create_pose(
                np.array([0.7 * progress, -1.45 + 0.08 * np.sin(3 * progress), 0.3 - 0.4 * progress**2]),
                -0.15 * progress,
                0.25,
            )
            for progress in np.linspace(-1, 1, frame_count)
        ]
    )


def write_rooms(
    directory: Path,
    scenes: int,
    views: int = 2,
    size: tuple[int, int] = (96, 128),
    seed: int = 0,
    fov: float = DEFAULT_FOV,
) -> Path:
    """Render `views` images of each of `scenes` rooms, and return the path of their CSV list."""
    rng = np.random.default_rng(seed)
    rows = []
    for number in range(scenes):
        category = list(ROOM_TYPES)[number % len(ROOM_TYPES)]
        scene = f"{category}_{seed}_{number:04}"
        room = generate_room(category, rng)
        (directory / scene).mkdir(parents=True, exist_ok=True)
        for view in range(views):
            position = rng.uniform((-0.8, -1.6, -0.5), (0.8, -1.3, 0.5))
            pose = create_pose(position, rng.uniform(-0.5, 0.5), rng.uniform(0.05, 0.3))
            image, depth = render_room(room, pose, size, fov)
            rgb_name = f"{scene}/rgb_{view}.png"
            depth_name = f"{scene}/depth_{view}.png"
            Image.fromarray(image).save(directory / rgb_name)
            Image.fromarray((depth * DEPTH_SCALE).round().astype(np.uint16)).save(directory / depth_name)
            rows.append((rgb_name, depth_name, category, scene, DEPTH_SCALE, fov))
    with (directory / "list.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("rgb", "depth", "category", "scene", "depth_scale", "fov"), *rows])
    return directory / "list.csv"
