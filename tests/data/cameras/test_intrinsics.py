import json
import math

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import IFDRational

from sigmadepth.common.errors import InputError
from sigmadepth.data.cameras.intrinsics import ExifLens, FieldOfView, Intrinsics, unproject_depth

CAMERA = Intrinsics(615.5, 616, 322.5, 238)
BY_ROWS = [615.5, 0, 322.5, 0, 616, 238, 0, 0, 1]
OPEN3D = {"width": 640, "height": 480, "intrinsic_matrix": [615.5, 0, 0, 0, 616, 0, 322.5, 238, 1]}
RECORD3D = {"name": "take #1", "w": 640, "h": 480, "K": OPEN3D["intrinsic_matrix"]}
ROS = f"""image_width: 640
image_height: 480
camera_name: head # the colour camera
camera_matrix:
  rows: 3
  cols: 3
  data: {BY_ROWS}
distortion_model: plumb_bob
projection_matrix:
  rows: 3
  cols: 4
  data: [600, 0, 320, 0, 0, 600, 240, 0, 0, 0, 1, 0]
"""
MESSAGE = f"header:\n  frame_id: camera\nheight: 480\nwidth: 640\nK: {BY_ROWS}\nroi:\n  width: 0\n---\n"
PROJECTION = "615.5 0 322.5 44.9 0 616 238 0.2 0 0 1 0.003"
REALSENSE = {"width": 640, "height": 480, "fx": 615.5, "fy": 616, "ppx": 322.5, "ppy": 238, "coeffs": [0] * 5}
VIEWER = """Frame Info: 
Type,Color
Format,RGB8
Frame Number,812
Timestamp (ms),1617181920212.34
Resolution x,640
Resolution y,480
Bytes per pixel,3

Intrinsic:,
Fx,615.500000
Fy,616.000000
PPx,322.500000
PPy,238.000000
Distorsion,Inverse Brown Conrady
"""  # noqa: W291
KALIBR = """cam0:
  camera_model: pinhole
  intrinsics: [615.5, 616, 322.5, 238] #fu, fv, cu, cv
  distortion_model: radtan
  distortion_coeffs: [0.01, -0.02, 0.0002, 1.7e-05]
  resolution: [640, 480]
"""
EUROC = """T_BS:
  cols: 4
  rows: 4
  data: [1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1]
resolution: [752, 480]
camera_model: pinhole
intrinsics: [458.654, 457.296, 367.215, 248.375] #fu, fv, cu, cv
distortion_model: radial-tangential
distortion_coefficients: [-0.28340811, 0.07395907, 0.00019359, 1.76187114e-05]
"""
# nerfstudio and COLMAP put the first pixel's centre at 0.5.
NERFSTUDIO = {"fl_x": 615.5, "fl_y": 616, "cx": 323, "cy": 238.5, "w": 640, "h": 480}
COLMAP = "# Camera list with one line of data per camera:\n#   CAMERA_ID, MODEL, WIDTH, HEIGHT, PARAMS[]\n"


