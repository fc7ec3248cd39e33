"""A run that is being trained, together with its data in the order of its split."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor, nn

from sigmadepth.common.errors import InputError
from sigmadepth.common.precision import choose_precision, has_native_bfloat16, uses_int8
from sigmadepth.common.processes import get_accelerator, run_on_main_process
from sigmadepth.common.settings import Runtime
from sigmadepth.data.discovery.scenes import FROM_COLUMN
from sigmadepth.data.pairs import PairList
from sigmadepth.data.samples import PairSamples
from sigmadepth.data.splits import DatasetSplit, create_split
from sigmadepth.data.validation.survey import PairContent, ScanCache, scan_dataset
from sigmadepth.data.views import View
from sigmadepth.ensemble.lens import SAME_ZOOM_TOLERANCE, Lens, LensModel
from sigmadepth.store.config import Config
from sigmadepth.store.config_files import describe_differences
from sigmadepth.store.manifest import DataRecord, Manifest
from sigmadepth.store.migrations import migrate_split_settings
from sigmadepth.store.run import CONFIG, SURVEY, Run
from sigmadepth.store.tensors import compute_digest, compute_tensor_digests


@dataclass
class CacheState:
    """What the disk caches of one job remember between stages."""

    # The disk space that remains for feature caches.
    available_bytes: int = 0
    # The cache directories whose checksums have been verified.
    verified_directories: set[Path] = field(default_factory=set)
    _encoder_digests: dict[int, str] = field(default_factory=dict)

    def get_encoder_digest(self, owner_index: int, encoder: nn.Module) -> str:
        """Return the memoised digest of the trained encoder of the member at `owner_index`."""
        if owner_index not in self._encoder_digests:
            # Sorted, since two implementations of one encoder may list the same weights in different orders.
            self._encoder_digests[owner_index] = run_on_main_process(
                lambda: compute_digest(sorted(compute_tensor_digests(encoder)))
            )
        return self._encoder_digests[owner_index]


@dataclass(frozen=True)
class BaseJob(ABC):
    """A run that is being built, with its data. Stages write their results to `run`, and never change the data."""

    run: Run
    caches: CacheState = field(default_factory=CacheState, kw_only=True)

    @property
    def config(self) -> Config:
        return self.run.config

    @abstractmethod
    def save_data(self) -> None:
        """Record the data in the run's directory."""


@dataclass(frozen=True)
class Job(BaseJob):
    """A job on image and depth pairs.

    Stages index the images in split order, so results do not depend on the order of the user's list. `order` maps each
    entry of `split` to its index in `listed_pairs`. An image whose index is in `views` is replaced by that view.
    """

    listed_pairs: PairList
    split: DatasetSplit
    order: Sequence[int]
    scan_cache: ScanCache | None = None
    views: Mapping[int, View] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _ = self.samples  # created now, or concurrent loader threads would each create their own

    @cached_property
    def pairs(self) -> PairList:
        return self.listed_pairs.subset(self.order)

    @cached_property
    def samples(self) -> PairSamples:
        config = self.config
        return PairSamples(self.pairs, config.image_size, config.size, config.keep_aspect, self.views)

    @cached_property
    def train_indices(self) -> list[int]:
        return self.split.get_indices("train")

    @cached_property
    def held_out(self) -> list[int]:
        return self.split.get_indices("held_out")

    @cached_property
    def held_out_scene_ids(self) -> list[int]:
        return [self.split.entries[index].scene for index in self.held_out]

    @cached_property
    def data_digest(self) -> str:
        digest = compute_split_digest(self.split)
        return compute_digest(digest, self.views) if self.views else digest

    @cached_property
    def lens_model(self) -> LensModel | None:
        """The lenses of the frames that are in use. It is None if the split was stored without their sizes."""
        return create_lens_model(self.split)

    @cached_property
    def lenses(self) -> Tensor:
        """The fields of each image's `Lens`, [N, 3]."""
        return torch.tensor([self.get_lens(index) for index in range(len(self.order))])

    def get_lens(self, index: int) -> Lens:
        assert self.lens_model is not None
        size = self.get_frame_size(index)
        lens = self.lens_model.resolve_lens(size, self.split.entries[index].focal)
        return lens.crop(size, self.views[index].compute_size(size)) if index in self.views else lens

    def get_frame_size(self, index: int) -> tuple[int, int]:
        size = self.split.entries[index].scene_size
        assert size is not None
        return size

    def save_data(self) -> None:
        self.run.save_split(self.split)
        if self.scan_cache is not None:
            self.scan_cache.save()

    def describe_sample(self, index: int) -> str:
        return self.pairs[index].name


def compute_split_digest(split: DatasetSplit) -> str:
    return compute_digest([(entry.image, entry.depth) for entry in split.entries])


def create_lens_model(split: DatasetSplit) -> LensModel | None:
    frames = [
        (entry.scene_size, entry.focal)
        for entry in split.entries
        if entry.scene_size and entry.part != "unused"
    ]
    return LensModel.from_frames(*zip(*frames, strict=True)) if frames else None


