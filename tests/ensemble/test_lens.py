"""The lens model, the variance inflation, and their effect on sigma and on measured points."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from sigmadepth.data.views import View
from sigmadepth.ensemble.calibration import Calibration, ErrorModel
from sigmadepth.ensemble.inflation import VarianceInflation, measure_image_quality
from sigmadepth.ensemble.lens import Lens, LensModel
from sigmadepth.ensemble.meta import Fused
from sigmadepth.infer import Result

SIZE = (480, 640)
FOCAL = (500.0, 500.0)
MODEL = LensModel.from_frames([SIZE] * 3, [FOCAL] * 3)


def test_lens_is_invariant_to_resizing_and_follows_crops():
    lens = Lens.from_focal(FOCAL, SIZE)
    assert Lens.from_focal((1000, 1000), (960, 1280)) == pytest.approx(lens)
    assert lens.create_intrinsics(SIZE).fov == pytest.approx(math.degrees(2 * math.atan(320 / 500)))
    for view in (View(zoom=2), View(aspect_factor=4 / 3), View(aspect_factor=0.5)):
        size = view.compute_size(SIZE)
        assert lens.crop(SIZE, size) == pytest.approx(Lens.from_focal(FOCAL, size))


@pytest.mark.parametrize("size", [SIZE, SIZE[::-1]])
def test_photo_of_a_seen_size_has_that_camera(size):
    lens = MODEL.resolve_lens(size)
    assert lens.is_known and MODEL.derive_camera(lens, size).fx == pytest.approx(500)


@pytest.mark.parametrize(
    ("size", "focal"), [((960, 1280), 1000), ((720, 1280), 1000), ((1280, 720), 1000), ((96, 96), 100)]
)
def test_photo_of_another_size_is_an_uncertain_crop_of_the_seen_camera(size, focal):
    lens = MODEL.resolve_lens(size)
    assert lens.create_intrinsics(size).fx == pytest.approx(focal)
    assert not lens.is_known and MODEL.derive_camera(lens, size) is None
    assert MODEL.resolve_lens(size, (900, 900)) == Lens.from_focal((900, 900), size)


def test_several_cameras_of_one_size_leave_the_lens_uncertain():
    model = LensModel.from_frames([SIZE, SIZE, (90, 160), SIZE], [(400, 400), (900, 900), (100, 100), None])
    assert model.resolve_lens(SIZE).zoom_variance == pytest.approx(math.log(1.5) ** 2)
    assert model.derive_camera(model.resolve_lens((90, 160)), (90, 160)).fx == pytest.approx(100)


def test_focal_length_is_ignored_if_that_of_the_frames_is_unknown():
    model = LensModel.from_frames([SIZE], [None])
    assert model.resolve_lens(SIZE, (2000, 2000)) == model.resolve_lens(SIZE)
    assert not model.resolve_lens((100, 100), FOCAL).is_known


def test_scale_variance_grows_beyond_the_measured_lenses_in_both_directions():
    zoom, aspect, _ = MODEL.resolve_lens(SIZE)
    measured = MODEL.model_copy(update={"measured_ranges": ((zoom, zoom + 0.7), (aspect, aspect))})
    lenses = torch.tensor([(zoom + offset, aspect, 0) for offset in (-0.8, -0.3, 0, 0.7, 1.2)])
    variance = measured.compute_scale_variance(lenses)
    assert variance[0] > variance[1] > 1e-3 and variance[2:4].max() < 1e-9 and variance[4] > 1e-2
    assert (MODEL.compute_scale_variance(lenses) > variance)[[0, 1, 3, 4]].all()


def test_image_quality_separates_darkness_from_blur():
    image = F.interpolate(
        torch.rand(1, 3, 24, 32, generator=torch.Generator().manual_seed(0)), scale_factor=4
    )
    blurred = F.avg_pool2d(image, 7, 1, 3, count_include_pad=False)
    plain, dark, soft, black = measure_image_quality(torch.cat([image, image / 8, blurred, 0 * image]))
    assert (dark - plain).tolist() == pytest.approx([-math.log(8), 0], abs=0.02)
    assert abs(soft[0] - plain[0]) < 0.02 and soft[1] < plain[1] - 0.5
    assert black.isfinite().all()


def create_result(lens, quantile_factor=1):
    calibration = Calibration(
        quantiles=[quantile_factor * quantile for quantile in Calibration().quantiles],
        floor=0.01,
        scenes=50,
        shape=ErrorModel(),
        scale=ErrorModel(noise=0, disagreement=0, floor=0.01),
        shape_fitted=True,
        lens=MODEL,
        inflation=VarianceInflation(min_quality=(-99, -99)),
    )
    depth = torch.linspace(1, 4, 64).expand(1, 48, 64)
    fused = calibration.apply(Fused.from_single_member(depth, 0.01 * depth.square()))
    fused = calibration.inflate_variance(fused, torch.ones(1, 3, 8, 8), torch.tensor([lens]))
    return Result(fused, (48, 64), ("base",), calibration)


def test_unknown_lens_adds_to_the_scale_sigma_only():
    known, unknown = (create_result(MODEL.resolve_lens((48, 64), focal)) for focal in ((50, 50), None))
    added = (math.log(2) / 2) ** 2
    assert known.scale_sigma == pytest.approx(0.1) and unknown.scale_sigma**2 == pytest.approx(0.01 + added)
    np.testing.assert_allclose((unknown.sigma / unknown.depth) ** 2, 0.02 + added, rtol=1e-4)
    np.testing.assert_allclose(unknown.shape_sigma, known.shape_sigma, rtol=1e-3)


def test_interval_covers_an_unknown_lens_if_the_fitted_errors_have_heavy_tails():
    result = create_result(MODEL.resolve_lens((48, 64)), quantile_factor=0.7)
    lens_sigma = math.log(2) / 2
    half_width = np.log(result.interval(0.9)[1] / result.depth)
    np.testing.assert_allclose(half_width, 1.645 * math.sqrt(0.7**2 * 0.02 + lens_sigma**2), rtol=1e-3)
    assert result.scale_sigma**2 == pytest.approx(0.01 + lens_sigma**2)


def test_measured_points_remove_the_error_of_an_unknown_lens():
    known, unknown = (create_result(MODEL.resolve_lens((48, 64), focal)) for focal in ((50, 50), None))
    points = [(x, y, known.depth[y, x]) for x in (5, 30, 60) for y in (5, 40)]
    expected = known.with_points(points)
    corrected = unknown.with_points([(x, y, 1.6 * metres) for x, y, metres in points])
    np.testing.assert_allclose(corrected.depth, 1.6 * expected.depth, rtol=0.02)
    assert np.median(corrected.sigma / corrected.depth) < 1.3 * np.median(expected.sigma / expected.depth)
