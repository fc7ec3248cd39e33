"""A pair has the camera of its list, options, layout or EXIF tags, and none where that is uncertain."""

import json
import math
import re

import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

from sigmadepth.common.errors import InputError
from sigmadepth.data.cameras import intrinsics as intrinsics_module
from sigmadepth.data.cameras.intrinsics import Intrinsics
from sigmadepth.data.cameras.pair_cameras import read_pair_camera
from sigmadepth.data.pairs import load_pairs, read_pair, wrap_arrays
from sigmadepth.data.samples import crop_to_scene
from sigmadepth.data.splits import DatasetSplit, create_split
from sigmadepth.data.synthetic import write_rooms
from sigmadepth.data.validation.survey import scan_dataset

SIZE = (12, 16)
KITTI_IMAGE = "2011_09_26/2011_09_26_drive_0002_sync/image_03/data/0000000005.png"
KITTI_CALIBRATION = """calib_time: 09-Jan-2012 13:57:47
S_rect_02: 1.242e+03 3.75e+02
P_rect_02: 721.5 0 609.5 44.8 0 721.5 172.8 0.2 0 0 1 0.002
"""
OPEN3D_JSON = json.dumps(
    {"width": 640, "height": 480, "intrinsic_matrix": [600, 0, 0, 0, 601, 0, 320, 240, 1]}
)
POLYCAM_JSON = json.dumps({"fx": 770, "fy": 770, "cx": 510, "cy": 383, "width": 1024, "height": 768})
SCANNET_INFO = """m_sensorName = StructureSensor (calibrated)
m_colorWidth = 1296
m_colorHeight = 968
m_calibrationColorIntrinsic = 1170 0 647 0 0 1170 483 0 0 0 1 0 0 0 0 1
m_calibrationDepthIntrinsic = 571 0 319 0 0 571 239 0 0 0 1 0 0 0 0 1
"""
MIDDLEBURY_CALIBRATION = """cam0=[999 0 294; 0 999 252; 0 0 1]
cam1=[999 0 326; 0 999 252; 0 0 1]
doffs=32
width=741
height=497
"""
REALSENSE_METADATA = "Resolution x,640\nResolution y,480\n\nIntrinsic:,\nFx,615\nFy,616\nPPx,321\nPPy,238\n"


def format_matrix(fx, cx, cy, separator=" "):
    return "\n".join(separator.join(map(str, row)) for row in [(fx, 0, cx), (0, fx, cy), (0, 0, 1)])


def create_exif(focal_35mm=35, **tags):
    exif = Image.Exif()
    values = {"FocalLengthIn35mmFilm": focal_35mm, **tags}
    exif[ExifTags.IFD.Exif] = {ExifTags.Base[name]: value for name, value in values.items()}
    return exif


def read_fovs(pairs, size=SIZE):
    return [(camera := read_pair_camera(pair, size)) and round(camera.fov, 1) for pair in pairs]


def test_sources_apply_in_order_of_precedence(save, photo):
    save("color/a.jpg", photo, exif=create_exif())
    blank = save("blank.csv", "rgb,depth,fov\ncolor/a.jpg,a.npy,\n")
    camera = read_pair_camera(load_pairs(blank)[0], SIZE)
    assert (camera.source, camera.size) == ("exif", SIZE)
    assert camera.fx == pytest.approx(35 / math.hypot(36, 24) * 20)
    save("intrinsic.json", OPEN3D_JSON)
    camera = read_pair_camera(load_pairs(blank)[0], SIZE)
    assert (camera.source, camera.fx) == ("argument", 15)
    assert read_fovs(load_pairs(blank, fov=90)) == [90]
    assert read_fovs(load_pairs(save("full.csv", "rgb,depth,fov\ncolor/a.jpg,a.npy,40\n"))) == [40]


