"""Selection of the rule and the members from predictions and targets."""

import pytest
import torch

from sigmadepth.common.resize import resize_bilinear
from sigmadepth.ensemble.fitting import MetaFitter, PixelSample
from sigmadepth.ensemble.meta import Fused, MetaSpec
from sigmadepth.ensemble.sharpening import extract_detail

PIXEL_COUNT = 200


def create_fitter(errors, *, rescale=False):
    """Create a fitter for log-depth `errors` [scenes, members, PIXEL_COUNT] and a predicted sigma of 10%."""
    target = 1 + torch.rand(len(errors), 1, PIXEL_COUNT)
    depths = target[:, None] * errors[:, :, None].exp()
    sample = PixelSample(depths, (0.1 * depths) ** 2, target, range(len(errors)))
    return MetaFitter(
        sample, MetaSpec(), [index % 3 for index in range(len(errors))], [rescale] * errors.shape[1]
    )


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def test_redundant_members_are_pruned():
    first, second, noise = torch.randn(3, 40, PIXEL_COUNT)
    fitted = create_fitter(0.1 * torch.stack([first, 20 * noise, first + 0.01 * noise, second], 1)).fit()
    assert fitted.model.active == [0, 3]
    assert fitted.rules[fitted.model.rule] == pytest.approx(0.1 / 2**0.5, rel=0.03)
    assert fitted.members == pytest.approx([0.1, 2, 0.1, 0.1], rel=0.03)


def test_correlated_members_get_min_variance_weights():
    shared, first_noise, second_noise = 0.05 * torch.randn(3, 60, PIXEL_COUNT)
    fitted = create_fitter(torch.stack([2 * shared + first_noise / 2, 2 * shared + second_noise], 1)).fit()
    assert fitted.model.rule == "weighted_mean"
    assert fitted.model.mean_weights.tolist() == pytest.approx([0.8, 0.2], abs=0.03)


@pytest.mark.parametrize("scenes", [1, 2])
def test_default_rule_is_retained_with_few_scenes(scenes):
    shared, first_noise, second_noise = 0.05 * torch.randn(3, scenes, PIXEL_COUNT)
    fitted = create_fitter(torch.stack([shared + first_noise, shared + second_noise], 1)).fit()
    assert (fitted.model.rule, fitted.model.active, fitted.calibration.scenes) == (
        "inverse_variance",
        [0, 1],
        scenes,
    )


def test_depth_scale_is_fitted_only_with_rescale():
    errors = 0.05 * torch.randn(30, 2, PIXEL_COUNT) + torch.tensor([1000.0, 0.8]).log()[:, None]
    scales = create_fitter(errors, rescale=True).fit().model.depth_scales
    assert scales.tolist() == pytest.approx([0.001, 1.25], rel=0.01)
    assert create_fitter(errors).fit().model.depth_scales.tolist() == [1, 1]


def create_fake_unet_trainer(fitter, noise):
    """Return a fake U-Net trainer that averages the members and scales their error by `noise` per scene."""

    def train(model, _fold, train_rows, validation_rows):
        assert not set(train_rows) & set(validation_rows)
        model.add_unet()
        target = fitter.sample.target[validation_rows]
        depth = target * (fitter.sample.depths[validation_rows].mean(1) / target) ** noise(
            len(validation_rows), 1, 1
        )
        return Fused(depth, (0.1 * depth) ** 2, 0 * depth, None)

    return train


def test_unet_selection_has_low_false_positive_rate():
    def select_rule(mean):
        fitter = create_fitter(0.1 * torch.randn(20, 2, PIXEL_COUNT))
        return fitter.fit(
            create_fake_unet_trainer(fitter, lambda *shape: mean + 0.05 * torch.randn(shape))
        ).model.rule

    assert sum(select_rule(1.0) == "unet" for _ in range(20)) <= 3
    assert select_rule(0.9) == "unet"


def test_two_band_weights_shape_and_detail_separately():
    """The first member has no detail, and the second has exact detail with a low-frequency error."""
    truth = 0.1 * torch.randn(12, 1, 40, 40)
    smooth = (
        resize_bilinear(0.2 * torch.randn(12, 2, 2, 2), (40, 40)) * torch.tensor([0.05, 1])[:, None, None]
    )
    depths = (smooth + torch.cat([0 * truth, truth], 1)).exp()
    maps = (depths, (0.1 * depths) ** 2)
    spec = MetaSpec(detail=0.05)
    target, details, *rows = (
        tensor.flatten(2)[:, :, None] for tensor in (truth.exp(), extract_detail(depths, 0.05), *maps)
    )
    sample = PixelSample(*rows, target[:, 0], range(12), details)
    fitted = MetaFitter(sample, spec, [index % 3 for index in range(12)], [False, False]).fit()
    model = fitted.model
    assert model.rule == "two_band" and model.mean_weights[0] > 0.9 and model.detail_weights[1] > 0.9
    assert fitted.rules["two_band"] < 0.4 * fitted.rules["weighted_mean"]
    errors = (model(None, *model.apply_scales(*maps)).depth.log() - truth[:, 0]).flatten(1).std(1).mean()
    assert errors == pytest.approx(fitted.rules["two_band"], rel=0.05), (
        "full maps and sampled pixels must fuse equally"
    )


def test_calibration_uses_out_of_fold_final_maps():
    fitter = create_fitter(0.1 * torch.randn(30, 2, PIXEL_COUNT))
    requested_rows = []

    def predict_final(model, rows):
        requested_rows.extend(rows)
        depth = fitter.sample.target[rows] * (0.3 * torch.randn(len(rows), 1, PIXEL_COUNT)).exp()
        return Fused.from_single_member(depth, depth**2)

    calibration = fitter.fit(predict=predict_final).calibration
    assert sorted(requested_rows) == list(range(30))
    assert calibration.noise + calibration.floor == pytest.approx(0.3**2, rel=0.1)
