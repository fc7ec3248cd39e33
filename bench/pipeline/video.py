"""The accuracy of `train-video` on a real hand-held video: one sequence of 7-Scenes."""

import json
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from sigmadepth.data.clips import load_clips
from sigmadepth.data.pairs import load_pairs, read_pair
from sigmadepth.infer import Predictor
from sigmadepth.store.run import Run
from sigmadepth.train.stages.video import VIDEO_STAGE_NAME
from sigmadepth.train.video import train_video
from sigmadepth.train.video_config import load_video_config

from .common import print_table

# The data set gives only the depth camera's intrinsics. The colour camera's focal length, and the shift between
# the two images, were fitted to align the edges of the depth maps with those of the photos.
DEPTH_FOCAL = 585
COLOUR_FOCAL = 535
SHIFT = -8
WIDTH = 640
HEIGHT = 480
DINOV2 = {"network": {"family": "dpt"}}


def video(
    sequence: Path, run: Path | None = None, rooms: Path | None = None, seed: int = 0, only: str = ""
) -> None:
    """Train on the first four fifths of SEQUENCE, a directory of frame-*.color.* and frame-*.depth.png.

    The command's held-out frames are the validation frames, and the last fifth are the test frames. RUN is a run
    that was trained on measured depth, to be adapted. ROOMS is a list of pairs from other scenes, of which every
    tenth is scored. ONLY selects the trainings whose names contain it.
    """
    frames = sorted(sequence.glob("*.color.*"))
    true_depths = np.stack([load_true_depth(frame) for frame in frames])
    other_pairs = [read_pair(pair) for pair in load_pairs(rooms)[::10]] if rooms else []
    test_start = 4 * len(frames) // 5
    validation_start = test_start - round(test_start / 10)
    overrides_by_name: dict[str, dict[str, Any]] = {
        "Monodepth2, pose network": {"video": {"motion": "network"}},
        "Monodepth2, alignment": {},
        "DINOv2-small, pose network": {"base": DINOV2, "video": {"motion": "network"}},
        "DINOv2-small, alignment": {"base": DINOV2},
    }
    if run:
        overrides_by_name["The run, adapted"] = {"base": {"init_from": str(run)}}

    def compute_scores(
        predict: Callable[[Path | np.ndarray], np.ndarray], include_other_scenes: bool = True
    ) -> list[object]:
        errors = np.array(
            [
                compute_sirmse(predict(frame), true_depth)
                for frame, true_depth in zip(frames, true_depths, strict=True)
            ]
        )
        other_errors = [
            compute_sirmse(predict(photo), true_depth)
            for photo, true_depth in other_pairs
            if include_other_scenes
        ]
        return [
            float(np.mean(part)) if len(part) else ""
            for part in (*np.split(errors, [validation_start, test_start]), other_errors)
        ]

    def score_run(directory: Path) -> list[object]:
        predictor = Predictor.from_pretrained(directory)
        return compute_scores(lambda photo: predictor(photo).depth)

    def generate_rows() -> Iterator[list[object]]:
        log_depths = np.ma.masked_invalid(np.log(true_depths[:validation_start]))
        row_coefficients = np.polyfit(np.arange(HEIGHT), log_depths.mean((0, 2)).filled(log_depths.mean()), 1)
        for name, prior in {
            "A flat map": np.zeros(1),
            "Lower is nearer": np.polyval(row_coefficients, np.arange(HEIGHT))[:, None],
            "The mean true map": log_depths.mean(0).filled(log_depths.mean()),
        }.items():
            yield [name, *compute_scores(lambda _, prior=prior: np.exp(prior), prior.size == 1), "", ""]  # type: ignore[misc]
        if run:
            yield ["The run, as it is", *score_run(run), "", ""]
        for name in (name for name in overrides_by_name if only in name):
            with tempfile.TemporaryDirectory() as work_directory:
                start = time.process_time()
                result = train_on_frames(
                    frames[:test_start], overrides_by_name[name] | {"seed": seed}, Path(work_directory)
                )
                seconds = time.process_time() - start
                last_epoch = result.read_histories()[VIDEO_STAGE_NAME]["epochs"][-1]
                yield [
                    name,
                    *score_run(result.directory),
                    last_epoch["photometric"] / last_epoch["flat"],
                    seconds,
                ]

    header = [
        "",
        "siRMSE, training",
        "Validation",
        "Test",
        "Other rooms",
        "Photometric error / flat's",
        "Processor seconds",
    ]
    print_table(header, generate_rows())


def train_on_frames(frames: Sequence[Path], overrides: dict[str, Any], work_directory: Path) -> Run:
    (clip := work_directory / "clip").mkdir()
    for frame in frames:
        shutil.copy(frame, clip)
    np.savetxt(clip / "intrinsics.txt", [COLOUR_FOCAL, COLOUR_FOCAL, WIDTH / 2, HEIGHT / 2])
    (work_directory / "changes.yaml").write_text(json.dumps(overrides))
    return train_video(
        load_clips([clip]), work_directory / "run", load_video_config(work_directory / "changes.yaml")
    )


def compute_sirmse(depth: np.ndarray, true_depth: np.ndarray) -> float:
    valid = true_depth > 0
    return float(np.log(np.broadcast_to(depth, true_depth.shape)[valid] / true_depth[valid]).std())


def load_true_depth(frame: Path) -> np.ndarray:
    """Return the frame's depth in millimetres in the colour camera's frame, with NaN for invalid pixels."""
    zoom = DEPTH_FOCAL / COLOUR_FOCAL
    matrix = (zoom, 0, WIDTH / 2 - zoom * (WIDTH / 2 + SHIFT), 0, zoom, (1 - zoom) * HEIGHT / 2)
    with Image.open(frame.with_name(frame.name.split(".")[0] + ".depth.png")) as image:
        depth = np.array(image.transform(image.size, Image.Transform.AFFINE, matrix), np.float32)
    return np.where((depth > 0) & (depth < 65535), depth, np.nan)
