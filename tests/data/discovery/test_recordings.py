# ruff: noqa: E501 (the tables of names read best with a row on each line)
from fractions import Fraction

import numpy as np
import pytest

from sigmadepth.common.errors import InputError
from sigmadepth.data.pairs import load_pairs, read_pair


@pytest.fixture
def write_series(save, photo, metres):
    """Write a series for each pattern: in colour, in grey of 8 bits, or in millimetres."""
    pixels = {"colour": photo, "grey": photo[..., 0], "depth": (metres * 1000).astype(np.uint16)}

    def write(kind, pattern, numbers=(0, 1, 2)):
        names = [pattern.format(number) for number in numbers]
        for name in names:
            save(name, metres if name.endswith((".npy", ".pfm")) else pixels[kind])
        return names

    return write


def list_pairs(directory, **options):
    pairs = load_pairs(directory, depth_scale=1000, **options)
    return [(pair.name, pair.depth.relative_to(directory).as_posix()) for pair in pairs]


@pytest.mark.parametrize(
    ("rgb", "depth", "others"),
    [
        ("color/frame{:06}.jpg", "aligned_depth_to_color/frame{:06}.png", {}),
        ("camera/color/image_raw/{}.png", "camera/aligned_depth_to_color/image_raw/{}.png", {"camera/depth/image_rect_raw/{}.png": "depth", "camera/infra1/image_rect_raw/{}.png": "grey"}),
        ("_camera_rgb_image_color/{}.jpg", "_camera_depth_registered_image/{}.npy", {"_camera_ir_image/{}.png": "depth"}),
        ("left{:06}.png", "depth{:06}.png", {"right{:06}.png": "colour"}),
        ("zed/left/{}.png", "zed/depth/{}.pfm", {"zed/confidence/{}.pfm": "depth", "zed/depth/view_{}.png": "colour"}),
        ("lowres_wide/7_30{}.377.png", "lowres_depth/7_30{}.377.png", {"confidence/7_30{}.377.png": "grey", "wide/7_30{}.377.png": "colour", "highres_depth/7_30{}.377.png": "depth"}),
        ("frame-{:06}.color.jpg", "frame-{:06}.depth.pgm", {}),
        ("{}.jpg", "{}.pgm", {}),
        ("Bilder/{}_cam0.jpg", "Tiefe/{:04}_cam0.png", {"labels/{}.png": "depth"}),
        ("mono/{}.png", "tof/{}.png", {}),
        ("color/{}.png", "aligned_depth_to_color/{}.png", {"depth/{}.png": "depth"}),
        ("color_{}.png", "transformed_depth_{}.png", {"depth_{}.png": "depth"}),
        ("color_aligned_to_depth/{}.png", "depth/{}.png", {"color/{}.png": "colour"}),
        ("color/{}.png", "depth_raw/{}.png", {"depth/{}.png": "colour"}),
        ("color_{}.png", "depth_{}.npy", {"depth_{}.png": "colour"}),
        ("rgb/{}.png", "depth/{}.png", {"depth_vis/{}.png": "colour", "rgb_right/{}.png": "colour", "extra/shot{}.png": "colour", "extra/ids{}.png": "depth"}),
        ("keyframes/images/8123{}4567.jpg", "keyframes/depth/8123{}4567.png", {"keyframes/corrected_images/8123{}4567.jpg": "colour", "keyframes/confidence/8123{}4567.png": "grey"}),
        ("rgb/image_rect_color/{}.png", "depth/depth_registered/{}.png", {"left/image_rect_color/{}.png": "colour", "rgb_raw/image_raw_color/{}.png": "colour"}),
        ("color/{}.png", "transformed_depth/{}.png", {"depth/{}.png": "depth", "transformed_color/{}.png": "colour"}),
        ("transformed_color/{}.png", "depth/{}.png", {"color/{}.png": "colour", "ir/{}.png": "depth"}),
        ("rgb/image_raw/{}.png", "depth_to_rgb/image_raw/{}.png", {"depth/image_raw/{}.png": "depth", "rgb_to_depth/image_raw/{}.png": "colour"}),
        ("color/{}.png", "aligned_depth_to_color/{}.png", {"depth/{}.png": "depth", "color_aligned_to_depth/{}.png": "colour", "aligned_depth_to_infra1/{}.png": "depth"}),
        ("color/{}.png", "aligned_depth/{}.png", {"depth/{}.png": "depth", "aligned_color/{}.png": "colour"}),
        ("aligned_color/{}.png", "aligned_depth/{}.png", {}),
        ("rgb/{}.png", "depth/{}.png", {"left/{}.png": "grey", "right/{}.png": "grey"}),
    ],
)  # fmt: skip
@pytest.mark.parametrize("scenes", [[""], ["den/", "hall/"], ["take1/", "take2/"]])
def test_pairing_detects_camera_exports(tmp_path, write_series, rgb, depth, others, scenes):
    expected = []
    for scene in scenes:
        images = write_series("grey" if "mono" in rgb else "colour", scene + rgb)
        expected += zip(images, write_series("depth", scene + depth), strict=True)
        for pattern, kind in others.items():
            write_series(kind, scene + pattern)
    assert list_pairs(tmp_path) == expected
    pairs = load_pairs(tmp_path, depth_scale=1 if depth.endswith(("npy", "pfm")) else 1000)
    assert read_pair(pairs[-1])[1][0, 0] == 1
    assert len(set(pairs.scenes)) == (2 if scenes[0] else 3)


