import math

import numpy as np
import pytest
import torch

from sigmadepth.common.errors import InputError
from sigmadepth.ensemble.calibration import (
    Calibration,
    compute_scene_quantiles,
    fit_calibration,
    get_min_scene_count,
)
from sigmadepth.ensemble.meta import Fused


def test_fit_calibration_recovers_factors_and_quantiles():
    torch.manual_seed(0)
    noise, disagreement = 0.01 * torch.rand(2, 1000, 100) ** 2
    heavy_tailed = torch.distributions.Laplace(0, math.sqrt(0.5)).sample((1000, 100))
    target = (heavy_tailed * (4 * noise + 0.5 * disagreement + 0.002).sqrt()).exp()
    fused = Fused(torch.ones_like(target), noise, disagreement, None)
    fitted = fit_calibration(fused, target, range(1000))
    assert (fitted.noise, fitted.disagreement, fitted.floor) == pytest.approx((4, 0.5, 0.002), rel=0.15)
    for level in (0.5, 0.9):
        assert fitted.get_half_width(level) == pytest.approx(-math.log(1 - level) / math.sqrt(2), rel=0.02)
    assert fit_calibration(fused._replace(disagreement=0 * noise), target, range(1000)).disagreement == 0


def test_half_width_defaults_to_gaussian_and_validates_probability():
    assert Calibration().get_half_width(0.95) == pytest.approx(1.959964)
    for probability in (0, 1, 90, math.nan):
        with pytest.raises(ValueError, match="probability"):
            Calibration().get_half_width(probability)


@pytest.mark.parametrize(("level", "min_scene_count"), [(0.5, 1), (0.8, 4), (0.9, 9), (0.95, 19), (0.99, 99)])
def test_half_width_requires_min_scene_count(level, min_scene_count):
    assert (
        get_min_scene_count(level) == min_scene_count
        and Calibration(scenes=min_scene_count).get_half_width(level) > 0
    )
    message = f"needs {min_scene_count} held-out scenes" if min_scene_count > 1 else "not calibrated"
    with pytest.raises(InputError, match=message):
        Calibration(scenes=min_scene_count - 1).get_half_width(level)


@pytest.mark.parametrize(("scenes", "level"), [(9, 0.9), (14, 0.9), (19, 0.95), (30, 0.9), (4, 0.8)])
def test_scene_quantiles_cover_unseen_scene(scenes, level):
    """For uniform values, a bound equals its coverage on unseen scenes."""
    samples = np.random.default_rng(0).random((1000, scenes, 1))
    coverage = np.mean([compute_scene_quantiles(values, range(scenes), level) for values in samples])
    assert coverage == pytest.approx(level, abs=0.01)
    assert np.quantile(samples, level, axis=1).mean() < level - 0.02


def test_scene_quantiles_are_not_dominated_by_large_scene():
    values = np.concatenate([np.zeros(1000), np.linspace(1, 2, 19)])[:, None]
    assert compute_scene_quantiles(values, [0] * 1000 + list(range(1, 20)), 0.9) > 1.85


def create_scale_and_shape_errors(image_count, seed):
    """Return maps and a target whose scale error has a sigma of 0.08, and whose shape error is the noise."""
    generator = torch.Generator().manual_seed(seed)
    noise = 0.02 * torch.rand(image_count, 1, 200, generator=generator) ** 2
    disagreement = 0.01 * torch.rand(image_count, 1, 1, generator=generator).expand_as(noise) ** 2
    scale = torch.randn(image_count, 1, 1, generator=generator) * 0.08
    target = (scale + torch.randn(noise.shape, generator=generator) * noise.sqrt()).exp()
    return Fused(torch.ones_like(noise), noise, disagreement, None), target


def test_scale_and_shape_are_calibrated_separately():
    fitted = fit_calibration(*create_scale_and_shape_errors(600, 0), range(600))
    fused, target = create_scale_and_shape_errors(600, 1)
    calibrated = fitted.apply(fused)
    scale = target.log().mean(2, keepdim=True)
    shape_sigma = fitted.compute_shape_sigma(calibrated)
    scale_sigma = fitted.compute_scale_sigma(calibrated)
    for part, errors, sigma in (
        ("shape", target.log() - scale, shape_sigma),
        ("scale", scale.flatten(), scale_sigma),
    ):
        coverage = (errors.abs() <= fitted.get_half_width(0.9, part) * sigma).float().mean()
        assert coverage == pytest.approx(0.9, abs=0.03)
    assert (shape_sigma / fused.noise.sqrt()).median() == pytest.approx(1, abs=0.05)
    assert scale_sigma.numpy() == pytest.approx(0.08, rel=0.1)
    assert (shape_sigma <= calibrated.sigma).all()


def test_shape_interval_requires_min_scene_count():
    fused, target = create_scale_and_shape_errors(12, 0)
    fitted = fit_calibration(fused, target, range(12))
    with pytest.raises(InputError, match="needs 19 held-out scenes"):
        fitted.get_half_width(0.95, "shape")


def test_missing_component_models_use_default_fraction_without_shape_interval():
    legacy = Calibration()
    fused = Fused.from_single_member(torch.full((1, 2, 2), 2.0), torch.full((1, 2, 2), 0.12))
    assert float(legacy.compute_scale_sigma(fused)) == pytest.approx(0.1)
    assert legacy.compute_shape_sigma(fused).square().numpy() == pytest.approx(0.08)
    with pytest.raises(InputError, match="no shape interval"):
        legacy.get_half_width(0.9, "shape")
