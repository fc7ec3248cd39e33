"""Tensors in safetensors files, which load without running code."""

import hashlib
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import stage_file, wrap_read_errors, write_atomically
from sigmadepth.common.threads import map_in_threads
from sigmadepth.store.migrations import migrate_weight_names
from sigmadepth.store.weight_names import from_checkpoint_names, to_checkpoint_names

# The metadata of a file that `save_weights` wrote.
CHECKPOINT_NAMES = {"names": "checkpoint"}


@contextmanager
def write_tensor_file(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Like `write_atomically`, but also convert the errors with which torch and safetensors report a full disk."""
    with (write_atomically if durable else stage_file)(path) as temporary_path:
        try:
            yield temporary_path
        except (RuntimeError, SafetensorError) as error:
            raise InputError(f"{path}: cannot be written. Is the disk full? ({error})") from error


def save_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None, *, durable: bool = True
) -> None:
    # safetensors rejects non-contiguous tensors and tensors that share memory, so only those are copied.
    contiguous = {}
    storages = set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        contiguous[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    with write_tensor_file(path, durable=durable) as temporary_path:
        save_file(contiguous, temporary_path, metadata)
        temporary_path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors creates owner-only files


def save_with_checksum(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Save tensors without fsync. `has_valid_checksum` detects corruption after a power failure."""
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    save_tensors(path, tensors, {"checksum": _compute_checksum(path, tensors)}, durable=False)


def has_valid_checksum(path: Path) -> bool:
    """Return whether the file matches the checksum that `save_with_checksum` stored in it."""
    try:
        with wrap_read_errors(path), safe_open(path, "pt") as file:
            return file.metadata() == {"checksum": _compute_checksum(path, load_file(path))}
    except InputError:
        return False


def _compute_checksum(path: Path, tensors: Mapping[str, Tensor]) -> str:
    # The path is hashed too, since a lost block may contain the data of a deleted file.
    checksum = zlib.crc32(f"{path.parent.name}/{path.name}".encode(errors="replace"))
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(_get_bytes(tensor), checksum)
    return f"{checksum:08x}"


def _get_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def load_tensors(path: Path) -> dict[str, Tensor]:
    with wrap_read_errors(path):
        return load_file(path)


def save_weights(module: nn.Module, path: Path) -> None:
    """Save the module's weights under names that every version of transformers reads."""
    save_tensors(path, to_checkpoint_names(module), CHECKPOINT_NAMES)


def load_weights(module: nn.Module, path: Path) -> None:
    """Load every weight of the module, or raise an `InputError` that names the mismatched weights."""
    with wrap_read_errors(path):
        with safe_open(path, "pt") as file:
            rename = from_checkpoint_names if file.metadata() == CHECKPOINT_NAMES else migrate_weight_names
        module.load_state_dict(rename(module, load_file(path)))


def count_weight_bytes(module: nn.Module) -> int:
    """Return the byte count that `save_weights` writes for the module."""
    return sum(tensor.nbytes for tensor in module.state_dict().values())


def compute_tensor_digests(module: nn.Module) -> list[bytes]:
    return list(
        map_in_threads(
            lambda tensor: hashlib.sha256(_get_bytes(tensor)).digest(), module.state_dict().values()
        )
    )


def compute_digest(*parts: nn.Module | object) -> str:
    """Return a short hash that identifies modules by their weights, and anything else by its `repr`."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, nn.Module):
            hasher.update(b"".join(compute_tensor_digests(part)))
        else:
            hasher.update(repr(part).encode())
    return hasher.hexdigest()[:16]
