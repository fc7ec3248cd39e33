"""Time Open3D's two TSDF volumes and `integrate_tsdf` on the same frames, in CPU time of one thread.

    pip install open3d-cpu && OMP_NUM_THREADS=1 python -m bench.open3d_tsdf

Open3D integrates three colours without weights, one frame at a time, so the kernel also gets three attributes.
"""

import statistics
import time
from collections.abc import Callable

import numpy as np
import open3d
import torch

from sigmadepth import fusion

from .ops.scene import FRAME_SCENARIO, compute_intrinsics
from .ops.tsdf import ORIGIN, TRUNCATION, VOLUME_SIDE, create_inputs

REPEAT_COUNT = 5
MAX_DEPTH = 10.0


def create_contenders() -> dict[str, Callable[[], object]]:
    inputs = create_inputs(FRAME_SCENARIO)
    height, width = inputs["depth"].shape[1:]
    intrinsics = compute_intrinsics(height, width)
    side = inputs["volume"].shape[1]
    voxel_size = VOLUME_SIDE / side
    colours = inputs["attributes"][:, :3].clamp(0, 1)
    depths = inputs["depth"].numpy()
    images = colours.permute(0, 2, 3, 1).contiguous().numpy()
    extrinsics = inputs["poses"].double().inverse().contiguous().numpy()
    camera = open3d.camera.PinholeCameraIntrinsic(width, height, *intrinsics)

    # Open3D's dense volume is a cube, so the kernel gets the same.
    volume = torch.zeros(5, side, side, side)
    grid = {"origin": (ORIGIN[0],) * 3, "voxel_size": voxel_size, "truncation": TRUNCATION}
    frames = (inputs["depth"], inputs["variance"], inputs["poses"], intrinsics)

    integration = open3d.pipelines.integration
    corner = np.full(3, -VOLUME_SIDE / 2)
    uniform = integration.UniformTSDFVolume(
        VOLUME_SIDE, side, TRUNCATION, integration.TSDFVolumeColorType.RGB8, corner
    )
    rgbd_images = [
        open3d.geometry.RGBDImage.create_from_color_and_depth(
            open3d.geometry.Image((255 * image).astype(np.uint8)),
            open3d.geometry.Image(depth),
            1,
            MAX_DEPTH,
            False,
        )
        for image, depth in zip(images, depths, strict=True)
    ]

    def integrate_uniform() -> None:
        for image, extrinsic in zip(rgbd_images, extrinsics, strict=True):
            uniform.integrate(image, camera, extrinsic)

    tensor = open3d.core.Tensor
    blocks = open3d.t.geometry.VoxelBlockGrid(
        ("tsdf", "weight", "color"), (open3d.core.float32,) * 3, ((1,), (1,), (3,)), voxel_size, 8, 10_000
    )
    block_frames = [
        (open3d.t.geometry.Image(tensor(depth)), open3d.t.geometry.Image(tensor(image)), tensor(extrinsic))
        for depth, image, extrinsic in zip(depths, images, extrinsics, strict=True)
    ]

    def integrate_blocks() -> None:
        matrix = tensor(camera.intrinsic_matrix)
        limits = (1.0, MAX_DEPTH, TRUNCATION / voxel_size)
        for depth, image, extrinsic in block_frames:
            coordinates = blocks.compute_unique_block_coordinates(depth, matrix, extrinsic, *limits)
            blocks.integrate(coordinates, depth, image, matrix, matrix, extrinsic, *limits)

    return {
        "integrate_tsdf": lambda: fusion.integrate_tsdf(volume, *frames, **grid, attributes=colours),
        "UniformTSDFVolume": integrate_uniform,
        "VoxelBlockGrid": integrate_blocks,
    }


def main() -> None:
    torch.manual_seed(0)
    contenders = create_contenders()
    times = {name: list[float]() for name in contenders}
    for _ in range(1 + REPEAT_COUNT):
        for name, call in contenders.items():
            start = time.process_time()
            call()
            times[name].append(time.process_time() - start)
    print(f"Open3D {open3d.__version__}")
    for name, seconds in times.items():
        print(f"{name}: {1e3 * statistics.median(seconds[1:]):.1f} ms")


if __name__ == "__main__":
    main()
