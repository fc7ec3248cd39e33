"""The output directory of `predict`: file naming and overwrite protection.

An input's files are named `<stem>_<suffix>`, such as `hall_depth.npy`. Its record, `<stem>_info.json`, contains
the SHA-256 of the input and of each file. Earlier results are replaced only if they are for the same
input and unmodified. Otherwise the new results get a numbered stem, such as `hall-2`.
"""

import hashlib
import json
import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any

from sigmadepth.common.files import compute_file_digest, wrap_read_errors, wrap_write_errors
from sigmadepth.common.output_files import Checksums, OutputConflictError, replace_files
from sigmadepth.common.paths import casefold_name

INFO_SUFFIX = "info.json"
FRAMES_SUFFIX = "frames"
PREVIEW_IMAGE = "preview.png"
PREVIEW_VIDEO = "preview.mp4"
_ARRAY_NAMES = ("sigma", "noise_sigma", "disagreement_sigma", "low", "high", "weights")
# Everything that can follow `<stem>_`.
_OUTPUT_SUFFIXES = frozenset(
    {
        INFO_SUFFIX,
        FRAMES_SUFFIX,
        PREVIEW_IMAGE,
        PREVIEW_VIDEO,
        "depth.npy",
        "depth.png",
        "relative.npy",
        "relative.png",
    }
    | {f"{prefix}{name}.npy" for prefix in ("", "relative_") for name in _ARRAY_NAMES}
    | {"points.ply", "relative_points.ply", "shape_sigma.npy", "rejected.npy"}
)
_MAX_STEM_BYTES = 200
# The last entry of a record, which holds the SHA-256 of the text before it.
_RECORD_KEY = "record_sha256"


def read_info(path: Path) -> dict[str, Any] | None:
    """Return the record that `predict` wrote at `path`, or None if the file is missing or is not a record."""
    try:
        info = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    is_record = (
        isinstance(info, dict) and isinstance(info.get("source"), str) and isinstance(info.get("files"), dict)
    )
    return info if is_record else None


def is_output(path: Path) -> bool:
    """Return whether `predict` wrote `path`, so that a later run does not read it as an input."""
    return any(
        part.name
        in (read_info(part.with_name(part.name.removesuffix(suffix) + INFO_SUFFIX)) or {}).get("files", ())
        for part in (path, path.parent)
        for suffix in _OUTPUT_SUFFIXES
        if part.name.endswith(f"_{suffix}")
    )


@dataclass
class StagedOutput:
    """The output files of one input, in the staging directory.

    Write each file into `directory`, named by its suffix alone, and describe it in `info["files"]`.
    `stem` is set once the files are in the output directory.
    """

    directory: Path
    info: dict[str, Any]
    stem: str | None = None


