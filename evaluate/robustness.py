"""Scores of a run on other lenses, aspect ratios and image qualities, which are simulated from the test frames."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sigmadepth import fusion
from sigmadepth.common.processes import get_accelerator, map_images
from sigmadepth.common.resize import resize_bilinear
from sigmadepth.common.settings import Runtime
from sigmadepth.data.pairs import PairList
from sigmadepth.data.views import View
from sigmadepth.ensemble.members import Images, Photo
from sigmadepth.ensemble.meta import Fused
from sigmadepth.ensemble.model import Ensemble
from sigmadepth.evaluate.scoring import crop_frame, read_frame
from sigmadepth.infer import Predictor
from sigmadepth.models.checkpoint import DepthCheckpoint
from sigmadepth.store.run import Run

PROBABILITY = 0.9
_METRIC_NAMES = ("scale_ratio", "rel", "coverage90", "width90")
_COLUMN_NAMES = ("flagged", *_METRIC_NAMES, *(f"{name}_no_camera" for name in _METRIC_NAMES))
# Each function takes a frame's width-to-height ratio. The blur is 4 pixels of a frame that is 560 wide.
CONDITIONS: dict[str, Callable[[float], View]] = {
    "Unchanged": lambda _: View(),
    "Zoom 1.25": lambda _: View(zoom=1.25),
    "Zoom 1.5": lambda _: View(zoom=1.5),
    "Zoom 2": lambda _: View(zoom=2),
    "16:9 crop": lambda aspect: View(aspect_factor=16 / 9 / aspect),
    "Square crop": lambda aspect: View(aspect_factor=1 / aspect),
    "3:4 crop": lambda aspect: View(aspect_factor=3 / 4 / aspect),
    "An eighth as bright": lambda _: View(gain=1 / 8),
    "Blurred": lambda _: View(blur=4 / 560),
}


class _ViewDataset:
    """One view of each pair, with its lens as resolved from its camera, and from its size alone."""

    def __init__(self, pairs: PairList, model: Ensemble, create_view: Callable[[float], View]) -> None:
        self.pairs = pairs
        self.model = model
        self.create_view = create_view

    def __getitem__(self, index: int) -> dict[str, Any]:
        scene, depth, _, camera = crop_frame(self.pairs[index], *read_frame(self.pairs, index)[:2])
        camera = camera or self.model.assume_camera(depth.shape)
        view = self.create_view(depth.shape[1] / depth.shape[0])
        rows, columns = view.compute_box(depth.shape)
        scene, depth = view.apply(scene, depth)
        camera = camera and camera.crop_to_region(rows.start, columns.start, *depth.shape)
        return {
            "image": self.model.resize_input(scene),
            "photo": Photo(scene, camera=camera),
            "target": torch.from_numpy(depth),
            "lenses": torch.tensor([self.model.resolve_lens(depth.shape, known) for known in (camera, None)]),
        }


def score_run_robustness(run: Run, pairs: PairList) -> dict[str, dict[str, Any]]:
    """Return the result of `score_robustness` for a finished run."""
    return score_robustness(
        Predictor.from_pretrained(run.directory, get_accelerator().device), pairs, run.config.runtime
    )


def score_robustness(
    predictor: Predictor, pairs: PairList, runtime: Runtime, conditions: Sequence[str] = tuple(CONDITIONS)
) -> dict[str, dict[str, Any]]:
    """Return the mean scores under each condition, with the camera passed and with no camera.

    Args:
        predictor: A calibrated run, on the accelerator's device.
        pairs: The test frames. One without a camera has the run's, if its size matches.
        runtime: Sets the precision and the number of workers.
        conditions: Keys of `CONDITIONS`.
    """
    summary: dict[str, dict[str, Any]] = {}
    for name in conditions:
        dataset = _ViewDataset(pairs, predictor.model, CONDITIONS[name])
        rows = map_images(partial(_score_batch, predictor), dataset, range(len(pairs)), runtime, name)
        summary[name] = dict(zip(_COLUMN_NAMES, np.nanmean(rows, 0).tolist(), strict=True))
        if predictor.detector_set is None:
            summary[name]["flagged"] = None
    return summary


def _score_batch(predictor: Predictor, _indices: list[int], batch: dict[str, Any]) -> list[list[float]]:
    """Return the values of `_COLUMN_NAMES` for each image."""
    model = predictor.model
    size = batch["target"].shape[-2:]
    images = Images.from_pixels(batch["image"], batch["photo"], [size], batch["lenses"][:, 0])
    maps = model.run_members(images)
    output = model.predict(images, maps)
    scores = predictor.compute_ood_scores(images, output)
    threshold = next(iter(predictor.detector_set.thresholds.values())) if predictor.detector_set else 0
    photos = [Photo(photo.pixels) for photo in batch["photo"]]
    images = Images.from_pixels(batch["image"], photos, [size], batch["lenses"][:, 1])
    takes_fov = any(isinstance(module, DepthCheckpoint) and module.takes_fov for module in model.modules())
    without_camera = model.predict(images, None if takes_fov else maps)
    half_width = model.calibration.get_half_width(PROBABILITY)
    metrics = [
        _compute_metrics(result.final[0], batch["target"], half_width) for result in (output, without_camera)
    ]
    return torch.cat([(scores > threshold)[:, None], *metrics], 1).tolist()


def _compute_metrics(fused: Fused, target: Tensor, half_width: float) -> Tensor:
    """Return `_METRIC_NAMES` for each image, [B, 4], which are NaN if it has no valid pixel."""
    scale_ratio = (
        (resize_bilinear(fused.depth, target.shape[-2:]) / target)
        .where(target > 0, torch.nan)
        .nanmean((1, 2))
    )
    rel = fusion.depth_metrics(fused.depth, target)[:, fusion.METRIC_NAMES.index("rel")]
    scores = fusion.uncertainty_metrics(
        fused.depth, fused.noise + fused.disagreement, target, levels=[PROBABILITY], z_scores=[half_width]
    )
    return torch.stack([scale_ratio, rel, scores.coverage[:, 0], scores.interval_width[:, 0]], 1)
