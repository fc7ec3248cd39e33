"""Evaluates a run's OOD detectors on in-distribution (familiar) and out-of-distribution (unfamiliar) images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.stats import spearmanr
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve
from torch import Tensor

from sigmadepth import fusion
from sigmadepth.common.errors import InputError
from sigmadepth.common.processes import get_accelerator, map_images, run_on_main_process
from sigmadepth.common.scene_region import find_scene_region
from sigmadepth.data.formats.images import read_image
from sigmadepth.data.pairs import PairList, read_pair
from sigmadepth.data.samples import create_image_tensor, create_target_tensor, crop_to_scene
from sigmadepth.data.validation.survey import scan_dataset
from sigmadepth.ensemble.members import Images, Photo, Prediction
from sigmadepth.ensemble.sources import Source
from sigmadepth.evaluate.metrics.methods import SIRMSE_INDEX
from sigmadepth.evaluate.ood_protocol import Framing, OodProtocol
from sigmadepth.evaluate.seen import find_seen_partitions, load_known_split
from sigmadepth.evaluate.summary import replace_non_finite
from sigmadepth.infer.external import ExternalModels, create_external_sources
from sigmadepth.models.transforms import apply_filter
from sigmadepth.ood.detector import DetectorInput
from sigmadepth.ood.detector_set import DetectorSet, get_required_member_indices
from sigmadepth.store.networks import load_members
from sigmadepth.store.run import Run

# Each takes one image in [0, 1], at the model's input size.
CORRUPTIONS: dict[str, Callable[[Tensor, torch.Generator], Tensor]] = {
    "dark": lambda image, _: 0.15 * image,
    "blurred": lambda image, _: _blur_image(image, pass_count=9),
    "noisy": lambda image, generator: image + 0.15 * torch.randn(image.shape, generator=generator),
}


def _blur_image(image: Tensor, pass_count: int) -> Tensor:
    for _ in range(pass_count):
        image = apply_filter(image[None], "blur")[0]
    return image


def _create_resizing_source(source: Source) -> Source:
    """Wrap `source` to resize its predictions to the cropped photo, since files have the original shape."""

    def predict(photo: Photo) -> Prediction:
        def resize_map(maps: Tensor) -> Tensor:
            return F.interpolate(maps[None, None], photo.pixels.shape[:2], mode="nearest-exact")[0, 0]

        depth, variance, *_ = source(photo)
        return Prediction(resize_map(depth), None if variance is None else resize_map(variance))

    return predict


class FramedImageDataset:
    """A dataset of pairs or image files with identical crop and size, so that image shape cannot leak the label."""

    def __init__(
        self, run: Run, source: PairList | Sequence[Path], framing: Framing, corruption: str = ""
    ) -> None:
        self.config = run.config
        self.source = source
        self.framing = framing
        self.corruption = corruption

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> dict[str, Any]:
        item = self.source[index]
        size = self.config.image_size
        depth = None
        if isinstance(item, Path):
            image = read_image(item, keep_alpha=True)
            region = find_scene_region(image)
            image = image if region is None else region.extract_scene(image)
        else:
            image, depth, region = crop_to_scene(*read_pair(item, keep_alpha=True))
        pixels = create_image_tensor(self.framing(image, size), size)
        if self.corruption:
            corrupted = CORRUPTIONS[self.corruption](pixels / 255, torch.Generator().manual_seed(index))
            pixels = (255 * corrupted.clamp(0, 1)).round().to(torch.uint8)
        photo = Photo(
            pixels.permute(1, 2, 0).numpy(), item if isinstance(item, Path) else item.rgb, region=region
        )
        sample: dict[str, Any] = {"image": pixels, "photo": photo}
        if depth is not None:
            sample["target"] = create_target_tensor(
                np.ascontiguousarray(self.framing(depth, size)), self.config.size
            )
        return sample


@dataclass
class OodScores:
    images: FramedImageDataset
    by_detector: dict[str, np.ndarray]
    # The base model's siRMSE, or NaN for an image without ground truth.
    sirmse: np.ndarray


class OodScorer:
    def __init__(
        self,
        run: Run,
        pairs: PairList,
        directory: Path,
        protocol: OodProtocol,
        external: ExternalModels | None = None,
    ) -> None:
        names = list(run.manifest.detectors)
        if not names:
            raise InputError(f"{run.directory} has no fitted detector. Run `sigmadepth ood fit` first.")
        paths = protocol.select_files(directory)
        self.run = run
        self.pairs = pairs
        self._pair_contents = run_on_main_process(lambda: scan_dataset(pairs))
        sources = {
            name: _create_resizing_source(source)
            for name, source in create_external_sources(run, external).items()
        }
        self.members = load_members(run, get_required_member_indices(run, names), sources)
        self.members.to(get_accelerator().device)
        self.detector_set = DetectorSet(run, self.members, names).to(get_accelerator().device)
        unfamiliar = self.score(FramedImageDataset(run, paths, protocol.unfamiliar))
        familiar = self.score(FramedImageDataset(run, pairs, protocol.familiar))
        self.subsets = {"familiar": familiar, "unfamiliar": unfamiliar}

    def get_detector_scores(self, name: str) -> dict[str, np.ndarray]:
        """Return the scores of detector `name` under the keys "familiar" and "unfamiliar"."""
        return {label: subset.by_detector[name] for label, subset in self.subsets.items()}

    def build_inputs(self, images: Images) -> DetectorInput:
        depths, _, embedding, _ = self.members(images)
        return self.detector_set.create_inputs(images, depths, embedding)

    def score(self, images: FramedImageDataset) -> OodScores:
        def score_batch(_indices: list[int], batch: dict[str, Any]) -> Iterator[list[float]]:
            inputs = self.build_inputs(Images.from_pixels(batch["image"], batch["photo"]))
            assert inputs.depths is not None
            depth = inputs.depths[:, 0]
            errors = fusion.depth_metrics(depth, batch.get("target", torch.zeros_like(depth)))[
                :, SIRMSE_INDEX
            ]
            yield from torch.stack([errors, *self.detector_set(inputs).values()], 1).tolist()

        table = np.array(
            map_images(score_batch, images, range(len(images)), self.run.config.runtime, "Scoring images")
        )
        return OodScores(
            images, dict(zip(self.detector_set.detectors, table.T[1:], strict=True)), table[:, 0]
        )

    def compute_summary(self, corruptions: bool = False) -> dict[str, Any]:
        methods = {}
        for name, threshold in self.detector_set.thresholds.items():
            scores = self.get_detector_scores(name)
            methods[name] = compute_detection_metrics(**scores) | {
                f"flagged_{label}": float(np.mean(values > threshold)) for label, values in scores.items()
            }
        summary = {
            "methods": methods,
            "default": self.run.manifest.default_detector,
            "familiar": len(self.pairs),
            "seen": self._count_seen(),
            "unfamiliar": len(self.subsets["unfamiliar"].images),
        }
        return replace_non_finite(
            summary | ({"corruptions": self._score_corruptions()} if corruptions else {})
        )

    def _count_seen(self) -> int | None:
        if (split := load_known_split(self.run, self.pairs)) is None:
            return None
        partitions = find_seen_partitions(split, [content.signature for content in self._pair_contents])
        return len(partitions) - partitions.count(None)

    def _score_corruptions(self) -> dict[str, Any]:
        clean = self.subsets["familiar"]
        corrupted = {
            name: self.score(FramedImageDataset(self.run, clean.images.source, clean.images.framing, name))
            for name in CORRUPTIONS
        }
        all_subsets = [clean, *corrupted.values()]
        methods = {}
        for name, scores in clean.by_detector.items():
            pooled = np.concatenate(
                [np.stack([subset.by_detector[name], subset.sirmse]) for subset in all_subsets], 1
            )
            methods[name] = {
                corruption: compute_detection_metrics(scores, subset.by_detector[name])["auroc"]
                for corruption, subset in corrupted.items()
            } | {
                "rank_clean": float(spearmanr(scores, clean.sirmse, nan_policy="omit").statistic),
                "rank_all": float(spearmanr(*pooled, nan_policy="omit").statistic),
            }
        errors = {
            corruption: float(np.nanmean(subset.sirmse))
            for corruption, subset in ({"clean": clean} | corrupted).items()
        }
        return {"methods": methods, "sirmse": errors}


def compute_roc_curve(familiar: np.ndarray, unfamiliar: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the false and true positive rates by threshold, with familiar images as the positive class."""
    is_familiar = np.arange(len(familiar) + len(unfamiliar)) < len(familiar)
    return roc_curve(is_familiar, -np.concatenate([familiar, unfamiliar]), drop_intermediate=False)[:2]


def compute_detection_metrics(familiar: np.ndarray, unfamiliar: np.ndarray) -> dict[str, float]:
    """Return AUROC, AUPR and FPR95. Familiar images are the positive class, and have lower scores."""
    scores = np.concatenate([familiar, unfamiliar])
    is_familiar = np.arange(len(scores)) < len(familiar)
    false_positive_rates, true_positive_rates = compute_roc_curve(familiar, unfamiliar)
    return {
        "auroc": float(roc_auc_score(is_familiar, -scores)),
        "aupr_in": float(average_precision_score(is_familiar, -scores)),
        "aupr_out": float(average_precision_score(~is_familiar, scores)),
        "fpr95": float(false_positive_rates[np.searchsorted(true_positive_rates, 0.95)]),
    }
