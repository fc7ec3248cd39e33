"""`predict` over files, directories, globs and videos. An error in one input does not stop the others."""

import csv
import logging
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import wrap_write_errors
from sigmadepth.common.output_files import stage_output_file
from sigmadepth.common.resources import wrap_memory_errors
from sigmadepth.common.staging import create_staging_directory
from sigmadepth.data.discovery.names import PHOTO_SUFFIXES
from sigmadepth.data.formats.images import find_images, read_image
from sigmadepth.data.formats.video import VIDEO_SUFFIXES
from sigmadepth.infer.files.output_directory import OutputDirectory, is_output
from sigmadepth.infer.files.outputs import OutputOptions
from sigmadepth.infer.files.point_files import PointFiles
from sigmadepth.infer.files.saving import write_photo_files
from sigmadepth.infer.files.videos import predict_video
from sigmadepth.infer.files.writers import KAGGLE_HEADER, encode_kaggle_row, get_kaggle_id
from sigmadepth.infer.inputs import PreparedImage, read_camera
from sigmadepth.infer.predictor import Predictor
from sigmadepth.infer.reduced_decoding import estimate_decoding_bytes
from sigmadepth.infer.result import Result
from sigmadepth.infer.stream import stream_results

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PredictionOutcome:
    """The outcome for one input: either its output stem and record, or an error message."""

    source: Path
    stem: str | None = None
    error_message: str | None = None
    info: dict[str, Any] = field(default_factory=dict, repr=False)  # the content of `<stem>_info.json`
    submission_row: tuple[str, str] | None = field(default=None, repr=False)


def find_inputs(inputs: Sequence[str | Path]) -> tuple[list[Path], list[str]]:
    """Return the photo and video paths, excluding earlier outputs, and an error for each input that has none."""
    input_paths = []
    errors = []
    for item in inputs:
        try:
            paths = find_images([item], PHOTO_SUFFIXES | VIDEO_SUFFIXES)
        except InputError as error:
            errors.append(str(error))
            continue
        source_paths = paths if Path(item).is_file() else [path for path in paths if not is_output(path)]
        input_paths += source_paths
        if not source_paths:
            errors.append(f"{item}: contains only the results of an earlier run")
    return list({path.parent.resolve() / path.name: path for path in input_paths}.values()), errors


def predict_files(
    predictor: Predictor,
    sources: Sequence[Path],
    output_directory: Path,
    outputs: OutputOptions | None = None,
    points: PointFiles | None = None,
    missing_count: int = 0,
) -> Generator[PredictionOutcome, None, None]:
    """Write the results for `sources`, and yield each outcome as it completes.

    Args:
        predictor: The model to run.
        sources: The photo and video paths, as `find_inputs` returns them.
        output_directory: The directory that receives the files.
        outputs: Selects the files to write in addition to depth and sigma.
        points: The measured points, already matched to `sources`.
        missing_count: The number of inputs that were not found. Any makes a submission incomplete.
    """
    outputs = outputs or OutputOptions()
    outputs.require_metres_if_needed(predictor.is_relative)
    if outputs.interval is not None:
        predictor.calibration.get_half_width(outputs.interval)  # raises for an uncalibrated level
    videos = [path for path in sources if path.suffix.lower() in VIDEO_SUFFIXES]
    photos = [path for path in sources if path.suffix.lower() not in VIDEO_SUFFIXES]
    if outputs.kaggle is not None:
        _validate_submission_inputs(photos, videos)
    with ExitStack() as stack:
        with wrap_write_errors(output_directory):
            directory = OutputDirectory(
                output_directory,
                stack.enter_context(create_staging_directory(output_directory)),
                sources,
                points.files if points else (),
            )
        outcomes = stream_results(
            predictor,
            photos,
            lambda path: _read_photo(path, predictor, outputs, points),
            lambda path, result: _save_photo(path, result, directory, outputs),
            on_error=_create_failed_outcome,
            weights=outputs.weights,
            read_bytes=lambda path: estimate_decoding_bytes(path, predictor.min_decode_side),
            finish_bytes=outputs.estimate_memory_bytes,
            # A model that uses all CPU cores waits for its slowest thread, so concurrent saving would stall it.
            overlap=not predictor.uses_all_cores,
        )
        # Closed first, so that no thread still writes when the staging directory is removed.
        stack.enter_context(closing(outcomes))
        yield from _write_submission(outcomes, outputs.kaggle, missing_count) if outputs.kaggle else outcomes
        for path in videos:
            try:
                if points is not None:
                    points.get_file(path)  # raises if a points file matches the video
                with wrap_memory_errors(path), directory.stage_output(path) as staged:
                    predict_video(predictor, path, staged, outputs)
                outcome = PredictionOutcome(path, staged.stem, info=staged.info)
            except InputError as error:
                outcome = _create_failed_outcome(path, error)
            yield outcome


def _write_submission(
    outcomes: Iterable[PredictionOutcome], path: Path, missing_count: int
) -> Iterator[PredictionOutcome]:
    """Yield the `outcomes`, then write their rows to `path`. An incomplete submission never overwrites a file."""
    row_count = 0
    with wrap_write_errors(path), create_staging_directory(path.resolve().parent) as staging:
        temporary_csv = staging / "rows.csv"
        with temporary_csv.open("w", newline="", encoding="utf-8", errors="replace") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(KAGGLE_HEADER)
            for outcome in outcomes:
                if outcome.submission_row is None:
                    missing_count += 1
                else:
                    writer.writerow(outcome.submission_row)
                    row_count += 1
                yield outcome
        if missing_count and (not row_count or (path.exists() and path.stat().st_size)):
            log.warning("%s was not written, because %d input(s) failed.", path, missing_count)
            return
        with stage_output_file(path) as temporary_path:
            temporary_csv.replace(temporary_path)
    if missing_count:
        log.warning("%s is incomplete, because %d input(s) failed.", path, missing_count)


def _validate_submission_inputs(photos: list[Path], videos: list[Path]) -> None:
    if videos:
        raise InputError(f"{videos[0]}: kaggle (--kaggle) expects photos, but got a video")
    for name, count in Counter(map(get_kaggle_id, photos)).items():
        if count > 1:
            raise InputError(f"{count} images would have the id {name} in the submission")


def _create_failed_outcome(source: Path, error: InputError) -> PredictionOutcome:
    return PredictionOutcome(
        source, error_message=str(error) if str(error).startswith(str(source)) else f"{source}: {error}"
    )


def _read_photo(
    path: Path, predictor: Predictor, outputs: OutputOptions, points: PointFiles | None
) -> PreparedImage:
    image = predictor.prepare_image(path)
    measured = points.read_points(path, image.size) if points else None
    along_ray = points is not None and points.along_ray and measured is not None
    camera = None
    if outputs.camera is not None or along_ray or outputs.cloud is not None:
        camera = read_camera(path, outputs.camera)
        if camera is None:
            raise InputError(f"{path}: an array has no EXIF focal length; pass --fov or --intrinsics")
    if along_ray and measured and camera:
        measured = measured.convert_to_axial_depth(image.size, camera)
    return image._replace(measured=measured).with_camera(camera)


def _save_photo(
    source: Path, result: Result, directory: OutputDirectory, outputs: OutputOptions
) -> PredictionOutcome:
    with directory.stage_output(source) as staged:
        row = encode_kaggle_row(source, result.depth) if outputs.kaggle else None
        write_photo_files(result, directory, staged, outputs, source.name, lambda: read_image(source))
    return PredictionOutcome(source, staged.stem, info=staged.info, submission_row=row)
