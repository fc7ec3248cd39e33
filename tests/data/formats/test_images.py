import io
import struct
import sys
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from sigmadepth.common.errors import InputError
from sigmadepth.data.discovery.names import PHOTO_SUFFIXES
from sigmadepth.data.formats.images import find_images, read_image, read_image_bytes, read_stored_image
from sigmadepth.data.formats.video import VIDEO_SUFFIXES


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_image_applies_exif_orientation(save, photo, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save(f"a.{suffix}", photo, exif=exif)
    with path.open("rb") as file, Image.open(file) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    assert expected.shape[:2] == ((16, 12) if orientation > 4 else (12, 16))
    np.testing.assert_array_equal(read_image(path), expected)
    with path.open("rb") as file, Image.open(file) as image:
        np.testing.assert_array_equal(read_image(image), expected)


@pytest.mark.parametrize(("mode", "suffix"), [("RGBA", "png"), ("CMYK", "tif"), ("RGB", "bmp")])
def test_read_image_converts_colour_modes(tmp_path, photo, mode, suffix):
    Image.fromarray(photo).convert(mode).save(tmp_path / f"a.{suffix}")
    np.testing.assert_array_equal(read_image(tmp_path / f"a.{suffix}"), photo)


@pytest.mark.parametrize("factor", [np.uint8(1), np.uint16(257)])
def test_read_image_converts_8_and_16_bit_grey(save, photo, factor):
    grey = photo[..., :1]
    np.testing.assert_array_equal(read_image(save("a.png", grey[..., 0] * factor)), grey.repeat(3, axis=2))


@pytest.mark.parametrize(
    "form",
    [
        lambda a: a / 255,
        lambda a: a.astype(np.float32),
        lambda a: a.astype(np.int64),
        lambda a: a * np.uint16(257),
        lambda a: a.transpose(2, 0, 1)[None],
        lambda a: np.dstack([a, a[..., 0]]),
    ],
)
def test_read_image_accepts_array_layouts_and_dtypes(photo, form):
    image = read_image(form(photo))
    np.testing.assert_array_equal(image, photo)
    assert image.dtype == np.uint8 and image.flags.writeable and image.flags.c_contiguous


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.linspace(-2, 2, 300).reshape(10, 10, 3), "values range from -2 to 2"),
        (np.full((8, 8, 3), np.nan), "values range from nan"),
        (np.zeros((2, 8, 8, 3)), "not one image"),
        (np.zeros((0, 8, 3)), "no pixels"),
        (np.broadcast_to(np.uint8(0), (20000, 20000, 3)), "over the limit"),
    ],
)
def test_read_image_rejects_invalid_arrays(array, cause):
    with pytest.raises(InputError, match=cause):
        read_image(array)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [11500, 60000])
def test_oversized_image_is_rejected_from_header(save, photo, side):
    data = bytearray(save("a.png", photo).read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(InputError, match=r"huge\.png.*over the limit of 120 megapixels"):
        read_image_bytes(bytes(data), "huge.png")


def test_read_image_rejects_postscript(save, photo):
    path = save("a.png", photo, format="EPS")
    with pytest.raises(InputError, match="not an image in a format"):
        read_image(path)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from(["PNG", "JPEG", "WEBP", "BMP"]), st.floats(0, 0.9))
def test_truncated_image_error_names_file(kind, fraction):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 32, 3), dtype=np.uint8)).save(file, kind)
    with pytest.raises(InputError, match="holiday"):
        read_image_bytes(file.getvalue()[: int(fraction * file.tell())], "holiday")


def test_find_images_deduplicates_files_directories_and_globs(tmp_path, save, photo):
    for name in ["set/f10.jpg", "set/f2.JPG", "set/sub/[x].png", "set/._f2.jpg", "set/f2_depth.png", "b.png"]:
        save(name, photo)
    save("set/notes.txt", "no image")
    save("set/depth_of_field.jpg", photo)
    paths = find_images([tmp_path / "set", tmp_path / "set/sub/[x].png", f"{tmp_path}/*.png"])
    assert [path.name for path in paths] == ["depth_of_field.jpg", "f2.JPG", "f10.jpg", "[x].png", "b.png"]


