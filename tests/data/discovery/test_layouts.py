# ruff: noqa: E501 (the table of layouts reads best with a row on each line)
import typing

import numpy as np
import pytest
import scipy.io
import torch

from sigmadepth.cli.options import LayoutName
from sigmadepth.common.errors import InputError
from sigmadepth.data.discovery.layouts import LAYOUTS
from sigmadepth.data.pairs import load_pairs, read_pair
from sigmadepth.data.protocol import Protocol

DRIVE = "2011_09_26_drive_{0}_sync"
KITTI = (
    f"2011_09_26/{DRIVE}/image_02/data/0000000005.png",
    f"train/{DRIVE}/proj_depth/groundtruth/image_02/0000000005.png",
)
NYU = "sync/living_room_{0}b/rgb_00045.jpg", "sync/living_room_{0}b/sync_depth_00045.png"


@pytest.mark.parametrize(
    ("layout", "names", "scale", "row", "scene"),
    [
        ("nyu", NYU, 1000, None, "living_room_0001"),
        ("nyu", NYU, 1000, "/living_room_{0}b/rgb_00045.jpg /living_room_{0}b/sync_depth_00045.png 518.8", "living_room_0001"),
        ("cil", ("train/sample_{0}_rgb.png", "train/sample_{0}_depth.npy"), 1, "sample_{0}_rgb.png sample_{0}_depth.npy", "block 1"),
        ("kitti", KITTI, 256, None, "2011_09_26_drive_0001"),
        ("kitti", KITTI, 256, f"{KITTI[0]} None 721.5\n{KITTI[0]} {KITTI[1][6:]} 721.5", "2011_09_26_drive_0001"),
        ("kitti-selfsup", KITTI, 256, f"2011_09_26/{DRIVE} 5 l\n2011_09_26/{DRIVE} 0 r", "2011_09_26_drive_0001"),
        ("vkitti", ("Scene{1}/fog/frames/rgb/Camera_0/rgb_00000.jpg", "Scene{1}/fog/frames/depth/Camera_0/depth_00000.png"), 100, None, "Scene01"),
        ("tum", ("desk{1}/rgb/1305031102.175304.png", "desk{1}/depth/1305031102.160407.png"), 5000, None, "desk01/rgb"),
        ("scannet", ("scene{0}_02/color/0.jpg", "scene{0}_02/depth/0.png"), 1000, None, "scene0001"),
        ("arkitscenes", ("Training/4{0}/lowres_wide/4{0}_305.377.png", "Training/4{0}/lowres_depth/4{0}_305.378.png"), 1000, None, "40001"),
        ("arkitscenes-highres", ("4{0}/wide/4{0}_305.377.png", "4{0}/highres_depth/4{0}_305.377.png"), 1000, None, "40001"),
        ("diode", ("scene_{0}/scan_1/x_indoors.png", "scene_{0}/scan_1/x_indoors_depth.npy"), 1, None, "scene_0001"),
    ],
)  # fmt: skip
def test_layout_loads_directory_and_list(tmp_path, save, save_pair, metres, layout, names, scale, row, scene):
    numbers = [("0001", "01"), ("0002", "02")]
    for number in numbers:
        save_pair(*(name.format(*number) for name in names), scale)
    source = save("list.txt", "\n".join(row.format(*number) for number in numbers)) if row else tmp_path
    pairs = load_pairs(source, layout=layout)
    assert (len(set(pairs.scenes)), len(pairs), pairs.scenes[0]) == (2, 2, scene)
    assert pairs.categories[0] == ("living_room" if layout == "nyu" else None)
    np.testing.assert_array_equal(read_pair(pairs[1])[1], metres)


def test_kitti_cropped_selection_uses_ground_truth(tmp_path, save_pair):
    name = "val_selection_cropped/{0}/2011_09_26_drive_000{1}_sync_{0}_000000000{1}_image_0{1}.png"
    for number in (2, 3):
        for stream in ("groundtruth_depth", "velodyne_raw"):
            save_pair(name.format("image", number), name.format(stream, number), 256)
    pairs = load_pairs(tmp_path, layout="kitti")
    assert [pair.depth for pair in pairs] == [tmp_path / name.format("groundtruth_depth", n) for n in (2, 3)]
    assert pairs.scenes == ["2011_09_26_drive_0002", "2011_09_26_drive_0003"]


def test_densedepth_reads_8_bit_and_millimetre_depth(save, save_pair, photo, metres):
    train = "data/nyu2_train/kitchen_0028a_out/1"
    save(f"{train}.jpg", photo)
    save(f"{train}.png", np.full((12, 16), 51, np.uint8))
    save_pair("data/nyu2_test/0_colors.png", "data/nyu2_test/0_depth.png")
    text = f"{train}.jpg,{train}.png\ndata/nyu2_test/0_colors.png,data/nyu2_test/0_depth.png"
    pairs = load_pairs(save("data/nyu2.csv", text), layout="nyu-densedepth")
    assert pairs.categories == ["kitchen", None]
    assert (read_pair(pairs[0])[1] == 2).all()
    np.testing.assert_array_equal(read_pair(pairs[1])[1], metres)


