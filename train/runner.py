"""Runs the stages of `train`, `calibrate` and `train-video`, and reuses finished ones from earlier versions."""

import logging
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import copy_files
from sigmadepth.common.processes import run_on_main_process
from sigmadepth.store.config import Config
from sigmadepth.store.config_files import describe_differences
from sigmadepth.store.manifest import Manifest
from sigmadepth.store.migrations import delete_unkeyed_checkpoints
from sigmadepth.store.run import PENDING, Run, open_if_present
from sigmadepth.train import run_directory, versions
from sigmadepth.train.job import BaseJob, apply_runtime
from sigmadepth.train.preflight import Preflight
from sigmadepth.train.stages.stage import Stage

log = logging.getLogger(__name__)

# Yields a run's stages in order. It may read the records of those that it has yielded from the run's manifest.
type Plan = Callable[[Run], Iterable[Stage]]


class StageIndex:
    """Finds the version of a run from which a stage can be copied. `runs` are in order of preference."""

    def __init__(self, runs: list[Run], plan: Plan, config: Config) -> None:
        self.runs = runs
        self._is_intact: dict[Run, bool] = {}
        self._candidates: dict[tuple[str, str], list[Run]] = {}
        # `ood fit` may have changed the detectors of a version, which then count for its own `ood` settings.
        for run in sorted(runs, key=lambda run: run.config.ood != config.ood):
            for stage in plan(run):
                if stage.is_reusable and stage.is_finished(run.manifest):
                    self._candidates.setdefault((stage.title, stage.compute_key()), []).append(run)

    def find_version(self, stage: Stage) -> Run | None:
        """Return a version that has finished `stage`. A version's weights are verified when it is first needed."""
        candidates = self._candidates.get((stage.title, stage.compute_key()), [])
        return next(filter(self._verify_version, candidates), None)

    def _verify_version(self, run: Run) -> bool:
        if run not in self._is_intact:
            try:
                run.verify_weights()
                self._is_intact[run] = True
            except InputError as error:
                log.warning("An earlier version of the run is ignored: %s", error)
                self._is_intact[run] = False
        return self._is_intact[run]


def build_run(
    root: Path, create_job: Callable[[Path, Run | None], BaseJob], plan: Plan, *, reuse: bool = True
) -> Run:
    """Create, resume or update the run in `root`. No file changes until every stage has validated its inputs.

    Args:
        root: The run's directory.
        create_job: Takes the working directory and the run that `root` holds, if any. Returns the job for a run in
            the working directory, with an empty manifest.
        plan: Yields the stages of this run, and of its earlier versions.
        reuse: Whether stages that have finished under the same settings are reused.
    """
    with run_directory.lock_run_directory(root):
        current = open_if_present(root)
        finished = current if current and current.manifest.finished else None
        job = create_job(root / PENDING if finished else root, current)
        run = job.run
        if reuse and finished and not _describe_changes(finished, run):
            if run_on_main_process(lambda: versions.abandon_pending_version(root)):
                run_on_main_process(lambda: run_directory.delete_unneeded_scratch(finished))
            log.info("%s is already trained.", root)
            return finished
        index, run.manifest, job.caches.available_bytes = run_on_main_process(
            lambda: _start_run(job, plan, current, reuse)
        )
        apply_runtime(run, run.config.runtime)
        run_on_main_process(run.save_manifest)
        _run_stages(job, plan, index)
        latest = next((version for version in index.runs if version.manifest.finished), run)
        if removed := ", ".join(sorted(latest.manifest.detectors.keys() - run.manifest.detectors.keys())):
            log.warning("These detectors are out of date, and `ood fit` adds them again: %s.", removed)
        run_on_main_process(lambda: run_directory.delete_unneeded_scratch(run))
        versions.publish_run(run)
    return run