def test_find_images_error_names_missing_input(tmp_path):
    with pytest.raises(InputError, match="holds no images"):
        find_images([tmp_path])
    with pytest.raises(InputError, match=r"gone\.jpg: no such file"):
        find_images([tmp_path / "gone.jpg"])


@pytest.mark.parametrize(
    ("photos", "maps"),
    [
        (["rgb.mp4"], {"depth/00{}.png": 16, "confidence/00{}.png": 8}),
        (["left00{}.png", "right00{}.png"], {"depth00{}.png": 16}),
        (["left00{}.png"], {"depth00{}.png": 24}),
        (["a/lowres_wide/7_30{}.377.png"], {"a/lowres_depth/7_30{}.377.png": 16, "a/confidence/7_30{}.377.png": 8}),
        (["color/frame{}.jpg"], {"aligned_depth_to_color/frame{}.png": 16}),
        (["out_Color_161234567{}901.25.png"], {"out_Depth_161234567{}903.5.png": 24}),
        (["frame-{}.color.jpg"], {"frame-{}.depth.pgm": 16}),
        (["cam/{}.jpg"], {"tof/{}.png": 16}),
        (["hall.jpg"], {"hall_confidence.png": 8}),
        (["walk.mp4", "depth_of_field/{}.png", "conference/{}.png"], {}),
    ],
)  # fmt: skip
def test_find_images_skips_depth_and_confidence_maps(tmp_path, save, photo, photos, maps):
    pixels = {8: photo[..., 0] % 3, 16: photo[..., 0] * np.uint16(9), 24: photo}
    for name, bits in (dict.fromkeys(photos, 24) | maps).items():
        for number in (1, 2):
            save(name.format(number), "a video" if name.endswith(".mp4") else pixels[bits])
    paths = find_images([tmp_path], PHOTO_SUFFIXES | VIDEO_SUFFIXES)
    expected = {tmp_path / name.format(n) for name in photos for n in (1, 2)}
    assert set(paths) == expected


def test_find_images_keeps_16_bit_grey_photos(tmp_path, save, photo):
    for name in ["scan.tif", "night_7.png", "night_8.png"]:
        save(name, photo[..., 0] * np.uint16(257))
    for name in ["holiday.jpg", "IMG_1.jpg", "IMG_2.jpg"]:
        save(name, photo)
    assert len(find_images([tmp_path])) == 6


@pytest.fixture
def heic(panorama):
    """A HEIC file that is stored with EXIF orientation 6, as an iPhone writes it, and the upright image."""
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    pillow_heif.from_bytes("RGB", (256, 96), panorama(0).tobytes()).save(
        file, exif=exif.tobytes(), quality=90
    )
    return file.getvalue(), np.rot90(panorama(0), -1)


@pytest.mark.parametrize(("name", "brand"), [("a.HEIC", b"heic"), ("a.jpg", b"heic"), ("a.heif", b"mif1")])
def test_heic_orientation_is_applied_once(tmp_path, heic, name, brand):
    data, upright = heic[0][:8] + brand + heic[0][12:], heic[1].astype(float)
    (tmp_path / name).write_bytes(data)
    for image in (read_image(tmp_path / name), read_image_bytes(data, name)):
        assert np.abs(image - upright).mean() < 3
    stored, orientation = read_stored_image(tmp_path / name)
    assert (stored.shape, orientation) == ((96, 256, 3), 6)


def test_heic_error_names_truncation_or_missing_library(heic, monkeypatch):
    with pytest.raises(InputError, match="holiday: damaged"):
        read_image_bytes(heic[0][:-200], "holiday")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match=r"holiday: is a HEIC photo.*pillow-heif"):
        read_image_bytes(heic[0], "holiday")