@pytest.mark.parametrize("pattern", ["{kind}/{scene}/{{}}.png", "{scene}_{kind}{{}}.png"])
def test_pairing_separates_scenes_in_one_directory(tmp_path, write_series, pattern):
    expected = []
    for scene in ("den", "hall", "take 1", "take 2"):
        images = write_series("colour", pattern.format(kind="left", scene=scene))
        expected += zip(images, write_series("depth", pattern.format(kind="depth", scene=scene)), strict=True)
    assert list_pairs(tmp_path) == expected


@pytest.mark.parametrize(
    "name",
    [
        lambda ms: f"{1616161616 + ms / 1000:.6f}",
        lambda ms: f"{ms / 1000:.3f}",
        lambda ms: f"{1616161616000 + ms}",
        lambda ms: f"{1616161616000 + ms}.25000",
        lambda ms: f"{(1616161616000 + ms) * 10**6}",
        lambda ms: f"{1616161616 + ms // 1000}_{ms % 1000 * 10**6}",
        lambda ms: f"{1616161616 + ms // 1000}_{ms % 1000}",
        lambda ms: f"2024-05-01_12-00-{ms / 1000:06.3f}",
        lambda ms: f"20240501_12000{ms // 1000}_{ms % 1000}",
        lambda ms: f"{ms // 33:04}_{1616161616000 + ms}",
        str,
    ],
)
def test_pairing_matches_nearest_timestamp_once(tmp_path, write_series, name):
    images = write_series("colour", "rgb/{}.png", map(name, [933, 967, 1000, 1033, 1067, 1100, 1133]))
    depths = write_series("depth", "depth/{}.png", map(name, [905, 937, 967, 1004, 1071, 1097]))
    layout = "milliseconds" if name is str else None
    assert sorted(list_pairs(tmp_path, layout=layout)) == sorted((images[i], depths[d]) for i, d in [(0, 1), (1, 2), (2, 3), (4, 4), (5, 5)])  # fmt: skip
    assert "skipped 3 file(s)" in load_pairs(tmp_path, layout=layout).notes[0]


