import pytest
import torch

from sigmadepth.ensemble.alignment import align_depth, fit_line


@pytest.fixture
def ground_truth():
    torch.manual_seed(0)
    return 1 + 4 * torch.rand(2, 60, 80)


@pytest.mark.parametrize("robust", [True, False])
def test_align_recovers_inverse_depth_scale_and_shift(ground_truth, robust):
    torch.testing.assert_close(
        align_depth(1 / (7 / ground_truth + 3), ground_truth, robust=robust), ground_truth, rtol=1e-4, atol=0
    )
    for uninformative in (torch.ones_like(ground_truth), 1 / ground_truth):
        depth = align_depth(uninformative, ground_truth, robust=robust)
        assert depth.min() > 1 and depth.max() < 5


@pytest.mark.parametrize("sky_rows", [1, 15, 30, 48])
@pytest.mark.parametrize("haze", [0.0, 0.05])
def test_align_is_robust_to_sky(ground_truth, sky_rows, haze):
    inverse = 1 / ground_truth
    inverse[:, :sky_rows] = 1e-4
    other = 3 * inverse * (1 + 0.02 * torch.randn_like(ground_truth))
    other[:, :sky_rows] += 3 * haze * torch.rand(2, sky_rows, 80)
    errors = (align_depth(1 / other, 1 / inverse) / ground_truth)[:, sky_rows:].log().abs()
    assert errors.median() < 0.03


@pytest.mark.parametrize("factor", [1e-4, 0.2, 5, 1e4])
@pytest.mark.parametrize("corrupted_map", ["member", "reference"])
def test_align_is_robust_to_five_percent_outliers(ground_truth, factor, corrupted_map):
    is_outlier = torch.rand_like(ground_truth) < 0.05
    maps = {"member": 1 / (2 / ground_truth + 0.3), "reference": ground_truth}
    maps[corrupted_map] = torch.where(is_outlier, factor * maps[corrupted_map], maps[corrupted_map])
    assert (align_depth(*maps.values()) / ground_truth)[~is_outlier].log().abs().max() < 0.02


@pytest.mark.parametrize("row_step", [1, 2, 7])
def test_align_ignores_missing_reference_values(row_step):
    ground_truth = torch.linspace(1, 5, 400).expand(1, 300, 400)
    sparse = torch.zeros_like(ground_truth)
    sparse[:, 1::row_step, 1::4] = ground_truth[:, 1::row_step, 1::4]
    torch.testing.assert_close(
        align_depth(1 / (7 / ground_truth + 3), sparse, sparse=True), ground_truth, rtol=1e-3, atol=0
    )


@pytest.mark.parametrize("offset", [-40.0, 0.0, 40.0])
def test_fit_line_solves_weighted_least_squares_for_values_of_any_sign(ground_truth, offset):
    x = 3 * (ground_truth - ground_truth.mean()) + torch.randn_like(ground_truth) + offset
    weight = torch.rand_like(ground_truth)
    slope, shift = fit_line(x, ground_truth, weight)
    design = torch.stack([x, torch.ones_like(x)], -1) * weight.sqrt()[..., None]
    values = (ground_truth * weight.sqrt()).flatten(1)[..., None]
    expected = torch.linalg.lstsq(design.flatten(1, 2).double(), values.double()).solution
    torch.testing.assert_close(torch.cat([slope, shift], 1), expected.float(), rtol=1e-4, atol=0)
