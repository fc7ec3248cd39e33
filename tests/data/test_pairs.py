import pickle
import shutil

import numpy as np
import pytest
from PIL import Image

from sigmadepth.common.errors import InputError
from sigmadepth.data.pairs import load_pairs, read_pair
from sigmadepth.data.validation.survey import scan_dataset


@pytest.mark.parametrize(
    ("rgb", "depth"),
    [
        ("rgb/{}.png", "depth/{}.png"),
        ("Images/IMG_{}.JPG", "Depth maps/IMG_{}.PNG"),
        ("hall/color/{}.jpg", "hall/gt/depth_{}.npy"),
        ("{}_rgb.png", "{}_depth.npy"),
        ("frame-{}.color.jpg", "frame-{}.depth.png"),
        ("{}-opaque-rgb-img.jpg", "{}-opaque-depth-img.tif"),
        ("{}.jpg", "{}.png"),
        ("depth_set/{}.png", "depth_set/{}_depth.png"),
    ],
)
def test_load_pairs_matches_names(tmp_path, save, save_pair, photo, rgb, depth):
    for number in (1, 2, 10):
        save_pair(rgb.format(number), depth.format(number))
    for stray in ["labels/1.png", "overview.jpg", "._1.png"]:
        save(stray, photo)
    pairs = load_pairs(tmp_path, depth_scale=1000)
    expected = [(tmp_path / rgb.format(number), tmp_path / depth.format(number)) for number in (1, 2, 10)]
    assert [(pair.rgb, pair.depth) for pair in pairs] == expected
    assert "skipped 2 file(s)" in pairs.notes[0]


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ("rgb/hall.png", r"hall\.png: has no depth file"),
        ("depth/2.npy", r"2\.npy: has no image file"),
        ("depth/1.png", "cannot determine which"),
    ],
)
def test_load_pairs_rejects_missing_or_duplicate_file(tmp_path, save, save_pair, photo, extra, cause):
    save_pair("rgb/1.png", "depth/1.npy")
    save(extra, photo if extra.startswith("rgb") else np.full((12, 16), 1000, np.uint16))
    with pytest.raises(InputError, match=cause):
        load_pairs(tmp_path)


def test_load_pairs_rejects_empty_or_multi_split_directory(tmp_path, save_pair):
    with pytest.raises(InputError, match="no pairs"):
        load_pairs(tmp_path)
    with pytest.raises(InputError, match="no such list or directory"):
        load_pairs(tmp_path / "gone")
    for split in ("train", "test"):
        save_pair(f"{split}/1.png", f"{split}/1.npy")
    with pytest.raises(InputError, match=r"several splits \(test, train\)"):
        load_pairs(tmp_path)
    assert len(load_pairs(tmp_path / "train")) == 1


@pytest.mark.parametrize("split", ["train", "training", "val", "test"])
def test_scene_name_omits_only_split_directory(tmp_path, save_pair, split):
    scenes = [f"{split}station", f"{split}yard"]
    for scene in scenes:
        save_pair(f"{split}/{scene}/1.png", f"{split}/{scene}/1.npy")
    assert load_pairs(tmp_path).scenes == scenes


def test_blocks_are_independent_of_list_order(save):
    order = np.random.default_rng(0).permutation(100)
    pairs = load_pairs(save("list.txt", "".join(f"f{n}.jpg f{n}.npy\n" for n in order)))
    assert pairs.scenes == [f"block {n // 5 + 1}" for n in order]
    assert "blocks" in pairs.scene_source
    part = pickle.loads(pickle.dumps(pairs.subset(np.array([7, 3]))))
    assert list(part) == [pairs[7], pairs[3]]


def test_pair_content_depends_on_values_not_paths(tmp_path, save, save_pair, metres):
    for number in (1, 2):
        save_pair(f"set/{number}.png", f"set/{number}.npy")
    copy = shutil.copytree(tmp_path / "set", tmp_path / "copy", copy_function=shutil.copyfile)
    original = scan_dataset(load_pairs(tmp_path / "set"))
    assert scan_dataset(load_pairs(copy)) == original
    changed = [scan_dataset(load_pairs(copy, depth_scale=2)), scan_dataset(load_pairs(copy)[:1])]
    changed.append(scan_dataset(load_pairs(copy, max_depth=5)))
    metres[6, 6] += 1
    save("copy/2.npy", metres)
    assert len(set(map(tuple, [original, *changed, scan_dataset(load_pairs(copy))]))) == 5


def test_read_pair_resizes_depth_without_interpolation(tmp_path, save, photo, metres):
    save("a.png", photo.repeat(3, 0).repeat(3, 1))
    save("a.npy", metres)
    np.testing.assert_array_equal(read_pair(load_pairs(tmp_path)[0])[1], metres.repeat(3, 0).repeat(3, 1))


@pytest.mark.parametrize(
    ("image_size", "depth_size", "fits"),
    [((968, 1296), (480, 640), True), ((480, 640), (426, 560), False), ((48, 64), (64, 48), False)],
)
def test_read_pair_requires_equal_aspect_ratio(tmp_path, save, image_size, depth_size, fits):
    save("a.png", np.zeros(image_size, np.uint8))
    save("a.npy", np.full(depth_size, 2.0))
    (pair,) = load_pairs(tmp_path)
    if fits:
        assert read_pair(pair)[1].shape == image_size
    else:
        with pytest.raises(InputError, match="another aspect ratio"):
            read_pair(pair)


def build_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("depth_turns", [0, 1])
def test_read_pair_infers_depth_orientation_at_90_degrees(tmp_path, save, photo, metres, depth_turns):
    save("a.png", np.rot90(photo), exif=build_exif(6))
    save("a.npy", np.rot90(metres, depth_turns))
    np.testing.assert_equal(read_pair(load_pairs(tmp_path)[0]), (photo, metres))


def test_read_pair_requires_depth_orientation_at_180_degrees(tmp_path, save, photo, metres):
    save("a.png", np.rot90(photo, 2), exif=build_exif(3))
    save("a.npy", np.rot90(metres, 2))
    with pytest.raises(InputError, match="matches both orientations"):
        read_pair(load_pairs(tmp_path)[0])
    pairs = load_pairs(save("a.csv", "rgb,depth,depth_orientation\na.png,a.npy,stored\na.png,a.npy,upright"))
    np.testing.assert_equal(read_pair(pairs[0]), (photo, metres))
    np.testing.assert_equal(read_pair(pairs[1]), (photo, np.rot90(metres, 2)))


@pytest.mark.parametrize(("images", "blocks"), [(7, 7), (60, 20), (300, 60), (3000, 100)])
def test_block_count_scales_with_list_length(save, images, blocks):
    pairs = load_pairs(save("list.txt", "".join(f"{n}.jpg {n}.npy\n" for n in range(images))))
    assert len(set(pairs.scenes)) == blocks


@pytest.mark.parametrize(
    ("depth", "is_refused"),
    [
        ("disp_occ_0/a.png", True),
        ("inv_depth/a.npy", True),
        ("a_inv_depth.npy", True),
        ("disp_test/a_depth.npy", False),
    ],
)
def test_disparity_is_detected_by_directory_name(save, save_pair, metres, depth, is_refused):
    save_pair("a.jpg", depth, 256)
    (pair,) = load_pairs(save("list.csv", f"a.jpg,{depth}"), layout="kitti")
    if is_refused:
        with pytest.raises(InputError, match="is named as disparity"):
            read_pair(pair)
    else:
        np.testing.assert_array_equal(read_pair(pair)[1], metres)