@pytest.mark.parametrize(
    ("series", "cause"),
    [
        ([("colour", "left{}.png", range(5)), ("depth", "depth{}.png", range(4))], "neither the same numbers"),
        ([("colour", "left{}0.png", range(1, 6)), ("depth", "depth{}0.png", range(1, 5))], "neither the same numbers"),
        ([("colour", "rgb/IMG_{}.jpg", [1021, 1045, 1078, 1102]), ("depth", "depth/IMG_{}.png", [1021, 1052, 1085, 1130])], "has no"),
        ([("colour", "rgb/{}.png", [0, 10, 20]), ("depth", "depth/{}.png", [5, 15, 25])], "neither the same numbers"),
        ([("colour", "rgb/12_00_{}.png", ["01_100", "02_700", "03_400"]), ("depth", "depth/12_00_{}.png", ["01_404", "02_104", "03_704"])], "neither the same numbers"),
        ([("colour", "den/rgb/{}.png"), ("depth", "hall/depth/{}.png"), ("colour", "loft/rgb/{}.png"), ("depth", "loft/depth/{}.png")], "has no"),
        ([("colour", "{}hall/rgb/1.png", ["", "old_"]), ("colour", "old_hall/rgb/2.png"), ("depth", "hall/depth/1.png"), ("depth", "old_hall/depth/2.png")], "old_hall/rgb/1.png: has no"),
        ([("colour", "rgb/{}.000.png"), ("depth", "depth/{}.300.png")], "nor timestamps within"),
        ([("colour", "front/{}.png"), ("colour", "back/{}.png"), ("depth", "depth/{}.png")], r"cannot determine which of back/\*"),
        ([("colour", "wide/{}.png"), ("depth", "lowres_depth/{}.png"), ("depth", "highres_depth/{}.png")], "cannot determine"),
        ([("colour", "scene1/left{}.png"), ("depth", "scene2/depth{}.png")], "no pairs"),
        ([("colour", "right{}.png"), ("depth", "depth{}.png")], "no pairs"),
        ([("colour", "left{}.png"), ("depth", "infrared{}.png")], "no pairs"),
        ([("colour", "cat.png", [0]), ("depth", "dog_depth.png", [0])], "no pairs"),
        ([("colour", "left{}.png"), ("colour", "depth{}.png")], "colourised preview"),
        ([("colour", "rgb/IMG_00{}0.png", range(1, 6)), ("depth", "depth/IMG_00{}1.png", range(1, 6))], "neither the same numbers"),
        ([("colour", "rgb/cam0_{}.000.png"), ("depth", "depth/cam1_{}.001.png")], "neither the same numbers"),
        ([("colour", "color/image_raw/{}.png"), ("depth", "aligned_depth_to_infra1/image_raw/{}.png")], "no pairs"),
        ([("colour", "color/{}.png"), ("depth", "aligned_depth_to_infra1/{}.png")], "no pairs"),
        ([("colour", "color/image_raw/{}.png"), ("depth", "depth/image_rect_raw/{}.png")], "no pairs"),
        ([("colour", "ultrawide/7_30{}.377.png"), ("depth", "lowres_depth/7_30{}.377.png")], "no pairs"),
        ([("colour", "transformed_color/{}.png"), ("depth", "transformed_depth/{}.png")], "no pairs"),
        ([("colour", "color_aligned_to_depth/{}.png"), ("depth", "aligned_depth_to_color/{}.png")], "no pairs"),
        ([("colour", "color/{}.png"), ("depth", "depth/{}.png"), ("depth", "aligned_depth_to_color/{}.png", [0, 1])], "neither the same numbers"),
        ([("colour", "color/{}.png"), ("depth", "transformed_depth/{}.png"), ("depth", "depth_registered/{}.png")], "--layout azure-kinect or ros"),
    ],
)  # fmt: skip
def test_pairing_rejects_mismatched_series(tmp_path, write_series, series, cause):
    for arguments in series:
        write_series(*arguments)
    with pytest.raises(InputError, match=cause):
        read_pair(load_pairs(tmp_path)[0])


