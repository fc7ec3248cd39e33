"""Let several processes write into one directory, and remove the temporary files of killed processes."""

import shutil
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_DIRECTORY_LOCK_NAME = ".sigmadepth-lock"
_STAGING_PREFIX = ".sigmadepth-staging-"
_OWNER_LOCK_NAME = ".owner"
# Threads wait here instead of polling the lock file.
_THREAD_LOCK = threading.Lock()


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` exclusively. Hold the lock only to check names and rename files."""
    path = directory / _DIRECTORY_LOCK_NAME
    with _THREAD_LOCK, FileLock(path, mode=0o666).acquire(poll_interval=0.002):
        try:
            yield
        finally:
            # A waiting filelock detects that its file was deleted, and locks a new one.
            with suppress(OSError):
                path.unlink()


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a hidden directory in `parent` for temporary files, and remove it on exit.

    The owning process holds a lock in it, which the system releases when the process exits. A staging directory
    that is not locked is therefore stale, and is removed here.
    """
    parent.mkdir(parents=True, exist_ok=True)
    staging_path = parent / f"{_STAGING_PREFIX}{uuid.uuid4().hex}"
    owner_lock = FileLock(staging_path / _OWNER_LOCK_NAME, thread_local=False)
    try:
        with lock_directory(parent):
            for existing_directory in parent.glob(_STAGING_PREFIX + "[0-9a-f]" * 32):
                with suppress(OSError):  # a live owner's lock times out
                    with FileLock(existing_directory / _OWNER_LOCK_NAME, timeout=0):
                        pass
                    shutil.rmtree(existing_directory)
            staging_path.mkdir()
            owner_lock.acquire()
        yield staging_path
    finally:
        owner_lock.release()
        shutil.rmtree(staging_path, ignore_errors=True)
