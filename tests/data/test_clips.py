"""Loading clips and splitting them into triplets."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sigmadepth.common.errors import InputError
from sigmadepth.data.cameras.intrinsics import Intrinsics
from sigmadepth.data.clips import Clip, compute_fingerprint, create_triplets, load_clips, split_clips

CAMERA = Intrinsics(30, 28, 15.5, 11)


def write_clip(directory, count=3, intrinsics="30 28 15.5 11", name="intrinsics.txt"):
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        Image.new("RGB", (32, 24), (index, 0, 0)).save(directory / f"frame-{index}.color.png")
    (directory / name).write_text(intrinsics)
    return directory


def create_clip(count, name="clip"):
    return Clip(Path(name), tuple(Path(name, str(index)) for index in range(count)), (24, 32), CAMERA)


def test_load_clips_sorts_frames_and_skips_depth_maps(tmp_path):
    write_clip(tmp_path / "a", 11)
    Image.fromarray(np.ones((24, 32), np.uint16)).save(tmp_path / "a" / "frame-0.depth.png")
    write_clip(tmp_path / "more" / "b", intrinsics="30 0 15.5\n0 28 11\n0 0 1", name="camera-intrinsics.txt")
    write_clip(tmp_path / "more" / "c", intrinsics="30, 28, 15.5, 11\n")
    clips = load_clips([tmp_path, tmp_path / "a"])
    assert [(c.directory.name, c.size, c.intrinsics) for c in clips] == [(n, (24, 32), CAMERA) for n in "abc"]
    assert [frame.name for frame in clips[0].frames] == [f"frame-{i}.color.png" for i in range(11)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("30 28 15.5", "fx,fy,cx,cy"),
        ("0.58 1.92 0.5 0.5", "in pixels"),
        ("K: [30, 0, 15.5, 0, 28, 11, 0, 0, 1]\nD: [-0.2, 0.05, 0, 0]", "distortion"),
        ("585 585 320 240", "another resolution or orientation than 32×24"),
    ],
)
def test_load_clips_rejects_invalid_intrinsics(text, message, tmp_path):
    with pytest.raises(InputError, match=rf"intrinsics\.txt: .*{message}"):
        load_clips([write_clip(tmp_path, intrinsics=text)])


def test_load_clips_rejects_invalid_directories(tmp_path):
    with pytest.raises(InputError, match="holds no images"):
        load_clips([tmp_path])
    with pytest.raises(InputError, match="gone: no such"):
        load_clips([tmp_path / "gone"])
    write_clip(tmp_path, name="camera.txt")
    with pytest.raises(InputError, match=r"camera\.txt: is a file"):
        load_clips([tmp_path / "camera.txt"])
    with pytest.raises(InputError, match=r"no intrinsics\.txt"):
        load_clips([tmp_path])
    write_clip(tmp_path)
    Image.new("RGB", (16, 12)).save(tmp_path / "frame-2.color.png")
    with pytest.raises(InputError, match=r"frame-2\.color\.png: is 16×12"):
        load_clips([tmp_path])


def test_triplets_do_not_cross_clips():
    actual = create_triplets([create_clip(6, "a"), create_clip(5, "b")], gap=2)
    assert [" ".join(f.as_posix() for f in triplet.frames) for triplet in actual] == [
        "a/0 a/2 a/4",
        "a/1 a/3 a/5",
        "b/0 b/2 b/4",
    ]


def test_split_clips_partitions_frames():
    random = np.random.default_rng(0)
    for _ in range(200):
        gap, fraction = int(random.integers(1, 4)), random.uniform(0.05, 0.5)
        counts = random.integers(2 * gap + 1, 60, random.integers(2, 6))
        clips = [create_clip(count, str(index)) for index, count in enumerate(counts)]
        parts = split_clips(clips, fraction, gap)
        frames = [frame for part in parts for clip in part for frame in clip.frames]
        assert sorted(frames) == sorted(frame for clip in clips for frame in clip.frames)
        assert all(part and all(create_triplets([clip], gap) for clip in part) for part in parts)


def test_split_clips_holds_out_tails_and_whole_short_clips():
    clips = [create_clip(50, "long"), *(create_clip(5, name) for name in "abcd")]
    _, held_out = split_clips(clips, 0.2, gap=1)
    assert [clip.frames for clip in held_out] == [clips[0].frames[40:], clips[4].frames]


def test_split_clips_rejects_too_few_frames():
    with pytest.raises(InputError, match="has 4 frames; gap=2 needs 5"):
        split_clips([create_clip(4)], 0.2, gap=2)
    with pytest.raises(InputError, match="expected at least 8"):
        split_clips([create_clip(7)], 0.2, gap=1)
    assert [len(part[0].frames) for part in split_clips([create_clip(8)], 0.2, gap=1)] == [5, 3]


def test_fingerprint_depends_only_on_content(tmp_path):
    original = compute_fingerprint(load_clips([write_clip(tmp_path / "a")]))
    moved = shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert compute_fingerprint(load_clips([moved])) == original
    Image.new("RGB", (32, 24), "white").save(moved / "frame-1.color.png")
    assert compute_fingerprint(load_clips([moved])) != original
    assert compute_fingerprint(load_clips([write_clip(moved, intrinsics="31 28 15.5 11")])) != original


def test_fingerprint_matches_stored_runs(tmp_path):
    frame = tmp_path / "0.png"
    frame.write_bytes(b"frame")
    lens = Intrinsics.parse("30.1 28 15.3 11.1").get_intrinsics(24, 32)
    expected = hashlib.sha256(
        b"Intrinsics(fx=30.1, fy=28.0, cx=15.3, cy=11.1)" + hashlib.sha256(b"frame").digest()
    )
    assert compute_fingerprint([Clip(tmp_path, (frame,), (24, 32), lens)]) == expected.hexdigest()
