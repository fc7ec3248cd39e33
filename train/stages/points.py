"""The step that fits a predictor's constants for measured points to the held-out frames."""

from collections.abc import Callable, Iterator
from typing import Any

from sigmadepth.common.processes import map_images
from sigmadepth.data.samples import Sample
from sigmadepth.data.splits import select_round_robin
from sigmadepth.ensemble.calibration import Calibration
from sigmadepth.ensemble.meta import Fused
from sigmadepth.ensemble.points.fitting import CalibrationFrame, fit_points
from sigmadepth.train.job import Job

# Additional frames cost time without improving the fit.
_MAX_FRAME_COUNT = 160


def fit_point_constants(
    job: Job, calibration: Calibration, predict: Callable[[Sample], Fused], dataset: Any
) -> Calibration:
    """Return `calibration` with its `points` fitted.

    `predict` returns the uncalibrated maps for a batch of `dataset`, whose samples have a uint8 "image" and a
    "target". The three may differ in size.
    """

    def create_frames(_indices: list[int], batch: Sample) -> Iterator[CalibrationFrame]:
        fused = calibration.apply(predict(batch))
        return map(CalibrationFrame.from_maps, fused.depth, fused.sigma, batch["target"], batch["image"])

    rows = sorted(select_round_robin(job.held_out_scene_ids, _MAX_FRAME_COUNT))
    indices = [job.held_out[row] for row in rows]
    scenes = [job.held_out_scene_ids[row] for row in rows]
    frames = map_images(create_frames, dataset, indices, job.config.runtime, "Fitting to measured points")
    return calibration.model_copy(update={"points": fit_points(frames, scenes)})
