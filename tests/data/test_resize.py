import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sigmadepth.data.pairs import load_pairs, read_pair
from sigmadepth.data.resize import resize_depth
from sigmadepth.data.samples import PairSamples

SIZES = st.tuples(st.integers(1, 40), st.integers(1, 40))


@pytest.mark.parametrize("first_row", range(4))
def test_sample_preserves_scan_lines(tmp_path, save, first_row):
    depth = np.zeros((48, 64), np.float32)
    depth[first_row::4] = np.arange(2, 14)[:, None]
    save("a.png", np.zeros((48, 64, 3), np.uint8))
    save("a.npy", depth)
    target = PairSamples(load_pairs(tmp_path), (12, 16), (12, 16))[0]["target"]
    assert target.tolist() == [[row] * 16 for row in range(2, 14)]


def test_read_pair_preserves_sparse_point(tmp_path, save, photo):
    depth = np.zeros((48, 64), np.float32)
    depth[4, 63] = 3
    save("a.png", photo)
    save("a.npy", depth)
    resized = read_pair(load_pairs(tmp_path)[0])[1]
    assert (resized[1, 15], resized.sum()) == (3, 3)


def test_resize_depth_selects_point_nearest_cell_centre():
    depth = np.zeros((5, 5), np.float32)
    depth[0, 0], depth[2, 3], depth[4, 2] = 1, 50, 2
    assert resize_depth(depth, (1, 1)).tolist() == [[50]]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(SIZES, SIZES)
def test_resize_depth_samples_dense_depth_at_cell_centres(shape, size):
    depth = np.random.default_rng(0).uniform(1, 9, shape).astype(np.float32)
    expected = cv2.resize(depth, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    np.testing.assert_array_equal(resize_depth(depth, size), expected)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(SIZES, SIZES)
def test_resize_depth_fills_every_cell_with_a_point(shape, size):
    random = np.random.default_rng(0)
    depth = (random.uniform(1, 9, shape) * (random.random(shape) < 0.1)).astype(np.float32)
    original = depth.copy()
    resized = resize_depth(depth, size)
    cells = ((np.argwhere(depth) + 0.5) * size / shape).astype(int)
    assert resized[tuple(cells.T)].all()
    assert np.isin(resized, [0, *depth.flat]).all()
    np.testing.assert_array_equal(depth, original)
