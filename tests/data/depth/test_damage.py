import numpy as np
import pytest

from sigmadepth.common.errors import InputError
from sigmadepth.data.pairs import load_pairs, read_pair

ROWS, COLUMNS = np.mgrid[:48, :64]
NOISE = np.random.default_rng(0).normal(size=ROWS.shape)
ROOM = 1200 + 40.0 * ROWS + 11 * COLUMNS + 3 * NOISE  # millimetres
STREET = 80_000 / (1 + (ROWS + COLUMNS / 64) / 4)
VALID_MASK = NOISE < 2


@pytest.fixture
def read_map(tmp_path, save):
    def run(values, scale=1000, **options):
        save("a.jpg", np.zeros((48, 64, 3), np.uint8))
        save("a.png", values.astype(np.uint16))
        return read_pair(load_pairs(tmp_path, depth_scale=scale, **options)[0])[1]

    return run


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (ROOM.clip(0, 255) * VALID_MASK, "8 bits"),
        ((ROOM - ROOM.min()) / np.ptp(ROOM) * 255, "8 bits"),
        (ROOM / ROOM.max() * 255 * VALID_MASK, "8 bits"),
        ((ROOM * VALID_MASK).astype(np.uint16).byteswap(), "byte order"),
        ((ROOM - ROOM.min()) / np.ptp(ROOM) * 65535, "stretched"),
        (ROOM / ROOM.max() * 65535 * VALID_MASK, "stretched"),
        ((ROOM / 3000).clip(max=1).round(2) * 65535, "stretched"),
    ],
)
def test_corrupted_depth_is_rejected_unless_max_depth_is_infinite(read_map, values, cause):
    with pytest.raises(InputError, match=rf"a\.png: .*{cause}"):
        read_map(values)
    assert read_map(values, max_depth=np.inf).any()


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        (np.where(VALID_MASK, ROOM, 65535), 1000),  # Kinect marks holes so
        (STREET.clip(max=65535), 1000),
        ((1e6 / (1e6 / STREET).round()).clip(max=65535), 1000),  # a stereo camera's steps
        ((ROOM / 100).round() * 256, 256),
        (np.minimum(ROOM / 10, 253 + NOISE).round().clip(max=255), 100),  # a wall at 2.53 m
    ],
)
def test_valid_depth_at_integer_limits_is_accepted(read_map, values, scale):
    assert read_map(values, scale)[-1, 0] == np.float32(int(values[-1, 0])) / scale


def test_centimetres_clipped_at_255_are_rejected(read_map):
    with pytest.raises(InputError, match="8 bits"):
        read_map((ROOM / 10).clip(0, 255), 100)
