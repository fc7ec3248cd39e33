import pytest
import torch

from sigmadepth.ensemble import meta
from sigmadepth.ensemble.meta import Fused, MetaModel, MetaSpec
from sigmadepth.ensemble.sharpening import (
    apply_joint_bilateral_filter,
    extract_detail,
    upsample_with_sharpening,
)

RADIUS_FRACTION = 0.014
COLUMNS = torch.arange(280.0).expand(1, 60, 280)


def create_blurred_step(edge_column):
    """Return a blurred step from 2 m to 4 m at the column `edge_column`."""
    return 1 / (0.5 - 0.25 * ((COLUMNS - edge_column) / 2).sigmoid())


def find_max_gradient(depth):
    gradients = depth[0, len(depth[0]) // 2].log().diff()
    return int(gradients.argmax()), float(gradients.max())


def test_bilateral_filter_aligns_and_sharpens_edge():
    image = (COLUMNS > 142.5).float().expand(1, 3, -1, -1)
    before = find_max_gradient(create_blurred_step(140))
    after = find_max_gradient(apply_joint_bilateral_filter(create_blurred_step(140), image, RADIUS_FRACTION))
    assert before[0] == 140 and after[0] in (141, 142, 143) and after[1] > 1.5 * before[1]


def test_bilateral_filter_does_not_copy_texture():
    image = torch.rand(1, 3, 60, 280, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        apply_joint_bilateral_filter(torch.full((1, 60, 280), 3.0), image, RADIUS_FRACTION), 3 + 0 * COLUMNS
    )


@pytest.mark.parametrize("slope", [0.001, 0.02])
def test_sharpening_preserves_planes_at_border(slope):
    plane = 1 / (0.5 + slope * COLUMNS + slope * torch.arange(60.0)[:, None])
    torch.testing.assert_close(
        upsample_with_sharpening(plane, (60, 280), RADIUS_FRACTION), plane, rtol=0.005, atol=0
    )
    torch.testing.assert_close(
        apply_joint_bilateral_filter(plane, torch.zeros(1, 3, 9, 9), RADIUS_FRACTION),
        plane,
        rtol=0.03,
        atol=0,
    )


def test_upsampling_sharpens_edge_without_overshoot():
    depth = create_blurred_step(140)
    upsampled = upsample_with_sharpening(depth, (240, 1120), RADIUS_FRACTION)
    assert 4 * find_max_gradient(upsampled)[1] > 1.6 * find_max_gradient(depth)[1]
    assert upsampled.min() > 1.999 and upsampled.max() < 4.001


def test_detail_is_scale_invariant_and_zero_on_constant_map():
    depths = create_blurred_step(140)[None]
    torch.testing.assert_close(
        extract_detail(1000 * depths, 0.02), extract_detail(depths, 0.02), atol=1e-5, rtol=0
    )
    assert (
        extract_detail(depths, 0.02)[..., :100].abs().max() < 1e-5 < 0.1 < extract_detail(depths, 0.02).max()
    )


@pytest.mark.parametrize(
    ("photo_size", "expected"), [((1, 1), (1, 1)), ((30, 90), (30, 90)), ((400, 900), (80, 180))]
)
def test_sharpened_maps_have_bounded_size_and_same_relative_sigma(photo_size, expected, monkeypatch):
    monkeypatch.setattr(meta, "MAX_WORKING_PIXELS", 80 * 180)
    fused = Fused.from_single_member(create_blurred_step(140), (0.1 * create_blurred_step(140)) ** 2)
    final = MetaModel(MetaSpec(sharpen=RADIUS_FRACTION), 1, 0, "base").sharpen_maps(
        fused, torch.zeros(1, 3, 8, 8), photo_size
    )
    assert final.depth.shape[1:] == expected
    torch.testing.assert_close(final.sigma, 0.1 * final.depth)
