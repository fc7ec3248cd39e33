"""Computes per-image metrics at ground-truth resolution."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sigmadepth import fusion
from sigmadepth.common.errors import InputError
from sigmadepth.common.precision import uses_bfloat16
from sigmadepth.common.processes import get_accelerator, map_images
from sigmadepth.common.scene_region import SceneRegion
from sigmadepth.common.settings import Runtime
from sigmadepth.common.threads import choose_worker_count, map_in_threads
from sigmadepth.data.cameras.intrinsics import Intrinsics
from sigmadepth.data.cameras.pair_cameras import read_pair_camera
from sigmadepth.data.discovery.listing import raise_problems
from sigmadepth.data.pairs import Pair, PairList, read_unresized
from sigmadepth.data.resize import resize_depth
from sigmadepth.data.samples import crop_to_scene
from sigmadepth.data.validation.duplicates import compute_signature
from sigmadepth.data.validation.frames import FrameSummary, find_problems, summarize_frame
from sigmadepth.ensemble.calibration import Calibration
from sigmadepth.ensemble.members import Images, Photo
from sigmadepth.ensemble.meta import Fused
from sigmadepth.ensemble.model import Ensemble, EnsembleOutput
from sigmadepth.ensemble.points.measurements import sample_valid_pixels
from sigmadepth.ensemble.scale_errors import ScaleError, measure_scale_errors
from sigmadepth.ensemble.sources import CheckpointMember, cast_encoders_to_bfloat16
from sigmadepth.evaluate.comparable import Alignment, align_to_target
from sigmadepth.evaluate.metrics.collapse import compute_weight_metrics
from sigmadepth.evaluate.metrics.methods import MethodScores, score_depth, score_rules
from sigmadepth.evaluate.metrics.nested import copy_rows_to_host
from sigmadepth.evaluate.metrics.uncertainty import decompose_sigma, measure_uncertainty
from sigmadepth.evaluate.points import PointScores, score_points
from sigmadepth.evaluate.room_assignment import create_room_assigner
from sigmadepth.evaluate.truth_units import validate_truth_units
from sigmadepth.infer.external import ExternalModels, create_external_sources, validate_sources
from sigmadepth.infer.inputs import get_scene_camera
from sigmadepth.infer.result import Result
from sigmadepth.models.depth_net import DepthEstimate
from sigmadepth.models.transforms import KERNELS
from sigmadepth.store.manifest import NetworkRecord
from sigmadepth.store.networks import load_distilled, load_ensemble
from sigmadepth.store.run import Run

FILTERS = ("none", *KERNELS)
# The approximate number of ground-truth-sized maps in memory per member during scoring.
_MAPS_PER_MEMBER = 12


class BatchPredictions(NamedTuple):
    """The network outputs for a batch. `filtered` maps member names to depths [B, filter, h, w]."""

    pixels: Tensor
    output: EnsembleOutput
    distilled: EnsembleOutput | None
    filtered: dict[str, Tensor]


class ImageScores(NamedTuple):
    """One image's scores. The method "meta" is the prediction itself."""

    index: int  # type: ignore[assignment]
    scene: str
    methods: dict[str, MethodScores]
    group: str | None = None
    signature: bytes = b""
    # The siRMSE of each member, and of the base and the filter experts under each of FILTERS.
    members: Mapping[str, float] = {}
    filters: Mapping[str, dict[str, float]] = {}
    weights: Any = None
    # Keyed by measured point count.
    points: Mapping[int, PointScores] = {}
    # The scale error of "meta" before point correction. Set only for a model with metric output.
    scale_error: ScaleError | None = None
    # For prediction files: the fraction of valid pixels without a prediction, and the rank correlation with the
    # ground truth.
    hole_fraction: float = 0.0
    correlation: float = 0.0


class BaseScorer(ABC):
    """Scores any source of predictions against `pairs`. Unitless depth requires an `alignment`."""

    def __init__(self, pairs: PairList, alignment: Alignment | None) -> None:
        self.pairs = pairs
        self.protocol = pairs.protocol
        self.alignment = alignment or ("median" if pairs.protocol.median_scaling else None)

    @abstractmethod
    def score_frames(self) -> list[tuple[FrameSummary, ImageScores | None]]:
        """Return each pair's summary from `read_frame`, and its scores if it has a valid pixel."""

    def score(self) -> list[ImageScores]:
        """Score every image that has a valid pixel, and validate the frames in the same pass."""
        results = self.score_frames()
        raise_problems(find_problems(self.pairs, {index: frame for index, (frame, _) in enumerate(results)}))
        scores = [image for _, image in results if image is not None]
        if not scores:
            raise InputError(f"{self.pairs.source}: no image has a valid depth to compare with")
        errors = {image.index: image.scale_error for image in scores if image.scale_error}
        validate_truth_units(self.pairs, errors, "the model")
        return scores

    def align_maps(self, depths: Tensor, sigmas: Tensor | None, target: Tensor) -> tuple[Tensor, Any]:
        """Apply `align_to_target` with this scorer's protocol and alignment."""
        return align_to_target(depths, sigmas, target, self.protocol, self.alignment)


