"""`train-video`: one network trained on monocular video, in a run that predicts relative depth."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from sigmadepth.common.errors import InputError
from sigmadepth.common.processes import run_on_main_process
from sigmadepth.data.clips import Clip, Triplet, compute_fingerprint, create_triplets, split_clips
from sigmadepth.store.config import Config
from sigmadepth.store.manifest import DataRecord
from sigmadepth.store.run import Run
from sigmadepth.train.job import create_data_mismatch_error, create_manifest, validate_resumable_run
from sigmadepth.train.runner import build_run
from sigmadepth.train.stages.detectors import plan_detector_stages
from sigmadepth.train.stages.stage import Stage
from sigmadepth.train.stages.video import VIDEO_STAGE_NAME, VideoJob, VideoStage
from sigmadepth.train.video_config import HELD_OUT_FRACTION


def train_video(clips: Sequence[Clip], output_directory: str | Path, config: Config) -> Run:
    """Train a network on video, or resume its training.

    Args:
        clips: The video clips. If empty, the checkpoint `config.base.network.checkpoint` is stored untrained.
        output_directory: The run directory.
        config: The settings, from `load_video_config`.
    """
    assert config.base and config.base.network
    train_triplets: list[Triplet] = []
    held_out: list[Triplet] = []
    if clips and config.video is not None:
        parts = split_clips(clips, config.split.held_out or HELD_OUT_FRACTION, config.video.gap)
        train_triplets, held_out = (create_triplets(part, config.video.gap) for part in parts)
    elif clips or config.base.network.checkpoint is None:
        raise InputError("Pass directories of frames and video settings, or only base.network.checkpoint.")
    data = DataRecord(
        fingerprint=run_on_main_process(lambda: compute_fingerprint(clips)),
        fitted=len(train_triplets),
        held_out=len(held_out),
        split="by time and by clip",
    )

    def create_job(directory: Path, stored_run: Run | None) -> VideoJob:
        if stored_run:
            validate_resumable_run(stored_run, config)
            if stored_run.manifest.data.fingerprint != data.fingerprint:
                raise create_data_mismatch_error(stored_run, "a frame or the intrinsics have changed")
        return VideoJob(
            Run(directory, config, create_manifest(data, config.runtime)), train_triplets, held_out
        )

    return build_run(Path(output_directory), create_job, _plan_stages)


def _plan_stages(run: Run) -> Iterator[Stage]:
    stage = VideoStage(VIDEO_STAGE_NAME, run.config)
    yield stage
    yield from plan_detector_stages(run.config, [stage.compute_key()])
