from dataclasses import replace

import numpy as np
import pytest
import torch

from sigmadepth.common.errors import InputError
from sigmadepth.ensemble.calibration import Calibration
from sigmadepth.ensemble.meta import Fused


@pytest.fixture
def relative_result(room):
    """A result whose inverse depth has an unknown scale and shift, as from a relative checkpoint."""
    depth = 1 / (40 / torch.tensor(room.truth)[None] - 7)
    return replace(room.result, fused=Fused.from_single_member(depth, 0 * depth), relative=True)


@pytest.mark.parametrize("count", [1, 2, 50])
@pytest.mark.parametrize(
    ("factor", "unit"), [(100, "centimetres"), (39.4, "inches"), (0.015, "another unit")]
)
def test_extreme_ratio_is_rejected_with_explicit_unit(room, count, factor, unit):
    with pytest.raises(InputError, match=f"may be in {unit}"):
        room.result.with_points(room.sample_points(count) * [1, 1, factor], depth_scale=1)


def test_error_names_unit_of_single_outlier(room):
    with pytest.raises(InputError, match="centimetres"):
        room.result.with_points(room.sample_points(2) * [[1, 1, 1], [1, 1, 100]], depth_scale=1)


@pytest.mark.parametrize("count", [1, 2, 8])
@pytest.mark.parametrize(("factor", "unit"), [(3.28, "feet"), (10, "another unit"), (0.3, "another unit")])
def test_scale_inconsistent_with_calibration_is_rejected(room, count, factor, unit):
    points = room.sample_points(count)
    assert room.result.with_points(points).points_warning is None
    with pytest.raises(InputError, match=f"may be in {unit}.* scale_sigma of 0.07"):
        room.result.with_points(points * [1, 1, factor])


def test_map_in_feet_requires_depth_scale(room):
    feet = room.truth[::4, ::4] / 0.3048
    with pytest.raises(InputError, match="feet"):
        room.result.with_sensor_depth(feet)
    assert room.compute_abs_rel(room.result.with_sensor_depth(feet, depth_scale=1 / 0.3048)) < 0.05


@pytest.mark.parametrize(
    ("changes", "depth_scale"),
    [({}, 1), ({"unfamiliar": True}, None), ({"calibration": Calibration(scenes=0)}, None)],
)
def test_scale_mismatch_warns_if_unit_is_explicit_or_sigma_is_unreliable(room, caplog, changes, depth_scale):
    room.truth *= 3.28
    result = replace(room.result, **changes).with_points(room.sample_points(8), depth_scale=depth_scale)
    assert room.compute_abs_rel(result) < 0.1
    assert "feet" in result.points_warning and result.points_warning in caplog.text


def test_rejection_threshold_depends_on_scale_sigma(make_room):
    narrow = make_room(sigma=0.1)
    wide = make_room(sigma=0.4)
    assert wide.result.with_points(wide.sample_points(8) * [1, 1, 2]).points_used == 8
    with pytest.raises(InputError, match="rules that out"):
        narrow.result.with_points(narrow.sample_points(8) * [1, 1, 2])


def test_two_points_determine_scale_and_shift(room, relative_result):
    result = relative_result.with_points([[x, y, room.truth[y, x]] for x, y in ((50, 60), (120, 10))])
    assert result.depth == pytest.approx(room.truth, rel=1e-3)
    assert not (result.relative or result.calibrated or result.shape_calibrated) and relative_result.relative
    with pytest.raises(InputError, match="not calibrated"):
        result.interval(0.9)


@pytest.mark.parametrize("factor", [0.3, 3, 1000])
def test_relative_alignment_is_robust_to_outlier(room, relative_result, factor):
    points = room.sample_points(10)
    points[0, 2] *= factor
    result = relative_result.with_points(points)
    assert np.flatnonzero(result.rejected).tolist() == [0] and room.compute_abs_rel(result) < 0.01


@pytest.mark.parametrize(
    ("points", "message"),
    [
        ([[5, 5, 2]], "at least 2 .* only one"),
        ([[5, 5, 2], [50, 60, 2.1]], "the same distance"),
        ([[5, 5, 2], [50, 60, 4]], "another order"),
    ],
)
def test_degenerate_points_are_rejected_for_relative_depth(relative_result, points, message):
    with pytest.raises(InputError, match=message):
        relative_result.with_points(points)