@pytest.mark.parametrize("title", ["fov", "FOV (°)", "hfov", "fov_deg", "Horizontal field of view [degrees]"])
def test_fov_column_gives_each_row_its_camera(save, title):
    rows = ["a.png;a.npy;56,7", "b.png;b.npy;", "c.png;c.npy;90°", "d.png;d.npy;N/A"]
    pairs = load_pairs(save("list.csv", "\n".join([f"rgb;depth;{title}", *rows])))
    assert read_fovs(pairs) == [56.7, None, 90, None] and not pairs.notes
    assert read_fovs(pairs[2:]) == [90, None]


@pytest.mark.parametrize("title", ["vfov", "fov_y", "fov (vertical)", "fov (diagonal)", "fov (rad)"])
def test_other_angles_are_not_read_as_fov(save, title):
    pairs = load_pairs(save("list.csv", f"rgb,depth,{title}\na.png,a.npy,45"))
    assert read_fovs(pairs) == [None] and title in pairs.notes[0]


@pytest.mark.parametrize(
    ("cell", "options", "cause"),
    [
        ("wide", {}, "row 2: fov 'wide' is not a number"),
        ("1.13", {}, "row 2: fov must be from 5 to 170 degrees, but got 1.13"),
        ("inf", {}, "row 2: fov must be from 5 to 170"),
        ("60", {"fov": 65}, "row 2: its fov is 60, but the option fov is 65"),
        ("", {"fov": 0}, "fov must be from 5 to 170"),
        ("", {"fov": 60, "intrinsics": "14,14,7.5,5.5"}, "but got both"),
    ],
)
def test_invalid_fov_is_rejected(save, cell, options, cause):
    with pytest.raises(InputError, match=cause):
        load_pairs(save("list.csv", f"rgb,depth,fov\na.png,a.npy,{cell}"), **options)


def test_intrinsics_must_fit_image_and_fov_column(save, save_pair):
    save_pair("a.png", "a.npy")
    source = save("list.csv", "rgb,depth,fov\na.png,a.npy,\na.png,a.npy,90")
    assert read_fovs(load_pairs(source, intrinsics="320,320,319.5,239.5,640,480")) == [90, 90]
    with pytest.raises(InputError, match=r"row 3: a\.png: its fov is 90, but intrinsics give 53\.13"):
        scan_dataset(load_pairs(source, intrinsics="640,640,319.5,239.5,640,480"))
    with pytest.raises(InputError, match=r"row 2: a\.png: the intrinsics are for a 1280×720 image"):
        scan_dataset(load_pairs(source, intrinsics="640,640,640,360,1280,720"))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fov": np.float32(70)},
        {"intrinsics": np.array([[14, 0, 7.5], [0, 15, 5.5], [0, 0, 1]])},
        {
            "intrinsics": Intrinsics(
                500, 501, 640, 360, (720, 1280), (120, 320, 480, 640), (0.1, 0.0, 0.0, 0.0)
            )
        },
    ],
)
def test_stored_location_restores_camera(save, options):
    pairs = load_pairs(save("list.csv", "a.png,a.npy"), **options)
    location = DatasetSplit.model_validate_json(
        DatasetSplit(location=pairs.location).model_dump_json()
    ).location
    # Exports are identified by the location, so it has no further key without a camera.
    assert list(location) == ["source", "depth_scale", "layout", "max_depth", *options]
    assert read_pair_camera(load_pairs(**location)[0], SIZE) == read_pair_camera(pairs[0], SIZE)


def test_location_does_not_depend_on_calibration_file(save):
    file = save("camera.json", OPEN3D_JSON)
    location = load_pairs(save("list.csv", "a.png,a.npy"), intrinsics=file).location
    file.unlink()
    assert read_pair_camera(load_pairs(**location)[0], SIZE).fx == 15


