import pytest
import torch

from sigmadepth.models.resampling import resize_8_bit_values


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(48, 64), (96, 37), (131, 200), (8, 8), (71, 128), (33, 301)])
def test_resize_of_floats_equals_that_of_uint8(mode, size):
    pixels = torch.randint(
        256, (2, 3, 96, 128), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    expected = resize_8_bit_values(pixels, size, mode)
    assert torch.equal(resize_8_bit_values(pixels.float(), size, mode), expected.float())
