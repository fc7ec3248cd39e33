"""Fuses and calibrates externally trained depth models on frames with ground-truth depth."""

import logging
import math
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from sigmadepth.common.errors import InputError
from sigmadepth.common.processes import run_on_main_process
from sigmadepth.common.progress import show_progress
from sigmadepth.common.resize import limit_pixel_count
from sigmadepth.common.settings import Runtime
from sigmadepth.data.discovery.scenes import FROM_BLOCKS
from sigmadepth.data.pairs import PairList, load_pairs, wrap_arrays
from sigmadepth.data.splits import create_split
from sigmadepth.data.torch_samples import Scenes, wrap_dataset
from sigmadepth.data.validation.duplicates import find_copies
from sigmadepth.data.validation.survey import scan_dataset
from sigmadepth.ensemble.members import Members
from sigmadepth.ensemble.meta import MetaSpec
from sigmadepth.ensemble.sources import ExternalMember
from sigmadepth.models.pretrained import OutputType
from sigmadepth.store.config import DEFAULT_DETECTOR, Config, Meta, MetaTraining
from sigmadepth.store.networks import load_meta
from sigmadepth.store.run import Run, open_if_present
from sigmadepth.store.tensors import compute_digest, count_weight_bytes
from sigmadepth.train.caches.predictions import BYTES_PER_PIXEL
from sigmadepth.train.imports import MemberImport, open_imports
from sigmadepth.train.inheritance import (
    CalibratedDetectorStage,
    find_calibration_source,
    find_portable_detector,
    inherit_calibration,
)
from sigmadepth.train.job import Job, create_data_record, create_manifest, match_split_to_pairs
from sigmadepth.train.preflight import Preflight, log_cameras, warn_if_too_few_scenes
from sigmadepth.train.run_directory import delete_scratch
from sigmadepth.train.runner import build_run
from sigmadepth.train.stages.imported import ImportStage
from sigmadepth.train.stages.meta import MetaStage
from sigmadepth.train.stages.shifts import count_views
from sigmadepth.train.stages.stage import Stage

log = logging.getLogger(__name__)

# Members are fused at the frames' resolution, up to this pixel count.
MAX_PIXELS = 480 * 640
# The approximate long side of the U-Net's input in pixels.
_UNET_LONG_SIDE = 80
_UNET_TRAINING = MetaTraining(epochs=12, max_steps=100, learning_rate=2e-3)
_DETAIL_BLUR = 0.02


def calibrate(
    members: Mapping[str, Any] | Sequence[str | Path],
    data: PairList | str | Path | Dataset[Any] | Iterable[Any],
    out: str | Path,
    *,
    output: Mapping[str, OutputType] | OutputType | None = None,
    fov: float | Sequence[float | None] | None = None,
    intrinsics: Any = None,
    scenes: Scenes = None,
    depth_scale: float | None = None,
    runtime: Runtime | None = None,
) -> Run:
    """Fit each member's scale and variance, the meta-model, the intervals and the detector. No member is trained.

    Args:
        members: Models by name, or a list of directories and Hub ids. A model is a run, a depth checkpoint, a directory
            of predictions, a function of a uint8 image [H, W, 3], or a sequence of predictions in the order of the
            frames. A prediction is a depth map of any size, or a tuple of depth and sigma.
        data: The frames: a list file, a directory, arrays as `(images, depths)` or `(images, depths, scenes)`, or a
            torch `Dataset` or `DataLoader` whose samples are tuples `(image, depth)` or dicts with those keys.
            Images are RGB, as uint8 or as floats from 0 to 1, and not normalised.
        out: The run directory to write. An earlier calibration there stays usable until the new one is complete,
            and is then moved to `out`/previous.
        output: What a member predicts: "metres", "relative" or "inverse". It is needed only for a checkpoint whose
            config omits it. A single value applies to all such checkpoints; a mapping sets values by member name.
        fov: The frames' horizontal field of view in degrees. With arrays or a data set, it may have a value for
            each frame.
        intrinsics: Instead of `fov`: (fx, fy, cx, cy) in pixels, a camera matrix, or a calibration file.
        scenes: For arrays or a data set, a label for each frame that is equal for frames of one room or recording.
            It may also be the key or tuple index of that label in a sample. The default is the key "scene".
        depth_scale: The value of one metre in the frames' depth, such as 1000. Floats default to metres.
        runtime: The settings for precision, workers and caches. Defaults to `Runtime()`.

    Example:
        calibrate({"zoe": "Intel/zoedepth-nyu-kitti", "custom": my_model}, "frames.csv", "fused")
        result = Predictor.from_pretrained("fused", members={"custom": my_model})("photo.jpg")
    """
    root = Path(out)
    _reject_trained_run(open_if_present(root))
    pairs = _convert_to_pairs(data, root, scenes, fov=fov, intrinsics=intrinsics, depth_scale=depth_scale)
    with show_progress("Loading the members"):
        imports = open_imports(members, pairs, output)
    if any(imported.run and imported.run.root.resolve() == root.resolve() for imported in imports):
        raise InputError(f"out (--out): {root} is also a member. Choose a new directory.")
    _require_metric_members(imports)

    def create_job(directory: Path, stored_run: Run | None) -> Job:
        _reject_trained_run(stored_run)  # a trainer may have started since
        job = _create_job(directory, pairs, imports, runtime or Runtime())
        imports[:] = _measure_members(job, imports)
        return job

    with show_progress("Calibrating"):
        run = build_run(root, create_job, lambda run: _plan_stages(run, imports), reuse=False)
    _log_members(run, imports)
    return run


