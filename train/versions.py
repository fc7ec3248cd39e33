"""Atomically replaces the run in a directory with a new version, so that it always opens as a complete run.

A finished run is never changed in place. Its successor is built in a hidden subdirectory, and one rename to
`PUBLISHING` makes that the version which `Run.open` reads. Its files then replace the old ones, which is
idempotent after a crash. A run may contain user files, so only files whose names match our patterns are modified.
"""

import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import wrap_write_errors, write_atomically
from sigmadepth.common.paths import get_natural_sort_key
from sigmadepth.common.processes import run_on_main_process
from sigmadepth.store.run import (
    CONFIG,
    MANIFEST,
    PENDING,
    PREVIOUS,
    PUBLISHING,
    REVISION,
    SPLIT,
    Run,
    compute_weights_digest,
    open_if_present,
)
from sigmadepth.train.stages import STAGE_TYPES

log = logging.getLogger(__name__)

# Within a new version, the version that it replaces.
_REPLACED = ".replaced"


def list_earlier_versions(run: Run, live_versions: Iterable[Run | None]) -> list[Run]:
    """Return `live_versions`, and then those in previous/ with the latest first, if they have the split of `run`."""
    versions = list(filter(None, live_versions))
    manifests = run.root.glob(f"{PREVIOUS}/[0-9]*/{MANIFEST}")
    for file in sorted(manifests, key=lambda file: get_natural_sort_key(file.parent.name), reverse=True):
        try:
            versions.append(Run.open(file.parent, allow_unfinished=True))
        except InputError as error:
            log.warning("An earlier version of the run is ignored: %s", error)
    return [version for version in versions if _get_split_key(version) == _get_split_key(run)]


def _get_split_key(run: Run) -> tuple[object, ...]:
    return run.manifest.data.fingerprint, run.config.seed, run.config.split


def list_stage_files(directory: Path) -> list[Path]:
    """Return the weights and logs that stages have written, relative to `directory`."""
    return sorted({name for stage_type in STAGE_TYPES for name in stage_type.match_files(directory)})


def restart_run(old: Run, new: Run) -> None:
    """Start `new` in the directory of the unfinished run `old`, which moves to previous/ if it has finished stages."""
    names = list_stage_files(old.directory)
    _archive_unfinished_run(old)
    new.save_manifest()
    _delete_files(new.directory, names)
    new.save_config()


def abandon_pending_version(root: Path) -> bool:
    """Move an unfinished successor of the run in `root` to previous/, and return whether there was one."""
    pending = open_if_present(root / PENDING)
    if pending is not None:
        _archive_unfinished_run(pending)
        _delete_version(root / PENDING)
    return pending is not None


def _archive_unfinished_run(run: Run) -> None:
    """Link the finished stages of `run` into previous/, which becomes its directory."""
    is_calibration = run.config.base is None  # whose stages are never reused
    if (run.manifest.members or run.manifest.rooms) and not is_calibration:
        destination = _get_next_previous_directory(run.root)
        _link_run(run.directory, destination)
        run.directory = destination
        log.info("The finished stages are archived in %s.", destination)


@contextmanager
def revise_run(run: Run) -> Iterator[None]:
    """Let the block change a finished run. The changes take effect together, and only if the block completes."""
    run_on_main_process(run.verify_weights)
    run_on_main_process(lambda: _link_run(run.root, run.root / REVISION))
    run.directory = run.root / REVISION
    run.manifest.digests.clear()
    yield
    publish_run(run)


def publish_run(run: Run) -> None:
    """Mark `run` as finished, and make it the version that its root directory holds."""

    def compute_digests() -> dict[str, str]:
        weights = [name for name in list_stage_files(run.directory) if name.suffix == ".safetensors"]
        return {name.stem: compute_weights_digest(run.directory / name) for name in sorted(weights)}

    def commit_version() -> None:
        run.save_manifest()
        if run.directory.name == PENDING:
            _delete_version(run.directory / _REPLACED)
            _link_run(run.root, run.directory / _REPLACED)
        if run.directory != run.root:
            with wrap_write_errors(run.root):
                run.directory.rename(run.root / PUBLISHING)
            complete_publication(run.root)

    run.manifest.digests.update(run_on_main_process(compute_digests))
    run.manifest.finished = True
    run_on_main_process(commit_version)
    run.directory = run.root


def complete_publication(root: Path) -> None:
    """Move a committed version into `root`, and delete what an interrupted `revise_run` left."""
    source = root / PUBLISHING
    with wrap_write_errors(root):
        if (source / _REPLACED).exists():
            destination = _get_next_previous_directory(root)
            destination.parent.mkdir(exist_ok=True)
            (source / _REPLACED).rename(destination)
            log.info("The previous version is archived in %s.", destination)
        if (source / MANIFEST).exists():
            _delete_files(root, set(list_stage_files(root)) - set(list_stage_files(source)))
            _link_run(source, root)
        _delete_version(source)
        _delete_version(root / REVISION)


def _get_next_previous_directory(root: Path) -> Path:
    numbers = [int(path.name) for path in root.glob(f"{PREVIOUS}/*") if path.name.isdecimal()]
    return root / PREVIOUS / str(max(numbers, default=0) + 1)


def _link_run(source: Path, destination: Path) -> None:
    """Hard-link a run's files, for a move in which one of the two names is deleted afterwards."""
    # The manifest is linked last, so a directory that has one is complete.
    for name in [*list_stage_files(source), *map(Path, (SPLIT, CONFIG, MANIFEST))]:
        if (source / name).exists():
            with write_atomically(destination / name) as temporary_path:
                try:
                    os.link((source / name).resolve(), temporary_path)
                except OSError:  # the file system has no hard links
                    shutil.copyfile(source / name, temporary_path)


def _delete_version(directory: Path) -> None:
    if directory.exists():
        (directory / MANIFEST).unlink(missing_ok=True)  # first, so that the rest is never opened
        shutil.rmtree(directory)


def _delete_files(directory: Path, names: Iterable[Path]) -> None:
    for name in names:
        (directory / name).unlink()
        remove_empty_directories([(directory / name).parent])


def remove_empty_directories(directories: Iterable[Path]) -> None:
    for directory in directories:
        with suppress(OSError):
            directory.rmdir()
