"""The result of a prediction: depth, uncertainty and intervals."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sigmadepth.common.errors import InputError
from sigmadepth.common.scene_region import SceneRegion
from sigmadepth.data.cameras.intrinsics import Camera
from sigmadepth.data.depth.units import Encoding, validate_depth_scale
from sigmadepth.data.points.measurements import MeasuredPoints, load_measurements
from sigmadepth.ensemble.calibration import Calibration
from sigmadepth.ensemble.meta import Fused
from sigmadepth.ensemble.points.measurements import Measurements


def resize_maps(maps: Tensor, size: tuple[int, int]) -> np.ndarray:
    """Resize maps [..., h, w] bilinearly. For large photos, OpenCV does it several times as fast as torch."""
    values = maps.numpy()
    if values.shape[-2:] == tuple(size):
        return values
    resized = np.empty((*values.shape[:-2], *size), values.dtype)
    for index in np.ndindex(values.shape[:-2]):
        cv2.resize(values[index], (size[1], size[0]), resized[index], interpolation=cv2.INTER_LINEAR)
    return resized


def _define_map(select: Callable[[Fused], Tensor]) -> cached_property[np.ndarray]:
    """Define a map that is upsampled lazily, since a photo's weights can take a gigabyte."""
    return cached_property(lambda result: result._upsample_maps(select(result.fused)[0]))


