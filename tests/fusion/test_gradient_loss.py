import pytest
import torch

from sigmadepth import fusion

from .cases import assert_close, assert_matches_float64, make_resized_inputs

LOG_RAMP = (0.01 * torch.arange(64.0)).expand(1, 8, 64)


def test_loss_is_scale_invariant_and_measures_slope(run):
    assert run(fusion.gradient_loss, LOG_RAMP + 2, LOG_RAMP.exp()) == pytest.approx(0, abs=1e-5)
    loss = run(fusion.gradient_loss, torch.zeros_like(LOG_RAMP), LOG_RAMP.exp())
    assert loss == pytest.approx(0.01 * (1 + 2 + 4 + 8) / 4, rel=1e-3)


def test_sparse_target_gives_pairs_at_coarser_scales(run):
    target = torch.zeros(2, 8, 64)
    target[0, ::4, ::4] = LOG_RAMP[0, ::4, ::4].exp()
    results = run.run_with_gradients(
        fusion.gradient_loss, {"log_depth": torch.zeros(2, 8, 64), "target": target}
    )
    assert results[0] == pytest.approx(0.01 * (4 + 8) / 4, rel=1e-3)
    assert results["log_depth"].any() and not results["log_depth"][target == 0].any()


def test_pair_has_the_smaller_weight_of_its_cells(run):
    log_depth = torch.tensor([[0.0, 1, 4]])
    weights = torch.tensor([[3.0, 2, 1]])
    loss = run(fusion.gradient_loss, log_depth, torch.ones(1, 3), pixel_weight=weights, scale_count=1)
    assert loss == pytest.approx((2 * 1 + 1 * 3) / (2 + 1))


@pytest.mark.parametrize("size", [(13, 70), (5, 131)])
def test_rows_of_several_vectors_and_sparse_target(run_fused, size):
    inputs = make_resized_inputs(
        (20, 150), [size] * 3, image_count=1 if run_fused.is_interpreted else 35, member_count=1
    )
    inputs["mask"] = inputs["pixel_weight"] > 1.8
    assert_matches_float64(run_fused, fusion.gradient_loss, inputs)


def test_nan_at_valid_pixel_propagates(run):
    log_depth = torch.zeros(2, 4, 4)
    log_depth[1, 2, 3] = torch.nan
    losses = run(fusion.gradient_loss, log_depth, torch.ones(2, 8, 8), reduction="none")
    assert_close(losses, torch.tensor([0, torch.nan]))
