"""Read files and write them atomically, with errors that name the path."""

import hashlib
import os
import shutil
import traceback
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from sigmadepth.common.errors import InputError
from sigmadepth.common.resources import wrap_memory_errors

# The name prefix of a temporary file that is still being written.
TEMPORARY_PREFIX = ".partial-"


# When sigmadepth's code raises these, they indicate a bug rather than a corrupt file.
_PROGRAMMING_ERRORS = (NameError, AttributeError, TypeError, AssertionError)


@contextmanager
def wrap_read_errors(name: object) -> Iterator[None]:
    """Convert a decoder's exception into an `InputError` that starts with `name`.

    `ImportError` and programming errors do not indicate a corrupt file, and propagate unchanged.
    """
    try:
        with wrap_memory_errors(name):
            yield
    except (InputError, ImportError):
        raise
    except FileNotFoundError as error:
        raise InputError(f"{name}: no such file") from error
    except (PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise InputError(f"{name}: cannot be read ({error.strerror})") from error
    except Exception as error:  # decoders raise anything from EOFError to SyntaxError
        if isinstance(error, _PROGRAMMING_ERRORS) and _is_raised_by_sigmadepth(error):
            raise
        raise InputError(f"{name}: damaged, or its format does not match its extension ({error})") from error


def _is_raised_by_sigmadepth(error: Exception) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals.get("__name__", "").startswith("sigmadepth.")


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError`, such as a full disk, into an `InputError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror or error})") from error


@contextmanager
def stage_file(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path, which atomically replaces `path` on exit.

    This is for the files of a run directory. For a file that the user names, see `output_files`.
    """
    temporary_path = path.with_name(f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}{path.suffix}")
    with wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Like `stage_file`, but call `fsync` before the rename, so that the content survives a power failure."""
    with stage_file(path) as temporary_path:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def copy_files(destinations: Mapping[Path, Path]) -> None:
    """Copy each key of `destinations` to its value. With hard links, overwriting a copy would change its source."""
    for source, destination in destinations.items():
        with write_atomically(destination) as temporary_path:
            shutil.copyfile(source, temporary_path)


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of a file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_text(path: Path, max_bytes: int = 2**20) -> str:
    """Read a text file of at most `max_bytes` that is encoded in UTF-8, UTF-16 or Windows-1252."""
    from bs4.dammit import UnicodeDammit

    with wrap_read_errors(path):
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path}: over the limit of {max_bytes // 2**20} MB")
        # Try a byte-order mark, then these encodings in order. Statistical detectors misread short UTF-8 files.
        content = path.read_bytes()
        return (content and UnicodeDammit(content, user_encodings=["utf-8", "cp1252"]).unicode_markup) or ""