@pytest.mark.parametrize(
    ("name", "text", "size"),
    [
        ("color.json", json.dumps(REALSENSE | {"model": "distortion.inverse_brown_conrady"}), (480, 640)),
        ("color.json", json.dumps(REALSENSE | {"model": 4}), (480, 640)),
        ("a_Color_metadata.csv", VIEWER, (480, 640)),
        (
            "a_Color_metadata.csv",
            VIEWER.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
            (480, 640),
        ),
        ("camchain.yaml", KALIBR, (480, 640)),
        ("transforms.json", json.dumps(NERFSTUDIO | {"camera_model": "OPENCV", "frames": [{}]}), (480, 640)),
        ("transforms.json", json.dumps({"frames": [NERFSTUDIO, NERFSTUDIO | {"fl_x": 617}]}), (480, 640)),
        ("cameras.txt", COLMAP + "1 PINHOLE 640 480 615.5 616 323 238.5\n", (480, 640)),
        ("cameras.txt", COLMAP + "1 OPENCV 640 480 615.5 616 323 238.5 0.01 0 0 0\n", (480, 640)),
        ("calib.txt", f"P0: {PROJECTION}\nP2: {PROJECTION}\nTr: 1 0 0 0 0 1 0 0 0 0 1 0\n", None),
        (
            "cam_to_cam.txt",
            f"time: 09-Jan 13:57:47\nS_rect_02: 6.4e+02 4.8e+02\nP_rect_02: {PROJECTION}",
            (480, 640),
        ),
        ("projection.txt", PROJECTION, None),
        (
            "polycam.json",
            json.dumps({"fx": 615.5, "fy": 616, "cx": 322.5, "cy": 238, "width": 640, "height": 480}),
            (480, 640),
        ),
        ("scannet.txt", "615.5 0 322.5 0\n0 616 238 0\n0 0 1 0\n0 0 0 1", None),
        ("sized.txt", "615.5,616,322.5,238,640,480", (480, 640)),
        ("camera_info.yaml", ROS, (480, 640)),
        ("ros1_echo.txt", MESSAGE * 2, (480, 640)),
        ("ros2_echo.txt", "height: 480\nwidth: 640\nk:\n" + "".join(f"- {n}\n" for n in BY_ROWS), (480, 640)),
        (
            "opencv.yml",
            "%YAML:1.0\n---\n" + ROS.replace("a_matrix:", "a_matrix: !!opencv-matrix"),
            (480, 640),
        ),
        ("intrinsic.json", json.dumps(OPEN3D, indent="\t"), (480, 640)),
        ("view.json", json.dumps({"extrinsic": [0] * 16, "intrinsic": OPEN3D}), (480, 640)),
        ("realsense.json", '{"fx": 615.5, "fy": 616, "ppx": 322.5, "ppy": 238}', None),
        ("camera_matrix.csv", "615.5, 0.0, 322.5\n0.0, 616.0, 238.0\n0.0, 0.0, 1.0", None),
        ("excel.csv", "sep=;\n615,5;0;322,5\n0;616;238\n0;0;1", None),
        ("matlab.txt", "[615.5,0,322.5;0,616,238;0,0,1;]", None),
        ("named.csv", "fx,cx,fy,cy,width,height\n615.5,322.5,616,238,640,480", (480, 640)),
        ("named.txt", "fx = 615.5\nfy = 616\ncx = 322.5\ncy = 238", None),
        (
            "metadata.json",
            json.dumps(RECORD3D),
            (480, 640),
        ),
        ("frame_00000.json", json.dumps({"intrinsics": BY_ROWS}), None),
        ("41069021_305.377.pincam", "640 480 615.5 616 322.5 238", (480, 640)),
    ],
)
def test_parse_reads_calibration_formats(save, name, text, size):
    lens = Intrinsics.parse(str(save(name, text)))
    assert (lens, lens.size) == (CAMERA, size)
    assert repr(lens) == "Intrinsics(fx=615.5, fy=616.0, cx=322.5, cy=238.0)"  # runs from video hash this


@pytest.mark.parametrize("suffix", ["yml", "xml", "json"])
def test_parse_reads_opencv_storage(tmp_path, suffix):
    def write_calibration(is_fisheye):
        storage = cv2.FileStorage(str(tmp_path / f"camera.{suffix}"), cv2.FILE_STORAGE_WRITE)
        for key, value in {"image_width": 640, "image_height": 480, "fisheye_model": is_fisheye}.items():
            storage.write(key, value)
        storage.write("camera_matrix", np.reshape(BY_ROWS, (3, 3)))
        storage.write("distortion_coefficients", np.zeros((4, 1)))
        storage.release()
        return tmp_path / f"camera.{suffix}"

    assert Intrinsics.parse(write_calibration(0)).get_intrinsics(960, 1280) == Intrinsics(
        1231, 1232, 645.5, 476.5
    )
    with pytest.raises(InputError, match="fisheye_model is 1"):
        Intrinsics.parse(write_calibration(1))


def test_parse_reads_colmap_single_focal_length(save):
    lens = Intrinsics.parse(save("cameras.txt", COLMAP + "1 SIMPLE_RADIAL 640 480 500 320 240 -0.1"))
    assert lens == Intrinsics(500, 500, 319.5, 239.5, distortion=(-0.1, 0, 0, 0, 0, 0, 0, 0))


