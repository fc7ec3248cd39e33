import cv2
import numpy as np
import pytest

from sigmadepth.common.scene_region import find_scene_region
from sigmadepth.data import synthetic


@pytest.fixture(scope="module")
def scene():
    room = synthetic.generate_room("office", np.random.default_rng(0))
    return synthetic.render_room(room, synthetic.create_pose(np.array([0, -1.5, 0]), 0, 0.25), (120, 160))[0]


def compress_jpeg(pixels, quality):
    return pixels if quality is None else cv2.imdecode(cv2.imencode(".jpg", pixels, [1, quality])[1], 1)


def add_bars(pixels, bars, level=0):
    return np.pad(pixels, [bars[:2], bars[2:], (0, 0)], constant_values=level)


def find_bars(pixels):
    region = find_scene_region(pixels)
    height, width = pixels.shape[:2]
    return region and (
        region.rows.start,
        height - region.rows.stop,
        region.columns.start,
        width - region.columns.stop,
    )


@pytest.mark.parametrize(
    "bars", [(21, 22, 0, 0), (0, 0, 27, 27), (13, 13, 30, 30), (0, 40, 0, 0), (10, 35, 0, 0)]
)
@pytest.mark.parametrize(("divisor", "quality", "level"), [(1, None, 0), (1, 50, 0), (1, 85, 16), (8, 90, 0)])
def test_bars_are_detected_exactly(scene, bars, divisor, quality, level):
    assert find_bars(compress_jpeg(add_bars(scene // divisor, bars, level), quality)) == bars


def test_bar_with_subtitles_is_inferred_from_the_opposite_bar(scene):
    pixels = add_bars(scene, (40, 40, 0, 0))
    cv2.putText(pixels, "Subtitle", (40, 182), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255, 255, 255))
    assert find_bars(pixels) == (40, 40, 0, 0)


@pytest.mark.parametrize("divisor", [1, 8, 32, 255])
@pytest.mark.parametrize("quality", [None, 30])
def test_dark_scene_has_no_bars(scene, divisor, quality):
    assert find_scene_region(compress_jpeg(scene // divisor, quality)) is None


@pytest.mark.parametrize("kind", ["vignette", "slanted edge", "noise", "window", "thin border"])
def test_black_parts_of_a_scene_are_not_bars(scene, kind):
    y, x = np.indices(scene.shape[:2])[..., None]
    noise = np.random.default_rng(0).integers(0, 7, y.shape)
    pixels = {
        "vignette": scene * (1.5 - abs(y - 59.5) / 30).clip(0, 1),
        "slanted edge": scene * (abs(y - 59.5 + (x - 80) / 15) < 35),
        "noise": np.where(abs(y - 59.5) < 30, scene, noise),
        "window": scene * ((abs(y - 59.5) < 20) & (abs(x - 79.5) < 20)),
        "thin border": scene * (x > 2),
    }[kind]
    assert find_scene_region(pixels.astype(np.uint8)) is None


@pytest.mark.parametrize("size", [(1, 1), (2, 50), (50, 3), (8, 8), (9, 12)])
def test_tiny_images_have_no_bars(size):
    assert find_scene_region(np.random.default_rng(0).integers(0, 9, (*size, 3), np.uint8)) is None


def test_transparent_image_is_cropped_and_inpainted():
    opaque = cv2.circle(np.zeros((60, 80), np.uint8), (30, 25), 20, 1).astype(bool)
    pixels = np.where(opaque[..., None], np.uint8([200, 100, 50, 255]), np.uint8([0, 255, 0, 0]))
    region = find_scene_region(pixels)
    np.testing.assert_array_equal(region.build_mask((60, 80)), opaque)
    np.testing.assert_allclose(region.extract_scene(pixels), np.full((41, 41, 3), [200, 100, 50]), atol=2)