@dataclass
class Result:
    """A prediction. Its maps are float32 arrays at the image's original size, in metres unless `relative` is set.

    `sigma` is one standard deviation of `depth`. Its square is the sum of those of `noise_sigma`, the members'
    predicted uncertainty, and `disagreement_sigma`. `weights` is [M, H, W], in the order of `members`.

    Much of the error is a global scale factor. `scale_sigma` is the relative standard deviation of that factor,
    and `shape_sigma` is the map of the residual standard deviation once the factor is known.

    `valid` is False at transparent pixels and black bars. Every map and interval is NaN there.

    `fov` is the photo's horizontal field of view in degrees, and `fov_source` is "argument", "exif" or "assumed".
    `fov_sets_scale` is False if the model cannot use it. `unknown_lens` is True if sigma was increased because
    the photo's lens cannot be related to the run's.

    `source` is the path of the image or video, or None for an input in memory. `Predictor.stream` sets
    `frame_index`, the index among all frames of its source, and for a video `timestamp`, in seconds.

    After `with_points` or `with_sensor_depth`, `rejected` marks the outliers among the measurements of that call,
    and `points_used` counts the inliers of all calls. `points_warning` is set if they were accepted although
    their scale differs greatly from the prediction's.
    """

    fused: Fused = field(repr=False)
    size: tuple[int, int]
    members: tuple[str, ...]
    calibration: Calibration = field(repr=False)
    relative: bool = False
    # None if the run has no detector.
    ood_score: float | None = None
    unfamiliar: bool | None = None
    # The EXIF-oriented photo as uint8 RGB, at up to a megapixel. It guides the propagation of measured points.
    photo: np.ndarray | None = field(default=None, repr=False)
    rejected: np.ndarray | None = field(default=None, repr=False)
    points_used: int = 0
    points_warning: str | None = None
    # The part of the photo that `fused` covers, or None if it covers all of it.
    region: SceneRegion | None = field(default=None, repr=False)
    camera: Camera | None = field(default=None, repr=False)
    assumed_fov: float | None = field(default=None, repr=False)
    fov_sets_scale: bool = False
    unknown_lens: bool = False
    source: Path | None = None
    frame_index: int | None = None
    timestamp: float | None = None
    # The measurements that `rejected` refers to.
    measured: MeasuredPoints | None = field(default=None, repr=False)
    _uncorrected: "Result | None" = field(default=None, repr=False)
    _sensors: tuple[Measurements, ...] = field(default=(), repr=False)

    weights = _define_map(lambda fused: fused.weights)
    sigma = _define_map(lambda fused: fused.sigma)

    @property
    def calibrated(self) -> bool:
        """Whether sigma was fitted to measured depth. It is False for a checkpoint without a run."""
        return not self.relative and self.calibration.scenes != 0

    @property
    def shape_calibrated(self) -> bool:
        """Whether `scale_sigma` and `shape_sigma` were fitted too. If not, they are fixed fractions of sigma."""
        return self.calibrated and self.calibration.shape_fitted

    @property
    def fov(self) -> float | None:
        """None if neither the photo's camera nor the run's is known."""
        return self.assumed_fov if self.camera is None else self.camera.get_intrinsics(*self.size).fov

    @property
    def fov_source(self) -> str:
        return "assumed" if self.camera is None else self.camera.get_intrinsics(*self.size).source

    def _upsample_maps(self, maps: Tensor) -> np.ndarray:
        """Resize maps [..., h, w] of `fused` to `size`, with NaN at invalid pixels."""
        if self.region is None:
            return resize_maps(maps, self.size)
        upsampled = np.empty((*maps.shape[:-2], *self.size), np.float32)
        box = upsampled[..., *self.region.scale_box(self.size)]
        box[:] = resize_maps(maps, box.shape[-2:])
        np.copyto(upsampled, np.nan, where=~self.valid)
        return upsampled

    @cached_property
    def valid(self) -> np.ndarray:
        """A bool map [H, W] that is False where the photo shows no scene."""
        return np.ones(self.size, bool) if self.region is None else self.region.build_mask(self.size)

    @cached_property
    def depth(self) -> np.ndarray:
        if not self.relative:
            return self._upsample_maps(self.fused.depth[0])
        # Interpolate inverse depth, since near-infinite relative depth would dominate its neighbours at edges.
        inverse = self._upsample_maps(self.fused.depth[0].reciprocal())
        return np.reciprocal(inverse, out=inverse)

    @cached_property
    def noise_sigma(self) -> np.ndarray:
        return self.sigma * np.sqrt(self._noise_fraction)

    @cached_property
    def disagreement_sigma(self) -> np.ndarray:
        return self.sigma * np.sqrt((1 - self._noise_fraction).clip(min=0))

    _noise_fraction = _define_map(
        lambda fused: fused.noise / (fused.noise + fused.disagreement).clamp(min=1e-30)
    )

    @cached_property
    def shape_sigma(self) -> np.ndarray:
        return self._upsample_maps(self.calibration.compute_shape_sigma(self.fused)[0])

    @cached_property
    def scale_sigma(self) -> float:
        return float(self.calibration.compute_scale_sigma(self.fused))

    def interval(self, probability: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper depth maps of the prediction interval.

        Args:
            probability: The expected coverage, as a fraction of the pixels of a new scene, such as 0.9.

        Raises:
            InputError: If sigma is not calibrated, or if too few scenes were held out for `probability`.
        """
        return self._compute_bounds(self.calibration.get_half_width(probability) * self.sigma)

    def shape_interval(self, probability: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the interval for the true depth divided by the image's scale error.

        The scale error is the geometric mean of true over predicted depth. Use this interval for scale-invariant
        quantities, such as angles and ratios of lengths. It requires `shape_calibrated`.

        Args:
            probability: The expected coverage, such as 0.9.
        """
        return self._compute_bounds(self.calibration.get_half_width(probability, "shape") * self.shape_sigma)

    def scale_interval(self, probability: float) -> tuple[float, float]:
        """Return the lower and upper bounds of the image's scale error. This requires `shape_calibrated`.

        Args:
            probability: The expected coverage, such as 0.9.
        """
        factor = math.exp(self.calibration.get_half_width(probability, "scale") * self.scale_sigma)
        return 1 / factor, factor

    def _compute_bounds(self, half_width: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the interval's bounds. `half_width` is overwritten, since a map can take hundreds of megabytes."""
        factor = np.exp(np.divide(half_width, self.depth, out=half_width), out=half_width)
        return self.depth / factor, np.multiply(self.depth, factor, out=factor)

    def save(
        self,
        output_directory: str | PathLike[str],
        name: str | None = None,
        *,
        previews: bool = True,
        colour_range: tuple[float, float] | None = None,
        png_scale: float | None = None,
        interval: float | None = None,
        sigma_parts: bool = False,
        weights: bool = False,
        ply: bool = False,
    ) -> dict[str, Path]:
        """Write the files of `sigmadepth predict`, and return their paths by suffix, such as "depth.npy".

        Only unedited results of the same image are replaced. Otherwise the stem is numbered, as in `hall-2`.

        Args:
            output_directory: The directory for the files. It is created if it is missing.
            name: The files' stem. The default is that of `source`, with `frame_index` for a frame that has no file
                of its own, or else "image".
            previews: Draw the photo and its maps.
            colour_range: The depth range of the preview's colours.
            png_scale: Also write depth as a 16-bit PNG with this many units per metre, such as 1000.
            interval: Also write both ends of the interval of this probability.
            sigma_parts: Also write sigma's parts: noise, disagreement and shape.
            weights: Also write each member's weights.
            ply: Also write a point cloud, which needs the photo's camera.
        """
        # These modules import this one.
        from sigmadepth.infer.files.clouds import PointCloudOptions
        from sigmadepth.infer.files.outputs import OutputOptions
        from sigmadepth.infer.files.saving import save_result

        outputs = OutputOptions(
            previews=previews,
            colour_range=colour_range,
            png_scale=png_scale,
            interval=interval,
            sigma_parts=sigma_parts,
            weights=weights,
            cloud=PointCloudOptions() if ply else None,
        )
        return save_result(self, Path(output_directory).expanduser(), name, outputs)

    def with_points(
        self,
        points: ArrayLike | str | PathLike[str],
        sensor_noise: ArrayLike | None = None,
        depth_scale: float | None = None,
    ) -> "Result":
        """Return a new result that is corrected by `points` and by all earlier measurements of this result.

        Args:
            points: Rows of x, y and metres, or the path of a table. x and y are pixels of the upright photo,
                with pixel centres at integer coordinates.
            sensor_noise: One standard deviation of a measurement as a fraction of its depth, for all points or
                for each. The default is 0.01.
            depth_scale: The units per metre of the distances. Pass 1 to confirm metres that `scale_sigma`
                would rule out, as for a telephoto lens.
        """
        encoding = Encoding(None if depth_scale is None else validate_depth_scale(depth_scale))
        return self.with_measurements(load_measurements(self.size, points, None, sensor_noise, encoding))

    def with_sensor_depth(
        self,
        array: ArrayLike | str | PathLike[str],
        sensor_noise: ArrayLike | None = None,
        depth_scale: float | None = None,
    ) -> "Result":
        """Return a new result that is corrected by a depth map and by all earlier measurements of this result.

        Args:
            array: A map [h, w] of the same upright view, with 0 for missing values, or its path. If it is coarser
                than the photo, each value is interpreted as the mean depth of its cell.
            sensor_noise: As in `with_points`.
            depth_scale: As in `with_points`.
        """
        encoding = Encoding(None if depth_scale is None else validate_depth_scale(depth_scale))
        return self.with_measurements(load_measurements(self.size, None, array, sensor_noise, encoding))

    def with_measurements(self, measured: MeasuredPoints | None) -> "Result":
        """Return a new result that is corrected by `measured`, the output of `load_measurements`."""
        if measured is None:
            raise InputError("expected points or a depth map, but got None")
        create_measurements = Measurements.from_map if measured.is_map else Measurements.from_points
        sensor = create_measurements(measured.values, self.size, measured.noise)
        try:
            result, rejected = self._correct_depth(replace(sensor, is_unit_stated=measured.is_unit_stated))
        except InputError as error:
            if measured.source is None:
                raise
            raise InputError(f"{measured.source}: {error}") from error
        if measured.is_map:
            mask = measured.values > 0
            mask[mask.nonzero()] = rejected
            rejected = mask
        return replace(result, rejected=rejected, measured=measured)

    def _correct_depth(self, sensor: Measurements) -> tuple["Result", np.ndarray]:
        """Return the corrected result, and which measurements are outliers or lie on invalid pixels."""
        from sigmadepth.ensemble.points.correction import (
            correct_prediction,  # it needs SciPy, which is slow to import
        )

        size = self.size
        photo = self.photo
        rejected = np.zeros(len(sensor.metres), bool)
        if self.region is not None:  # correct in the coordinates of the cropped region
            sensor, rejected, size = _crop_measurements(sensor, self.region, self.valid)
            photo = None if photo is None else photo[self.region.scale_box(photo.shape)].copy()
        if not len(sensor.metres):
            return self, rejected
        # All measurements are applied jointly to the uncorrected prediction, so that none is counted twice.
        uncorrected = self._uncorrected or self
        sensors = (*self._sensors, sensor)
        fused, calibration, outliers, warning = correct_prediction(
            uncorrected.fused,
            uncorrected.calibration,
            sensors,
            size=size,
            photo=photo,
            relative=uncorrected.relative,
            unfamiliar=bool(uncorrected.unfamiliar),
        )
        rejected[~rejected] = outliers[-len(sensor.metres) :].numpy()
        result = replace(
            self,
            fused=fused,
            calibration=calibration,
            relative=False,
            points_used=int((~outliers).sum()),
            points_warning=warning or self.points_warning,
            _uncorrected=uncorrected,
            _sensors=sensors,
        )
        return result, rejected


def _crop_measurements(
    sensor: Measurements, region: SceneRegion, valid: np.ndarray
) -> tuple[Measurements, np.ndarray, tuple[int, int]]:
    """Return the `valid` measurements in the coordinates of `region`, the mask of the others, and the box size."""
    photo_size = torch.tensor(valid.shape[::-1])
    rows, columns = region.scale_box(valid.shape)
    box_size = valid[rows, columns].shape
    positions = sensor.normalised_xy * photo_size
    x, y = positions.long().clamp(min=0).minimum(photo_size - 1).numpy().T
    is_valid = valid[y, x]
    normalised_positions = (positions - torch.tensor([columns.start, rows.start])) / torch.tensor(
        box_size[::-1]
    )
    cells = sensor.cells
    if cells is not None:
        cell_rows, cell_columns = region.scale_box(cells)
        cells = cell_rows.stop - cell_rows.start, cell_columns.stop - cell_columns.start
    cropped = replace(
        sensor,
        normalised_xy=normalised_positions[is_valid],
        metres=sensor.metres[is_valid],
        noise=sensor.noise[is_valid],
        cells=cells,
    )
    return cropped, ~is_valid, box_size