@pytest.mark.parametrize(
    ("layout", "images", "depths"),
    [
        ("arkitscenes-highres", ["lowres_wide/7_30{}.377.png", "vga_wide/7_30{}.377.png"], ["lowres_depth/7_30{}.377.png", "highres_depth/7_30{}.377.png"]),
        ("arkitscenes", ["wide/7_30{}.377.png"], ["highres_depth/7_30{}.377.png"]),
        ("kitti", ["2011_09_26_drive_0001_sync/image_02/data/{}.png"], ["2011_09_26_drive_0001_sync/proj_depth/velodyne_raw/image_02/{}.png"]),
        ("sunrgbd", ["room/image/{}.jpg"], ["room/depth_bfx/{}.png"]),
        ("realsense", ["color/{}.png"], ["depth/{}.png"]),
        ("tum", ["left{}.png"], ["depth{}.png"]),
        ("scannet", ["left{}.png"], ["depth{}.png"]),
        ("nyu", ["color/{}.png"], ["depth/{}.png", "aligned_depth_to_color/{}.png"]),
    ],
)  # fmt: skip
def test_explicit_layout_has_no_fallback(tmp_path, write_series, layout, images, depths):
    for pattern in images + depths:
        write_series("colour" if pattern in images else "depth", pattern)
    with pytest.raises(InputError, match=r"no pairs|set layout to realsense"):
        load_pairs(tmp_path, layout=layout)


@pytest.mark.parametrize(
    ("layout", "rgb", "depth", "other", "has_unit"),
    [
        ("realsense", "color/{}.jpg", "aligned_depth_to_color/{}.png", "depth/{}.png", False),
        ("ros", "color/image_raw/{}.5.png", "aligned_depth_to_color/image_raw/{}.51.png", "depth/image_rect_raw/{}.5.png", False),
        ("zed", "left{}.png", "depth{}.png", "conf{}.png", False),
        ("azure-kinect", "color/{}.jpg", "transformed_depth/{}.png", "depth/{}.png", True),
        ("polycam", "keyframes/images/{}.jpg", "keyframes/depth/{}.png", "keyframes/confidence/{}.png", True),
        ("arkitscenes", "lowres_wide/7_30{}.377.png", "lowres_depth/7_30{}.377.png", "highres_depth/7_30{}.377.png", True),
    ],
)  # fmt: skip
def test_detected_layout_sets_encoding(tmp_path, write_series, layout, rgb, depth, other, has_unit):  # fmt: skip
    directory = tmp_path / "left_colorado_indepth"
    for kind, pattern in [("colour", rgb), ("depth", depth), ("depth", other)]:
        write_series(kind, f"{directory.name}/{pattern}")
    expected = [(rgb.format(number), depth.format(number)) for number in range(3)]
    assert list_pairs(directory) == list_pairs(directory, layout=layout) == expected
    assert load_pairs(directory)[0].encoding.integer_scale == (1000 if has_unit else None)
    assert read_pair(load_pairs(directory, depth_scale=500)[0])[1][0, 0] == 2


UNRELATED_FILES = [
    [("colour", "sheet.png", [0])],
    [("colour", "{}.png", ["image", "sheet1", "sheet2"])],
    [("colour", "IMG_{}.jpg", ["0001", "0007"])],
    [("colour", "depth/sheet.png", [0]), ("colour", "rgb/contact sheet.png", [0])],
    [("depth", "results/{}_depth.npy"), ("depth", "results/{}_depth.png"), ("colour", "results/{}_preview.png")],
]  # fmt: skip


@pytest.mark.parametrize("unrelated", UNRELATED_FILES)
@pytest.mark.parametrize(
    ("rgb", "depth"),
    [("rgb/{}.png", "depth/{}.png"), ("rgb/{}.100.png", "depth/{}.104.png"), ("left{:06}.png", "depth{:06}.png"), ("color/{}.jpg", "aligned_depth_to_color/{}.png")],
)  # fmt: skip
def test_pairing_ignores_unrelated_files(tmp_path, write_series, rgb, depth, unrelated):
    expected = list(
        zip(write_series("colour", rgb, range(9)), write_series("depth", depth, range(9)), strict=True)
    )
    for arguments in unrelated:
        write_series(*arguments)
    assert list_pairs(tmp_path) == expected


