"""One pass of a pretrained checkpoint on the CPU, compared with transformers' depth pipeline."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image
from transformers import pipeline

from sigmadepth.infer import Predictor
from sigmadepth.infer.untrained import RELATIVE_MODEL

from .common import print_table


def relative(photo: Path, model: str = RELATIVE_MODEL, repeats: int = 3) -> None:
    """Measure the seconds for one photo, and each prediction's difference from the default pipeline's."""
    image = Image.open(photo)
    float32_pipeline, bfloat16_pipeline = (
        pipeline("depth-estimation", model, device="cpu", dtype=dtype) for dtype in ("float32", "bfloat16")
    )
    bfloat16_pipeline.model.head.register_forward_hook(
        lambda *call: call[-1].float()
    )  # NumPy has no bfloat16
    predictor = Predictor.from_pretrained(model, "cpu", views=False)
    power = -1 if predictor.model.members.entries[0].checkpoint.output == "inverse" else 1
    implementations: dict[str, Callable[[], np.ndarray]] = {
        "transformers": lambda: float32_pipeline(image)["predicted_depth"].numpy(),
        "transformers, all in bfloat16": lambda: bfloat16_pipeline(image)["predicted_depth"].numpy(),
        "sigmadepth": lambda: predictor(image).depth ** power,
    }
    predictor(image)  # its second call packs the weights
    expected, *_ = depths = [predict() for predict in implementations.values()]
    # Interleaved, so that drift in the machine's speed affects all equally.
    rounds = [[_measure_seconds(predict) for predict in implementations.values()] for _ in range(repeats)]
    times = [
        [statistics.median(clock) for clock in zip(*samples, strict=True)]
        for samples in zip(*rounds, strict=True)
    ]
    print_table(
        ["", "Seconds", "Speed-up", "Processor seconds", "Difference, % of the norm"],
        (
            (name, wall, times[0][0] / wall, cpu_time, 100 * _compute_relative_error(depth, expected))
            for name, (wall, cpu_time), depth in zip(implementations, times, depths, strict=True)
        ),
    )


def _measure_seconds(function: Callable[[], object]) -> tuple[float, float]:
    wall = time.perf_counter()
    cpu_time = time.process_time()
    function()
    return time.perf_counter() - wall, time.process_time() - cpu_time


def _compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
