"""Settings of the interpreter and the memory allocator that reduce latency."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# The option numbers of glibc's `mallopt`, and the maximum mmap threshold that it accepts.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MMAP_THRESHOLD_BYTES = 32 << 20
_TRIM_THRESHOLD_BYTES = 256 << 20


@contextmanager
def pause_garbage_collector() -> Iterator[None]:
    """Pause the garbage collector, which would scan a large import's objects many times and free none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def keep_freed_memory() -> None:
    """Have glibc keep freed memory for reuse. This affects the whole process, so only a command may call it.

    By default, a network's large temporaries are returned to the system, and page-fault again in every layer.
    """
    if platform.system() == "Linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
