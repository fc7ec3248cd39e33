"""`ood fit`: adds detectors to a finished run."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from sigmadepth.common.errors import InputError
from sigmadepth.common.processes import run_on_main_process
from sigmadepth.data.pairs import PairList
from sigmadepth.ood.detector_set import DETECTORS, get_required_member_indices
from sigmadepth.store.config import DEFAULT_DETECTOR, Ood
from sigmadepth.store.config_files import read_config
from sigmadepth.store.run import PENDING, Run
from sigmadepth.train.job import apply_runtime, open_job
from sigmadepth.train.run_directory import delete_unneeded_scratch, lock_run_directory
from sigmadepth.train.runner import run_stage
from sigmadepth.train.stages.detectors import DetectorStage, is_fitted, validate_detector
from sigmadepth.train.versions import revise_run

log = logging.getLogger(__name__)


def fit_detectors(
    directory: Path, pairs: PairList, names: Sequence[str] = (), config: Path | None = None
) -> Run:
    """Add out-of-distribution detectors to a finished run.

    Args:
        directory: The run directory.
        pairs: A list that contains the run's images.
        names: Detector names, or "all". Defaults to the run's default detector.
        config: A YAML file of changes. A fitted detector is refitted only if this changes its settings.
    """
    _require_trained_run(Run.open(directory))  # before the lock file is created
    with lock_run_directory(directory):
        run = Run.open(directory)
        _require_trained_run(run)  # a trainer may have started since

        def apply_config(ood: Ood) -> Ood:
            return read_config(config, run.config.model_copy(update={"ood": ood})).ood if config else ood

        # The empty sentinel reveals whether the file sets `ood.default`.
        configured_default = apply_config(Ood(default="")).default
        if "all" in names:
            names = [
                name
                for name, detector_type in DETECTORS.items()
                if run.manifest.members[1:] or not detector_type.needs_experts
            ]
        default = run.manifest.default_detector or run.config.ood.default or DEFAULT_DETECTOR
        requested = {}
        for name in [*names, *filter(None, [configured_default])] or [default]:
            get_required_member_indices(run, [name])
            record = run.manifest.detectors.get(name)
            requested[name] = apply_config(record.settings if record else run.config.ood)
        apply_runtime(run, (read_config(config, run.config) if config else run.config).runtime)
        default = configured_default or run.manifest.default_detector or next(iter(requested))
        if pending := {name: ood for name, ood in requested.items() if not is_fitted(run, name, ood)}:
            job = open_job(run, pairs)
            for name, ood in pending.items():
                validate_detector(job, name, ood)
            job.caches.available_bytes = run_on_main_process(lambda: shutil.disk_usage(directory).free // 2)
            for name, ood in pending.items():
                with revise_run(run):
                    run_stage(DetectorStage(f"detector {name}", name, ood), job)
                    if name == default:
                        run.manifest.default_detector = default
            if not (directory / PENDING).exists():  # an unfinished `train` still needs its checkpoints
                run_on_main_process(lambda: delete_unneeded_scratch(run))
        else:
            log.info("%s: already fitted.", ", ".join(requested))
        if default != run.manifest.default_detector:
            run.manifest.default_detector = default
            run_on_main_process(run.save_manifest)
    return run


def _require_trained_run(run: Run) -> None:
    if run.config.base is None:
        raise InputError(f"{run.directory} was made by `sigmadepth calibrate`, which fits its own detector.")
