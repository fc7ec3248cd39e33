import pytest
import torch
import transformers as hf

from sigmadepth.common.errors import InputError
from sigmadepth.models.preprocessing import MAX_PIXELS, Preprocessing, remove_padding

# The model type, the processor's class, and the settings of a published checkpoint.
PROCESSORS = {
    "dpt": ("dpt", "DPT", {"size": 384, "resample": 2}),
    "dpt_dinov2": ("dpt", "DPT", {"do_resize": False, "do_pad": True, "size_divisor": 14}),
    "depth_anything": ("depth_anything", "DPT", {"size": 518, "keep_aspect_ratio": True, "ensure_multiple_of": 14}),
    "zoedepth": ("zoedepth", "ZoeDepth", {"ensure_multiple_of": 32}),
    "depth_pro": ("depth_pro", "DepthPro", {}),
    "glpn": ("glpn", "GLPN", {}),
}  # fmt: skip


def create_preprocessing(name):
    model_type, _, settings = PROCESSORS[name]
    return Preprocessing.from_processor(settings, model_type)


@pytest.mark.parametrize("name", PROCESSORS)
@pytest.mark.parametrize("size", [(480, 640), (375, 1242), (201, 113)])
def test_pixels_match_image_processor(name, size):
    pytest.importorskip("torchvision")
    photo = torch.randint(256, (3, *size), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    _, kind, settings = PROCESSORS[name]
    expected = getattr(hf, f"{kind}ImageProcessor")(**settings)(photo, return_tensors="pt").pixel_values[0]
    torch.testing.assert_close(create_preprocessing(name)(photo).pixels, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["zoedepth", "dpt_dinov2"])
def test_padding_is_removed_with_subpixel_accuracy(name):
    rows, columns = torch.meshgrid(torch.arange(150), torch.arange(230), indexing="ij")
    pixels, view = create_preprocessing(name)(torch.stack([rows, columns, rows]).byte())
    assert 0 < view[0] < view[2] < 1 and 0 < view[1] < view[3] < 1
    for ramp, side, axis in [(pixels[0], 150, 1), (pixels[1], 230, 0)]:
        actual = (127.5 * (remove_padding(ramp, view) + 1)).median(axis).values
        centres = (torch.arange(len(actual)) + 0.5) * side / len(actual) - 0.5
        torch.testing.assert_close(actual[3:-3], centres[3:-3], atol=0.35, rtol=0)


def test_padding_removal_does_not_overshoot_at_edges():
    depth = torch.tensor([1.0] * 5 + [80.0] * 5 + [0.1] * 5).expand(10, -1)
    cropped = remove_padding(depth, (0.03, 0.1, 0.97, 0.9))
    assert cropped[:, :7].min() == 1 and cropped.max() == 80 and cropped.min() == depth.min()


@pytest.mark.parametrize(
    ("name", "size", "max_pixels"),
    [("glpn", (1800, 2400), MAX_PIXELS), ("zoedepth", (400, 8000), 4.2 * 384 * 512)],
)
def test_large_photo_or_panorama_is_downscaled(name, size, max_pixels):
    pixels, _ = create_preprocessing(name)(torch.zeros(3, *size, dtype=torch.uint8))
    assert 0.85 * max_pixels < pixels[0].numel() <= max_pixels


def test_size_without_height_and_width_is_rejected():
    with pytest.raises(InputError, match="shortest_edge"):
        Preprocessing.from_processor({"size": {"shortest_edge": 384}}, "dpt")
