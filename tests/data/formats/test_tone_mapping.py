import cv2
import numpy as np
import pytest

from sigmadepth.data.formats.tone_mapping import tone_map

# The xy chromaticities of red, green and blue by H.273 code: BT.709, BT.2020 and Display P3.
CHROMATICITIES = {
    1: [(0.64, 0.33), (0.3, 0.6), (0.15, 0.06)],
    9: [(0.708, 0.292), (0.17, 0.797), (0.131, 0.046)],
    12: [(0.68, 0.32), (0.265, 0.69), (0.15, 0.06)],
}


def compute_xyz_matrix(primaries):
    columns = np.array([(x, y, 1 - x - y) for x, y in CHROMATICITIES[primaries]]).T
    return columns * np.linalg.solve(columns, np.array([0.3127, 0.329, 0.3583]) / 0.329)


def encode_pq(nits):
    power = (nits / 10_000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def encode_hlg(nits):
    luminance = cv2.transform(nits, compute_xyz_matrix(9)[1:2])[..., None] / 1000
    scene = nits / 1000 * luminance ** (-0.2 / 1.2)
    logarithmic = 0.17883277 * np.log((12 * scene - 0.28466892).clip(min=1e-9)) + 0.55991073
    return np.where(scene < 1 / 12, np.sqrt(3 * scene), logarithmic)


@pytest.mark.parametrize(("transfer", "primaries"), [(16, 1), (16, 9), (16, 12), (18, 9)])
def test_tone_map_round_trips_below_knee(transfer, primaries):
    expected = np.random.default_rng(0).integers(20, 204, (16, 16, 3))
    conversion = np.linalg.solve(compute_xyz_matrix(primaries), compute_xyz_matrix(1))
    nits = 203 * (expected / 255) ** 2.4 @ conversion.T
    signal = np.rint(65535 * (encode_pq if transfer == 16 else encode_hlg)(nits)).astype(np.uint16)
    np.testing.assert_allclose(tone_map(signal, transfer, primaries), expected, atol=1)


@pytest.mark.parametrize("transfer", [16, 18])
@pytest.mark.parametrize("primaries", [1, 9])
def test_tone_map_is_monotonic(transfer, primaries):
    ramp = np.repeat(np.arange(2**16, dtype=np.uint16), 3).reshape(1, -1, 3)
    mapped = tone_map(ramp, transfer, primaries)[0].astype(int)
    assert mapped[0].max() == 0 and mapped[-1].min() > 240 and np.diff(mapped, axis=0).min() >= 0
