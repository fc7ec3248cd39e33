"""Format 1 stored no split. The expected values here are what sigmadepth 0.1.0 computed for these files."""

from pathlib import Path

import numpy as np
import pytest

from sigmadepth.common.errors import InputError
from sigmadepth.data.pairs import load_pairs
from sigmadepth.data.validation.survey import scan_dataset
from sigmadepth.store.config import Config
from sigmadepth.store.format1 import compute_list_fingerprint, recover_split, regroup_blocks
from sigmadepth.store.run import Run

EXPECTED_SPLITS = {
    "list.csv": (
        "96e980197334397704d91b0a617b6ebefe2f29c39e605e63ef0762561a198f9f",
        [4, 7, 9, 19, 22, 24, 34, 37, 39],
    ),
    ".": (
        "305a268352c67cb472a8cd8bcb6530e1b452300697c55e8b68f54b306189099b",
        [9, 10, 11, 16, 17, 34, 35, 41, 42],
    ),
}


def write_pairs(directory):
    """Write 45 pairs in formats with library-independent bytes, and a list that assigns their scenes."""
    rows = ["rgb,depth,category,scene"]
    for index in range(45):
        pixels = bytes((index * 37 + offset * offset * (index + 3)) % 256 for offset in range(8 * 8 * 3))
        (directory / f"{index}_rgb.ppm").write_bytes(b"P6 8 8 255\n" + pixels)
        depth = np.linspace(1, 2 + index, 64, dtype="<f4").round(2)
        (directory / f"{index}_depth.pfm").write_bytes(b"Pf\n8 8\n-1.0\n" + depth.tobytes())
        rows.append(f"{index}_rgb.ppm,{index}_depth.pfm,kitchen,room {index * 7 % 15}")
    (directory / "list.csv").write_text("\n".join(rows))


@pytest.mark.parametrize("source", EXPECTED_SPLITS)
def test_recover_split_requires_identical_list(source, tmp_path):
    write_pairs(tmp_path)
    fingerprint, held_out = EXPECTED_SPLITS[source]
    config = Config(split={"held_out": 0.2})
    pairs = load_pairs(tmp_path / source)
    split = recover_split(config, fingerprint, pairs, scan_dataset(pairs))
    assert [pairs[index].rgb.name for index in split.get_indices("held_out")] == [
        f"{index}_rgb.ppm" for index in held_out
    ]
    with pytest.raises(InputError, match="in another order"):
        recover_split(config, fingerprint, pairs[::-1], scan_dataset(pairs[::-1]))


def test_regrouped_blocks_reproduce_fingerprint(tmp_path):
    for name in (f"{number}.{suffix}" for number in range(150) for suffix in ("jpg", "npy")):
        (tmp_path / name).write_text(name)
    pairs = regroup_blocks(load_pairs(tmp_path, depth_scale=1000))
    assert pairs.scenes == [f"block {number * 20 // 150 + 1}" for number in range(150)]
    assert (
        compute_list_fingerprint(pairs) == "75a91abf060c047c31b41aa50f6d05d2ab73ccba4d27ea5fbc89ed71f4836395"
    )


@pytest.mark.parametrize(
    ("fixture", "message"), [("format1", "same list"), ("format3_trained", "no split.json")]
)
def test_missing_split_is_recovered_only_for_format1(fixture, message, tmp_path):
    write_pairs(tmp_path)
    pairs = load_pairs(tmp_path / "list.csv")
    run = Run.open(Path(__file__).parents[1] / "fixtures" / fixture / "run")
    with pytest.raises(InputError, match=message):
        Run(tmp_path, run.config, run.manifest).load_split(pairs, scan_dataset(pairs))


def test_migration_preserves_bayescap_head():
    run = Run.open(Path(__file__).parents[1] / "fixtures/format1/run")
    assert run.manifest.detectors["bayescap"].settings.bayescap.head == "paper"
