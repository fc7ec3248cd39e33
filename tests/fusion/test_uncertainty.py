import math
from functools import partial

import pytest
import torch

from sigmadepth import fusion

from .cases import assert_close, make_inputs


def make_calibrated_prediction(size, log_sigma_range):
    generator = torch.Generator().manual_seed(0)
    depth = 1 + 3 * torch.rand(1, *size, generator=generator)
    relative_sigma = 0.1 * (log_sigma_range * (torch.rand(1, *size, generator=generator) - 0.7)).exp()
    target = depth * (relative_sigma * torch.randn(1, *size, generator=generator)).exp()
    return depth, (relative_sigma * depth).square(), target


def compute_sorted_curves(errors, uncertainty):
    counts = (len(errors) * torch.linspace(1, 0.02, 50)).round().long()
    sums = torch.stack([errors[uncertainty.argsort()], errors.sort().values]).cumsum(1)
    return torch.nn.functional.pad(sums[:, counts - 1] / counts, (0, 1))


@pytest.mark.parametrize("log_sigma_range", [0.03, 4])
def test_scores_match_formulas_that_sort(run, log_sigma_range):
    maps = make_calibrated_prediction((50, 100) if run.is_interpreted else (200, 200), log_sigma_range)
    scores = fusion.UncertaintyResult(
        *run(fusion.uncertainty_metrics, *maps, levels=(0.9,), z_scores=(1.5,), return_log_errors=True)
    )

    depth, variance, target = (tensor.double().flatten() for tensor in maps)
    relative_sigma = variance.sqrt() / depth
    log_error = (depth / target).log().abs()
    curves = [
        compute_sorted_curves((depth / target - 1).abs(), relative_sigma),
        compute_sorted_curves((depth - target).square(), variance).sqrt(),
        compute_sorted_curves((log_error >= math.log(1.25)).double(), relative_sigma),
    ]
    for index, (by_uncertainty, by_error) in enumerate(curves):
        tolerance = 3e-3 * by_error[0].item()
        areas = torch.trapezoid(
            torch.stack([by_uncertainty - by_error, by_error[0] - by_uncertainty]), dx=0.02
        )
        actual = torch.stack([scores.ause[0, index], scores.aurg[0, index]])
        torch.testing.assert_close(actual, areas.float(), rtol=0, atol=tolerance)
    half_width = 1.5 * relative_sigma
    assert_close(scores.nll[0], -torch.distributions.Normal(depth, variance.sqrt()).log_prob(target).mean())
    assert_close(scores.coverage[0, 0], (log_error <= half_width).double().mean())
    assert_close(scores.interval_width[0, 0], 2 * half_width.mean())
    assert_close(scores.interval_score[0, 0], (2 * half_width + 20 * (log_error - half_width).relu()).mean())
    excess = log_error[:, None] - torch.tensor(fusion.LOG_ERROR_THRESHOLDS[::32])
    assert_close(scores.log_error_cdf[0, ::32], (excess < 0).double().mean(0))
    assert_close(scores.log_error_excess[0, ::32], excess.relu().mean(0))


def test_constant_relative_sigma_ranks_nothing(run):
    depth, _, target = make_calibrated_prediction((20, 20), 1)
    curve = run(fusion.uncertainty_metrics, depth, (0.125 * depth).square(), target)[5][0, 0, 0]
    assert_close(curve[:-1], curve[:1].expand(50))


def test_one_outlier_leaves_the_other_errors_resolved(run):
    depth, variance, target = make_calibrated_prediction((50, 50), 4)
    expected = run(fusion.uncertainty_metrics, depth, variance, target)[5]
    depth[0, 0, 0] = 500
    variance[0, 0, 0] = 1e9
    actual = run(fusion.uncertainty_metrics, depth, variance, target)[5]
    torch.testing.assert_close(actual[:, :2, :, 5:40], expected[:, :2, :, 5:40], rtol=0.02, atol=0)


@pytest.mark.parametrize("name", ["depth", "variance", "target"])
def test_nan_prediction_or_empty_image_gives_nan(run, name):
    maps = dict(
        zip(
            ("depth", "variance", "target"),
            (t.repeat(2, 1, 1) for t in make_calibrated_prediction((4, 4), 1)),
            strict=True,
        )
    )
    maps[name][1, : 4 if name == "target" else 1] = torch.nan
    scores = fusion.UncertaintyResult(*run(fusion.uncertainty_metrics, **maps))
    for values in (scores.nll, scores.coverage, scores.interval_score, scores.ause):
        assert values[0].isfinite().all() and values[1].isnan().all()


def test_nan_z_score_affects_only_its_level(run):
    maps = make_calibrated_prediction((4, 4), 1)
    coverage = run(fusion.uncertainty_metrics, *maps, levels=(0.5, 0.9), z_scores=(math.nan, 9))[2]
    assert_close(coverage, torch.tensor([[math.nan, 1]]))


def test_log_space_matches_metres(run):
    inputs = make_inputs()
    head = (inputs["log_depth"], inputs["log_variance"])
    metres = (head[0].exp(), (head[1] + 2 * head[0]).exp())
    score = partial(run, target=inputs["target"])
    assert_close(score(fusion.depth_metrics, head[0], log_space=True), score(fusion.depth_metrics, metres[0]))
    actual = score(fusion.uncertainty_metrics, *head, log_space=True)
    for pair in zip(actual, score(fusion.uncertainty_metrics, *metres), strict=True):
        assert_close(*pair)
