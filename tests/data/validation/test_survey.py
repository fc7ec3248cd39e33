"""The scan cache skips unchanged files, and is invalidated by any change."""

import json
import os
import time

import numpy as np
import pytest
from PIL import Image

from sigmadepth.data.pairs import load_pairs
from sigmadepth.data.validation import survey as module
from sigmadepth.data.validation.survey import ScanCache, scan_dataset
from sigmadepth.train.pipeline import train

pytestmark = pytest.mark.skipif(os.name != "posix", reason="other systems read every file")


@pytest.fixture
def reads(monkeypatch):
    names, read = [], module.read_unresized
    monkeypatch.setattr(
        module, "read_unresized", lambda pair, **options: names.append(pair.name) or read(pair, **options)
    )
    monkeypatch.setattr(module, "MIN_AGE_SECONDS", 0)
    return names


@pytest.fixture
def scan_with_cache(tmp_path):
    def run(pairs):
        cache = ScanCache(tmp_path / "survey.json")
        contents = scan_dataset(pairs, cache)
        cache.save()
        return contents

    return run


def test_cache_rereads_only_changed_files(rooms_copy, reads, scan_with_cache):
    pairs = load_pairs(rooms_copy)[:6]
    for pair in pairs:
        Image.open(pair.rgb).save(pair.rgb, "BMP")  # so that any content has the same size
    first = scan_with_cache(pairs)
    assert scan_with_cache(pairs) == first and len(reads) == 6
    time.sleep(0.05)
    state = pairs[0].rgb.stat()
    pairs[0].rgb.write_bytes(pairs[5].rgb.read_bytes())
    os.utime(pairs[0].rgb, ns=(state.st_atime_ns, state.st_mtime_ns))
    pairs[1].depth.write_bytes(pairs[5].depth.read_bytes())
    changed = scan_with_cache(pairs)
    assert sorted(reads[6:]) == [pairs[0].name, pairs[1].name] and first != changed == scan_dataset(pairs)


def test_cache_key_includes_options_and_mask(tmp_path, reads, scan_with_cache):
    Image.new("RGB", (32, 24)).save(tmp_path / "a.png")
    np.save(tmp_path / "a_depth.npy", np.linspace(1, 4, 24 * 32, dtype="f4").reshape(24, 32))
    (listing := tmp_path / "list.csv").write_text("rgb,depth\na.png,a_depth.npy")
    results = [
        scan_with_cache(load_pairs(listing, **options))
        for options in ({"max_depth": 3}, {"depth_scale": 2}, {})
    ]
    np.save(tmp_path / "a_depth_mask.npy", np.tri(24, 32))
    assert len({content.depth for [content] in [*results, scan_with_cache(load_pairs(listing))]}) == 4


def test_cache_never_returns_stale_camera(tmp_path, save, save_pair, reads, scan_with_cache):
    def scan_focal(fov_cell="", **options):
        source = save("list.csv", f"rgb,depth,fov\ncolor/a.png,a.npy,{fov_cell}")
        [content] = scan_with_cache(load_pairs(source, **options))
        return content.focal and round(content.focal[0], 6)

    save_pair("color/a.png", "a.npy")
    assert [scan_focal(), scan_focal(fov=90), scan_focal(), scan_focal(90)] == [None, 8, None, 8]
    for width, height, focal in [(32, 24, 16), (64, 48, 8)]:
        assert scan_focal(intrinsics=(32, 32, 15, 11, width, height)) == focal
    for width, height, focal in [(32, 24, 16), (128, 96, 4)]:
        calibration = {"intrinsics": [32, 32, 15, 11], "width": width, "height": height}
        file = save("intrinsic.json", json.dumps(calibration))
        assert scan_focal() == focal
    read_count = len(reads)
    assert scan_focal() == 4 and len(reads) == read_count
    file.unlink()
    assert scan_focal() is None


def test_cache_without_camera_fields_is_replaced(tmp_path, pairs, reads, scan_with_cache):
    expected = scan_with_cache(pairs[:2])
    file = tmp_path / "survey.json"
    records = json.loads(file.read_text())
    file.write_text(json.dumps({key: [content[:6], frame] for key, (content, frame) in records.items()}))
    assert scan_with_cache(pairs[:2]) == expected and len(reads) == 4


def test_cache_ignores_corrupted_file_and_recent_inputs(
    rooms_copy, reads, scan_with_cache, tmp_path, monkeypatch
):
    pairs = load_pairs(rooms_copy)[:2]
    first = scan_with_cache(pairs)
    (tmp_path / "survey.json").write_bytes((tmp_path / "survey.json").read_bytes()[:-9])
    assert scan_with_cache(pairs) == first and len(reads) == 4
    monkeypatch.setattr(module, "MIN_AGE_SECONDS", 3600)
    assert scan_with_cache(pairs) == scan_with_cache(pairs) == first and len(reads) == 8


def test_restarted_training_uses_cache(pairs, quick_config, base_only_settings, reads, tmp_path):
    for steps in (1, 1, 2):
        train(
            pairs[:10],
            tmp_path / "run",
            quick_config(**base_only_settings, base={"training": {"max_steps": steps}}),
        )
    assert len(reads) == 10