@pytest.mark.parametrize(
    "value", [(615.5, 616, 322.5, 238), np.reshape(BY_ROWS, (3, 3)), "615.5,616,322.5,238"]
)
def test_parse_accepts_numbers_and_strings(value):
    assert Intrinsics.parse(value) == CAMERA


def test_sized_intrinsics_accept_resize_and_reject_crop(save):
    lens = Intrinsics.parse(str(save("camera_info.yaml", ROS)))
    assert lens.get_intrinsics(240, 320) == Intrinsics(307.75, 308, 161, 118.75)
    for size in [(360, 640), (640, 480)]:
        with pytest.raises(InputError, match="for a 640×480 image"):
            lens.get_intrinsics(*size)


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ((480, 640), (1000, 1000, 539.5, 279.5)),
        ((240, 320), (500, 500, 269.5, 139.5)),  # binned
        ((960, 1280), (1000, 1000, 639.5, 479.5)),  # the whole sensor
    ],
)
def test_intrinsics_apply_roi_as_crop(save, size, expected):
    roi = "roi: {x_offset: 100, y_offset: 200, height: 480, width: 640, do_rectify: false}"
    file = save("echo.txt", f"height: 960\nwidth: 1280\nk: [1000, 0, 639.5, 0, 1000, 479.5, 0, 0, 1]\n{roi}")
    lens = Intrinsics.parse(file).get_intrinsics(*size)
    assert lens == lens.get_intrinsics(*size) == Intrinsics(*expected)


@pytest.mark.parametrize("width", [256, 1280, 1440, 1600, 1800, 2048, 2560, 4032])
def test_unsized_intrinsics_reject_resized_image(width):
    numbers = "1598,1598,954.3,723.9"
    assert Intrinsics.parse(numbers).get_intrinsics(1440, 1920).fx == 1598
    with pytest.raises(InputError, match=r"another resolution|implausible"):
        Intrinsics.parse(numbers).get_intrinsics(width * 3 // 4, width)
    lens = Intrinsics.parse(f"{numbers},1920,1440").get_intrinsics(width * 3 // 4, width)
    assert lens.fx == pytest.approx(1598 * width / 1920)


@pytest.mark.parametrize(
    ("numbers", "size"),
    [
        ((517.3, 516.5, 318.6, 255.3), (480, 640)),  # TUM RGB-D
        ((458.7, 457.3, 367.2, 248.4), (480, 752)),  # EuRoC
        ((999.4, 999.4, 294.2, 252.9), (497, 741)),  # Middlebury
        ((636.0, 577.8, 529.3, 27.8), (192, 1088)),  # the lower part of a KITTI frame
    ],
)
def test_unsized_intrinsics_accept_decentred_principal_point(numbers, size):
    assert Intrinsics.parse(numbers).get_intrinsics(*size) == Intrinsics(*numbers)


def test_unproject_removes_distortion(save):
    lens = Intrinsics.parse(save("sensor.yaml", EUROC))
    assert (lens.fx, lens.size) == (458.654, (480, 752))
    mask = np.zeros((480, 752), bool)
    mask[::479, ::751] = mask[200, 300] = True
    points = unproject_depth(np.full(mask.shape, 2.0), mask, lens)
    matrix = np.array([[lens.fx, 0, lens.cx], [0, lens.fy, lens.cy], [0, 0, 1]])
    pixels, _ = cv2.projectPoints(points, np.zeros(3), np.zeros(3), matrix, np.array(lens.distortion))
    np.testing.assert_allclose(pixels[:, 0, ::-1], np.argwhere(mask), atol=0.1)
    assert points[0, 0] == pytest.approx(-2.19, abs=0.01)  # a pinhole gives -1.6
    assert unproject_depth(np.ones(mask.shape), np.zeros_like(mask), lens).shape == (0, 3)


@pytest.mark.parametrize(
    "text",
    [
        ROS.replace("plumb_bob", "equidistant"),
        ROS + "fisheye_model: 1",
        json.dumps(REALSENSE | {"model": "distortion.kannala_brandt4"}),
        json.dumps(REALSENSE | {"model": "RS2_DISTORTION_FTHETA"}),
        json.dumps(REALSENSE | {"model": 5}),
        VIEWER.replace("Inverse Brown Conrady", "Kannala Brandt4"),
        KALIBR.replace("radtan", "fov"),
        KALIBR.replace("pinhole", "omni").replace("[615.5", "[0.9, 615.5"),
        KALIBR.replace("pinhole", "ds"),
        json.dumps(NERFSTUDIO | {"camera_model": "OPENCV_FISHEYE", "frames": [{}]}),
        json.dumps(NERFSTUDIO | {"camera_model": "EQUIRECTANGULAR"}),
        json.dumps(NERFSTUDIO | {"is_fisheye": True}),
        COLMAP + "1 OPENCV_FISHEYE 640 480 615.5 616 323 238.5 0 0 0 0",
        COLMAP + "1 SIMPLE_RADIAL_FISHEYE 640 480 615.5 323 238.5 0",
        COLMAP + "1 EQUIRECTANGULAR 640 320 640 320",
        "model_type: KANNALA_BRANDT\nprojection_parameters: {mu: 300}",
    ],
)
def test_parse_rejects_non_perspective_lens(save, text):
    with pytest.raises(InputError, match=r"camera\.txt: .*a fisheye, panoramic or unknown lens"):
        Intrinsics.parse(save("camera.txt", text))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (MESSAGE.replace(str(BY_ROWS), str([0] * 9)), "calibrated camera"),
        (EUROC.replace("0.07395907", "0"), "too strong"),
        (KALIBR + KALIBR.replace("cam0", "cam1").replace("615.5", "700"), "2 cameras that differ"),
        (COLMAP + "1 PINHOLE 640 480 500 500 320 240\n2 SIMPLE_RADIAL 640 480 500 320 240 0", "2 cameras"),
        ("camera_matrix: [1, 2", "not valid YAML"),
        ("camera_matrix: 5\n", "expected fx"),
        ("intrinsic: 5\n", "expected fx"),
        ("name: head\n", "expected fx"),
        ("", "expected fx"),
        ("fx: .nan\nfy: nan\ncx: 1\ncy: 1", "expected fx"),
        ("fx,fy,cx,cy\n1,432.5,1,432.5,958,721", "expected fx"),
        ("615.5 616 322.5 238 0.1 -0.2", "expected fx"),  # coefficients in the position of the size
        ("615.5 616 322.5 238 1 1 1", "expected fx"),
        ("600 90 320 0 600 240 0 0 1", "expected fx"),  # skewed
        ("600 -20 360 9 30 590 250 4 0.1 0.05 0.99 1", "expected fx"),  # includes a rotation
    ],
)
def test_parse_rejects_invalid_calibration(save, text, cause):
    with pytest.raises(InputError, match=cause):
        Intrinsics.parse(str(save("camera.yaml", text)))