def test_pairing_matches_subsampled_frames(tmp_path, write_series):
    write_series("depth", "depth_{:05}.png", range(9))
    write_series("grey", "conf_{:05}.png", range(9))
    write_series("colour", "frame_{:05}.jpg", [0, 6])
    assert list_pairs(tmp_path) == [(f"frame_0000{n}.jpg", f"depth_0000{n}.png") for n in (0, 6)]


@pytest.mark.parametrize(("rgb", "depth"), [("left{}.png", "depth{}.png"), ("color/{}.jpg", "aligned_depth_to_color/{}.png")])  # fmt: skip
def test_pairing_ignores_stream_words_in_scene_names(tmp_path, write_series, rgb, depth):
    expected = []
    for scene in ("conf_room/", "depth_test/", "hall/", "right wing/"):
        expected += zip(
            write_series("colour", scene + rgb), write_series("depth", scene + depth), strict=True
        )
        write_series("depth", scene + "confidence_map/{}.png")
    assert list_pairs(tmp_path) == expected


def test_pairing_supports_mixed_naming_schemes(tmp_path, write_series):
    cameras = [
        ("den/rgb/{}.png", "den/depth/{}.png"),
        ("front_color/{}.png", "front_aligned_depth_to_color/{}.png"),
        ("hall/left{}.png", "hall/depth_mm{}.png"),
    ]
    expected = []
    for rgb, depth in cameras:
        expected += zip(write_series("colour", rgb), write_series("depth", depth), strict=True)
    assert list_pairs(tmp_path) == expected


def write_scan(directory, write_series, frame_count, rotation=0):
    """Write a recording as Stray Scanner does, whose first frame has a negative time. Frame n has grey 8n."""
    av = pytest.importorskip("av")
    with av.open(str(directory / "rgb.mp4"), "w") as container:
        stream = container.add_stream("libx264", 60, width=64, height=48, options={"g": "8", "bf": "2"})
        if rotation:
            stream.set_display_rotation(rotation)
        for number in range(frame_count):
            frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), 8 * number, np.uint8), format="rgb24")
            frame.pts, frame.time_base = number - 1, Fraction(1, 60)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    write_series("grey", "confidence/{:06}.png", range(20))
    write_series("depth", "depth/{:06}.png", [number for number in range(20) if number != 3])


@pytest.mark.parametrize("rotation", [0, 90])
def test_video_pairing_matches_frame_numbers(tmp_path, write_series, metres, rotation):
    write_scan(tmp_path, write_series, 20, rotation)
    pairs = load_pairs(tmp_path, depth_scale=1000)
    for index in [*range(19), *np.random.default_rng(0).integers(19, size=30)]:
        image, depth = read_pair(pairs[index])
        assert round(image.mean() / 8) == int(pairs[index].depth.stem)
    np.testing.assert_array_equal(depth[::4, ::4], np.rot90(metres, rotation // 90))
    assert len({pair.name for pair in pairs}) == 19


@pytest.mark.parametrize("unrelated", UNRELATED_FILES)
def test_video_pairing_ignores_unrelated_files(tmp_path, write_series, save, unrelated):
    write_scan(tmp_path, write_series, 20)
    expected = list_pairs(tmp_path)
    for name in ["preview.mp4", "results/rgb_preview.mp4", "odometry.csv"]:
        save(name, "text")
    for arguments in unrelated:
        write_series(*arguments)
    assert list_pairs(tmp_path) == expected
    assert load_pairs(tmp_path)[0].encoding.integer_scale == 1000


def test_video_pairing_rejects_frame_count_mismatch(tmp_path, write_series):
    write_scan(tmp_path, write_series, 19)
    with pytest.raises(InputError, match=r"rgb\.mp4 has 19 frames"):
        load_pairs(tmp_path)
