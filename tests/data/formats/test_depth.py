import pickle
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from sigmadepth.common.errors import InputError
from sigmadepth.data.depth.units import Encoding, read_depth

MILLIMETRES = Encoding(integer_scale=1000)


def write_h5(path, **datasets):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file.update(datasets)


def write_pfm(path, depth, scale=-0.003922):
    order = "<" if scale < 0 else ">"
    header = f"Pf\n{depth.shape[1]} {depth.shape[0]}\n{scale}\n".encode()
    path.write_bytes(header + depth[::-1].astype(f"{order}f4").tobytes())


def write_exr(path, **channels):
    exr = pytest.importorskip("OpenEXR")
    exr.File({"type": exr.scanlineimage}, channels).write(str(path))


def write_exr_parts(path, **parts):
    exr = pytest.importorskip("OpenEXR")
    exr.File([exr.Part({"type": exr.scanlineimage}, part, name) for name, part in parts.items()]).write(
        str(path)
    )


def write_pgm(path, depth, top=65535):
    header = f"P5\n# depth shift is 1000\n{depth.shape[1]} {depth.shape[0]}\n{top}\n".encode()
    path.write_bytes(header + to_millimetres(depth).astype(">u2").tobytes())


def to_millimetres(depth):
    return (depth * 1000).astype(np.uint16)


WRITERS = {
    "a.png": lambda path, d: Image.fromarray(to_millimetres(d)).save(path),
    "three_channels.png": lambda path, d: cv2.imwrite(str(path), np.dstack([to_millimetres(d)] * 3)),
    "16.tif": lambda path, d: Image.fromarray(to_millimetres(d)).save(path, compression="tiff_lzw"),
    "32.TIFF": lambda path, d: Image.fromarray(d).save(path),
    "64.tif": lambda path, d: cv2.imwrite(str(path), d.astype(np.float64)),
    "a.npy": np.save,
    "fortran.npy": lambda path, d: np.save(path, np.asfortranarray(d, ">f8")),
    "channel.npy": lambda path, d: np.save(path, d[None, None]),
    "integers.npy": lambda path, d: np.save(path, to_millimetres(d).astype(np.int32)[..., None]),
    "only.npz": np.savez,
    "named.npz": lambda path, d: np.savez_compressed(path, confidence=d * 2, Depth=d),
    "a.h5": lambda path, d: write_h5(path, depth=d, rgb=d * 2),
    "little.pfm": write_pfm,
    "big.pfm": lambda path, d: write_pfm(path, d, 1.0),
    "half.exr": lambda path, d: write_exr(path, **dict.fromkeys("RGB", d.astype(np.float16))),
    "layers.exr": lambda path, d: write_exr(path, R=d * 2, **{"ViewLayer.Depth.Z": d}),
    "denoised.exr": lambda path, d: write_exr(path, **{"L.Denoising Depth.Z": d * 2, "L.Depth.Z": d}),
    "red.exr": lambda path, d: write_exr(path, R=d, G=d * 0, B=d * 0, A=d * 0 + 1),
    "blender5.exr": lambda path, d: write_exr_parts(path, mist={"L.Mist.Z": d / 9}, z={"L.Depth.Z": d}),
    "plain_parts.exr": lambda path, d: write_exr_parts(path, Mist={"V": d / 9}, Depth={"V": d}),
    "beauty.exr": lambda path, d: write_exr_parts(
        path, N=dict.fromkeys("XYZ", d / 9), rgba={"R": d / 9, "Z": d}
    ),
    "scannet.depth.pgm": write_pgm,
    "stated_maximum.pgm": lambda path, d: write_pgm(path, d, 8000),
}


@pytest.mark.parametrize("name", WRITERS)
def test_read_depth_is_equal_across_formats(tmp_path, metres, name):
    WRITERS[name](tmp_path / name, metres)
    depth = read_depth(tmp_path / name, MILLIMETRES)
    np.testing.assert_array_equal(depth, metres)
    assert depth.dtype == np.float32 and depth.flags.writeable and depth.flags.c_contiguous


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("fraction", [0, 0.1, 0.6])
def test_read_depth_rejects_truncated_file(tmp_path, metres, name, fraction):
    path = tmp_path / name
    WRITERS[name](path, metres)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=name):
        read_depth(path, MILLIMETRES)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    arrays(
        np.float32,
        st.tuples(st.integers(5, 9), st.integers(5, 9)),
        elements=st.floats(2, 60, width=32) | st.sampled_from([0, -1, np.nan, np.inf, -np.inf, 1e10]),
    ),
    st.sampled_from(["a.npy", "named.npz", "little.pfm", "32.TIFF"]),
)
def test_read_depth_keeps_valid_floats_and_zeroes_invalid(stored, name):
    with tempfile.TemporaryDirectory() as directory:
        WRITERS[name](Path(directory, name), stored)
        depth = read_depth(Path(directory, name), Encoding())
    np.testing.assert_array_equal(depth, np.where((stored >= 2) & (stored <= 60), stored, 0))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.sampled_from(["a.npy", "named.npz", "a.png", "little.pfm"]), st.integers(0, 120), st.integers(0, 255)
)
@pytest.mark.filterwarnings("ignore")
def test_corrupted_header_loads_or_raises_input_error(name, index, byte):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, name)
        WRITERS[name](path, np.linspace(1, 5, 600, dtype=np.float32).reshape(20, 30))
        data = bytearray(path.read_bytes())
        data[index % len(data)] = byte
        path.write_bytes(data)
        try:
            depth = read_depth(path, MILLIMETRES)
        except InputError as error:
            assert name in str(error)
        else:
            assert depth.ndim == 2 and np.isfinite(depth).all()


