"""Write output files without replacing a file that the user created or edited.

The SHA-256 of each output is stored in a second file, its record. `replace_files` replaces a file only if it
matches its record, which shows both that sigmadepth wrote it and that it is unchanged. The record of `NAME` is
`.NAME.sigmadepth`, except that the results of `predict` for one input share their `_info.json`.

    validate_output_paths(path)  # fail before the computation
    with stage_output_file(path) as temporary_path:
        temporary_path.write_text(page)
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import compute_file_digest, wrap_write_errors
from sigmadepth.common.staging import create_staging_directory, lock_directory

_RECORD_SUFFIX = ".sigmadepth"
_EMPTY_CHECKSUM = hashlib.sha256().hexdigest()

# The expected SHA-256 of existing files. "" marks a file that has none, and so must be kept.
type Checksums = dict[Path, str]


class OutputConflictError(InputError):
    """An existing file does not match its record."""


def validate_output_paths(*paths: Path | None) -> None:
    """Raise `InputError` if one of `paths` cannot be written, or holds a file that must be kept."""
    for path in filter(None, paths):
        with wrap_write_errors(path):
            target = Path(os.path.realpath(path))
            directory = next((parent for parent in target.parents if parent.exists()), target)
            if not (directory.is_dir() and os.access(directory, os.W_OK)):
                raise InputError(f"{path}: cannot be written, since {directory} is not a writable directory")
            if target.exists():
                with lock_directory(directory):  # another process may have moved in only the record so far
                    if not _matches_checksum(target, _read_checksums([target]).get(target, ""), set()):
                        raise _create_conflict_error(path)


@contextmanager
def stage_output_file(path: Path, source: str = "") -> Iterator[Path]:
    """Yield a temporary path to write to, and move the finished file to `path`.

    Other files in the temporary directory, such as an ONNX model's weights, are moved too.

    Args:
        path: The final path of the file.
        source: Identifies the inputs of the file, for `delete_outdated_files`.
    """
    validate_output_paths(path)
    target = Path(os.path.realpath(path))
    with wrap_write_errors(path), create_staging_directory(target.parent) as staging_path:
        yield staging_path / target.name
        files = {
            target.with_name(file.name): file
            for file in [*staging_path.glob("[!.]*"), staging_path / target.name]
        }
        for file in files.values():
            _get_record_path(file).write_text(f"{compute_file_digest(file)} {source}".strip())
        records = {_get_record_path(output): _get_record_path(file) for output, file in files.items()}
        replace_files(files, records, lambda: _read_checksums(files))


def write_results(path: Path, results: dict[str, Any]) -> None:
    """Write the JSON file of a command such as `evaluate` or `data check`."""
    with stage_output_file(path) as temporary_path:
        temporary_path.write_text(json.dumps(results, indent=2), encoding="utf-8")


def delete_outdated_files(directory: Path, source: str) -> None:
    """Delete the unedited files in `directory` that `stage_output_file` wrote for another `source`."""
    with wrap_write_errors(directory), lock_directory(directory):
        for record_path in list(directory.glob(f".?*{_RECORD_SUFFIX}")):
            path = directory / record_path.stem[1:]
            checksum, recorded_source = _read_record(path)
            if recorded_source not in ("", source) and _matches_checksum(path, checksum, set()):
                path.unlink()
                record_path.unlink()


def replace_files(
    files: Mapping[Path, Path], records: Mapping[Path, Path], read_checksums: Callable[[], Checksums]
) -> None:
    """Move staged files and their records to their targets. An exception restores the earlier files.

    Args:
        files: The staged file for each target path, which is in the records' directory or below it.
        records: The staged record for each target path.
        read_checksums: Returns the checksum of each existing target, and of any other file to delete.

    Raises:
        OutputConflictError: One of those files does not match its checksum. Nothing was changed.
    """
    record_path, staged_record = next(iter(records.items()))
    # Hashing a video's results is slow, so it is done before the lock is acquired.
    verified: set[object] = set()
    all(_matches_checksum(path, checksum, verified) for path, checksum in read_checksums().items())
    with lock_directory(record_path.parent), ExitStack() as rollback:
        checksums = read_checksums()
        for path, checksum in checksums.items():
            if not _matches_checksum(path, checksum, verified):
                raise _create_conflict_error(path)
        # A single file is overwritten atomically. Several are moved out before their record and in after it,
        # so that old and new files are never mixed, even if the process is killed.
        outdated = [path for path in checksums if len(files) > 1 or path not in files]
        outdated += filter(Path.is_file, records)
        moves = [(path, staged_record.with_name(f".old-{index}")) for index, path in enumerate(outdated)]
        moves += [(staged, target) for target, staged in [*records.items(), *files.items()]]
        for subdirectory in {path.parent for path in files} - {record_path.parent}:
            subdirectory.mkdir(parents=True, exist_ok=True)
        for source, target in moves:
            if not os.path.lexists(target):
                rollback.callback(_undo_move, source, target)
            source.replace(target)
        rollback.pop_all()
        for subdirectory in {path.parent for path in outdated} - {record_path.parent}:
            with suppress(OSError):  # it is not empty
                subdirectory.rmdir()


def _undo_move(source: Path, target: Path) -> None:
    if not source.exists():
        target.replace(source)


def _matches_checksum(path: Path, checksum: str, verified: set[object]) -> bool:
    """Return whether `path` is a regular file with `checksum`. `verified` caches matches by the file's state."""
    with suppress(OSError):  # an unreadable file is not replaced
        if checksum and path.is_file() and not path.is_symlink():
            file_stat = path.stat()
            key = (
                path,
                checksum,
                file_stat.st_ino,
                file_stat.st_size,
                file_stat.st_ctime_ns,
                file_stat.st_mtime_ns,
            )
            if key in verified or compute_file_digest(path) == checksum:
                verified.add(key)
                return True
    return False


def _create_conflict_error(path: Path) -> OutputConflictError:
    return OutputConflictError(
        f"{path}: exists, and was not written by sigmadepth, has been changed since or has no checksum in "
        f"{_get_record_path(path).name}, so it is left as it is. Choose another path, or move or delete it."
    )


def _get_record_path(path: Path) -> Path:
    return path.parent / f".{path.name}{_RECORD_SUFFIX}"


def _read_record(path: Path) -> tuple[str, str]:
    """Return the checksum and the source that are recorded for `path`, or empty strings."""
    try:
        checksum, _, source = _get_record_path(path).read_text().partition(" ")
    except (OSError, ValueError):
        return "", ""
    return checksum, source


def _read_checksums(paths: Iterable[Path]) -> Checksums:
    # An empty file was created by a tool such as `mktemp`, and may be overwritten.
    return {
        path: _read_record(path)[0] if path.lstat().st_size else _EMPTY_CHECKSUM
        for path in filter(os.path.lexists, paths)
    }
