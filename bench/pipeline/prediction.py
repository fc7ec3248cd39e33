"""The networks' fraction of `predict`'s time, and the cost of its features on large inputs."""

import itertools
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import Dinov2Config, Dinov2Model

from sigmadepth.common.precision import autocast
from sigmadepth.common.startup import keep_freed_memory
from sigmadepth.data.formats.images import read_image
from sigmadepth.data.formats.video import write_video
from sigmadepth.data.pairs import load_pairs
from sigmadepth.data.synthetic import write_rooms
from sigmadepth.ensemble.members import Images
from sigmadepth.infer import Predictor
from sigmadepth.infer.files.jobs import find_inputs, predict_files
from sigmadepth.infer.files.outputs import OutputOptions
from sigmadepth.store.config_files import load_config
from sigmadepth.train.pipeline import train

from .common import get_synchronised_time, override_config, print_table
from .interfaces import COMMAND, measure_process
from .throughput import FILE_SIZE, write_noisy_rooms


def create_random_fast_run(directory: Path, **backbone: int) -> Path:
    """Create a run of the preset `fast` that needs no download: DINOv2-base with random weights, and one step."""
    Dinov2Model(Dinov2Config(image_size=518, **backbone)).save_pretrained(directory / "backbone")
    (directory / "backbone/preprocessor_config.json").write_text("{}")
    network = {"backbone": str(directory / "backbone")}
    config = override_config(
        load_config("fast"), base={"network": network, "training": {"max_steps": 1}}, ood={"accept": 0.5}
    )
    return train(load_pairs(write_rooms(directory / "train", scenes=12)), directory / "run", config).directory


def prediction(run: Path | None = None, directory: Path | None = None, photos: int = 200) -> None:
    """Measure milliseconds per photo after start-up. The default is `fast` with random weights on 426×560 JPEGs."""
    keep_freed_memory()  # as the command does
    with tempfile.TemporaryDirectory() as name:
        work_directory = Path(name)
        predictor = Predictor.from_pretrained(run or create_random_fast_run(work_directory))
        rendered = () if directory else load_pairs(write_noisy_rooms(work_directory / "rooms", FILE_SIZE, 1))
        originals = itertools.cycle(
            find_inputs([directory])[0] if directory else [pair.rgb for pair in rendered]
        )
        paths = [
            shutil.copyfile(path, work_directory / f"{index}{path.suffix}")
            for index, path in enumerate(itertools.islice(originals, photos))
        ]
        rows = _measure_jobs(predictor, paths, work_directory)
        title, networks_wall, networks_cpu_time = next(rows)
        print_table(
            ["Job", "Wall ms", "Processor ms", "Photos a second", "Wall / networks", "Processor / networks"],
            (
                (
                    title,
                    1e3 * wall,
                    1e3 * cpu_time,
                    1 / wall,
                    wall / networks_wall,
                    cpu_time / networks_cpu_time,
                )
                for title, wall, cpu_time in itertools.chain(
                    [(title, networks_wall, networks_cpu_time)], rows
                )
            ),
        )


def _measure_jobs(
    predictor: Predictor, paths: list[Path], work_directory: Path
) -> Iterator[tuple[str, float, float]]:
    batch_size = predictor.batch_size
    on_gpu = predictor.device.type == "cuda"
    # On a CPU, fewer photos give stable timings, except for the job that writes previews.
    sampled_paths = paths if on_gpu else paths[: 6 * batch_size]
    pixels = torch.from_numpy(np.stack([predictor.prepare_image(paths[0]).resized] * batch_size)).to(
        predictor.device
    )

    @torch.inference_mode()
    def run_networks(files: list[Path]) -> None:
        for _ in range(len(files) // batch_size):
            with autocast(predictor.device, predictor.precision):
                predictor.model.members(Images.from_pixels(pixels.permute(0, 3, 1, 2)))

    def predict_list(files: list[Path]) -> None:
        for result in predictor(files):
            result.depth, result.sigma  # noqa: B018

    def predict_individually(files: list[Path]) -> None:
        for file in files:
            result = predictor(file)
            result.depth, result.sigma  # noqa: B018

    def create_save_job(previews: bool) -> Callable[[list[Path]], None]:
        def save_results(files: list[Path]) -> None:
            output_directory = Path(tempfile.mkdtemp(dir=work_directory))
            for outcome in predict_files(
                predictor, files, output_directory, OutputOptions(previews=previews)
            ):
                assert outcome.error_message is None, outcome.error_message

        return save_results

    def measure_seconds(job: Callable[[list[Path]], None], files: list[Path]) -> np.ndarray:
        for _ in range(3 * on_gpu):  # a GPU captures each shape of batch at its third use
            job(files)
        wall = get_synchronised_time()
        cpu_time = time.process_time()
        job(files)
        return np.array([get_synchronised_time() - wall, time.process_time() - cpu_time]) / len(files)

    full_batch_paths = sampled_paths[: len(sampled_paths) // batch_size * batch_size]
    run_networks(paths[: 2 * batch_size])  # a CPU packs its weights at their second use
    create_save_job(True)(paths[:1])  # the first preview imports matplotlib
    # The networks are timed before and after the longest job, since a machine's speed drifts.
    initial_seconds = measure_seconds(run_networks, full_batch_paths)
    command_seconds = measure_seconds(create_save_job(True), paths)
    yield "The networks alone", *(initial_seconds + measure_seconds(run_networks, full_batch_paths)) / 2
    yield "`predict`", *command_seconds
    yield "`predict --no-previews`", *measure_seconds(create_save_job(False), sampled_paths)
    yield "A list of paths, from Python", *measure_seconds(predict_list, sampled_paths)
    yield (
        "One path at a time, from Python",
        *measure_seconds(predict_individually, sampled_paths[: 50 if on_gpu else 8]),
    )


def large_inputs(run: Path, photo: Path, frames: int = 60) -> None:
    """Measure the seconds and peak memory of `predict` in a new process, with `photo` upscaled to phone sizes."""
    with tempfile.TemporaryDirectory() as name:
        work_directory = Path(name)
        image = Image.fromarray(read_image(photo))
        photo_12mp, photo_50mp, video, points = (
            work_directory / name for name in ("12.jpg", "50.jpg", "hd.mp4", "points.csv")
        )
        image.resize((4032, 3024)).save(photo_12mp, quality=92)
        image.resize((8160, 6120)).save(photo_50mp, quality=92)
        hd_frame = np.array(image.resize((1920, 1080)))
        write_video(video, (np.roll(hd_frame, 4 * step, 1) for step in range(frames)), Fraction(30))
        depth = Predictor.from_pretrained(run)(photo_12mp).depth
        rows, columns = np.random.default_rng(0).integers(depth.shape, size=(5000, 2)).T
        np.savetxt(points, np.c_[columns, rows, 1.1 * depth[rows, columns]], "%g", ",")
        jobs: dict[str, list[Any]] = {
            "The photo as it is": [photo],
            "12 megapixels": [photo_12mp],
            "50 megapixels": [photo_50mp],
            "12 megapixels, 5,000 points": [photo_12mp, "--points", points],
            "12 megapixels, point cloud": [photo_12mp, "--fov", 60],
            f"{frames} frames of full HD": [video],
        }
        print_table(
            ["Input", "Seconds", "Peak MB"],
            (
                (
                    title,
                    *measure_process(
                        *COMMAND, "predict", *inputs, "--model", run, "--out", work_directory / str(index)
                    ),
                )
                for index, (title, inputs) in enumerate(jobs.items())
            ),
        )
