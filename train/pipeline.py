"""`train`: runs the stages of a config on image and depth pairs."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from sigmadepth.common.errors import InputError
from sigmadepth.common.processes import run_on_main_process
from sigmadepth.data.pairs import PairList
from sigmadepth.data.splits import DatasetSplit, create_split
from sigmadepth.data.validation.survey import ScanCache, scan_dataset
from sigmadepth.store.config import BASE, Config, MemberConfig
from sigmadepth.store.manifest import RoomsRecord
from sigmadepth.store.run import SURVEY, Run
from sigmadepth.train.job import (
    Job,
    create_data_record,
    create_manifest,
    match_split_to_pairs,
    record_cameras,
    validate_resumable_run,
)
from sigmadepth.train.preflight import log_cameras, warn_if_too_few_scenes
from sigmadepth.train.runner import build_run
from sigmadepth.train.stages.detectors import plan_detector_stages
from sigmadepth.train.stages.distillation import DistillationStage
from sigmadepth.train.stages.imported import CheckpointStage
from sigmadepth.train.stages.members import MemberStage, NetworkStage
from sigmadepth.train.stages.meta import MetaStage
from sigmadepth.train.stages.room_groups import RoomStage, choose_room_method
from sigmadepth.train.stages.stage import Stage

log = logging.getLogger(__name__)


def train(pairs: PairList, folder: str | Path, config: Config) -> Run:
    """Train every stage into `folder`, or resume there.

    If the directory's run has other settings, only the affected stages run again. The previous version stays
    usable until they have finished, and is then moved to `folder`/previous.

    Args:
        pairs: The images and depth maps, from `load_pairs`.
        folder: The run directory.
        config: The settings, from `load_config`.

    Example:
        train(load_pairs("rooms.csv"), "my_run", load_config("tiny"))
    """
    root = Path(folder)
    if config.base is None or config.base.training is None:
        raise InputError("base.training: the base must be trained, since it sets the ensemble's scale")
    if config.video is not None:
        raise InputError("video: these settings are for `sigmadepth train-video`")
    has_categories = any(pairs.categories)
    return build_run(
        root,
        partial(_create_job, pairs, config, root),
        lambda run: plan_stages(run, has_categories),
    )


def plan_stages(run: Run, has_categories: bool) -> Iterator[Stage]:
    config = run.config
    assert config.base is not None
    data = run.manifest.data
    base = NetworkStage(f"member {BASE}", BASE, config.base, config, data)
    rooms = RoomStage("rooms", choose_room_method(config, has_categories), config, base)
    if rooms.method is not None:
        # k-means clusters the base's features. The other methods run first, so that they can reject the config early.
        yield from [base, rooms] if rooms.method == "kmeans" else [rooms, base]
    else:
        yield base
    networks = {BASE: base}
    members: list[MemberStage] = [base]
    for name, member in _list_additional_members(config, run.manifest.rooms).items():
        if member.checkpoint:
            members.append(CheckpointStage(f"member {name}", name, member, config, data))
        else:
            source = None if member.network else networks[member.source]
            networks[name] = NetworkStage(f"member {name}", name, member, config, data, source, rooms)
            members.append(networks[name])
    yield from members[1:]
    # The networks stay valid in int8, but what was fitted to their outputs does not.
    member_keys = [member.compute_key() + "/int8" * run.manifest.int8 for member in members]
    meta = MetaStage("meta", config, member_keys, data.cameras)
    yield meta
    if config.distillation:
        yield DistillationStage("distillation", config.distillation, meta, networks)
    yield from plan_detector_stages(config, member_keys)


def _list_additional_members(config: Config, rooms: RoomsRecord | None) -> dict[str, MemberConfig]:
    """Return the members after the base, in order. The room experts are known only once `rooms` is."""
    named = {name: member for name, member in config.members.items() if member is not None}
    experts = {
        (f"{group} expert" if group in (BASE, *named) else group): config.experts.model_copy(
            update={"group": group}
        )
        for group, count in (rooms.counts if rooms else {}).items()
        if config.experts and count >= config.rooms.min_images
    }
    return experts | named


def _create_job(pairs: PairList, config: Config, root: Path, directory: Path, stored_run: Run | None) -> Job:
    if stored_run:
        validate_resumable_run(stored_run, config)
    scan_cache = ScanCache(root / SURVEY)

    def bind_data() -> tuple[Run, DatasetSplit, list[int]]:
        contents = scan_dataset(pairs, scan_cache)
        if stored_run is None:
            by_scene = config.split.by == "scene"
            split, split_description = create_split(
                pairs, contents, by_scene=by_scene, fraction=config.split.held_out, seed=config.seed
            )
            run = Run(
                directory,
                config,
                create_manifest(create_data_record(split, split_description), config.runtime),
            )
        else:
            split = stored_run.load_split(pairs, contents)
            run = Run(
                directory,
                config.model_copy(update={"split": stored_run.config.split}),
                create_manifest(stored_run.manifest.data, config.runtime),
            )
        order = match_split_to_pairs(run, split, pairs, contents)
        if stored_run and stored_run.read_split() is None:
            stored_run.save_split(split)
        split = split.update_cameras([contents[index] for index in order])
        run.manifest.data = record_cameras(run.manifest.data, split)
        return run, split.model_copy(update={"location": pairs.location}), order

    run, split, order = run_on_main_process(bind_data)
    job = Job(run, pairs, split, order, scan_cache)
    log.info(
        "%d images to train on, and %d held out from %d scenes. They are split %s.",
        *(len(job.train_indices), len(job.held_out), split.held_out_scene_count, run.manifest.data.split),
    )
    log_cameras(job)
    warn_if_too_few_scenes(job)
    return job
