"""Read one image-sized array from a NumPy or HDF5 file. Its size is checked first, and nothing is unpickled."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import wrap_read_errors
from sigmadepth.data.limits import validate_size

CONTAINER_SUFFIXES = frozenset({".npz", ".h5", ".hdf5"})
ARRAY_SUFFIXES = CONTAINER_SUFFIXES | {".npy"}
CHANNEL_COUNTS = (1, 3, 4)


def read_array(path: Path, names: Sequence[str], frame: int | None = None) -> np.ndarray:
    """Read the file's only array or, if it holds several, the first of `names` that it has.

    `frame` is the index of an image in a stack in a MATLAB 7.3 file.
    """
    with wrap_read_errors(path):
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                return _read_npy(path, file)
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(path) as archive:
                stored = [name.removesuffix(".npy") for name in archive.namelist()]
                with archive.open(_select_array(path, stored, names) + ".npy") as member:
                    return _read_npy(path, member)
        return _read_hdf5(path, names, frame)


def convert_to_array(values: Any) -> np.ndarray:
    """Like `np.asarray`, but also accept a tensor that is on a GPU, in bfloat16 or part of an autograd graph."""
    if hasattr(values, "is_floating_point"):  # importing torch would slow down `data check`
        return (values.float() if values.is_floating_point() else values).numpy(force=True)
    return np.asarray(values)


def to_channels_last(name: object, array: np.ndarray) -> np.ndarray:
    """Return [H, W, C] for an array of shape [H, W], [H, W, C] or [C, H, W], with or without a batch of one."""
    validate_image_shape(name, array.shape, array.dtype)
    array = np.atleast_3d(array[0] if array.ndim == 4 else array)
    return array if array.shape[2] in CHANNEL_COUNTS else array.transpose(1, 2, 0)


def validate_image_shape(name: object, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if dtype.kind not in "buif":
        raise InputError(f"{name}: expected a numeric dtype, but got {dtype} (pickles are never loaded)")
    sides = shape[1:] if len(shape) == 4 and shape[0] == 1 else shape
    if len(sides) == 3 and sides[2] in CHANNEL_COUNTS:
        sides = sides[:2]
    elif len(sides) == 3 and sides[0] in CHANNEL_COUNTS:
        sides = sides[1:]
    if len(sides) != 2:
        raise InputError(f"{name}: an array of shape {shape} is not one image")
    validate_size(name, *sides)


def _read_npy(path: Path, file: IO[bytes]) -> np.ndarray:
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    validate_image_shape(path, shape, dtype)
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _read_hdf5(path: Path, names: Sequence[str], frame: int | None) -> np.ndarray:
    import h5py

    with h5py.File(path, "r", locking=False) as file:
        stored = [name for name in file if isinstance(file.get(name, getlink=True), h5py.HardLink)]
        dataset = file[_select_array(path, stored, names)]
        if not isinstance(dataset, h5py.Dataset) or dataset.external or dataset.is_virtual:
            raise InputError(f"{path}: {dataset.name} is not an array stored in this file")
        validate_image_shape(path, dataset.shape if frame is None else dataset.shape[1:], dataset.dtype)
        # MATLAB stores its axes in reverse.
        return dataset[()] if frame is None else dataset[frame].T


def _select_array(path: Path, stored: list[str], names: Sequence[str]) -> str:
    by_lower_case = {name.lower(): name for name in stored}
    matches = [by_lower_case[name] for name in names if name in by_lower_case]
    if matches or len(stored) == 1:
        return (matches or stored)[0]
    raise InputError(f"{path}: has no array called '{names[0]}', only: {', '.join(stored[:10]) or 'nothing'}")
