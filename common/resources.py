"""Messages about disk space and memory."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from rich import filesize

from sigmadepth.common.errors import InputError

# torch, CUDA's libraries, OpenCV, Pillow and the system use different messages and exception types.
_OUT_OF_MEMORY_PATTERN = re.compile(
    r"out of memory|(can't|cannot) allocate memory|(not enough|insufficient) memory|bad_alloc|alloc_failed"
    r"|can't start new thread",
    re.IGNORECASE,
)


def format_bytes(byte_count: float) -> str:
    """Format `byte_count` with a decimal unit, such as "61.4 kB" or "29.9 GB"."""
    return filesize.decimal(round(byte_count))


@contextmanager
def wrap_memory_errors(name: object) -> Iterator[None]:
    """Convert any library's allocation failure into an `InputError` that starts with `name`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY_PATTERN.search(str(error)):
            raise InputError(f"{name}: ran out of memory; free memory, or use a smaller image") from error
        raise
