"""Reads a user's PyTorch file without running any code from it.

Places365 and Monodepth2 publish files from before PyTorch 1.6, which `torch.load` reads only with an unrestricted
unpickler. Such a file is five pickles (a magic number, a version, system information, the content and the keys of
its storages) and then each storage, as a 64-bit element count and the elements.
"""

import io
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def load_torch_file(file: Path) -> Any:
    """Return the tensors and plain values in `file`, on the CPU. Any other object raises `UnpicklingError`."""
    if zipfile.is_zipfile(file):
        return torch.load(file, map_location="cpu", weights_only=True)
    stream = io.BytesIO(file.read_bytes())
    dtypes: dict[str, torch.dtype] = {}

    def unpickle() -> Any:
        return _LegacyUnpickler(stream, dtypes).load()

    if unpickle() != _MAGIC_NUMBER:
        raise pickle.UnpicklingError("it is not a PyTorch file")
    _version, _system, content, keys = (unpickle() for _ in range(4))
    storages = {key: _read_storage(stream, dtypes[key]) for key in keys}
    return _build_tensors(content, storages)


class _TensorRecord(NamedTuple):
    """A placeholder for a tensor during unpickling, so that the pickle has no access to torch objects."""

    key: str
    offset: int
    size: tuple[int, ...]
    stride: tuple[int, ...]


class _LegacyUnpickler(pickle.Unpickler):
    """Resolves only the globals that a state dict needs, and records each storage's type in `dtypes`."""

    def __init__(self, stream: BinaryIO, dtypes: dict[str, torch.dtype]) -> None:
        super().__init__(stream, encoding="utf-8")  # Python 2 pickled names as bytes
        self.dtypes = dtypes

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda key, offset, size, stride, *_: _TensorRecord(key, offset, size, stride)
            case "torch._utils", "_rebuild_parameter":
                return lambda record, *_: record
            case "torch" | "torch.cuda", _ if name in _STORAGE_DTYPES:
                return name
        raise pickle.UnpicklingError(
            f"the pickle references {module}.{name}, but only tensors and plain values are allowed"
        )

    def persistent_load(self, identifier: Any) -> str:
        kind, storage_type, key, _device, _count, view = identifier
        if kind != "storage" or view is not None:
            raise pickle.UnpicklingError("the pickle contains a module or a storage view")
        self.dtypes[key] = _STORAGE_DTYPES[storage_type]
        return key


def _read_storage(stream: BinaryIO, dtype: torch.dtype) -> Tensor:
    byte_count = int.from_bytes(stream.read(8), "little") * dtype.itemsize
    content = bytearray(stream.read(byte_count))
    if len(content) != byte_count:
        raise EOFError(f"truncated storage: expected {byte_count} bytes, but got {len(content)}")
    return torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)


def _build_tensors(value: Any, storages: dict[str, Tensor]) -> Any:
    if isinstance(value, _TensorRecord):  # `as_strided` checks the storage bounds
        return storages[value.key].as_strided(value.size, value.stride, value.offset)
    if isinstance(value, dict):
        return {key: _build_tensors(item, storages) for key, item in value.items()}
    return value
