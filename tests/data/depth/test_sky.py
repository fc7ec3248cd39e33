import math

import numpy as np
import pytest

from sigmadepth.common.errors import InputError
from sigmadepth.data.depth.units import Encoding, read_depth
from sigmadepth.data.pairs import load_pairs, read_unresized

SHAPE = (60, 80)
NOISE = np.random.default_rng(0).uniform(-1, 1, SHAPE)


def create_ramp(farthest, nearest=2):
    """Depth that falls from the top row to the bottom one, in whole centimetres."""
    return np.geomspace(farthest, nearest, SHAPE[0]).round(2)[:, None].repeat(SHAPE[1], 1)


def fill_top(depth, rows, value):
    return np.where(np.arange(SHAPE[0])[:, None] < rows, value, depth)


@pytest.fixture
def read_map(tmp_path, save):
    def run(stored, **options):
        save("a.png", np.zeros(SHAPE, np.uint8))
        save("a.npy", stored)
        return read_unresized(load_pairs(tmp_path, **options)[0])

    return run


@pytest.mark.parametrize("rows", [1, 12, 54])
@pytest.mark.parametrize(
    "sky",
    [50, 100, 655.35, 1000, 10_000, 65504, 1e6, 1e10, math.inf, 300 + 0.1 * NOISE, 8000 + 2000 * NOISE],
    ids=lambda sky: f"{np.max(sky):g}",
)
def test_sky_is_masked_and_counted(read_map, sky, rows):
    decoded = read_map(fill_top(create_ramp(12), rows, sky))
    np.testing.assert_allclose(decoded.depth, fill_top(create_ramp(12), rows, 0), rtol=1e-6)
    assert decoded.sky_count == rows * SHAPE[1]


@pytest.mark.parametrize(
    ("dtype", "scale", "sky"),
    [
        (np.uint16, 100, 65535),
        (np.uint16, 5000, 65535),
        (np.uint16, 1000, 65000),
        (np.int16, 1000, 32767),
        (np.int32, 1000, 65535),
        (np.uint32, 1000, 2**32 - 1),
    ],
)
def test_saturated_integers_are_masked(read_map, dtype, scale, sky):
    decoded = read_map(fill_top(create_ramp(12) * scale, 40, sky).round().astype(dtype), depth_scale=scale)
    np.testing.assert_allclose(decoded.depth, fill_top(create_ramp(12), 40, 0), rtol=1e-6)
    assert decoded.sky_count == 40 * SHAPE[1]


def test_scattered_sky_pixels_are_masked(read_map):
    holes = NOISE > 0.9
    np.testing.assert_allclose(
        read_map(np.where(holes, 100, create_ramp(12))).depth,
        create_ramp(12) * ~holes,
        rtol=1e-6,
    )


def test_far_plane_without_gap_is_masked(read_map):
    depth = create_ramp(400)
    np.testing.assert_allclose(read_map(depth.clip(max=100)).depth, depth * (depth < 100), rtol=1e-6)


@pytest.mark.parametrize("sky", [1000, 10_000, 8000 + 2000 * NOISE], ids=["near", "far", "dome"])
def test_all_sky_frame_is_fully_masked(read_map, sky):
    decoded = read_map(np.zeros(SHAPE) + sky)
    assert (decoded.depth.any(), decoded.sky_count) == (False, math.prod(SHAPE))


def test_antialiased_sky_border_is_masked(read_map):
    depth = fill_top(fill_top(create_ramp(12), 21, 5000 + 4000 * NOISE), 20, 10_000)
    np.testing.assert_allclose(read_map(depth).depth, fill_top(create_ramp(12), 21, 0), rtol=1e-6)


@pytest.mark.parametrize(
    "depth",
    [
        pytest.param(np.full(SHAPE, 3.0), id="a wall that fills the frame"),
        pytest.param(np.full(SHAPE, 50.0), id="a facade that fills the frame"),
        pytest.param(fill_top(create_ramp(3), 30, 10), id="a room clipped at 10 m"),
        pytest.param(fill_top(create_ramp(3), 30, 25), id="the far wall of a hall"),
        pytest.param(create_ramp(200).clip(max=60), id="a street that ends at a facade"),
        pytest.param(fill_top(create_ramp(9), 30, np.linspace(78, 82, SHAPE[1])), id="a slanted facade"),
        pytest.param(fill_top(create_ramp(9), 30, 80 + 0.5 * NOISE), id="a measured facade"),
        pytest.param(np.where(NOISE > 0.999, 70, create_ramp(9)), id="a few far returns"),
        pytest.param(create_ramp(600), id="a plain"),
        pytest.param(create_ramp(85) * (NOISE > 0.9), id="LiDAR"),
    ],
)
def test_real_surfaces_are_not_masked(read_map, depth):
    decoded = read_map(depth)
    np.testing.assert_array_equal(decoded.depth, depth.astype(np.float32))
    assert decoded.sky_count == 0


@pytest.mark.parametrize("sky", [20, 300 + 100 * NOISE], ids=["near", "uneven"])
def test_max_depth_masks_undetected_sky(read_map, sky):
    decoded = read_map(fill_top(create_ramp(12), 50, sky), max_depth=20)
    np.testing.assert_allclose(decoded.depth, fill_top(create_ramp(12), 50, 0), rtol=1e-6)
    assert decoded.sky_count == 50 * SHAPE[1]


def test_max_depth_keeps_unit_validation(read_map):
    with pytest.raises(InputError, match="implausible"):
        read_map(create_ramp(12) * 100, max_depth=80)


@pytest.mark.parametrize("limit", [0, -5, math.nan])
def test_max_depth_must_be_positive(read_map, limit):
    with pytest.raises(InputError, match="--max-depth"):
        read_map(create_ramp(12), max_depth=limit)


def test_infinite_max_depth_and_read_depth_keep_far_plane(tmp_path, read_map):
    depth = fill_top(create_ramp(12), 40, 1000).astype(np.float32)
    np.testing.assert_array_equal(read_map(depth, max_depth=math.inf).depth, depth)
    np.testing.assert_array_equal(read_depth(tmp_path / "a.npy", Encoding()), depth)
