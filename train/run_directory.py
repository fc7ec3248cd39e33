"""Manages the lock and the scratch files of a run directory during training.

A run directory may contain user files, so only files whose names match our patterns are moved or deleted.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import TEMPORARY_PREFIX, wrap_write_errors
from sigmadepth.common.processes import run_on_main_process
from sigmadepth.store.run import CONFIG, MANIFEST, SCRATCH, SPLIT, Run
from sigmadepth.train.stages import STAGE_TYPES
from sigmadepth.train.versions import complete_publication, remove_empty_directories

LOCK_FILE = ".lock"
# The loader workers of a killed trainer hold its lock for up to five seconds more.
LOCK_TIMEOUT_SECONDS = 6

_PARTIAL_FILE_PATTERN = rf"{re.escape(TEMPORARY_PREFIX)}[0-9a-f]{{32}}(\.\w+)?"
_CACHE_FILE_PATTERN = rf"[0-9a-f]{{16}}/(\d+\.safetensors|{_PARTIAL_FILE_PATTERN})"
_STAGE_NAME_PATTERN = "|".join(stage.log_names.replace("{id}", stage.any_id) for stage in STAGE_TYPES)
# The files in each directory of scratch/.
_SCRATCH_FILE_PATTERNS = {
    "checkpoints": rf"({_STAGE_NAME_PATTERN})(_best)?\.pt",
    "features": _CACHE_FILE_PATTERN,
    "predictions": _CACHE_FILE_PATTERN,
    "downloads": r"[0-9a-f]{16}(\.\w+\.partial)?",
}


@contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. The operating system releases it if the process dies.

    If no run is created, for example because a setting is rejected, `directory` is restored to its initial state.
    """

    def acquire_lock() -> None:
        _require_empty_or_run_directory(directory)
        created = [path for path in (directory, *directory.parents) if not path.exists()]
        with wrap_write_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(directory / LOCK_FILE, timeout=LOCK_TIMEOUT_SECONDS))
        except Timeout:
            raise InputError(f"Another process is training in {directory}.") from None
        stack.callback(remove_if_unused, created)
        complete_publication(directory)
        for subdirectory in (
            directory,
            directory / "weights",
            directory / "logs",
            directory / SCRATCH / "checkpoints",
        ):
            for stale_file in subdirectory.glob(f"{TEMPORARY_PREFIX}*"):
                if re.fullmatch(_PARTIAL_FILE_PATTERN, stale_file.name):
                    stale_file.unlink()

    def remove_if_unused(created: list[Path]) -> None:
        if [path.name for path in directory.glob("*")] == [LOCK_FILE]:
            with suppress(OSError):  # Windows does not delete an open file
                (directory / LOCK_FILE).unlink()
            remove_empty_directories(created)

    with ExitStack() as stack:
        run_on_main_process(acquire_lock)
        yield


def _require_empty_or_run_directory(directory: Path) -> None:
    names = {path.name for path in directory.glob("*") if not path.name.startswith(TEMPORARY_PREFIX)}
    # A trainer that was killed before writing its first manifest leaves some of these, in this order.
    expected_names = (
        {LOCK_FILE, SCRATCH, SPLIT, *([CONFIG] if SPLIT in names else [])} if LOCK_FILE in names else set()
    )
    if directory.is_file() or (MANIFEST not in names and names - expected_names):
        raise InputError(f"{directory} is neither empty nor a run directory. Choose another.")


@contextmanager
def delete_new_checkpoints_on_success(run: Run) -> Iterator[None]:
    """Delete the checkpoints that the block writes, once it completes.

    Other checkpoints remain, since a change of settings can insert a stage before a partly trained one.
    """

    def delete_new_checkpoints() -> None:
        for checkpoint, modified_time in get_checkpoint_times(run).items():
            if modified_time != initial_times.get(checkpoint):
                checkpoint.unlink()

    initial_times = run_on_main_process(lambda: get_checkpoint_times(run))
    yield
    run_on_main_process(delete_new_checkpoints)


def get_checkpoint_times(run: Run) -> dict[Path, int]:
    """Return the modification time in nanoseconds of each checkpoint."""
    files = (run.scratch / "checkpoints").glob("*")
    return {
        file: file.stat().st_mtime_ns
        for file in files
        if re.fullmatch(_SCRATCH_FILE_PATTERNS["checkpoints"], file.name)
    }


def delete_unneeded_scratch(run: Run) -> None:
    """Delete the checkpoints, and the caches unless the config keeps them."""
    delete_scratch(run, *(["checkpoints"] if run.config.runtime.keep_caches else _SCRATCH_FILE_PATTERNS))


def delete_scratch(run: Run, *names: str) -> None:
    """Delete our files from the subdirectories `names` of scratch/, and any directory that becomes empty."""
    for name in names:
        directory = run.scratch / name
        emptied = set()
        for file in [*directory.glob("*"), *directory.glob("*/*")]:
            if (
                re.fullmatch(_SCRATCH_FILE_PATTERNS[name], file.relative_to(directory).as_posix())
                and file.is_file()
            ):
                file.unlink()
                emptied.add(file.parent)
        remove_empty_directories([*emptied, directory, run.scratch])