def read_frame(pairs: PairList, index: int) -> tuple[np.ndarray, Tensor, FrameSummary]:
    """Return a pair's RGB(A) image, its ground truth at that size with the protocol's mask, and its summary."""
    frame = read_unresized(pairs[index], keep_alpha=True)
    target = pairs.protocol.mask_target(torch.from_numpy(resize_depth(frame.depth, frame.image.shape[:2])))
    return frame.image, target, summarize_frame(frame._replace(image=frame.image[..., :3]))


def crop_frame(
    pair: Pair, image: np.ndarray, target: Tensor
) -> tuple[np.ndarray, np.ndarray, SceneRegion | None, Intrinsics | None]:
    """Return the image and the target of `read_frame` cropped to the scene, its region, and its camera."""
    scene, depth, region = crop_to_scene(image, target.numpy())
    size = image.shape[0], image.shape[1]
    return scene, depth, region, get_scene_camera(read_pair_camera(pair, size), size, region)


class FullResolutionDataset:
    """A dataset of images at the model's input size, with ground truth at the original resolution."""

    def __init__(self, pairs: PairList, model: Ensemble, with_photos: bool = False) -> None:
        self.pairs = pairs
        self.model = model
        # Full-resolution photos are memory-intensive, and most models do not read them.
        self.with_photos = with_photos or model.members.needs_photos

    def __getitem__(self, index: int) -> dict[str, Any]:
        image, target, summary = read_frame(self.pairs, index)
        pair = self.pairs[index]
        scene, depth, region, camera = crop_frame(pair, image, target)
        return {
            "image": self.model.resize_input(scene),
            "photo": Photo(scene, pair.rgb, camera=camera, region=region) if self.with_photos else None,
            "lens": torch.tensor(self.model.resolve_lens(depth.shape, camera)),
            # Wrapped in a list, since targets of different sizes cannot be collated.
            "target": [torch.from_numpy(depth)],
            "has_depth": bool(depth.max() > 0),
            "signature": compute_signature(image[..., :3]),
            "summary": summary,
        }