@pytest.mark.parametrize("suffix", ["png", "tif", "ppm", "npy"])
@pytest.mark.parametrize("bit_count", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("is_grey", [False, True])
def test_read_image_infers_bit_depth(tmp_path, photo, suffix, bit_count, is_grey):
    expected = photo[..., :1].repeat(3, axis=2) if is_grey else photo
    values = expected.astype(np.uint16) << (bit_count - 8)
    path = tmp_path / f"a.{'pgm' if is_grey and suffix == 'ppm' else suffix}"
    if suffix == "npy":
        np.save(path, values)
    else:
        cv2.imwrite(str(path), values[..., 0] if is_grey else values[..., ::-1])
    np.testing.assert_allclose(read_image(path), expected, atol=suffix == "ppm")  # Pillow rounds a PPM


def test_read_image_preserves_dark_16_bit_values(tmp_path, photo):
    cv2.imwrite(str(tmp_path / "a.png"), photo[..., ::-1] // 20 * np.uint16(257))
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), photo // 20)


def encode_hdr(nits, transfer):
    """Return the signal from 0 to 1 for grey light, by ITU-R BT.2100."""
    if transfer == 16:
        power = (nits / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    scene = (nits / 1000) ** (1 / 1.2)
    return np.where(
        scene <= 1 / 12,
        np.sqrt(3 * scene),
        0.17883277 * np.log((12 * scene - 0.28466892).clip(1e-9)) + 0.55991073,
    )


@pytest.mark.parametrize("transfer", [16, 18])
@pytest.mark.parametrize("kind", ["heic", "png", "avif"])
def test_read_image_tone_maps_hdr(kind, transfer):
    expected = np.broadcast_to(np.linspace(10, 200, 128)[:, None], (64, 128, 3))
    signal = np.rint(65535 * encode_hdr(203 * (expected / 255) ** 2.4, transfer)).astype(np.uint16, order="C")
    file = io.BytesIO()
    if kind == "heic":
        codes = {"color_primaries": 9, "transfer_characteristics": transfer, "matrix_coefficients": 9}
        pillow_heif.from_bytes("RGB;16", (128, 64), signal.tobytes()).save(file, quality=95, **codes)
        data = file.getvalue()
    elif kind == "png":
        data = cv2.imencode(".png", signal)[1].tobytes()
        chunk = b"cICP" + bytes([9, transfer, 0, 1])
        data = data[:33] + struct.pack(">I", 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:]
    else:
        Image.fromarray(np.rint(signal / 257).astype(np.uint8)).save(file, "AVIF", quality=100)
        data = file.getvalue().replace(b"nclx\0\1\0\x0d", b"nclx\0\x09\0" + bytes([transfer]))
    assert np.abs(read_image_bytes(data, "hdr") - expected).mean() < 1.5


@pytest.mark.parametrize("form", ["png", "webp", "tif", "gif", "grey", "16 bits", "float", "pillow"])
def test_read_image_keeps_alpha_in_all_formats(tmp_path, photo, form):
    opaque = np.ones(photo.shape[:2], bool)
    opaque[2:5, 3:9] = False
    rgba = np.dstack([photo, opaque * np.uint8(255)])
    source = {"float": rgba / 255, "pillow": Image.fromarray(rgba)}.get(form, tmp_path / "a.png")
    if form == "16 bits":
        cv2.imwrite(str(source), rgba * np.uint16(16))
    elif form == "grey":
        Image.fromarray(rgba).convert("LA").save(source)
    elif form not in ("float", "pillow"):
        Image.fromarray(rgba).save(source := tmp_path / f"a.{form}")
    pixels = read_image(source, keep_alpha=True)
    np.testing.assert_array_equal(pixels[..., 3], 255 * opaque)
    np.testing.assert_array_equal(pixels[..., :3], read_image(source))


def test_uniform_alpha_is_opaque_unless_zero(photo):
    alpha = np.full(photo.shape[:2], 100, np.uint8)
    np.testing.assert_array_equal(read_image(np.dstack([photo, alpha]), keep_alpha=True), photo)
    with pytest.raises(InputError, match="every pixel is transparent"):
        read_image(np.dstack([photo, 0 * alpha]), keep_alpha=True)
