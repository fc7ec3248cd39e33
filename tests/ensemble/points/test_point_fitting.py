from dataclasses import replace

import numpy as np
import pytest
import torch

from sigmadepth.ensemble.calibration import Calibration
from sigmadepth.ensemble.points import fitting
from sigmadepth.ensemble.points.constants import PointCalibration

SIZE = (36, 48)


def create_frame(room, target=None):
    result = room.result
    image = torch.tensor(room.result.photo).permute(2, 0, 1)
    target = torch.tensor(room.truth if target is None else target)
    return fitting.CalibrationFrame.from_maps(result.fused.depth[0], result.fused.sigma[0], target, image)


@pytest.fixture(scope="module")
def point_calibration(make_room):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitting, "_STEP_COUNT", 40)
        return fitting.fit_points([create_frame(make_room(seed, SIZE)) for seed in range(40)], range(40))


def generate_corrected_results(make_room, constants, count):
    calibration = Calibration(points=constants, shape_fitted=True)
    for seed in range(100, 140):
        room = make_room(seed, SIZE)
        yield room, replace(room.result, calibration=calibration).with_points(room.sample_points(count))


@pytest.mark.parametrize("count", [1, 8, 64, 300])
def test_fitted_intervals_cover_unseen_scenes(make_room, point_calibration, count):
    total_coverage = []
    shape_coverage = []
    for room, result in generate_corrected_results(make_room, point_calibration, count):
        total_coverage.append(room.compute_coverage(result))
        low, high = result.shape_interval(0.9)
        truth = room.truth / np.exp(np.log(room.truth / result.depth).mean())
        shape_coverage.append(np.mean((low <= truth) & (truth <= high)))
    assert (np.mean(total_coverage), np.mean(shape_coverage)) == pytest.approx((0.9, 0.9), abs=0.05)


def test_fitted_constants_outperform_defaults(make_room, point_calibration):
    fitted_error, default_error = (
        np.mean(
            [
                room.compute_abs_rel(result)
                for room, result in generate_corrected_results(make_room, constants, 64)
            ]
        )
        for constants in (point_calibration, None)
    )
    assert fitted_error < 0.97 * default_error
    assert PointCalibration.model_validate_json(point_calibration.model_dump_json()) == point_calibration


def test_fit_points_accepts_mixed_sizes_and_sparse_targets(make_room, monkeypatch):
    monkeypatch.setattr(fitting, "_STEP_COUNT", 2)
    rooms = [make_room(seed, (20 + seed, 45 - seed)) for seed in range(24)]
    frames = [
        create_frame(room, room.truth * (np.arange(room.truth.size) < valid**2).reshape(room.truth.shape))
        for valid, room in enumerate(rooms)
    ]
    assert fitting.fit_points(frames, range(24)).covariance != PointCalibration().covariance
    assert fitting.fit_points(frames[:3], range(3)).covariance == PointCalibration().covariance
    assert fitting.fit_points(frames[:1], [0]) == PointCalibration()