def test_nyu_h5_reads_image_and_depth_from_one_file(tmp_path, photo, metres):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "00001.h5", "w") as file:
        file.update(rgb=photo.transpose(2, 0, 1), depth=metres)
    np.testing.assert_equal(read_pair(load_pairs(tmp_path, layout="nyu-h5")[0]), (photo, metres))


def test_nyu_mat_reads_frames_and_splits(tmp_path, photo, metres):
    h5py = pytest.importorskip("h5py")
    path = tmp_path / "labeled.mat"
    with h5py.File(path, "w") as file:
        file["images"] = np.stack([photo.T] * 3)
        file["rawDepths"] = np.stack([metres.T * factor for factor in (1, 2, 3)])
        file["depths"] = np.ones((3, 16, 12))
        texts = {"scenes": ["hall_0001a", "hall_0001b", "den_0001"], "sceneTypes": ["hall", "hall", "den"]}
        for name, values in texts.items():
            cells = [
                file.create_dataset(f"#refs#/{name}{i}", data=[[ord(c)] for c in v])
                for i, v in enumerate(values)
            ]
            file.create_dataset(name, data=[[cell.ref for cell in cells]], dtype=h5py.ref_dtype)
    scipy.io.savemat(tmp_path / "splits.mat", {"trainNdxs": [[1], [2]], "testNdxs": [[3]]})
    assert load_pairs(path, layout="nyu-mat").scenes == ["hall_0001", "hall_0001", "den_0001"]
    assert load_pairs(path, layout="nyu-mat-train").categories == ["hall", "hall"]
    (pair,) = load_pairs(path, layout="nyu-mat-test")
    np.testing.assert_equal(read_pair(pair), (photo, metres * 3))
    with pytest.raises(InputError, match="nyu-mat-train"):
        load_pairs(path)


def test_sunrgbd_rotates_bits_and_reads_category(tmp_path, save, photo):
    save("kv2/a/image/0000144.jpg", photo)
    # 2 m, and 8.2 m, whose top bit has come round to the bottom.
    save("kv2/a/depth/0000145.png", np.tile(np.array([16000, 65], np.uint16), (12, 8)))
    save("kv2/a/depth_bfx/0000145.png", np.ones((12, 16), np.uint16))
    save("kv2/a/scene.txt", "office")
    (pair,) = load_pairs(tmp_path, layout="sunrgbd")
    assert pair.category == "office"
    assert read_pair(pair)[1][0, :2].tolist() == pytest.approx([2, 8.2])


def test_tum_skips_frames_outside_time_tolerance(tmp_path, save_pair):
    save_pair("rgb/10.000.png", "depth/10.015.png")
    save_pair("rgb/10.100.png", "depth/9.990.png")
    assert [(p.rgb.name, p.depth.name) for p in load_pairs(tmp_path, layout="tum")] == [
        ("10.000.png", "9.990.png")
    ]


def test_diode_mask_applies_without_layout(tmp_path, save, save_pair, metres):
    save_pair("x.png", "x_depth.npy")
    save("x_depth_mask.npy", (metres < 3).astype(np.float32))
    np.testing.assert_array_equal(read_pair(load_pairs(tmp_path)[0])[1], metres * (metres < 3))


def test_middlebury_converts_disparity_to_metres(tmp_path, save, photo):
    save("bike/im0.png", photo)
    save("bike/disp0GT.pfm", np.tile(np.array([70, np.inf], np.float32), (12, 8)))
    save("bike/calib.txt", "cam0=[1000 0 8; 0 1000 6; 0 0 1]\ndoffs=30\nbaseline=200\nwidth=16\n")
    assert read_pair(load_pairs(tmp_path, layout="middlebury")[0])[1][0, :2].tolist() == [2, 0]


@pytest.mark.parametrize(
    ("layout", "size", "box"),
    [
        ("nyu", (480, 640), (45, 471, 41, 601)),
        ("nyu", (426, 560), (0, 426, 0, 560)),
        ("kitti", (375, 1242), (153, 371, 44, 1197)),
        ("kitti-eigen", (375, 1242), (153, 371, 44, 1197)),
        ("kitti-selfsup", (375, 1242), (0, 375, 0, 1242)),
        ("cil", (426, 560), (0, 426, 0, 560)),
    ],
)
def test_protocol_applies_published_crop(layout, size, box):
    expected = torch.zeros(size)
    expected[box[0] : box[1], box[2] : box[3]] = 1
    assert torch.equal(LAYOUTS[layout].protocol.mask_target(torch.ones(size)), expected)


