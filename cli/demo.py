"""Run the whole pipeline offline, on rooms that the package renders."""

import logging
import tempfile
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sigmadepth import fusion
from sigmadepth.common.output_files import stage_output_file, validate_output_paths
from sigmadepth.common.processes import get_accelerator
from sigmadepth.common.progress import track_progress
from sigmadepth.data import synthetic
from sigmadepth.data.pairs import load_pairs
from sigmadepth.evaluate.scoring import Scorer
from sigmadepth.evaluate.summary import summarise_model
from sigmadepth.evaluate.verdicts import compute_views_verdict
from sigmadepth.infer import Predictor, Result
from sigmadepth.reconstruction.outputs import validate_output_directory
from sigmadepth.reconstruction.pipeline import reconstruct
from sigmadepth.report.page import write_example, write_report
from sigmadepth.report.scene_picture import plot_scene
from sigmadepth.store.config import Config
from sigmadepth.store.config_files import load_config, merge_settings
from sigmadepth.train.pipeline import train

log = logging.getLogger(__name__)

TRAINING_ROOM_COUNT = 150
TEST_ROOM_COUNT = 25
WALK_COUNT = 6
FIGURE_NAME = "demo.png"
WALK_FIGURE_NAME = "walk.png"
REPORT_NAME = "report.html"
TEST_DIRECTORY_NAME = "test_rooms"
SCENE_DIRECTORY_NAME = "walk"
_WALK_FRAME_COUNT = 12
_WALK_SIZE = (144, 192)


def run_demo(directory: Path) -> dict[str, Any]:
    """Train a run in `directory`, write figures, a report, a mesh and the test rooms there, and return the scores."""
    validate_output_paths(*(directory / name for name in (FIGURE_NAME, WALK_FIGURE_NAME, REPORT_NAME)))
    validate_output_directory(directory / SCENE_DIRECTORY_NAME, None)
    log.info("Rendering %d rooms.", TRAINING_ROOM_COUNT + TEST_ROOM_COUNT)
    with tempfile.TemporaryDirectory() as training_directory:
        pairs = load_pairs(synthetic.write_rooms(Path(training_directory), TRAINING_ROOM_COUNT))
        run = train(pairs, directory, _create_config())
    test_list = synthetic.write_rooms(directory / TEST_DIRECTORY_NAME, TEST_ROOM_COUNT, seed=1)
    scorer = Scorer(run, load_pairs(test_list))
    scores = scorer.score()
    summary = summarise_model(scorer, scores)
    summary["verdicts"] |= _reconstruct_walks(
        Predictor.from_pretrained(directory, get_accelerator().device), directory
    )
    write_example(directory / FIGURE_NAME, scorer, scores)
    write_report(directory / REPORT_NAME, scorer, scores, summary)
    return summary


def _create_config() -> Config:
    """Return the preset `tiny` with ResNets at two sizes instead of copies of its transformer, which err alike."""
    settings = load_config("tiny").model_dump()
    members = {
        name: merge_settings(settings["base"], {"network": {"backbone": "tiny-resnet", "size": size}})
        for name, size in [("resnet", (96, 128)), ("coarse_resnet", (64, 96))]
    }
    settings = merge_settings(settings, {"meta": {"training": {"epochs": 2}}})
    return Config.model_validate(settings | {"experts": None, "members": members})


def _reconstruct_walks(predictor: Predictor, directory: Path) -> dict[str, Any]:
    """Fuse a walk with known poses through each of several new rooms. Save the median one, and return the verdict."""
    rng = np.random.default_rng(2)
    poses = synthetic.create_walk_poses(_WALK_FRAME_COUNT)
    scenes = []
    errors = []
    for category in track_progress(list(islice(cycle(synthetic.ROOM_TYPES), WALK_COUNT)), "Fusing walks"):
        room = synthetic.generate_room(category, rng)
        images, depths = zip(*(synthetic.render_room(room, pose, _WALK_SIZE) for pose in poses), strict=True)
        scenes.append(reconstruct(images, predictor, poses, fov=synthetic.DEFAULT_FOV, metric_poses=True))
        independent = predictor(images, fov=synthetic.DEFAULT_FOV)
        errors.append([_compute_sirmse(results, depths) for results in (scenes[-1].results, independent)])
    scene = scenes[np.argsort(errors, 0)[(WALK_COUNT - 1) // 2, 0]]
    if scene.mesh is not None:
        scene.save(directory / SCENE_DIRECTORY_NAME, depth_maps=False, colmap=False)
        with stage_output_file(directory / WALK_FIGURE_NAME) as path:
            plot_scene(scene, _WALK_FRAME_COUNT // 2).savefig(path, dpi=110)
    return compute_views_verdict(*np.transpose(errors))


def _compute_sirmse(results: Sequence[Result], depths: Sequence[np.ndarray]) -> float:
    predicted = np.stack([result.depth for result in results])
    return float(fusion.sirmse(torch.from_numpy(predicted), torch.from_numpy(np.stack(depths))))
