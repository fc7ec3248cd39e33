"""What a calibrated run keeps of a member's own calibration, when its frames show too few scenes to replace it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from sigmadepth.common.files import copy_files
from sigmadepth.common.processes import run_on_main_process
from sigmadepth.ensemble.calibration import get_min_scene_count
from sigmadepth.ood.detector import EmbeddingDetector
from sigmadepth.ood.detector_set import DETECTORS
from sigmadepth.store.run import Run
from sigmadepth.train.imports import MemberImport
from sigmadepth.train.job import Job
from sigmadepth.train.stages.detectors import CrossFittedDetectorStage

log = logging.getLogger(__name__)

# With fewer scenes than this interval needs, a member's own calibration is preferred.
_PROBABILITY = 0.9


def find_calibration_source(imports: Sequence[MemberImport], job: Job) -> MemberImport | None:
    """Return the run in `imports` whose calibration has more evidence than the frames of `job` would give."""
    scene_count = job.split.held_out_scene_count
    if scene_count >= get_min_scene_count(_PROBABILITY):
        return None
    scene_counts = {
        imported: imported.run.meta.calibration.scenes or 0
        for imported in imports
        if imported.run is not None and imported.output == "metres" and _holds_in_precision(imported.run, job)
    }
    source = max(scene_counts, key=scene_counts.__getitem__, default=None)
    return source if source and scene_counts[source] > scene_count else None


def _holds_in_precision(run: Run, job: Job) -> bool:
    """Return whether what `run` has calibrated covers the rounding errors of the run that `job` builds."""
    return run.manifest.int8 or not job.run.manifest.int8


def inherit_calibration(source: MemberImport, imports: Sequence[MemberImport]) -> None:
    """Keep the variance of `source`, and add its scale error to the variance of the other `imports`."""
    assert source.run is not None
    source.inherited = calibration = source.run.meta.calibration
    floor = max(calibration.floor, calibration.scale.floor if calibration.scale else 0)
    for imported in imports:
        own, constant, *others = imported.member.variance_model
        variance_model = () if imported is source else (own, constant + floor, *others)
        imported.member.variance_model = imported.record.variance_model = variance_model
    log.info(
        "The frames show too few scenes to measure an interval, so the run keeps that of %s, and refits the scale.",
        source.member.name,
    )


def find_portable_detector(run: Run | None, job: Job) -> str | None:
    """Return the name of a detector of `run` that needs only the run's embeddings, preferably its default."""
    if run is None or not _holds_in_precision(run, job):
        return None
    records = run.manifest.detectors
    names = sorted(records, key=lambda name: name != run.manifest.default_detector)
    is_portable = {
        name: issubclass(DETECTORS[name], EmbeddingDetector) and records[name].member is None
        for name in names
    }
    return next(filter(is_portable.get, names), None) if run.manifest.default_detector else None


@dataclass
class CalibratedDetectorStage(CrossFittedDetectorStage):
    """Fits the detector of a calibrated run or, if there are too few scenes, copies that of an active member."""

    imports: Sequence[MemberImport] = ()

    def run_stage(self, job: Job) -> None:
        super().run_stage(job)
        manifest = job.run.manifest
        for imported in (self.imports[index] for index in manifest.active):
            name = find_portable_detector(imported.run, job)
            if name and imported.run and not manifest.default_detector:
                _copy_detector(imported.run, imported.member.name, name, job.run)


def _copy_detector(source: Run, member_name: str, name: str, run: Run) -> None:
    stem = f"ood_{DETECTORS[name].weights}"
    run_on_main_process(lambda: copy_files({source.get_verified_weights(stem): run.get_weights_path(stem)}))
    # The only member is the default source of embeddings, and stays so if this run becomes a member itself.
    member = member_name if run.manifest.active[1:] else None
    run.manifest.detectors[name] = source.manifest.detectors[name].model_copy(update={"member": member})
    run.manifest.default_detector = name
    log.info("The frames show too few scenes to fit a detector, so the run keeps that of %s.", member_name)
