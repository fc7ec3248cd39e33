"""Scores a directory of external predictions, with the same metrics and JSON as for a model."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor

from sigmadepth.common.errors import InputError
from sigmadepth.common.resize import resize_bilinear
from sigmadepth.common.scene_region import find_scene_region
from sigmadepth.common.threads import map_in_threads
from sigmadepth.data.depth.units import Encoding, read_depth, validate_depth_scale
from sigmadepth.data.discovery.names import get_unitless_kind
from sigmadepth.data.formats.depth import read_stored_depth
from sigmadepth.data.pairs import PairList
from sigmadepth.data.validation.frames import FrameSummary
from sigmadepth.ensemble.calibration import Calibration
from sigmadepth.ensemble.external_checks import validate_view
from sigmadepth.evaluate.comparable import Alignment
from sigmadepth.evaluate.metrics.methods import score_depth
from sigmadepth.evaluate.metrics.nested import copy_rows_to_host
from sigmadepth.evaluate.metrics.uncertainty import measure_uncertainty
from sigmadepth.evaluate.scoring import BaseScorer, ImageScores, read_frame
from sigmadepth.evaluate.summary import replace_non_finite, summarise_images
from sigmadepth.infer.files.prediction_directory import PredictionDirectory, get_sigma_path

METHOD_NAME = "predictions"
# The depth in metres that replaces a missing prediction, since excluding it would bias the metrics.
_HOLE_FILL_DEPTH = 0.001
# A median rank correlation with the ground truth below this threshold indicates inverse depth.
_INVERSE_CORRELATION_THRESHOLD = -0.3
# For depth in another unit than metres, a median sigma / depth below this indicates sigma in metres.
_MIN_RELATIVE_SIGMA = 0.002
_ALIGN_INVERSE = 'align="inverse" (--align inverse)'


class _DirectoryScorer(BaseScorer):
    def __init__(
        self, directory: Path, pairs: PairList, scale: float | None, align: Alignment | None
    ) -> None:
        self.scale = None if scale is None else validate_depth_scale(scale)
        predictions = PredictionDirectory(directory)
        self.files = predictions.find_all_files(pairs)
        # Unlike `alignment`, this is None for metric files, even if the protocol applies median scaling.
        self.align = align or ("median" if predictions.has_relative_depth else None)
        super().__init__(pairs, self.align)

    def score_frames(self) -> list[tuple[FrameSummary, ImageScores | None]]:
        return list(map_in_threads(self._score_frame, range(len(self.pairs))))

    def _score_frame(self, index: int) -> tuple[FrameSummary, ImageScores | None]:
        image, target, summary = read_frame(self.pairs, index)
        if region := find_scene_region(image):
            target = target * torch.from_numpy(region.build_mask(target.shape))
        valid = target > 0
        if not valid.any():
            return summary, None
        values, has_prediction, sigma = _read_prediction(
            self.files[index], image[..., :3], target, self.scale, self.align
        )
        depth = values.reciprocal() if self.align == "inverse" else values
        sigma = None if sigma is None else sigma[None, None]
        depth, sigma = self.align_maps(depth[None, None], sigma, (target * has_prediction)[None])
        depth = depth[0].clamp(min=_HOLE_FILL_DEPTH).where(has_prediction, _HOLE_FILL_DEPTH)
        uncertainty = (
            None if sigma is None else measure_uncertainty(depth, sigma[0], target[None], Calibration())
        )
        overlap = valid & has_prediction
        return summary, ImageScores(
            index,
            self.pairs.scenes[index],
            {"meta": copy_rows_to_host(score_depth(depth, target[None], uncertainty))[0]},
            hole_fraction=float((~has_prediction[valid]).float().mean()),
            correlation=compute_rank_correlation(values[overlap], target[overlap]),
        )


def score_predictions(
    directory: Path, pairs: PairList, *, scale: float | None = None, align: Alignment | None = None
) -> dict[str, Any]:
    """Score the predictions in `directory` against `pairs`, and return the summary that `--json` writes.

    Args:
        directory: Contains one prediction file per pair, and optionally its sigma file.
        pairs: The images and their ground truth.
        scale: The predictions' units per metre.
        align: Fits each unitless prediction to its ground truth: "median" for depth up to a scale, or "inverse"
            for inverse depth up to a scale and a shift.
    """
    scorer = _DirectoryScorer(directory, pairs, scale, align)
    scores = scorer.score()
    _validate_correlation_sign(directory, float(np.median([image.correlation for image in scores])), align)
    methods = [image.methods for image in scores]
    if not all(method["meta"].uncertainty for method in methods):  # sigma is scored for all images or none
        for method in methods:
            method["meta"] = method["meta"]._replace(uncertainty=None)
    summary = summarise_images(scorer, scores, [{}] * len(scores))
    summary["methods"] = {METHOD_NAME: summary["methods"]["meta"]}
    summary["holes"] = np.mean([image.hole_fraction for image in scores])
    return replace_non_finite(summary)


def _read_prediction(
    file: Path, image: np.ndarray, target: Tensor, scale: float | None, align: Alignment | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the values, their validity mask and their sigma (or None), at the size of `target`."""
    if align == "median" and get_unitless_kind(file) == "inverse":
        raise InputError(f"{file}: is named as disparity or inverse depth, which needs {_ALIGN_INVERSE}")
    has_other_unit = scale not in (None, 1)
    if align is not None:
        stored = read_stored_depth(file)[0]
        has_other_unit |= stored.dtype.kind != "f"
        values = torch.from_numpy(stored.astype(np.float32)) / (scale or 1)
    else:
        try:
            values = torch.from_numpy(read_depth(file, Encoding(scale)))
        except InputError as error:
            message = str(error).replace("depth_scale (--depth-scale)", "scale (--prediction-scale)")
            raise InputError(f"{message}. Unitless predictions need align (--align)") from error
    validate_view(values.numpy(), image, f"{file}: the prediction")
    # Inverse depth has an unknown shift, so zero and negative values are valid predictions.
    valid = values.isfinite() & ((values > 0) | (align == "inverse"))
    valid_fraction = resize_bilinear(valid[None].float(), target.shape)[0]

    def resize_valid(maps: Tensor) -> Tensor:
        """Interpolate between valid pixels only, so that holes do not bias neighbouring values."""
        return resize_bilinear(maps.where(valid, 0)[None], target.shape)[0] / valid_fraction.clamp(min=0.5)

    sigma_path = get_sigma_path(file)
    if align == "inverse" or not sigma_path.exists():
        return resize_valid(values), valid_fraction >= 0.5, None
    sigma = torch.from_numpy(read_stored_depth(sigma_path)[0].astype(np.float32)).nan_to_num(0, 0, 0)
    if sigma.min() < 0:
        raise InputError(f"{sigma_path}: expected a non-negative sigma, but the minimum is {sigma.min():g}")
    sigma = resize_bilinear(sigma[None], values.shape)[0] / (scale or 1)
    if has_other_unit and (sigma / values)[valid].median() < _MIN_RELATIVE_SIGMA:
        raise InputError(
            f"{sigma_path}: sigma appears to be in metres, but it must be in the unit of {file.name}"
        )
    return resize_valid(values), valid_fraction >= 0.5, resize_valid(sigma)


def compute_rank_correlation(values: Tensor, target: Tensor) -> float:
    """Return Spearman's correlation on a subsample of the pixels, or 0 if either input is constant."""
    sample = torch.stack([values, target])[:, :: len(target) // 4096 + 1].numpy()
    if not (sample.size and np.ptp(sample, axis=1).all()):
        return 0.0
    return float(np.corrcoef(rankdata(sample, axis=1))[0, 1])


def _validate_correlation_sign(directory: Path, correlation: float, align: Alignment | None) -> None:
    """Validate the median `correlation` of the dataset, since a single prediction may be inverted by error."""
    if align == "inverse" and correlation > 0:
        raise InputError(
            f"{directory}: expected inverse depth, but the values correlate positively (r = {correlation:.2f}) "
            'with the ground truth; use align="median" (--align median), or omit align if they are in metres'
        )
    if align != "inverse" and correlation < _INVERSE_CORRELATION_THRESHOLD:
        raise InputError(
            f"{directory}: expected depth, but the values correlate negatively (r = {correlation:.2f}) with the "
            f"ground truth; disparity or inverse depth needs {_ALIGN_INVERSE}"
        )
