import numpy as np
import pytest

from sigmadepth.common.colours import MISSING_COLOUR, ColourScale
from sigmadepth.common.previews import draw_preview


def test_depth_scale_is_logarithmic_with_a_distant_sky():
    depth = np.concatenate([np.linspace(1, 10, 600), np.full(400, 1000.0)])
    scale = ColourScale.for_depth(depth)
    assert scale.normalise_values(np.array([10.0])) == pytest.approx(0.32, abs=0.02)
    assert scale.compute_ticks(6) == [10, 100, 1000]
    np.testing.assert_allclose(scale.normalise_values(scale.sample_values(3)), [0, 0.5, 1])


@pytest.mark.parametrize("value", [0, 2, np.nan])
@pytest.mark.parametrize("size", [(1, 1), (3, 2000), (2000, 3)])
def test_preview_draws_constant_maps_of_any_shape(value, size):
    values = np.full(size, value, np.float32)
    scales = ColourScale.for_depth(values), ColourScale.for_sigma(values)
    preview = draw_preview(np.zeros((*size, 3), np.uint8), [(values, scale) for scale in scales], "é\n" * 200)
    assert max(preview.size) < 2000
    assert (tuple(scales[0].apply_colormap(values)[0, 0]) == MISSING_COLOUR) == np.isnan(value)