def test_camera_reports_fov_and_source(tmp_path):
    photo = write_photo(tmp_path / "a.jpg", (90, 60), FocalLengthIn35mmFilm=18)
    for value, fov, source in [
        (None, 90, "exif"),
        (FieldOfView(65), 65, "argument"),
        (Intrinsics(45 * math.sqrt(3), 78, 44.5, 29.5), 60, "argument"),
    ]:
        lens = ExifLens.read(photo, value).get_intrinsics(60, 90)
        assert (lens.fov, lens.source) == (pytest.approx(fov), source)


@pytest.mark.parametrize("name", ["a.jpg", "a.webp", "a.heic"])
@pytest.mark.parametrize("value", [None, FieldOfView(90)])
@pytest.mark.parametrize(
    "tag",
    [
        b'GPano:ProjectionType="equirectangular">',
        b"><GPano:ProjectionType>cylindrical</GPano:ProjectionType>",
    ],
)
def test_exif_lens_rejects_panorama(tmp_path, name, value, tag):
    pillow_heif.register_heif_opener()
    start = b'<rdf:Description xmlns:GPano="http://ns.google.com/photos/1.0/panorama/" '
    Image.new("RGB", (64, 32)).save(tmp_path / name, xmp=start + tag + b"</rdf:Description>")
    with pytest.raises(InputError, match="is a panorama"):
        ExifLens.read(tmp_path / name, value)
    # A declared namespace alone says nothing about the projection.
    Image.new("RGB", (64, 32)).save(tmp_path / name, xmp=start + b"/>")
    assert ExifLens.read(tmp_path / name, FieldOfView(90)) == FieldOfView(90)


