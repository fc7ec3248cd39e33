from functools import partial

import pytest
import torch

from sigmadepth import fusion

from .cases import assert_close, assert_matches_float64, make_inputs


@pytest.fixture
def target():
    return make_inputs(seed=1)["depth"]


def test_sirmse_and_silog_match_formulas(run, target):
    depth = make_inputs()["depth"]
    g = (depth.double().log() - target.double().log()).flatten(1)
    assert_close(run(fusion.sirmse, depth, target, reduction="none"), g.std(1, correction=0))
    assert_close(
        run(fusion.silog, depth, target), 10 * (g.square().mean(1) - 0.85 * g.mean(1) ** 2).sqrt().mean()
    )


def test_exact_prediction_has_zero_loss_and_gradient(run, target):
    results = run.run_with_gradients(fusion.sirmse, {"depth": target.clone(), "target": target})
    assert results[0] == 0
    assert not results["depth"].any()


def test_large_scale_error_causes_no_cancellation(run, target):
    results = run.run_with_gradients(fusion.sirmse, {"depth": 10 * target, "target": target})
    assert 0 <= results[0] < 1e-6
    assert results["depth"].isfinite().all()
    perturbed_depth = 10 * target * (1 + 0.03 * make_inputs()["variance"])
    assert_matches_float64(run, fusion.sirmse, {"depth": perturbed_depth, "target": target})


def test_depths_below_eps_are_finite_and_get_no_gradient(run, target):
    depth = make_inputs()["depth"]
    depth[0, 0, :3] = torch.tensor([0, -1, 1e-9])
    results = assert_matches_float64(run, fusion.sirmse, {"depth": depth, "target": target})
    assert results[0].isfinite()
    assert not results["depth"][0, 0, :3].any()


def test_mean_excludes_fully_invalid_image(run, target):
    target[0] = 0
    inputs = {"depth": make_inputs()["depth"], "target": target}
    per_image = assert_matches_float64(run, partial(fusion.sirmse, reduction="none"), inputs)[0]
    assert per_image[0] == 0
    assert_close(assert_matches_float64(run, fusion.sirmse, inputs)[0], per_image[1])


def test_nan_at_valid_pixel_propagates(run, target):
    depth = target.clone()
    depth[1, 2, 3] = torch.nan
    assert run(fusion.sirmse, depth, target, reduction="none").isnan().tolist() == [False, True]
