import itertools
import math

import pytest
import torch

from sigmadepth.common.resize import match_aspect_ratio, resize_bilinear


@pytest.mark.parametrize(("size", "patch_size"), [((308, 406), 14), ((252, 336), 14), ((224, 288), 32)])
def test_aspect_ratio_match_preserves_patch_multiples_and_area(size, patch_size):
    for shape in itertools.product((300, 426, 560, 1080), repeat=2):
        height, width = match_aspect_ratio(size, shape)
        assert height % patch_size == width % patch_size == 0
        assert width / height == pytest.approx(shape[1] / shape[0], rel=0.07)
        assert height * width == pytest.approx(math.prod(size), rel=0.25)


def test_aspect_ratio_match_ignores_small_distortion_and_clamps_extremes():
    assert match_aspect_ratio((308, 406), (480, 640)) == (308, 406)
    assert match_aspect_ratio((308, 406), (1, 9000)) == (182, 728)


def test_aspect_ratio_match_compiles_without_graph_break():
    @torch.compile(backend="eager", fullgraph=True, dynamic=False)
    def resize_image(image):
        return resize_bilinear(image, match_aspect_ratio((28, 56), image.shape[-2:]))

    assert resize_image(torch.zeros(1, 1, 40, 20)).shape == (1, 1, 56, 28)
