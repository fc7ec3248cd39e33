"""Writes keyframes as a COLMAP text model, with the depth maps that 3D Gaussian Splatting's trainer reads."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from sigmadepth.common.previews import encode_png
from sigmadepth.common.progress import track_progress
from sigmadepth.data.formats.images import read_image, read_image_bytes
from sigmadepth.reconstruction.colmap import PIXEL_CENTRE
from sigmadepth.reconstruction.conventions import invert_poses
from sigmadepth.reconstruction.scene import Scene

_MAX_POINT_COUNT = 100_000
_JPEG_QUALITY = 95
# The trainer computes inverse depth as value / 2**16 * scale + offset.
_PNG_RANGE = 2**16
# It ignores a map whose scale is far from the median, so all maps share one: this multiple of the median inverse depth.
_INVERSE_DEPTH_HEADROOM = 16


def write_colmap_model(directory: Path, scene: Scene) -> None:
    """Write `images`, `depths` and `sparse/0` of a scene that has a mesh into `directory`."""
    camera = scene.intrinsics
    assert camera is not None and scene.mesh is not None
    model_directory = directory / "sparse" / "0"
    for subdirectory in (directory / "images", directory / "depths", model_directory):
        subdirectory.mkdir(parents=True)
    stems = {index: f"{scene.clip.labels[index].source_index:06}" for index in scene.keyframes}
    depths = (
        np.nanmedian(scene.clip.load_working_result(index).depth[::8, ::8]) for index in scene.keyframes
    )
    scale = _INVERSE_DEPTH_HEADROOM / float(np.nanmedian(list(depths)))
    for index, image in enumerate(
        track_progress(scene.clip.iterate_inputs(), "Writing keyframes", len(scene.clip))
    ):
        if index in stems:
            pixels = _decode_input(image)
            Image.fromarray(pixels).save(directory / "images" / f"{stems[index]}.jpg", quality=_JPEG_QUALITY)
            values = np.nan_to_num(_PNG_RANGE / scale / scene.results[index].depth).clip(max=_PNG_RANGE - 1)
            (directory / "depths" / f"{stems[index]}.png").write_bytes(
                encode_png(np.rint(values).astype(np.uint16))
            )
    parameters = {stem: {"scale": scale, "offset": 0.0} for stem in stems.values()}
    (model_directory / "depth_params.json").write_text(json.dumps(parameters, indent=2))

    height, width = scene.clip.size
    lens = f"{camera.fx} {camera.fy} {camera.cx + PIXEL_CENTRE} {camera.cy + PIXEL_CENTRE}"
    (model_directory / "cameras.txt").write_text(f"1 PINHOLE {width} {height} {lens}\n")
    with (model_directory / "images.txt").open("w") as file:
        for number, (index, stem) in enumerate(stems.items(), 1):
            extrinsics = invert_poses(scene.poses[index])
            values = np.append(
                Rotation.from_matrix(extrinsics[:3, :3]).as_quat()[[3, 0, 1, 2]], extrinsics[:3, 3]
            )
            # The empty line is the image's list of keypoints.
            file.write(f"{number} {' '.join(map(str, values))} 1 {stem}.jpg\n\n")
    step = len(scene.mesh.vertices) // _MAX_POINT_COUNT + 1
    vertices = scene.mesh.vertices[::step]
    rows = np.column_stack([np.arange(len(vertices)) + 1, vertices, scene.mesh.colours[::step]])
    np.savetxt(model_directory / "points3D.txt", rows, "%d %.4f %.4f %.4f %d %d %d 0")


def _decode_input(image: Any) -> np.ndarray:
    return read_image_bytes(image, "the frame") if isinstance(image, bytes) else read_image(image)