def _plan_stages(run: Run, imports: list[MemberImport]) -> Iterator[Stage]:
    yield ImportStage("members", imports)
    keys = [compute_digest(run.manifest.data.fingerprint, imported.record) for imported in imports]
    members = Members([imported.member for imported in imports], run.config.size)
    yield MetaStage("meta", run.config, keys, run.manifest.data.cameras, members, imports[0].inherited)
    yield CalibratedDetectorStage("detector", DEFAULT_DETECTOR, run.config.ood, imports=imports)


def _reject_trained_run(run: Run | None) -> None:
    if run and run.config.base is not None:
        raise InputError(
            f"{run.root} holds a trained run, which calibrate does not replace. Choose a new directory."
        )


def _convert_to_pairs(data: Any, root: Path, scenes: Scenes, **options: Any) -> PairList:
    if isinstance(data, str | Path | PairList) and scenes is not None:
        raise InputError("scenes applies to arrays and data sets; a list file states them in a scene column")
    if isinstance(data, str | Path):
        return load_pairs(data, **options)
    if isinstance(data, PairList):
        if any(value is not None for value in options.values()):
            raise InputError(
                "data is already loaded, so pass fov or intrinsics to load_pairs, and also depth_scale"
            )
        return data
    if isinstance(data, tuple | list) and len(data) in (2, 3):
        if scenes is not None and (len(data) == 3 or isinstance(scenes, str | int)):
            raise InputError(
                "With data as (images, depths), scenes must be a label for each frame, given once"
            )
        columns: Any = data if scenes is None else (*data, scenes)
        return wrap_arrays(*map(list, columns), **options)
    if isinstance(data, Mapping) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise InputError(
            "data must be a list file, a directory, (images, depths), (images, depths, scenes), a Dataset or a "
            f"DataLoader, but got a {type(data).__name__}"
        )
    # The system's temporary directory may be in memory.
    directory = next(path for path in (root.absolute(), *root.absolute().parents) if path.is_dir())
    return wrap_dataset(data, directory, scenes=scenes, **options)