def create_manifest(data: DataRecord, runtime: Runtime) -> Manifest:
    int8 = uses_int8(get_accelerator().device, runtime.precision)
    return Manifest(sigmadepth=version("sigmadepth"), data=data, int8=int8)


def apply_runtime(run: Run, runtime: Runtime) -> None:
    """Set the runtime settings of `run` in memory. Precision "auto" resolves to the run's initial precision."""
    if runtime.precision == "auto":
        device_type = get_accelerator().device.type
        precision = run.manifest.auto_precision.get(device_type)
        # Emulated bfloat16 is tens of times slower, and different hardware is not bit-reproducible anyway.
        if precision is None or not has_native_bfloat16(device_type):
            precision = run_on_main_process(lambda: choose_precision(device_type))
        run.manifest.auto_precision[device_type] = precision
        runtime = runtime.model_copy(update={"precision": precision})
    run.config = run.config.model_copy(update={"runtime": runtime})


def create_data_record(split: DatasetSplit, description: str) -> DataRecord:
    record = DataRecord(
        fingerprint=compute_split_digest(split),
        fitted=len(split.get_indices("train")),
        held_out=len(split.get_indices("held_out")),
        split=description,
    )
    return record_cameras(record, split)


def record_cameras(record: DataRecord, split: DatasetSplit) -> DataRecord:
    """Return `record` with the description of the cameras of `split`, which stage keys depend on."""
    focals = [entry.focal and [round(focal, 1) for focal in entry.focal] for entry in split.entries]
    zooms = [
        Lens.from_focal(entry.focal, entry.scene_size).zoom
        for entry in split.entries
        if entry.focal and entry.scene_size
    ]
    if not zooms:
        return record
    has_several_zooms = max(zooms) - min(zooms) > SAME_ZOOM_TOLERANCE
    return record.model_copy(
        update={"cameras": compute_digest(focals), "has_several_zooms": has_several_zooms}
    )


def validate_resumable_run(run: Run, config: Config) -> None:
    """Reject a `config` under which no stage of the stored `run` could be reused."""
    directory = run.directory
    if run.config.base is None or (run.config.video is None) != (config.video is None):
        raise InputError(f"{directory} holds a run that another command made. Choose a new directory.")
    if run.is_config_modified():
        raise InputError(
            f"{directory / CONFIG} has been edited, so it no longer records how the run was trained. Undo the edit, "
            "and pass the new settings in a separate file with --config."
        )
    stored = run.config.model_copy(update={"split": migrate_split_settings(run.config.split, config.split)})
    old, new = (settings.model_dump(include={"seed", "split"}) for settings in (stored, config))
    if changes := describe_differences(old, new):
        raise InputError(
            f"{directory} was started with another config: {'; '.join(changes)}. That changes every stage, so "
            "choose a new directory."
        )


def create_data_mismatch_error(run: Run, detail: str) -> InputError:
    return InputError(
        f"{run.root} was started with other data: {detail}. Pass the same data, or choose a new directory."
    )


def match_split_to_pairs(
    run: Run, split: DatasetSplit, pairs: PairList, contents: list[PairContent]
) -> list[int]:
    """Return the index in `pairs` of each entry of `split`. Both must contain the same pairs, in any order."""
    order = [pair_index for pair_index in split.find_entries(contents) if pair_index is not None]
    if unknown := sorted(set(range(len(pairs))) - set(order)):
        reason = "are new, or have another depth, unit or category"
        raise create_data_mismatch_error(
            run, f"{len(unknown)} pair(s) {reason}, such as {pairs[unknown[0]].name}"
        )
    if len(order) < len(split.entries):
        raise create_data_mismatch_error(run, f"{len(split.entries) - len(order)} of its pairs are missing")
    if run.config.split.by == "scene" and pairs.scene_source == FROM_COLUMN:
        train_scenes, held_out_scenes = (
            {pairs.scenes[order[i]] for i in split.get_indices(part)} for part in ("train", "held_out")
        )
        if overlap := train_scenes & held_out_scenes:
            raise create_data_mismatch_error(
                run, f"the scene '{min(overlap)}' would now be both trained on and held out"
            )
    return order


def open_job(run: Run, pairs: PairList) -> Job:
    """Bind a finished run to a list that contains its images. Additional entries of `pairs` are ignored.

    A run trained on video has no pairs, and accepts any list until a detector has been fitted.
    """

    def bind_data() -> tuple[DatasetSplit, list[int]]:
        contents = scan_dataset(pairs, ScanCache(run.directory / SURVEY))
        split = run.read_split()
        if run.config.video is not None and not (split and split.entries and run.manifest.detectors):
            inherited = split.inherited if split else ()
            split = create_split(pairs, contents, seed=run.config.seed, inherited=inherited)[0]
        split = split or run.load_split(pairs, contents)
        order = [
            pair_index
            for pair_index in split.find_entries(contents, images_only=True)
            if pair_index is not None
        ]
        if missing_count := len(split.entries) - len(order):
            raise InputError(
                f"{pairs.source} lacks {missing_count} of the {len(split.entries)} images that {run.directory} was "
                "made with. Pass that data, in any order."
            )
        if split != run.read_split():
            run.save_split(split)
        return split, order

    return Job(run, pairs, *run_on_main_process(bind_data))