class Scorer(BaseScorer):
    """Scores a model against ground truth.

    Args:
        model: A run, or an ensemble without a run directory.
        pairs: The images and their ground truth.
        external: The run's external members by name.
        points: Measured point counts. For each, the model is also scored after correction with that many ground-
            truth pixels.
    """

    def __init__(
        self,
        model: Run | Ensemble,
        pairs: PairList,
        external: ExternalModels | None = None,
        points: Sequence[int] = (),
    ) -> None:
        device = get_accelerator().device
        self.point_counts = sorted(set(points))
        self.run = run = model if isinstance(model, Run) else None
        self.records: list[Any] = []
        self.distilled: Ensemble | None = None
        if isinstance(model, Run):
            sources = create_external_sources(model, external, pairs)
            members = model.manifest.members
            # Zero-weight members are scored too, unless their external predictions are missing.
            available_indices = [
                index
                for index, member in enumerate(members)
                if all(e.name in sources for e in member.list_external_members())
            ]
            self.distilled = load_distilled(model).to(device) if model.manifest.distilled else None
            model = load_ensemble(model, sources, extra_indices=available_indices)
            validate_sources(model)
            self.records = [member for member in members if member.name in model.members.names]
        self.ensemble = model.to(device)
        self.assign_groups = create_room_assigner(run, device)
        self.runtime = run.config.runtime if run else Runtime()
        if uses_bfloat16(device, self.runtime.precision):
            cast_encoders_to_bfloat16(model)
        base = model.members.entries[0]
        # Unitless depth is aligned to each target, according to the model's output type.
        is_inverse = isinstance(base, CheckpointMember) and base.checkpoint.output == "inverse"
        super().__init__(pairs, "inverse" if is_inverse else "median" if base.relative else None)
        indexed_records = list(enumerate(self.records))
        self.expert_index_by_group = {
            member.group: index for index, member in reversed(indexed_records) if member.group
        }
        filter_expert_indices = [
            index
            for index, member in indexed_records[1:]
            if isinstance(member, NetworkRecord) and member.filter != "none" and member.decoder == index
        ]
        self.filtered_member_indices = [0, *filter_expert_indices] if filter_expert_indices else []
        # If the prediction equals that of the base, it is scored only once.
        self.is_base_only = (
            run is not None
            and len(self.records) == 1
            and not (model.meta.spec.sharpen or run.manifest.list_external_members())
            and model.calibration.model_copy(update=dict.fromkeys(["points", "lens", "inflation"]))
            == run.meta.base_calibration
        )

    def score_frames(self) -> list[tuple[FrameSummary, ImageScores | None]]:
        dataset = FullResolutionDataset(self.pairs, self.ensemble, bool(self.point_counts))
        return map_images(
            self._predict_and_score, dataset, range(len(self.pairs)), self.runtime, "Evaluating"
        )

    def predict(self, batch: dict[str, Any]) -> BatchPredictions:
        """Run every scored network on a batch of `FullResolutionDataset`."""
        sizes = [target.shape for (target,) in batch["target"]]
        images = Images.from_pixels(batch["image"], batch["photo"], sizes, batch["lens"])
        output = self.ensemble.predict(images)
        distilled = (
            self.distilled.predict(Images(images.resized, sizes=sizes, lenses=images.lenses))
            if self.distilled
            else None
        )
        filtered = {
            self.ensemble.members.names[member_index]: self.predict_with_filters(
                member_index, images.resized
            ).depth
            for member_index in self.filtered_member_indices
        }
        return BatchPredictions(images.resized, output, distilled, filtered)

    def predict_with_filters(self, member_index: int, images: Tensor) -> DepthEstimate:
        """Return the maps [B, filter, h, w] of member `member_index` for `images` with each of `FILTERS`."""
        member = self.ensemble.members.entries[member_index]
        transforms = [member.transform._replace(filter=name, mirror=False) for name in FILTERS]
        estimates = [member.network(transform(images)) for transform in transforms]
        return DepthEstimate(*(torch.stack(maps, 1) for maps in zip(*estimates, strict=True)))

    def _predict_and_score(
        self, indices: list[int], batch: dict[str, Any]
    ) -> list[tuple[FrameSummary, ImageScores | None]]:
        predictions = self.predict(batch)
        categories = [self.pairs.categories[index] for index in indices]
        groups = self.assign_groups(categories, predictions.pixels, predictions.output.embedding)
        with torch.autocast(predictions.pixels.device.type, enabled=False):
            scores = self.score_batch(indices, batch, predictions, groups)
        return list(zip(batch["summary"], scores, strict=True))

    def score_batch(
        self,
        indices: list[int],
        batch: dict[str, Any],
        predictions: BatchPredictions,
        groups: list[str | None],
    ) -> list[ImageScores | None]:
        """Score the images on their device. Without measured points, this synchronises with the host once."""
        targets = [target for (target,) in batch["target"]]

        @torch.no_grad()
        def measure_chunk(rows: slice) -> dict[str, Any]:
            expert_indices = [self.expert_index_by_group.get(group, 0) for group in groups[rows]]
            return self._compute_score_fields(predictions, rows, torch.stack(targets[rows]), expert_indices)

        def estimate_bytes(rows: slice) -> int:
            return (
                _MAPS_PER_MEMBER
                * len(self.ensemble.members.names)
                * sum(target.nbytes for target in targets[rows])
            )

        # Scoring consists of many small operations, so on a CPU it parallelises best across images.
        chunks = list(_split_batch_by_size(targets))
        worker_count = (
            choose_worker_count(min(len(chunks), torch.get_num_threads())) if targets[0].is_cpu else 0
        )
        chunk_scores = map_in_threads(measure_chunk, chunks, worker_count, estimate_bytes, worker_count)
        image_fields = copy_rows_to_host(*chunk_scores)
        scores: list[ImageScores | None] = []
        for row, (index, fields) in enumerate(zip(indices, image_fields, strict=True)):
            scene = self.pairs.scenes[index]
            image = ImageScores(index, scene, group=groups[row], signature=batch["signature"][row], **fields)
            if self.point_counts and batch["has_depth"][row]:
                fused = predictions.output.select_final(slice(row, row + 1))
                image = self._add_point_scores(image, fused, batch["photo"][row], targets[row].cpu())
            scores.append(image if batch["has_depth"][row] else None)
        return scores

    def _compute_score_fields(
        self, predictions: BatchPredictions, rows: slice, target: Tensor, expert_indices: list[int]
    ) -> dict[str, Any]:
        """Return the fields of `ImageScores` as tensors for `rows` of a batch. `target` is [B, H, W]."""
        output = predictions.output
        names = self.ensemble.members.names
        fused = output.fused.select_rows(rows)
        calibration = self.ensemble.calibration if self.run else None
        has_rules = self.run is not None and len(names) > 1
        sigmas = output.variances[rows].sqrt() if has_rules else None
        depths, sigmas = self.align_maps(output.depths[rows], sigmas, target)
        methods = {"meta": self._score_fused(output.select_final(rows), target, calibration)}
        if self.is_base_only:
            methods["base"] = methods["meta"]
        elif self.run is not None:
            base_calibration = self.run.meta.base_calibration
            base = base_calibration.apply(
                Fused.from_single_member(output.depths[rows, 0], output.variances[rows, 0])
            )
            methods["base"] = self._score_fused(base, target, base_calibration, with_components=False)
        if has_rules:
            methods |= score_rules(depths, sigmas.square_(), target, expert_indices)
        elif self.run is not None:
            methods |= dict.fromkeys(fusion.RULE_NAMES[2:], methods["base"]._replace(uncertainty=None))
        if predictions.distilled is not None and self.distilled is not None:
            distilled = predictions.distilled.select_final(rows)
            methods["distilled"] = self._score_fused(distilled, target, self.distilled.calibration)
        resized_target = F.interpolate(target[:, None], fused.depth.shape[1:], mode="nearest-exact")[:, 0]
        scale_error = ScaleError._make(measure_scale_errors(fused, resized_target, calibration).T)
        return {
            "methods": methods,
            "members": _measure_sirmse(names, depths, target),
            "filters": {
                name: _measure_sirmse(FILTERS, self.align_maps(maps[rows], None, target)[0], target)
                for name, maps in predictions.filtered.items()
            },
            "weights": compute_weight_metrics(fused.weights),
            "scale_error": None if self.alignment else scale_error,
        }

    def _score_fused(
        self, fused: Fused, target: Tensor, calibration: Calibration | None, with_components: bool = True
    ) -> MethodScores:
        """Score depth, and sigma if `calibration` is set. `with_components` adds the scale and shape sigmas."""
        if calibration is None:
            return score_depth(self.align_maps(fused.depth[:, None], None, target)[0][:, 0], target)
        depth, sigma = self.align_maps(fused.depth[:, None], fused.sigma[:, None], target)
        split = decompose_sigma(fused, calibration) if with_components else None
        uncertainty = measure_uncertainty(depth[:, 0], sigma[:, 0], target, calibration, split)
        return score_depth(depth[:, 0], target, uncertainty)

    def _add_point_scores(
        self, image: ImageScores, fused: Fused, photo: Photo, target: Tensor
    ) -> ImageScores:
        """Score each of `point_counts`, and replace "meta" with the prediction for the largest count."""
        model = self.ensemble
        fused = fused.map_tensors(Tensor.cpu)
        size = target.shape[0], target.shape[1]
        result = Result(
            fused, size, tuple(model.active_names), model.calibration, model.relative, photo=photo.pixels
        )
        uncorrected = image.methods["meta"].uncertainty
        points = {}
        for count in self.point_counts:
            measured_indices, scored_indices = sample_valid_pixels(
                target, count, np.random.default_rng([image.index, count])
            )
            points[count] = score_points(result, target, measured_indices, scored_indices, self.protocol)
            if "none" in (methods := points[count].methods):
                methods["none"] = methods["none"]._replace(uncertainty=uncorrected)
        meta = methods["meta"]._replace(uncertainty=methods["meta"].uncertainty or uncorrected)
        return image._replace(methods=image.methods | {"meta": meta}, points=points)


def get_chunk_pixel_count(device: torch.device) -> int:
    """Return the pixel count per chunk of images: cache-sized on a CPU, and a whole batch on a GPU."""
    return 2**22 if device.type == "cuda" else 2**16


def _split_batch_by_size(targets: list[Tensor]) -> Iterator[slice]:
    """Split a batch into slices of equally sized `targets`, limited to the device's chunk size."""
    for _, row_group in groupby(range(len(targets)), lambda row: targets[row].shape):
        rows = list(row_group)
        max_rows = max(1, get_chunk_pixel_count(targets[0].device) // targets[rows[0]].numel())
        yield from (slice(start, min(start + max_rows, rows[-1] + 1)) for start in rows[::max_rows])


def _measure_sirmse(names: Sequence[str], depths: Tensor, target: Tensor) -> dict[str, Tensor]:
    return {
        name: fusion.sirmse(depth, target, reduction="none")
        for name, depth in zip(names, depths.unbind(1), strict=True)
    }