def run_stage(stage: Stage, job: BaseJob) -> None:
    """Run and time a stage, save the manifest, and delete the checkpoints that the stage wrote."""
    with run_directory.delete_new_checkpoints_on_success(job.run):
        wall_start = time.perf_counter()
        cpu_start = time.process_time()
        stage.run_stage(job)
        seconds = (time.perf_counter() - wall_start, time.process_time() - cpu_start)
        job.run.manifest.seconds[stage.title] = seconds
        run_on_main_process(job.run.save_manifest)


def _run_stages(job: BaseJob, plan: Plan, index: StageIndex) -> None:
    for stage in plan(job.run):
        if stage.is_finished(job.run.manifest):
            continue
        if earlier_run := run_on_main_process(partial(index.find_version, stage)):
            _copy_stage(stage, earlier_run, job.run)
        elif stage.is_required:
            run_stage(stage, job)


def _copy_stage(stage: Stage, earlier_run: Run, run: Run) -> None:
    stage.restore_record(earlier_run, run)
    if stage.title in earlier_run.manifest.seconds:
        run.manifest.seconds[stage.title] = earlier_run.manifest.seconds[stage.title]
    destinations = {
        earlier_run.directory / name: run.directory
        / stage.rename_file(name, earlier_run.manifest, run.manifest)
        for name in stage.list_files(earlier_run)
    }
    run_on_main_process(lambda: copy_files(destinations))
    run_on_main_process(run.save_manifest)
    log.info("%s: reused, since its settings are unchanged.", stage.title)


def _start_run(
    job: BaseJob, plan: Plan, current: Run | None, reuse: bool
) -> tuple[StageIndex, Manifest, int]:
    """Validate every stage, and prepare the working directory. `current` is the run in the root directory.

    Returns:
        The reusable stages, the manifest to continue from, and the bytes of disk space that remain for caches.
    """
    run = job.run
    unfinished = current if run.directory == run.root else open_if_present(run.directory)
    resumed = unfinished if reuse and unfinished and not _describe_changes(unfinished, run) else None
    live_versions = dict.fromkeys([resumed, current, unfinished])
    index = StageIndex(versions.list_earlier_versions(run, live_versions) if reuse else [], plan, run.config)
    available_bytes = _validate_stages(job, plan, index)
    if reuse and current and (changes := _describe_changes(current, run)):
        log.info("The settings have changed: %s.", "; ".join(changes[:5]))
        delete_unkeyed_checkpoints(run_directory.get_checkpoint_times(current))
    job.save_data()
    if unfinished is None:
        run.save_config()
        run.save_manifest()
    elif resumed is None:
        versions.restart_run(unfinished, run)
    elif resumed.config.runtime != run.config.runtime:
        run.save_config()
    return index, (resumed or run).manifest, available_bytes


def _validate_stages(job: BaseJob, plan: Plan, index: StageIndex) -> int:
    # Later stages depend on the records of earlier ones, so those that are known go into a copy of the manifest.
    preview = Run(job.run.directory, job.run.config, job.run.manifest.model_copy(deep=True))
    preflight = Preflight(job, preview)
    for stage in plan(preview):
        if earlier_run := index.find_version(stage):
            stage.restore_record(earlier_run, preview)
            preflight.reused_stages[stage.title] = earlier_run
            if earlier_run.directory != preview.directory:
                preflight.file_bytes += sum(
                    (earlier_run.directory / name).stat().st_size for name in stage.list_files(earlier_run)
                )
        elif stage.is_required:
            stage.validate_inputs(preflight)
    return preflight.require_space()


def _describe_changes(old: Run, new: Run) -> list[str]:
    """Describe each change of a setting that the results depend on."""
    configs = (old.config, new.config)
    changes = describe_differences(*(config.model_dump(exclude={"runtime", "split"}) for config in configs))
    if old.manifest.data.cameras != new.manifest.data.cameras:
        changes.append("the frames have other cameras")
    if old.manifest.int8 != new.manifest.int8:
        changes.append("int8 precision was switched on or off")
    orders = [[name for name, member in config.members.items() if member] for config in configs]
    return changes or ([] if orders[0] == orders[1] else ["the members are in another order"])
