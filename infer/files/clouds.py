"""Point cloud export, with optional uncertainty filtering and downsampling."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sigmadepth.common.errors import InputError
from sigmadepth.data.cameras.intrinsics import Camera, unproject_depth
from sigmadepth.infer.files.writers import write_ply
from sigmadepth.infer.result import Result

log = logging.getLogger(__name__)

_MIN_VOXEL_SIZE = 1e-4
_STRIP_ROWS = 256


@dataclass(frozen=True)
class PointCloudOptions:
    """Selects the pixels of a result that become points."""

    max_relative_sigma: float | None = None  # points with a larger sigma / depth are dropped
    step: int = 1  # the row and column stride
    voxel: float | None = None  # the voxel size in metres; the points in each voxel are averaged

    def __post_init__(self) -> None:
        if self.max_relative_sigma is not None and not self.max_relative_sigma > 0:
            raise InputError(
                "max_relative_sigma (--max-sigma) must be a fraction of depth above 0, such as 0.1, "
                f"but got {self.max_relative_sigma}"
            )
        if self.step < 1:
            raise InputError(f"step (--ply-step) must be at least 1, but got {self.step}")
        if self.voxel is not None and not _MIN_VOXEL_SIZE <= self.voxel < math.inf:
            raise InputError(
                f"voxel (--voxel) must be a size in metres of at least {_MIN_VOXEL_SIZE}, but got {self.voxel}"
            )

    def describe(self, result: Result) -> str:
        unit = "none" if result.relative else "metres"
        description = f"coloured points with their sigma; x right, y down, z forward; unit: {unit}"
        if self.max_relative_sigma is not None:
            sigma_name = _get_sigma_names(result)[-1]
            description += f"; only where {sigma_name} is at most {self.max_relative_sigma:g} of depth"
        return description

    def write(
        self, path: Path, result: Result, camera: Camera, read_pixels: Callable[[], np.ndarray]
    ) -> None:
        """Write `result` as a PLY file. `read_pixels` gives the colours if `result.photo` is downscaled."""
        if self.voxel is not None and result.relative:
            raise InputError("voxel (--voxel) is in metres, but relative depth has no unit; use --ply-step")
        sigmas = {name: getattr(result, name) for name in _get_sigma_names(result)}
        mask = np.zeros(result.size, bool)
        mask[:: self.step, :: self.step] = True
        # A scale error affects all points equally, so the filter uses shape_sigma if it is calibrated.
        # Invalid pixels are NaN, and fail the comparison.
        mask &= sigmas.get("shape_sigma", result.sigma) <= (self.max_relative_sigma or np.inf) * result.depth
        if self.max_relative_sigma is not None and not mask.any():
            min_ratio = float(np.nanmin(sigmas.get("shape_sigma", result.sigma) / result.depth))
            log.warning(
                "A point cloud is empty: --max-sigma is %g, but the minimum sigma / depth is %.2g.",
                self.max_relative_sigma,
                min_ratio,
            )
        image = result.photo
        if image is None or image.shape[:2] != result.size:
            image = read_pixels()
        attribute_maps = [*image.transpose(2, 0, 1), *sigmas.values()]

        def extract_columns(rows: slice) -> list[np.ndarray]:
            strip_mask = np.zeros_like(mask)
            strip_mask[rows] = mask[rows]
            coordinates = unproject_depth(result.depth, strip_mask, camera).T
            return [*coordinates, *(values[rows][mask[rows]] for values in attribute_maps)]

        if self.voxel is not None and mask.any():
            means = _compute_voxel_means(extract_columns(slice(None)), self.voxel)
            chunks = iter([means])
            point_count = len(means[0])
        else:  # in strips, since serialising a point takes about 60 bytes of memory
            chunks = (
                extract_columns(slice(top, top + _STRIP_ROWS)) for top in range(0, len(mask), _STRIP_ROWS)
            )
            point_count = int(np.count_nonzero(mask))
        write_ply(path, chunks, list(sigmas), point_count, "none" if result.relative else "metres")


def _get_sigma_names(result: Result) -> tuple[str, ...]:
    return ("sigma", "shape_sigma") if result.shape_calibrated else ("sigma",)


def _compute_voxel_means(columns: list[np.ndarray], voxel_size: float) -> list[np.ndarray]:
    """Average each column over the points in the same voxel. The first three columns are x, y and z."""
    voxels = np.zeros(len(columns[0]), np.int64)
    for axis in columns[:3]:
        cells = np.floor(axis / voxel_size).astype(np.int64)
        # Re-indexed after each axis, since the total voxel count may overflow int64.
        voxels = np.unique_inverse(voxels * (np.ptp(cells) + 1) + cells - cells.min()).inverse_indices
    counts = np.bincount(voxels)
    means = [np.bincount(voxels, column) / counts for column in columns]
    return [*means[:3], *(np.rint(colour) for colour in means[3:6]), *means[6:]]
