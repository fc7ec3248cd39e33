"""`calibrate` on frames that show too few scenes to measure an interval or a detector."""

import numpy as np
import pytest

from sigmadepth.common.errors import InputError
from sigmadepth.data.pairs import load_pairs, read_pair
from sigmadepth.data.synthetic import write_rooms
from sigmadepth.infer import Predictor
from sigmadepth.train.calibration import calibrate


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The images of one room."""
    pairs = load_pairs(write_rooms(tmp_path_factory.mktemp("site"), scenes=1, views=6, size=(48, 64), seed=5))
    return [read_pair(pair)[0] for pair in pairs]


@pytest.fixture(scope="module")
def member(trained_run):
    return Predictor.from_pretrained(trained_run)


def calibrate_site(members, images, depths, directory):
    return calibrate(members, (images, depths, [0] * len(images)), directory / "run", fov=65).directory


@pytest.mark.parametrize("factor", [1.02, 1.7])
def test_one_scene_refits_the_scale_and_keeps_intervals_and_detector(
    trained_run, member, site, factor, tmp_path
):
    depths = [factor * result.depth for result in member(site)]
    result = Predictor.from_pretrained(calibrate_site({"mine": trained_run}, site, depths, tmp_path))(site[0])
    expected = member(site[0])
    assert result.calibrated and result.calibration.scenes == member.calibration.scenes
    assert (
        result.ood_score == pytest.approx(expected.ood_score, rel=1e-4)
        and result.unfamiliar is expected.unfamiliar
    )
    # An offset within the member's scale sigma is no evidence. A larger one adds the uncertainty of its estimate.
    fraction = max(0, 1 - (expected.scale_sigma / np.log(factor)) ** 2)
    added_variance = (fraction * expected.scale_sigma) ** 2
    assert (fraction > 0.5) == (factor > 1.5)
    assert np.median(result.depth / expected.depth) == pytest.approx(factor**fraction, rel=0.01)
    assert result.scale_sigma**2 == pytest.approx(expected.scale_sigma**2 + added_variance, rel=0.02)
    relative_variances = [np.median((maps.sigma / maps.depth) ** 2) for maps in (result, expected)]
    assert relative_variances[0] == pytest.approx(relative_variances[1] + added_variance, rel=0.1)
    shape_widths = [np.median(np.divide(*maps.shape_interval(0.9))) for maps in (result, expected)]
    assert shape_widths[0] == pytest.approx(shape_widths[1], rel=0.03)


def test_another_member_that_fits_one_scene_cannot_remove_the_scale_error(
    trained_run, member, site, tmp_path
):
    rng = np.random.default_rng(0)
    depths = [result.depth * rng.uniform(0.9, 1.1, (48, 64)).astype(np.float32) for result in member(site)]
    members = {"exact": depths, "mine": trained_run}
    result = Predictor.from_pretrained(calibrate_site(members, site, depths, tmp_path))(
        site[0], predictions={"exact": depths[0]}
    )
    expected = member(site[0])
    assert result.members == ("mine", "exact") and result.weights[1].mean() > 0.5
    assert (result.sigma / result.depth).min() > 0.99 * expected.scale_sigma
    assert result.ood_score == pytest.approx(expected.ood_score, rel=1e-4)


def test_one_scene_is_not_calibrated_without_a_calibrated_member(member, site, tmp_path):
    depths = [result.depth for result in member(site)]
    result = Predictor.from_pretrained(calibrate_site({"exact": depths}, site, depths, tmp_path))(
        site[0], predictions={"exact": depths[0]}
    )
    assert not result.calibrated and result.scale_sigma >= 0.199
    with pytest.raises(InputError, match="not calibrated"):
        result.interval(0.5)