def test_arrays_take_one_fov_or_one_for_each_frame(save, photo, metres):
    path = save("a.jpg", photo, exif=create_exif())
    with Image.open(path) as image:
        frames = ([photo, image, str(path)], [metres] * 3)
        assert read_fovs(wrap_arrays(*frames)) == [None, 52.6, 52.6]
        assert read_fovs(wrap_arrays(*frames, fov=[40, None, 80])) == [40, 52.6, 80]
    assert read_fovs(wrap_arrays(*frames, fov=70)) == [70] * 3
    assert read_fovs(wrap_arrays(*frames, fov=np.array([40, 50, 60]))) == [40, 50, 60]
    assert read_fovs(wrap_arrays(*frames, intrinsics=(16, 16, 7.5, 5.5))) == [53.1] * 3
    for options, cause in [
        ({"fov": [40, 50]}, "3 images, but 2 values of fov"),
        ({"fov": [40, 50, 1]}, "fov must be from 5"),
        ({"fov": [40] * 3, "intrinsics": (16, 16, 7.5, 5.5)}, "but got both"),
    ]:
        with pytest.raises(InputError, match=cause):
            wrap_arrays(*frames, **options)


@pytest.mark.parametrize(
    ("layout", "row", "size", "expected"),
    [
        ("nyu", "a.jpg a.png", (480, 640), (518.8579, 519.4696, 325.5824, 253.7362)),
        ("nyu-h5", "a.h5 a.h5", (426, 560), (518.8579, 519.4696, 284.5824, 208.7362)),
        ("nyu", "a.jpg a.png 518.8579", (427, 561), (518.8579, 519.4696, 285.5824, 209.7362)),
        ("nyu-densedepth", "a.jpg a.png", (240, 320), (259.42895, 259.7348, 162.5412, 126.6181)),
        ("nyu", "a.jpg a.png", (228, 304), None),
        ("nyu", "a.jpg a.png 600", (480, 640), (600, 600, 319.5, 239.5)),
        ("nyu", "a.jpg a.png nan", (480, 640), (518.8579, 519.4696, 325.5824, 253.7362)),
        ("kitti", "a.png b.png 707.0493", (370, 1224), (707.0493, 707.0493, 611.5, 184.5)),
        ("kitti", "a.png b.png 707.0493", (192, 640), None),
        ("kitti", "a.png b.png 1", (370, 1224), None),
        (None, "a.jpg a.png 518.8579", (480, 640), None),
        ("tum", "freiburg1_xyz/rgb/1.png b.png", (480, 640), (517.3, 516.5, 318.6, 255.3)),
        ("tum", "freiburg2_desk/rgb/1.png b.png", (480, 640), (520.9, 521.0, 325.1, 249.7)),
        ("tum", "freiburg1/freiburg3_office/rgb/1.png b.png", (480, 640), (535.4, 539.2, 320.1, 247.6)),
        ("tum", "living_room/rgb/1.png b.png", (480, 640), None),
        ("vkitti", "a.jpg a.png", (375, 1242), (725.0087, 725.0087, 620.5, 187)),
        ("diode-outdoor", "a.png a.npy", (768, 1024), (886.81, 927.06, 512, 384)),
        ("hypersim", "a.jpg a.hdf5", (768, 1024), None),
    ],
)
def test_layout_gives_published_camera_only_at_published_size(save, layout, row, size, expected):
    camera = read_pair_camera(load_pairs(save("list.txt", row), layout=layout)[0], size)
    assert (camera and (camera.fx, camera.fy, camera.cx, camera.cy)) == (expected and pytest.approx(expected))
    assert camera is None or camera.size == size


