from dataclasses import replace

import numpy as np
import pytest
import torch

from sigmadepth.common.errors import InputError
from sigmadepth.ensemble.meta import Fused
from sigmadepth.ensemble.points import tiles
from sigmadepth.ensemble.points.measurements import Measurements


def test_more_points_reduce_error_and_sigmas(make_room):
    rooms = [make_room(seed) for seed in range(6)]
    rows = []
    for count in (0, 1, 8, 64, 500, 5000):
        results = [room.result.with_points(room.sample_points(count)) for room in rooms]
        metrics = [
            (
                room.compute_abs_rel(result),
                (result.sigma / result.depth).mean(),
                (result.shape_sigma / result.depth).mean(),
                result.scale_sigma,
            )
            for room, result in zip(rooms, results, strict=True)
        ]
        rows.append(np.mean(metrics, 0))
        assert all(result.points_used == count and not result.rejected.any() for result in results)
    assert (np.diff(rows, axis=0)[1:] < 0).all() and (rows[1][[0, 1, 3]] < rows[0][[0, 1, 3]]).all()
    assert rows[4][0] < 0.1 * rows[0][0]


def test_with_points_returns_consistent_result_without_mutating_input(room):
    before = room.result.depth.copy()
    points = room.sample_points(20)
    result = room.result.with_points(points)
    x, y = points[:, :2].astype(int).T
    assert result.depth[y, x] == pytest.approx(points[:, 2], rel=0.015)
    assert np.hypot(result.noise_sigma, result.disagreement_sigma) == pytest.approx(result.sigma, rel=1e-4)
    assert result.disagreement_sigma == pytest.approx(result.sigma / 2, rel=1e-4)
    assert (result.shape_sigma <= result.sigma).all() and result.calibrated
    assert room.result.rejected is None and np.array_equal(room.result.fused.depth[0], before)


def test_with_points_accumulates_across_calls(room):
    points = room.sample_points(50)
    incremental = room.result.with_points(points[:30]).with_points(points[30:])
    assert incremental.depth == pytest.approx(room.result.with_points(points).depth, rel=1e-5)
    assert (incremental.points_used, incremental.rejected.shape) == (50, (20,))


def test_correction_does_not_cross_depth_edge(room):
    points = room.sample_points(60)
    x, y = points[:, :2].astype(int).T
    points[:, 2] = room.result.depth[y, x] * np.where(room.box[y, x], 1.2, 1)
    change = room.result.with_points(points).depth / room.result.depth
    assert np.median(change[room.box]) > 1.17 and np.quantile(change[~room.box], 0.97) < 1.03


def test_tiled_posterior_approximates_exact_posterior(room, monkeypatch):
    points = room.sample_points(200)
    tiled = room.result.with_points(points)
    monkeypatch.setattr(tiles, "NEAREST_COUNT", 200)
    exact = room.result.with_points(points)
    assert np.abs(tiled.depth / exact.depth - 1).mean() < 0.05 * room.compute_abs_rel(room.result)


def test_sensor_noise_downweights_measurement(room):
    x = 100
    y = 20
    point = [[x, y, 1.2 * room.result.depth[y, x]]]
    exact, noisy = (room.result.with_points(point, noise) for noise in (0, [0.3]))
    assert exact.depth[y, x] == pytest.approx(point[0][2], rel=1e-3)
    assert 1.01 < noisy.depth[y, x] / room.result.depth[y, x] < 1.05
    assert noisy.sigma[y, x] > 10 * exact.sigma[y, x]


@pytest.mark.parametrize("noise", [-0.1, 5, np.nan, [0.1, 0.1]])
def test_invalid_sensor_noise_is_rejected(room, noise):
    with pytest.raises(InputError, match="sensor_noise"):
        room.result.with_points(room.sample_points(3), noise)


@pytest.mark.parametrize("count", [10, 60, 500, 10_000])
@pytest.mark.parametrize("factor", [0.4, 2, 1000])
def test_ten_percent_outliers_are_rejected(room, count, factor):
    points = room.sample_points(count)
    is_outlier = np.arange(count) < count // 10
    clean = room.result.with_points(points[~is_outlier])
    points[is_outlier, 2] *= factor
    result = room.result.with_points(points)
    assert result.rejected[is_outlier].mean() >= 0.85 and result.rejected[~is_outlier].mean() < 0.005
    assert result.points_used == count - result.rejected.sum()
    assert room.compute_abs_rel(result) < 1.1 * room.compute_abs_rel(clean) + 0.002