def write_photo(path, size, orientation=1, **tags):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    for name, value in tags.items():
        (exif if name in ("Make", "DateTime") else exif.get_ifd(ExifTags.IFD.Exif))[ExifTags.Base[name]] = (
            value
        )
    pillow_heif.register_heif_opener()
    Image.new("RGB", size).save(path, exif=exif.tobytes())
    return path


# 24 mm on a sensor of 36×24 mm with 6000×4000 pixels, stated per inch.
SENSOR = {"FocalLength": 24.0, "FocalPlaneXResolution": 6000 / 36 * 25.4}
FULL_SIZE = {"ExifImageWidth": 6000, "ExifImageHeight": 4000}


@pytest.mark.parametrize(
    ("name", "orientation", "tags"),
    [
        ("a.jpg", 1, {"FocalLengthIn35mmFilm": 24}),
        ("a.jpg", 6, {"FocalLengthIn35mmFilm": 24, **FULL_SIZE}),
        ("a.heic", 6, {"FocalLengthIn35mmFilm": 24, "Make": "Apple", "DigitalZoomRatio": 2.0}),
        ("a.jpg", 8, {"FocalLengthIn35mmFilm": 0, **SENSOR, **FULL_SIZE}),
        ("a.jpg", 1, {"FocalLength": 24.0, "FocalPlaneXResolution": 25.0, "FocalPlaneResolutionUnit": 3}),
    ],
)
def test_exif_lens_scales_to_upright_image(tmp_path, name, orientation, tags):
    height, width = (60, 90) if orientation == 1 else (90, 60)
    lens = ExifLens.read(write_photo(tmp_path / name, (90, 60), orientation, **tags)).get_intrinsics(
        height, width
    )
    np.testing.assert_allclose(
        [lens.fx, lens.fy, lens.cx, lens.cy], [60, 60, width / 2 - 0.5, height / 2 - 0.5], 1e-6
    )


@pytest.mark.parametrize(
    ("focal_length", "size", "expected"),
    [
        *(
            (4.25, size, 3028.7)
            for size in [(4032, 3024), (4032, 2688), (4032, 2268), (3024, 3024), (1816, 4032)]
        ),
        *((0, size, 3028.7) for size in [(4032, 3024), (4032, 2268), (3024, 3024)]),
        *((17.3, size, 4333.3) for size in [(6000, 4000), (6000, 3376), (5328, 4000), (4000, 4000)]),  # APS-C
    ],
)
def test_exif_lens_applies_35mm_equivalent_to_full_sensor(tmp_path, focal_length, size, expected):
    small = (size[0] // 8, size[1] // 8)
    photo = write_photo(tmp_path / "a.jpg", small, FocalLengthIn35mmFilm=26, FocalLength=float(focal_length))
    assert ExifLens.read(photo).get_intrinsics(*size[::-1]).fx == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("size", "tags", "cause"),
    [
        ((90, 60), {}, "no EXIF focal length"),
        ((90, 60), {"FocalLength": 4.2}, "no EXIF focal length"),
        ((90, 60), {**SENSOR, "FocalLength": IFDRational(0, 0)}, "no EXIF focal length"),
        ((60, 60), {"FocalLengthIn35mmFilm": 24, **FULL_SIZE}, "cropped"),
        ((240, 60), {"FocalLengthIn35mmFilm": 24}, "panorama"),
        ((90, 60), {"FocalLengthIn35mmFilm": 24, "DigitalZoomRatio": 2.0}, "zoomed"),
        ((90, 60), {**SENSOR, "DateTimeOriginal": "2024:01:01", "DateTime": "2024:02:02"}, "edited"),
        ((90, 60), {"FocalLengthIn35mmFilm": 4}, "implausible"),
    ],
)
def test_exif_lens_rejects_ambiguous_tags(tmp_path, size, tags, cause):
    with pytest.raises(InputError, match=rf"a\.jpg: .*{cause}.*--fov"):
        ExifLens.read(write_photo(tmp_path / "a.jpg", size, **tags))