@pytest.mark.parametrize(
    ("layout", "image", "file", "text", "size", "focal"),
    [
        ("kitti", KITTI_IMAGE, "2011_09_26/calib_cam_to_cam.txt", KITTI_CALIBRATION, (375, 1242), 721.5),
        (
            "kitti",
            "image/a_sync_image_0000000005_image_02.png",
            "intrinsics/a_sync_image_0000000005_image_02.txt",
            "721.5 0 596.5 0 721.5 149.8 0 0 1",
            (352, 1216),
            721.5,
        ),
        ("sunrgbd", "a/image/1.jpg", "a/intrinsics.txt", format_matrix(529.5, 365, 265), (530, 730), 529.5),
        ("middlebury", "a/im0.png", "a/calib.txt", MIDDLEBURY_CALIBRATION, (497, 741), 999),
        ("scannet", "a/frame-000000.color.jpg", "a/_info.txt", SCANNET_INFO, (484, 648), 585),
        (
            "scannet",
            "color/0.jpg",
            "intrinsic/intrinsic_color.txt",
            format_matrix(1170, 647, 483),
            (968, 1296),
            1170,
        ),
        (
            "scannet",
            "color/0.jpg",
            "intrinsic/intrinsic_depth.txt",
            format_matrix(577, 319, 242),
            (480, 640),
            577,
        ),
        (
            "arkitscenes",
            "lowres_wide/41_5.244.png",
            "lowres_wide_intrinsics/41_5.244.pincam",
            "256 192 212 212 127 95",
            (192, 256),
            212,
        ),
        (
            "arkitscenes-highres",
            "wide/41_5.000.png",
            "wide_intrinsics/41_4.999.pincam",
            "1920 1440 1590 1590 955 715",
            (1440, 1920),
            1590,
        ),
        ("polycam", "keyframes/images/7.jpg", "keyframes/cameras/7.json", POLYCAM_JSON, (768, 1024), 770),
        ("realsense", "color/0.jpg", "camera_intrinsic.json", OPEN3D_JSON, (480, 640), 600),
        ("realsense", "a_Color.png", "a_Color_metadata.csv", REALSENSE_METADATA, (480, 640), 615),
    ],
    ids=lambda value: str(value)[:20],
)
def test_layout_reads_calibration_file(save, layout, image, file, text, size, focal):
    source = save("list.csv", f"rgb,depth\n{image},a.npy")
    assert read_pair_camera(load_pairs(source, layout=layout)[0], size) is None
    save(file, text)
    (pair,) = load_pairs(source, layout=layout)
    assert read_pair_camera(pair, size).fx == focal
    assert read_pair_camera(pair, size[::-1]) is None
    assert read_pair_camera(pair, (size[0], size[0])) is None
    # These two file names are too common to identify an export.
    detected = read_pair_camera(load_pairs(source)[0], size)
    assert detected == (None if layout in ("sunrgbd", "middlebury") else read_pair_camera(pair, size))


def test_detected_stray_scanner_recording_reads_camera_matrix(tmp_path, save, save_pair, monkeypatch):
    monkeypatch.setattr("sigmadepth.data.discovery.directories.count_frames", lambda _: 2)
    save("rgb.mp4", "")
    save("camera_matrix.csv", format_matrix(1600, 955, 715, ", "))
    for index in range(2):
        save(f"depth/{index:06}.png", np.full(SIZE, 1000, np.uint16))
    assert read_fovs(load_pairs(tmp_path), (1440, 1920)) == [61.9] * 2
    assert read_fovs(load_pairs(tmp_path), (720, 960)) == [None] * 2


def test_calibration_file_is_read_once_and_ignored_if_invalid(tmp_path, save, save_pair, monkeypatch, caplog):
    paths = []
    read_text = intrinsics_module.read_text
    monkeypatch.setattr(
        intrinsics_module, "read_text", lambda *args: paths.append(args[0]) or read_text(*args)
    )
    for index in range(3):
        save_pair(f"color/{index}.png", f"depth/{index}.npy")
    file = save("intrinsic.json", OPEN3D_JSON)
    pairs = load_pairs(tmp_path)
    assert read_fovs(pairs) == [56.1] * 3 and paths == [file]
    save("intrinsic.json", "{}")
    assert read_fovs(pairs) == [None] * 3
    assert len(re.findall(r"Ignored a calibration file: .*intrinsic\.json", caplog.text)) == 1