def test_missing_scale_error_lists_medians(save):
    path = save("a.png", np.full((12, 16), 2560, np.uint16))
    with pytest.raises(InputError, match=r"2\.56 m at 1000.*10 m at 256.*0\.512 m at 5000.*--depth-scale"):
        read_depth(path, Encoding())


def test_read_depth_masks_uint16_maximum(save):
    path = save("a.png", np.array([[1500, 65535]] * 2, np.uint16))
    assert read_depth(path, MILLIMETRES)[0].tolist() == [1.5, 0]


def test_stated_scale_applies_to_floats(save, metres):
    np.testing.assert_array_equal(read_depth(save("a.npy", metres * 1000), Encoding(1000)), metres)


@pytest.mark.parametrize(
    ("name", "transform", "encoding", "cause"),
    [
        ("a.png", lambda d: (d * 30).astype(np.uint8), Encoding(1000), "only 8 bits"),
        ("a.png", lambda d: np.dstack([d * 30] * 3).astype(np.uint8), Encoding(1000), "only 8 bits"),
        ("a.png", lambda d: np.dstack([d * 30, d, d]).astype(np.uint8), Encoding(1000), "colourised"),
        ("a.jpg", lambda d: d.astype(np.uint8), Encoding(1000), "not a format that holds depth"),
        ("a.png", to_millimetres, Encoding(1), "implausible 4000 m"),
        ("a.png", to_millimetres, Encoding(0.001), "implausible"),
        ("a.npy", lambda d: d * 1000, Encoding(), r"implausible 4000 m.*4 m at 1000"),
        ("a.npy", lambda d: d * 100, Encoding(), "implausible 400 m"),
        ("a.npy", lambda d: d, Encoding(1000), r"implausible 0\.004 m"),
        ("a.npy", lambda d: d / d.max(), Encoding(), "appears normalised"),
        ("a.npy", lambda d: -d, Encoding(), "negative"),
        ("disp0GT.npy", lambda d: d, Encoding(), "disparity"),
        ("a_relative.npy", lambda d: d, Encoding(), "relative depth"),
        ("a.npy", lambda d: np.stack([d, d]), Encoding(), "not one image"),
    ],
)
def test_read_depth_rejects_invalid_values(save, metres, name, transform, encoding, cause):
    with pytest.raises(InputError, match=cause):
        read_depth(save(name, transform(metres)), encoding)


def test_read_depth_never_unpickles(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    np.save(tmp_path / "a.npy", np.array([[Touch()] * 5] * 5))
    np.savez(tmp_path / "b.npz", np.array([[Touch()] * 5] * 5))
    (tmp_path / "c.npy").write_bytes(pickle.dumps(Touch()))
    for name in ["a.npy", "b.npz", "c.npy"]:
        with pytest.raises(InputError, match=name):
            read_depth(tmp_path / name, Encoding())
    assert not (tmp_path / "ran").exists()


def test_oversized_npy_is_rejected_from_header(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (10**5,) * 2}
        )
    with pytest.raises(InputError, match="over the limit"):
        read_depth(tmp_path / "a.npy", Encoding())


def test_oversized_hdf5_is_rejected_from_header(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("depth", (10**5,) * 2, "f4", chunks=True)
    with pytest.raises(InputError, match="over the limit"):
        read_depth(tmp_path / "a.h5", Encoding())


def test_missing_array_error_lists_names(tmp_path, metres):
    np.savez(tmp_path / "a.npz", left=metres, right=metres)
    with pytest.raises(InputError, match="no array called 'depth', only: left, right"):
        read_depth(tmp_path / "a.npz", Encoding())


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["L.Mist.Z"], "none of its channels"),
        (["L.Normal.X", "L.Normal.Y", "L.Normal.Z"], "none of its channels"),
        (["Front.Depth.Z", "Back.Depth.Z"], "several depth channels"),
    ],
)
def test_exr_without_unique_depth_pass_is_rejected(tmp_path, metres, names, cause):
    write_exr(tmp_path / "a.exr", **dict.fromkeys(names, metres))
    with pytest.raises(InputError, match=cause):
        read_depth(tmp_path / "a.exr", Encoding())