def _create_job(directory: Path, pairs: PairList, imports: list[MemberImport], runtime: Runtime) -> Job:
    # Runs in every process, since it also updates the members' records, from which the cache keys are derived.
    seen_signatures = [
        signature for imported in imports for signature in imported.list_seen_signatures(pairs)
    ]

    def prepare_run() -> Any:
        contents = scan_dataset(pairs)
        if seen_signatures and None not in find_copies(
            [content.signature for content in contents], seen_signatures
        ):
            raise InputError(
                f"{pairs.source}: a run in members was trained or calibrated on all of these frames. Pass "
                "new frames or, to add a member to a calibrated run, pass that run's members again."
            )
        split, split_description = create_split(pairs, contents, fraction=1, inherited=seen_signatures)
        height, width = map(max, zip(*(content.size for content in contents), strict=True))
        size = limit_pixel_count((height, width), MAX_PIXELS)
        network = MetaSpec(stride=max(2, round(max(size) / _UNET_LONG_SIDE)), detail=_DETAIL_BLUR)
        meta = Meta(network=network, training=_UNET_TRAINING)
        config = Config(size=size, base=None, experts=None, meta=meta, runtime=runtime)
        run = Run(directory, config, create_manifest(create_data_record(split, split_description), runtime))
        return run, split, match_split_to_pairs(run, split, pairs, contents)

    run, split, order = run_on_main_process(prepare_run)
    job = Job(run, pairs, split, order)
    image_count = len(job.held_out) + count_views(len(job.held_out))
    cache_bytes = image_count * len(imports) * math.prod(run.config.size) * (BYTES_PER_PIXEL + 8)
    file_bytes = sum(count_weight_bytes(imported.member) for imported in imports)
    run_on_main_process(Preflight(job, run, file_bytes=file_bytes, cache_bytes=cache_bytes).require_space)
    log.info(
        "Calibrating on %d frames of %d scene(s) (%s).",
        len(job.held_out),
        split.held_out_scene_count,
        run.manifest.data.split,
    )
    if pairs.scene_source == FROM_BLOCKS:
        log.warning(
            "The frames have no scene labels. If they cover few scenes, the intervals are valid only for those."
        )
    log_cameras(job)
    warn_if_too_few_scenes(
        job,
        has_interval=find_calibration_source(imports, job) is not None,
        has_detector=any(find_portable_detector(imported.run, job) for imported in imports),
    )
    return job


def _measure_members(job: Job, imports: list[MemberImport]) -> list[MemberImport]:
    """Measure every member's errors, and return the members with the base first: the most accurate metric one."""
    # A change in a user's function or files cannot be detected, so a random token invalidates their cached predictions.
    token = run_on_main_process(lambda: uuid.uuid4().hex)
    stored = [imported for imported in imports if not isinstance(imported.member, ExternalMember)]
    try:
        # External members run first: they are usually fast, and cause most input errors.
        for imported in [*(imported for imported in imports if imported not in stored), *stored]:
            imported.measure_member(job, token)
        metric = _require_metric_members(imports)
    except InputError:
        if not stored:  # a retry can reuse the cached predictions of stored members
            delete_scratch(job.run, "predictions")
        raise
    source = find_calibration_source(imports, job)
    base = source or min(
        metric, key=lambda imported: math.hypot(imported.errors.shape, imported.errors.scale)
    )
    for imported in metric:
        # This member is more accurate when aligned to the base's per-image scale.
        if imported.errors.scale > max(2 * base.errors.scale, imported.errors.shape) and imported is not base:
            imported.make_relative(job)
    if source is not None:
        inherit_calibration(source, imports)
    return [base, *(imported for imported in imports if imported is not base)]


def _require_metric_members(imports: list[MemberImport]) -> list[MemberImport]:
    """Return the members whose output is metric or not yet known. Raise `InputError` if there are none."""
    if metric := [
        imported
        for imported in imports
        if not imported.member.relative and imported.output in (None, "metres")
    ]:
        return metric
    names = ", ".join(imported.member.name for imported in imports)
    raise InputError(
        f"Every member ({names}) predicts relative or inverse depth, with no fixed scale, so "
        "calibration cannot produce metres. Add a member that predicts metres, such as a trained run or "
        "Intel/zoedepth-nyu-kitti. The others are then aligned to it. If a directory contains metres, declare it with "
        "--output NAME=metres."
    )


def _log_members(run: Run, imports: list[MemberImport]) -> None:
    factors = load_meta(run).depth_scales.tolist()
    for index, (imported, factor) in enumerate(zip(imports, factors, strict=True)):
        name = imported.member.name
        is_metric = not imported.member.relative
        kind = (
            f"metric depth, multiplied by {factor:.3g}"
            if is_metric
            else "relative depth, aligned to the base"
        )
        usage_note = "" if index in run.manifest.active else ", not used"
        log.info("%s: %s, siRMSE %.4f%s.", name, kind, run.meta.members[name], usage_note)
    if unverified_members := run.manifest.list_members_with_unknown_data():
        log.info(
            "The intervals are valid only if these frames were not used to train %s.",
            ", ".join(unverified_members),
        )