@pytest.mark.parametrize(
    "exif",
    [
        b"",
        b"Exif\0\0damaged",
        create_exif(0),
        create_exif(DigitalZoomRatio=2.0),
        create_exif(ExifImageWidth=1920, ExifImageHeight=1080),
    ],
    ids=["absent", "damaged", "zero", "zoomed", "cropped"],
)
def test_unusable_exif_gives_no_camera(save, photo, exif):
    save("a.jpg", photo, exif=exif)
    assert read_fovs(load_pairs(save("list.csv", "a.jpg,a.npy"))) == [None]


def test_png_exif_is_read_without_decoding(save, photo, monkeypatch):
    save("a.png", photo, exif=create_exif())
    save("b.png", photo)
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load", lambda _: pytest.fail("decoded the image"))
    assert read_fovs(load_pairs(save("list.csv", "a.png,a.npy\nb.png,b.npy"))) == [52.6, None]


def test_scan_reports_scene_size_and_focal_of_whole_image(tmp_path, save):
    image, depth = read_pair(load_pairs(write_rooms(tmp_path, scenes=1, views=1, size=(48, 64)))[0])
    barred = np.pad(image, ((0, 0), (8, 8), (0, 0)))
    alpha = np.pad(np.full((48, 50), 255, np.uint8), ((0, 0), (14, 0)))
    images = [image, barred, np.dstack([image, alpha])]
    pairs = wrap_arrays(images, [depth, np.pad(depth, ((0, 0), (8, 8))), depth], fov=[None, 90, 90])
    contents = scan_dataset(pairs)
    cropped_sizes = [crop_to_scene(*read_pair(pair, keep_alpha=True))[0].shape[:2] for pair in pairs]
    assert [content.scene_size for content in contents] == cropped_sizes == [(48, 64), (48, 64), (48, 50)]
    assert [content.focal for content in contents] == [None, pytest.approx((40, 40)), pytest.approx((32, 32))]
    assert contents[2][:6] == contents[0][:6]  # the identity of a pair excludes its alpha channel


def test_split_does_not_depend_on_cameras(pairs):
    images, depths = zip(*map(read_pair, [*pairs[:8], pairs[0], pairs[0]]), strict=True)
    splits = []
    for fov in (None, [None, *range(90, 45, -5)]):
        frames = wrap_arrays(images, depths, range(10), fov=fov)
        split = create_split(frames, scan_dataset(frames))[0]
        splits.append([entry.model_dump(exclude={"focal"}) for entry in split.entries])
    assert splits[0] == splits[1]


def test_rendered_rooms_list_their_fov(tmp_path):
    wide_fov = math.degrees(2 * math.atan(3 * math.tan(math.radians(20))))
    narrow = load_pairs(write_rooms(tmp_path / "narrow", scenes=1, size=(12, 16), fov=40))
    wide = load_pairs(write_rooms(tmp_path / "wide", scenes=1, size=(36, 48), fov=wide_fov))
    assert read_pair_camera(narrow[0], (12, 16)).fx == pytest.approx(read_pair_camera(wide[0], (36, 48)).fx)
    np.testing.assert_allclose(read_pair(narrow[0])[1], read_pair(wide[0])[1][12:24, 16:32], atol=0.002)


@pytest.mark.parametrize(
    "command",
    [
        "train --out new",
        "tables --out new",
        "calibrate RUN --out new",
        "evaluate RUN",
        "report RUN --out new.html",
        "ood fit RUN",
        "ood evaluate RUN --ood photos",
    ],
)
def test_command_passes_camera_options_to_load_pairs(cli, tmp_path, save, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sigmadepth.store.run.Run.open", lambda _: None)
    arguments = [*command.split(), "--data", save("list.csv", "rgb,depth,fov\na.png,a.npy,60")]
    assert "its fov is 60, but the option fov is 70" in cli(*arguments, "--fov", 70).output
    assert "missing.json: no such file" in cli(*arguments, "--intrinsics", "missing.json").output


def test_camera_option_without_data_is_rejected(cli):
    result = cli("evaluate", "RUN", "--fov", 70)
    assert result.exit_code == 2 and "--fov: needs --data" in result.output