def test_points_on_unpredicted_thin_object_are_inliers(room):
    pole = np.array([[100, y, 1.8] for y in range(10, 90, 4)])
    points = room.sample_points(300)
    result = room.result.with_points(np.concatenate([pole, points[points[:, 0] != 100]]))
    assert result.rejected.sum() <= 2
    assert np.median(result.depth[10:90:4, 100]) == pytest.approx(1.8, rel=0.02)
    assert np.abs(result.depth / room.truth - 1)[:, 108:].mean() < 0.02


@pytest.mark.parametrize("count", [1, 3, 200])
def test_points_correct_large_scale_error(room, count):
    room.truth *= 6
    result = room.result.with_points(room.sample_points(count), depth_scale=1)
    assert (
        not result.rejected.any()
        and room.compute_abs_rel(result) < 0.15
        and room.compute_coverage(result) > 0.8
    )


def test_coarse_sensor_cell_measures_area_mean(room):
    """Many cells straddle the box's edge, and no pixel has their mean depth."""
    cells = room.truth.reshape(8, 12, 8, 16).mean((1, 3))
    cells[1, 6] = 3 * cells[1, 6]
    cells[0, 0] = 0
    result = room.result.with_sensor_depth(cells)
    assert np.argwhere(result.rejected).tolist() == [[1, 6]] and result.points_used == 62
    y, x = np.nonzero(cells)
    as_points = room.result.with_points(np.stack([16 * x + 7.5, 12 * y + 5.5, cells[y, x]], 1))
    assert room.compute_abs_rel(result) < min(
        0.25 * room.compute_abs_rel(room.result), 0.6 * room.compute_abs_rel(as_points)
    )


@pytest.mark.parametrize("zoom", [1, 2])
def test_dense_map_holes_are_filled_with_larger_sigma(room, zoom):
    sensor = room.truth.copy()
    sensor[10:35, 70:110] = 0
    result = room.result.with_sensor_depth(sensor.repeat(zoom, 0).repeat(zoom, 1))
    hole = sensor == 0
    errors = np.abs(result.depth / room.truth - 1)
    assert errors[~hole].mean() < 0.005 and errors[hole].mean() < 0.03
    assert result.sigma[hole].mean() > 3 * result.sigma[~hole].mean()
    assert result.rejected.shape == (96 * zoom, 128 * zoom) and not result.rejected.any()


def test_empty_sensor_map_leaves_depth_unchanged(room):
    result = room.result.with_sensor_depth(np.zeros((8, 8)))
    assert np.array_equal(result.depth, room.result.depth)
    assert (result.points_used, result.rejected.shape) == (0, (8, 8))


def test_correction_resolution_is_bounded(room):
    result = replace(room.result, size=(1920, 2560)).with_points([[2000, 400, 4.0]])
    assert result.fused.depth.numel() < 1.1e6 and result.depth.shape == (1920, 2560)
    assert result.depth[400, 2000] == pytest.approx(4, rel=0.02)


@pytest.mark.parametrize("seed", range(30))
def test_degenerate_inputs_yield_finite_maps(room, seed):
    """Points are duplicated, collinear or inconsistent, and depth and sigma span orders of magnitude."""
    rng = np.random.default_rng(seed)
    size = [(1, 1), (2, 300), (150, 3), (40, 50)][seed % 4]
    depth = torch.tensor(np.exp(rng.uniform(-3, 5, (1, *size)) * (seed % 3 > 0)), dtype=torch.float32)
    variance = depth**2 * torch.tensor(rng.choice([0, 1e-4, 1, 100], size), dtype=torch.float32)
    count = int(rng.choice([1, 2, 3, 32, 33, 40, 700]))
    y, x = (rng.integers(min(side, rng.choice([1, 2, 999])), size=count) for side in size)
    points = np.stack([x, y, depth[0].numpy()[y, x] * np.exp(rng.normal(0, 0.5 * (seed % 2), count))], 1)
    uncorrected = replace(room.result, fused=Fused.from_single_member(depth, variance), size=size, photo=None)
    with torch.autocast("cpu"):
        # The public methods would reject many of these points.
        result, _ = uncorrected._correct_depth(Measurements.from_points(points, size, 0))
    assert all(np.isfinite(values).all() and (values > 0).all() for values in (result.depth, result.sigma))