class OutputDirectory:
    """Moves finished results from `staging` into `directory`. It is safe across threads and processes."""

    def __init__(
        self, directory: Path, staging: Path, inputs: Sequence[Path], protected_paths: Sequence[Path] = ()
    ) -> None:
        """Reserve a stem for each of `inputs`. Neither `inputs` nor `protected_paths` are ever overwritten."""
        self.directory = directory.resolve()
        self._staging = staging
        self._inputs = {path.resolve() for path in (*inputs, *protected_paths)}
        # Names that differ only in case would collide once the directory is copied to Windows or macOS.
        self._names_by_casefold = {casefold_name(path.name): path.name for path in self.directory.iterdir()}
        self._reserved_names: set[str] = set()
        self._preferred_stems = _assign_distinct_stems(inputs)
        self._stems = {}
        # An input whose preferred stem is its file stem has priority over inputs with generated stems.
        for path in sorted(inputs, key=lambda path: self._preferred_stems[path] != path.stem):
            self._stems[path] = next(self._iterate_unreserved_stems(path))
            self._reserved_names |= _get_casefolded_names(self._stems[path])

    def identify_source(self, source: Path) -> dict[str, Any]:
        """Return the checksum and path of `source`. The path is relative, so inputs and results can move together."""
        reference = Path(os.path.relpath(source.parent.resolve() / source.name, self.directory)).as_posix()
        with wrap_read_errors(source):
            digest = compute_file_digest(source) if source.is_file() else None  # a pipe cannot be read twice
        return {"source": reference, "source_sha256": digest}

    @contextmanager
    def stage_output(self, source: Path, identity: dict[str, Any] | None = None) -> Iterator[StagedOutput]:
        """Yield an empty `StagedOutput`, and move its files into the output directory if no error is raised.

        `identity` replaces the output of `identify_source` if `source` only names the input.
        """
        identity = identity or self.identify_source(source)
        with wrap_write_errors(self.directory), tempfile.TemporaryDirectory(dir=self._staging) as name:
            staged = StagedOutput(Path(name), identity | {"files": {}})
            yield staged
            files = sorted(path for path in staged.directory.rglob("*") if path.is_file())
            digests = {
                path.relative_to(staged.directory).as_posix(): compute_file_digest(path) for path in files
            }
            stems = chain([self._stems[source]], self._iterate_unreserved_stems(source))
            staged.stem = next(stem for stem in stems if self._commit_files(staged, digests, stem))

    def _iterate_unreserved_stems(self, source: Path) -> Iterator[str]:
        preferred_stem = self._preferred_stems[source]
        while len(os.fsencode(preferred_stem)) > _MAX_STEM_BYTES:
            preferred_stem = preferred_stem[:-1]
        stems = chain([preferred_stem], (f"{preferred_stem}-{number}" for number in count(2)))
        return (stem for stem in stems if self._reserved_names.isdisjoint(_get_casefolded_names(stem)))

    def _commit_files(self, staged: StagedOutput, digests: dict[str, str], stem: str) -> bool:
        """Move the staged files into the directory under `stem`. Return False if that stem is in use."""
        entries = {
            key: {f"{stem}_{suffix}": value for suffix, value in by_suffix.items()}
            for key, by_suffix in [("files", staged.info["files"]), ("sha256", digests)]
        }
        (staged.directory / INFO_SUFFIX).write_bytes(encode_record(staged.info | entries))
        files = {self.directory / f"{stem}_{suffix}": staged.directory / suffix for suffix in digests}
        records = {self.directory / f"{stem}_{INFO_SUFFIX}": staged.directory / INFO_SUFFIX}
        with suppress(OutputConflictError):
            replace_files(files, records, lambda: self._read_checksums(staged, digests, stem))
            return True
        return False

    def _read_checksums(self, staged: StagedOutput, digests: dict[str, str], stem: str) -> Checksums:
        """Return the checksums of the earlier results under `stem`, and "" for any other conflicting file."""
        existing = self._list_files(stem)
        record_path = self.directory / f"{stem}_{INFO_SUFFIX}"
        record = read_info(record_path) if existing else None
        if record is None or not _is_record_for(record_path, record, staged):
            return {self.directory / name: "" for name in existing}
        required_names = {
            casefold_name(f"{stem}_{name}") for suffix in digests for name in (suffix, suffix.split("/")[0])
        }
        return {
            self.directory / name: ""
            if self.directory / name in self._inputs
            else record["sha256"].get(name, "")
            for name in existing
            if name in record["sha256"] or casefold_name(name) in required_names
        }

    def _list_files(self, stem: str) -> set[str]:
        """Return the names of the existing files that could belong to `stem`."""
        names = {f"{stem}_{suffix}" for suffix in _OUTPUT_SUFFIXES}
        names |= {
            self._names_by_casefold[name]
            for name in _get_casefolded_names(stem)
            if name in self._names_by_casefold
        }
        frames = self.directory / f"{stem}_{FRAMES_SUFFIX}"
        if not frames.is_symlink():
            with suppress(OSError):  # it is not a readable directory
                names = names - {frames.name} | {f"{frames.name}/{path.name}" for path in frames.iterdir()}
        return {name for name in names if os.path.lexists(f"{self.directory}/{name}")}


def encode_record(record: dict[str, Any]) -> bytes:
    """Return `record` as JSON, with its own checksum as the last entry."""
    entries = {key: value for key, value in record.items() if key != _RECORD_KEY}
    checksum = hashlib.sha256(json.dumps(entries, indent=2).removesuffix("\n}").encode()).hexdigest()
    return f"{json.dumps(entries | {_RECORD_KEY: checksum}, indent=2)}\n".encode()


def _is_record_for(path: Path, record: dict[str, Any], staged: StagedOutput) -> bool:
    """Return whether `record`, which was read from `path`, is unmodified and has the same input as `staged`."""
    keys = ("source", "source_sha256")
    if path.is_symlink() or not all(staged.info[key] and record.get(key) == staged.info[key] for key in keys):
        return False
    with suppress(FileNotFoundError):  # another process is replacing it
        return path.read_bytes() == encode_record(record)
    return False


def _get_casefolded_names(stem: str) -> set[str]:
    folded = casefold_name(stem)
    return {f"{folded}_{suffix}" for suffix in _OUTPUT_SUFFIXES}


def _assign_distinct_stems(inputs: Sequence[Path]) -> dict[Path, str]:
    """Return a stem for each input. Equal stems are disambiguated by directory, and then by file extension."""
    paths_by_stem = defaultdict(list)
    for path in inputs:
        paths_by_stem[casefold_name(path.stem)].append(path)
    stems = {}
    for paths in paths_by_stem.values():
        directories = [path.parent.resolve() for path in paths]
        common_directory = os.path.commonpath(directories)
        directory_counts = Counter(directories)
        for path, directory in zip(paths, directories, strict=True):
            extension = [path.suffix.lstrip(".")] if directory_counts[directory] > 1 else []
            stems[path] = "-".join([*directory.relative_to(common_directory).parts, path.stem, *extension])
    return stems
