"""Fitting of the meta-model and its calibration to the members' predictions on held-out scenes.

Candidates are scored out of fold. One replaces a simpler candidate only if a paired t-test over scenes is
significant, so the simple rules are retained when there are few scenes.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import optimize, stats
from torch import Tensor

from sigmadepth import fusion
from sigmadepth.ensemble.calibration import Calibration, fit_calibration
from sigmadepth.ensemble.meta import Fused, MetaModel, MetaSpec, Rule, UNetStart

# The first rule is the default; a later rule replaces it only if it is significantly better.
FIXED_RULES: tuple[Rule, ...] = (
    "inverse_variance",
    "base",
    "mean",
    "softmax_precision",
    "weighted_mean",
    "two_band",
)
_CONFIDENCE = 0.95
# A member is retained if removing it would increase the error by this fraction.
_MIN_RELATIVE_GAIN = 0.005
_SIRMSE_INDEX, _RMSE_LOG_INDEX = (fusion.METRIC_NAMES.index(name) for name in ("sirmse", "rmse_log"))

# Arguments: model, fold index, training rows, validation rows. It adds a U-Net to the model, trains it, and returns
# its prediction at the sampled pixels of the validation rows.
UNetTrainer = Callable[[MetaModel, int, list[int], list[int]], Fused]
# Returns a model's final, sharpened prediction at the sampled pixels of the listed rows.
type FinalPredictor = Callable[[MetaModel, list[int]], Fused]


class PixelSample(NamedTuple):
    """K valid pixels from each of N images: `depths` and `variances` [N, M, 1, K], and `target` [N, 1, K]."""

    depths: Tensor
    variances: Tensor
    target: Tensor
    scenes: Sequence[int]
    # The members' detail in log depth, if the rule "two_band" is a candidate.
    details: Tensor | None = None


def sample_pixels(maps: Tensor, target: Tensor, image_count: int, seed: int) -> Tensor:
    """Return `target` [H, W] and `maps` [C, H, W] at random valid pixels, as [1 + C, 1, K] on the CPU.

    Errors of neighbouring pixels are correlated, so 250,000 pixels over all `image_count` images suffice.
    """
    valid = (target > 0).flatten().nonzero()[:, 0]
    count = min(max(250_000 // image_count, 256), 4096)
    sampled_indices = torch.randint(len(valid), (count,), generator=torch.Generator().manual_seed(seed))
    return torch.cat([target[None], maps]).flatten(1)[:, None, valid[sampled_indices.to(valid.device)]].cpu()


class FittedMeta(NamedTuple):
    """The meta-model to use, and the out-of-fold siRMSE of each rule and each member."""

    model: MetaModel
    calibration: Calibration
    base_calibration: Calibration
    rules: dict[str, float]
    members: list[float]


class _Candidate(NamedTuple):
    """A fusion rule and member subset, with the model of each fold and the out-of-fold predictions."""

    models: list[MetaModel]
    fused: Fused
    sirmse: float
    scene_errors: np.ndarray

    @property
    def active(self) -> list[int]:
        return self.models[0].active


class MetaFitter:
    """Fit meta-models to a sample of pixels.

    Args:
        sample: The members' predictions and the targets.
        spec: The meta-model's settings.
        folds: The fold index of each image. If None, no scale factor is fitted, as in the paper.
        rescale: For each member, whether to fit a depth scale, e.g. because it was trained for another camera.
    """

    def __init__(
        self, sample: PixelSample, spec: MetaSpec, folds: Sequence[int] | None, rescale: Sequence[bool]
    ) -> None:
        self.sample = sample
        self.spec = spec
        self.rescale = torch.tensor(rescale)
        self.scenes = np.unique(sample.scenes, return_inverse=True)[1]
        self.log_errors = (sample.target[:, None] / sample.depths).log()[:, :, 0]
        image_indices = list(range(len(sample.target)))
        self.all_rows = [] if folds is None else image_indices
        self.folds = [(self.all_rows, image_indices)]
        if folds is not None and len(set(folds)) > 1:
            masks = (np.equal(folds, fold_index) for fold_index in sorted(set(folds)))
            self.folds = [(np.flatnonzero(~mask).tolist(), np.flatnonzero(mask).tolist()) for mask in masks]
        # The variance of a scene's log scale, if it is known from other scenes than the sample's.
        self._scale_variance: float | None = None
        self._member_statistics_cache: dict[tuple[int, ...], tuple[Tensor, Tensor, np.ndarray]] = {}

    def fit(
        self,
        train_unet: UNetTrainer | None = None,
        *,
        always_unet: bool = False,
        predict: FinalPredictor | None = None,
    ) -> FittedMeta:
        """Select a rule and its active members, and calibrate the result.

        Args:
            train_unet: Trains the U-Net of one fold. If None, only fixed rules are candidates.
            always_unet: Whether to select the U-Net regardless of its score.
            predict: Returns the final maps to calibrate on. If None, the fused samples are used.
        """
        member_indices = list(range(len(self.rescale)))
        rules = [rule for rule in FIXED_RULES if rule != "two_band" or self.sample.details is not None]
        candidates = {rule: self.score_candidate(rule, member_indices) for rule in rules}
        best = candidates[FIXED_RULES[0] if member_indices[1:] else "base"]
        for candidate in candidates.values():
            best = candidate if _is_better(candidate, best) else best
        best = best if always_unet and member_indices[1:] else self._prune_members(best)
        if train_unet is not None and member_indices[1:] and (always_unet or len(self.folds) > 1):
            unet = candidates["unet"] = self.score_candidate("unet", member_indices, train_unet)
            if always_unet:
                best = unet
            elif _is_better(unet, best):
                # A U-Net may benefit from members that the fixed rule pruned, so both subsets are evaluated.
                if best.active == member_indices:
                    best = unet
                elif len(best.active) > 1:
                    pruned = self.score_candidate("unet", best.active, train_unet)
                    best = pruned if _is_better(pruned, best) else best
                best = unet if _is_better(unet, best, _MIN_RELATIVE_GAIN) else best
        model = self._create_model(best.models[0].rule, best.active, self.all_rows)
        model.unets.extend(unet for fold in best.models for unet in fold.unets)
        scores = {
            str(rule): candidate.sirmse for rule, candidate in (candidates | {model.rule: best}).items()
        }
        final = (
            self._predict_out_of_fold(lambda fold_index, _, rows: predict(best.models[fold_index], rows))
            if predict
            else best.fused
        )
        calibration = fit_calibration(final, self.sample.target, self.sample.scenes)
        base_calibration = fit_calibration(candidates["base"].fused, self.sample.target, self.sample.scenes)
        members = self.log_errors.std(2, correction=0).mean(0).tolist()
        return FittedMeta(model.cpu(), calibration, base_calibration, scores, members)

    def fit_scales_only(self, calibration: Calibration) -> FittedMeta:
        """Fit only the members' depth scales, and keep the `calibration` of the base, which is a nested run.

        Every member's variance must cover new scenes. Their weighted mean then bounds the variance of the fusion,
        whatever the correlation of their errors.
        """
        sample = self.sample
        base = Fused.from_single_member(sample.depths[:, 0], sample.variances[:, 0])
        self._scale_variance = float(calibration.compute_scale_sigma(base).square().mean())
        member_indices = list(range(len(self.rescale)))
        candidates = [
            self.score_candidate("base", [0]),
            self.score_candidate("inverse_variance", member_indices),
        ]
        best = min(candidates[: len(member_indices)], key=lambda candidate: candidate.scene_errors.mean())
        model = self._create_model(best.models[0].rule, best.active, self.all_rows)
        # The fitted scale contains the scale errors of the sample's scenes.
        _, fractions = self._fit_offsets(self.all_rows)
        added_variance = (
            float(fractions[best.active].max()) ** 2 * self._scale_variance / len(set(self.scenes))
        )
        nested = {
            "noise": 1.0,
            "disagreement": 0.0,
            "included_floor": calibration.floor,
            "lens": None,
            "inflation": None,
        }
        calibration = calibration.model_copy(update=nested).add_scale_variance(added_variance)
        scores = {str(candidate.models[0].rule): candidate.sirmse for candidate in candidates}
        members = self.log_errors.std(2, correction=0).mean(0).tolist()
        return FittedMeta(model, calibration, calibration, scores, members)

    def score_candidate(
        self, rule: Rule, active: list[int], train_unet: UNetTrainer | None = None
    ) -> _Candidate:
        """Fit `rule` once for each fold, and score it on that fold's validation images."""
        sample = self.sample
        models = [self._create_model(rule, active, train_rows) for train_rows, _ in self.folds]

        def predict(fold_index: int, train_rows: list[int], rows: list[int]) -> Fused:
            model = models[fold_index]
            if train_unet is not None:
                return train_unet(model, fold_index, train_rows, rows)
            details = None if sample.details is None else sample.details[rows]
            return model(None, *model.apply_scales(sample.depths[rows], sample.variances[rows]), details)

        fused = self._predict_out_of_fold(predict)
        metrics = fusion.depth_metrics(fused.depth, sample.target).double().numpy()
        # siRMSE alone is invariant to scale errors.
        errors = metrics[:, _SIRMSE_INDEX] + metrics[:, _RMSE_LOG_INDEX]
        scene_errors = np.bincount(self.scenes, errors) / np.bincount(self.scenes)
        return _Candidate(models, fused, float(metrics[:, _SIRMSE_INDEX].mean()), scene_errors)

    def _predict_out_of_fold(self, predict: Callable[[int, list[int], list[int]], Fused]) -> Fused:
        """Concatenate `predict(fold_index, train_rows, validation_rows)` over all folds."""
        maps = torch.empty(3, *self.sample.target.shape)
        for fold_index, (train_rows, validation_rows) in enumerate(self.folds):
            maps[:, validation_rows] = torch.stack(predict(fold_index, train_rows, validation_rows)[:3])
        return Fused(maps[0], maps[1], maps[2], torch.empty(0))

    def _prune_members(self, full: _Candidate) -> _Candidate:
        """Prune members by backward elimination while the error is non-inferior. The base is never pruned."""
        best = full
        while len(best.active) > 1:
            subsets = ([member for member in best.active if member != dropped] for dropped in best.active[1:])
            pruned = min(
                (
                    self.score_candidate(full.models[0].rule if active[1:] else "base", active)
                    for active in subsets
                ),
                key=lambda candidate: candidate.scene_errors.mean(),
            )
            if not _is_better(pruned, full, -_MIN_RELATIVE_GAIN):
                break
            best = pruned
        return best

    def _create_model(self, rule: Rule, active: list[int], rows: list[int]) -> MetaModel:
        start: UNetStart = "inverse_variance"
        if rows and self.spec.weighting == "precision":
            start = "weighted_mean" if self.sample.details is None else "two_band"
        model = MetaModel(self.spec, len(self.rescale), 0, rule, active, start).eval()
        if rows:
            if tuple(rows) not in self._member_statistics_cache:
                self._member_statistics_cache[tuple(rows)] = self._fit_members(rows)
            model.depth_scales, model.variance_scales, products = self._member_statistics_cache[tuple(rows)]
            if model.shares_detail:
                indices = active + [len(self.rescale) + member for member in active]
                model.mean_weights[active], model.detail_weights[active] = _solve_band_weights(
                    products[np.ix_(indices, indices)]
                )
            else:
                model.mean_weights[active] = _solve_min_variance_weights(products[np.ix_(active, active)])
        model.detail_weights /= model.detail_weights[active].sum()
        return model

    def _fit_offsets(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        """Return each member's mean error over the scenes of `rows`, and the fraction of it that is not noise."""
        errors = self.log_errors[rows]
        scenes = torch.from_numpy(self.scenes[rows])
        offsets = torch.stack([errors[scenes == scene].mean((0, 2)) for scene in scenes.unique()])
        offset = offsets.mean(0)
        variance = self._scale_variance or (offsets.var(0) if len(offsets) > 1 else 0)
        # Within one standard error, an offset is more likely noise than a scale error.
        return offset, (1 - variance / len(offsets) / (offset.square() + 1e-12)).clamp(min=0)

    def _fit_members(self, rows: list[int]) -> tuple[Tensor, Tensor, np.ndarray]:
        """Return each member's factors for depth and variance, and the mean products of the members' errors.

        If `sample.details` is set, the details follow the errors along both axes of the products.
        """
        offset, fractions = self._fit_offsets(rows)
        offset = offset * fractions * self.rescale
        errors = self.log_errors[rows] - offset[:, None]
        predicted_variances = (self.sample.variances[rows] / self.sample.depths[rows].square())[:, :, 0]
        variance_scales = (errors.square() / predicted_variances).mean((0, 2)).clamp(min=1e-12)
        if self._scale_variance is not None:
            variance_scales = torch.ones_like(variance_scales)
        if self.sample.details is not None:
            errors = torch.cat([errors, self.sample.details[rows, :, 0]], 1)
        # As in `score_candidate`, each image is weighted by its RMSE, with and without the scale error.
        stacked_errors = torch.cat([errors, errors - errors.mean(2, keepdim=True)]).double()
        products = stacked_errors @ stacked_errors.mT / stacked_errors.shape[2]
        min_rmse = products.diagonal(dim1=1, dim2=2)[:, : len(offset)].amin(1).sqrt() + 1e-6
        return offset.exp(), variance_scales, (products / min_rmse[:, None, None]).mean(0).numpy()


def _solve_min_variance_weights(products: np.ndarray) -> Tensor:
    """Return the weights w ≥ 0 with a sum of 1 that minimise wᵀ · products · w."""
    cholesky_factor = np.linalg.cholesky(products + np.diag(1e-3 * products.diagonal() + 1e-12))
    weights = optimize.nnls(
        cholesky_factor.T, np.linalg.solve(cholesky_factor, np.ones(len(cholesky_factor)))
    )[0]
    return torch.from_numpy(weights / weights.sum()).float()


def _solve_band_weights(products: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the weights of the coarse shapes and of the details, from the products of errors e and details h.

    With weights w and u, the fused error is Σ w (e + h) − Σ u h. They are fitted by alternating minimisation.
    """
    identity = np.eye(len(products) // 2)
    coarse = np.hstack([identity, identity])
    detail = np.hstack([0 * identity, identity])
    coarse_weights = _solve_min_variance_weights(products[: len(identity), : len(identity)])
    for _ in range(3):
        errors = coarse_weights.numpy() @ coarse - detail
        detail_weights = _solve_min_variance_weights(errors @ products @ errors.T)
        errors = coarse - detail_weights.numpy() @ detail
        coarse_weights = _solve_min_variance_weights(errors @ products @ errors.T)
    return coarse_weights, detail_weights


def _is_better(candidate: _Candidate, baseline: _Candidate, margin: float = 0.0) -> bool:
    """Return whether a paired t-test over scenes shows an error reduction of at least the fraction `margin`."""
    gains = (1 - margin) * baseline.scene_errors - candidate.scene_errors
    if len(gains) < 2:
        return False
    # The epsilon prevents a rounding error from counting as a gain.
    return bool(gains.mean() > stats.t.ppf(_CONFIDENCE, len(gains) - 1) * stats.sem(gains) + 1e-6)