def test_protocol_masks_depth_range():
    target = torch.tensor([[2.0, 6, 0, 11]])
    assert Protocol(0.001, 10).mask_target(target).tolist() == [[2, 6, 0, 0]]
    assert torch.equal(Protocol().mask_target(target), target)


def test_help_and_error_list_all_layouts(tmp_path):
    listed = typing.get_args(LayoutName)[1].help.split(": ")[1].replace(" or", ",").rstrip(".").split(", ")
    assert listed == list(LAYOUTS)
    with pytest.raises(InputError, match=", ".join(LAYOUTS)):
        load_pairs(tmp_path, layout="kity")


def test_layout_repr_matches_format_1():
    assert repr(LAYOUTS["diode-outdoor"].encoding) == repr(LAYOUTS["cil"].encoding)
    scaled = repr(LAYOUTS["kitti"].protocol).replace("median_scaling=False", "median_scaling=True")
    assert repr(LAYOUTS["kitti-selfsup"].protocol) == scaled


def test_diode_outdoor_accepts_large_depth(tmp_path, save, photo, metres):
    save("x.png", photo)
    save("x_depth.npy", metres * 40)
    np.testing.assert_array_equal(read_pair(load_pairs(tmp_path, layout="diode-outdoor")[0])[1], metres * 40)


def test_kitti_eigen_projects_raw_scans(tmp_path, save, photo):
    drive = f"2011_09_26/{DRIVE.format('0001')}"
    save(f"{drive}/image_02/data/0000000005.png", photo)
    save(
        "2011_09_26/calib_cam_to_cam.txt",
        "calib_time: 09-Jan-2012 13:57:47\nS_rect_02: 1.6e+01 1.2e+01\nR_rect_00: 1 0 0 0 1 0 0 0 1\nP_rect_02: 10 0 8 0 0 10 6 0 0 0 1 0\n",
    )
    save("2011_09_26/calib_velo_to_cam.txt", "R: 0 -1 0 0 0 -1 1 0 0\nT: 0 0 -0.25\n")
    # Forward, left and up: a point with another behind it, one to the lower right, and two out of view.
    points = [[10.25, 0, 0, 1], [20, 0, 0, 1], [5.25, -2, -1, 1], [-5, 0, 0, 1], [5, 50, 0, 1]]
    save(f"{drive}/velodyne_points/data/0000000005.bin", "").write_bytes(np.array(points, "<f4").tobytes())
    expected = np.zeros((12, 16))
    expected[5, 7], expected[7, 11] = 10.25, 5.25
    (pair,) = load_pairs(save("test_files.txt", f"{drive} 0000000005 l"), layout="kitti-eigen")
    np.testing.assert_array_equal(read_pair(pair)[1], expected)
    with pytest.raises(InputError, match="expects a Monodepth2 list"):
        load_pairs(save("bts.txt", "a.png a_depth.png"), layout="kitti-eigen")


@pytest.mark.parametrize("layout", ["hypersim", None])
@pytest.mark.parametrize(("half_width", "shift"), [(3**-0.5, 0), (0.9, 0.3)])
def test_hypersim_converts_ray_distance_to_depth(tmp_path, save, photo, layout, half_width, shift):
    h5py = pytest.importorskip("h5py")
    right, up = np.meshgrid(
        np.arange(-7.5, 8) / 8 * half_width, np.arange(5.5, -6, -1) / 8 * half_width + shift
    )
    camera = tmp_path / "ai_001_002/images/scene_cam_00"
    for frame in ("0000", "0001"):
        save(f"{camera}_final_preview/frame.{frame}.tonemap.jpg", photo)
        with h5py.File(save(f"{camera}_geometry_hdf5/frame.{frame}.depth_meters.hdf5", ""), "w") as file:
            file["dataset"] = 3 * np.sqrt(1 + right**2 + up**2)
    if shift:
        header = ",".join(f"M_cam_from_uv_{row}{column}" for row in "012" for column in "012")
        save("metadata_camera_parameters.csv", f"scene_name,{header}\nai_001_002,0.9,0,0,0,0.675,0.3,0,0,-1")
    np.testing.assert_allclose(read_pair(load_pairs(tmp_path, layout=layout)[1])[1], 3, rtol=1e-6)


def test_ray_distance_file_is_rejected(tmp_path, save_pair):
    for number in (1, 2):
        save_pair(f"rgb_{number}.png", f"distance_to_camera_{number}.npy")
    with pytest.raises(InputError, match="along its axis"):
        read_pair(load_pairs(tmp_path)[0])


def test_sunrgbd_without_layout_is_rejected(tmp_path, save_pair):
    for directory in ("depth", "depth_bfx"):
        save_pair("room/image/1.jpg", f"room/{directory}/1.png", 8000)
    with pytest.raises(InputError, match="--layout sunrgbd"):
        read_pair(load_pairs(tmp_path, depth_scale=1000)[0])
