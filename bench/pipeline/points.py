"""The accuracy gain of measured points on a real LiDAR frame, and their run time."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from sigmadepth import fusion
from sigmadepth.common.errors import InputError
from sigmadepth.common.resize import limit_pixel_count, resize_bilinear
from sigmadepth.data.depth.units import Encoding, read_depth
from sigmadepth.data.pairs import load_pairs, read_pair
from sigmadepth.data.protocol import Protocol
from sigmadepth.ensemble.meta import Fused
from sigmadepth.ensemble.points.measurements import Measurements, gather_points, sample_valid_pixels
from sigmadepth.ensemble.points.units import validate_scale
from sigmadepth.evaluate.points import score_points
from sigmadepth.infer import Predictor

from .common import measure_median_seconds, print_table

_METRIC_INDICES = [fusion.METRIC_NAMES.index(name) for name in ("rel", "rmse", "delta1")]


def compute_ring_indices(size: tuple[int, ...], focal_length: float, ring_degrees: float) -> np.ndarray:
    """Return each pixel's ring index. A depth map has no laser ids, so a ring is a band of elevation angles."""
    y, x = np.indices(size) - np.reshape(size, (2, 1, 1)) / 2
    return np.floor(np.degrees(np.arctan2(y, np.hypot(x, focal_length))) / ring_degrees).astype(int)


def lidar(
    model: str,
    photo: Path,
    depth: Path,
    depth_scale: float = 256,
    focal_length: float = 721.5,
    ring_degrees: float = 0.4,
) -> None:
    """Give a model every second, fourth or sixteenth ring of a LiDAR, and score the rest. Defaults suit KITTI."""
    result = Predictor.from_pretrained(model)(photo)
    target = torch.from_numpy(read_depth(depth, Encoding(depth_scale)))
    rings = compute_ring_indices(target.shape, focal_length, ring_degrees)
    valid = target.numpy() > 0

    def generate_rows() -> Iterator[tuple[Any, ...]]:
        for step in (2, 4, 16):
            measured_indices, scored_indices = (
                np.flatnonzero(valid & part) for part in (rings % step == 0, rings % step > 0)
            )
            scores = score_points(
                result, target, measured_indices, scored_indices, Protocol(max_depth=float(target.max()))
            )
            for name, (metrics, _, uncertainty) in scores.methods.items():
                coverage = uncertainty.interval.coverage if uncertainty else "–"
                rejected_fraction = scores.rejected_fraction if name == "meta" else "–"
                yield (
                    f"1 in {step}",
                    len(measured_indices),
                    name,
                    *metrics[_METRIC_INDICES].tolist(),
                    coverage,
                    rejected_fraction,
                )

    print_table(["Rings", "Points", "Method", "REL", "RMSE", "δ1", "In 90%", "Rejected"], generate_rows())


def points_scale(model: str, data: Path, draw_count: int = 20) -> None:
    """Measure the percentage of random sets of true points that are rejected, with a correct and a wrong scale."""
    predictor = Predictor.from_pretrained(model)
    pairs = load_pairs(data)
    rng = np.random.default_rng(0)
    point_counts = (1, 2, 8)
    factors = {"Metres": 1, "Feet": 1 / 0.3048, "Times 10": 10}
    rejection_counts = Counter[tuple[int, str]]()
    familiar_count = 0
    for pair in pairs:
        result = predictor(pair.rgb)
        if result.unfamiliar:
            continue
        familiar_count += 1
        target = torch.from_numpy(read_pair(pair)[1])
        depth = torch.from_numpy(result.depth)
        shape_sigma = torch.from_numpy(result.shape_sigma) / depth
        valid_pixels = np.flatnonzero(target.numpy())
        for count, name, _ in product(point_counts, factors, range(draw_count)):
            points = gather_points(target, rng.choice(valid_pixels, count)) * [1, 1, factors[name]]
            try:
                validate_scale(
                    Measurements.from_points(points, result.size), depth, result.scale_sigma, shape_sigma
                )
            except InputError:
                rejection_counts[count, name] += 1
    print(f"{familiar_count} of {len(pairs)} photos are familiar. The scale of the others is not judged.")
    generate_rows = (
        (count, *(100 * rejection_counts[count, name] / (familiar_count * draw_count) for name in factors))
        for count in point_counts
    )
    print_table(["Points", *factors], generate_rows)


def points_speed(model: str, photo: Path, depth: Path, depth_scale: float = 1000, repeats: int = 9) -> None:
    """Measure the milliseconds that points add to a prediction, including depth and sigma. Needs dense depth."""
    initial_result = Predictor.from_pretrained(model)(photo)
    true_depth = torch.from_numpy(read_depth(depth, Encoding(depth_scale)))

    def generate_rows() -> Iterator[tuple[Any, ...]]:
        for size, counts in (((480, 640), (1, 8, 64, 500, 4000, 30_000)), ((3000, 4000), (500, 30_000))):
            # The maps get the largest size that a run gives them, regardless of this model's size.
            maps = (
                resize_bilinear(part, limit_pixel_count(size, 2**20)) for part in initial_result.fused[:3]
            )
            result = replace(initial_result, fused=Fused(*maps, initial_result.fused.weights), size=size)
            target = F.interpolate(true_depth[None, None], size)[0, 0]
            calls = {
                f"{count:,} points": (result.with_points, gather_points(target, pixels))
                for count in counts
                for pixels in [sample_valid_pixels(target, count, np.random.default_rng(0))[0]]
            }
            for sensor_size in ((8, 8), (192, 256), (480, 640)):
                sensor = F.interpolate(true_depth[None, None], sensor_size, mode="nearest-exact")[
                    0, 0
                ].numpy()
                calls[f"a map of {sensor_size[0]}×{sensor_size[1]}"] = result.with_sensor_depth, sensor
            for name, (method, measurements) in calls.items():

                def correct_result(method: Any = method, measurements: np.ndarray = measurements) -> object:
                    corrected = method(measurements)
                    return corrected.depth, corrected.sigma

                yield f"{size[0]}×{size[1]}", name, 1000 * measure_median_seconds(correct_result, repeats)

    print_table(["Photo", "Measured", "Milliseconds"], generate_rows())
