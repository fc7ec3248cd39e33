from pathlib import Path

import pytest

from sigmadepth.data.discovery.predictions import PredictionIndex

MIDAS = "-dpt_beit_large_512"


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a_pred.npy", "a_pred.png", "b_pred.npy"], ["a_pred.npy"]),
        ([f"a{MIDAS}.pfm"], [f"a{MIDAS}.pfm"]),
        ([f"{stem}{MIDAS}.{end}" for stem in ("a", "a-2", "b") for end in ("png", "pfm")], [f"a{MIDAS}.pfm"]),
        (["hall/a_zoe.npy", "hall/a_zoe_sigma.npy", "den/a_zoe.npy"], ["hall/a_zoe.npy"]),
        (["a_small.npy", "b_small.npy", "a_large.npy", "b_large.npy"], []),
        (["a_zoe.npy", "b_zoe.npy", "overview.png"], ["a_zoe.npy"]),
        ([f"a-2{MIDAS}.pfm", f"b{MIDAS}.pfm"], []),
        (["a_flipped.npy", "b_flipped.npy", "b.npy"], []),
        (["a_left.npy", "b.npy"], []),
        (["a_sigma.npy", "b_sigma.npy"], []),
    ],
)
def test_index_ignores_only_suffix_common_to_all_files(names, expected):
    files = PredictionIndex(Path("out"), names).find_files([Path("data/hall/rgb/a.jpg")])
    assert files == [Path("out", name) for name in expected]


@pytest.mark.parametrize(
    ("names", "expected"),
    [(["00010.npy"], ["00010.npy"]), (["10.npy", "010.npy"], ["010.npy"]), (["011.npy", "021.npy"], [])],
)
def test_index_ignores_frame_number_padding(names, expected):
    files = PredictionIndex(Path("out"), names).find_files([Path("rgb/IMG_010.jpg")])
    assert files == [Path("out", name) for name in expected]


def test_index_keeps_timestamp_zeros():
    names = PredictionIndex(Path("out"), ["0.033.npy", "0.330.npy", "1.033.npy", "0.33.npy"])
    assert names.find_files([Path("take_1/rgb/0.033.jpg")]) == [Path("out/0.033.npy")]
