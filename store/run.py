"""The run directory: config, manifest, split, weights and logs."""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import xxhash
import yaml

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import read_text, wrap_read_errors, write_text
from sigmadepth.data.pairs import PairList
from sigmadepth.data.splits import DatasetSplit
from sigmadepth.data.validation.survey import PairContent
from sigmadepth.store.config import Config
from sigmadepth.store.config_files import read_config, read_yaml, validate_model
from sigmadepth.store.manifest import FORMAT_VERSION, Manifest, MetaRecord
from sigmadepth.store.members import RunRecord
from sigmadepth.store.migrations import migrate_manifest, recover_split

MANIFEST = "manifest.json"
CONFIG = "config.yaml"
SPLIT = "split.json"
SURVEY = "survey.json"
ROOMS = "rooms.json"
PREVIOUS = "previous"
# Hidden subdirectories for a new version: during training, during `ood fit`, and when complete.
PENDING = ".pending"
REVISION = ".revision"
PUBLISHING = ".publishing"
# Checkpoints and caches, which a finished run does not need.
SCRATCH = "scratch"
_CONFIG_HEADER = "# The settings that this run was trained with. To change them, edit a copy. Checksum: "


class Run:
    """A run's directory, config and manifest.

    A run can be a member of another run. Its weight files are then in that run's directory, and start with `prefix`.
    """

    def __init__(self, directory: Path, config: Config, manifest: Manifest, prefix: str = "") -> None:
        self.directory = directory
        self.config = config
        self.manifest = manifest
        self.prefix = prefix

    @property
    def root(self) -> Path:
        """The directory that the user specifies. It differs from `directory` while a new version is being written."""
        return (
            self.directory.parent
            if self.directory.name in (PENDING, REVISION, PUBLISHING)
            else self.directory
        )

    @classmethod
    def open(cls, directory: str | Path, *, allow_unfinished: bool = False) -> Self:
        """Open a run, and migrate its manifest to the current format.

        Args:
            directory: The run directory.
            allow_unfinished: Whether to accept an unfinished run, which is only valid for resuming.
        """
        directory = Path(directory)
        if (directory / PUBLISHING / MANIFEST).is_file():
            directory = directory / PUBLISHING
        file = directory / MANIFEST
        if not file.is_file():
            raise InputError(f"{directory} is not a run directory: it has no {MANIFEST}")
        manifest = validate_model(Manifest, _read_manifest(file), file)
        if not (manifest.finished or allow_unfinished):
            raise _create_unfinished_error(directory)
        config = read_config(directory / CONFIG)
        # Defaults must not replace missing keys, or the run would predict at another size.
        if missing_keys := {"size", "base", "members", "runtime"} - config.model_fields_set:
            raise InputError(f"{directory / CONFIG}: damaged; it lacks {', '.join(sorted(missing_keys))}")
        return cls(directory, config, manifest)

    def save_manifest(self) -> None:
        """Write the manifest. Call this after writing the files that it lists, so that none is incomplete."""
        write_text(self.directory / MANIFEST, self.manifest.model_dump_json(indent=1))

    def save_config(self) -> None:
        settings = self.config.model_dump(mode="json")
        text = f"{_CONFIG_HEADER}{_compute_config_checksum(settings)}\n{yaml.safe_dump(settings, sort_keys=False)}"
        write_text(self.directory / CONFIG, text)

    def is_config_modified(self) -> bool:
        """Return whether a setting other than those of `runtime` has been changed in the stored config."""
        file = self.directory / CONFIG
        stored_checksum = re.search(rf"{re.escape(_CONFIG_HEADER)}(\w+)", read_text(file))
        return stored_checksum is not None and stored_checksum[1] != _compute_config_checksum(read_yaml(file))

    def read_split(self) -> DatasetSplit | None:
        """Return the stored split, or None. A run from the Hub has none."""
        return _read_split(self.directory)

    def load_split(self, pairs: PairList, contents: list[PairContent]) -> DatasetSplit:
        """Return the stored split, or the one that a migration recovers from `pairs` and their `contents`."""
        fingerprint = self.manifest.data.fingerprint
        if split := self.read_split() or recover_split(self.config, fingerprint, pairs, contents):
            return split
        raise InputError(f"{self.directory} has no {SPLIT}, so its training images are unknown.")

    def save_split(self, split: DatasetSplit) -> None:
        write_text(self.directory / SPLIT, split.model_dump_json())

    @property
    def meta(self) -> MetaRecord:
        if self.manifest.meta is None:
            raise _create_unfinished_error(self.directory)
        return self.manifest.meta

    def get_weights_path(self, name: str) -> Path:
        return self.directory / "weights" / f"{self.prefix}{name}.safetensors"

    def get_verified_weights(self, name: str) -> Path:
        """Return the path of a weight file to load, which must match its digest in the manifest."""
        file = self.get_weights_path(name)
        if not file.is_file():
            raise InputError(f"{file}: no such file")
        expected = self.manifest.digests.get(file.stem)
        if expected is not None and compute_weights_digest(file) != expected:
            raise InputError(
                f"{file}: damaged, or replaced since the run was finished: its digest is not the one in "
                f"{MANIFEST}. Restore the run from a copy, or train or calibrate into a new directory."
            )
        return file

    def verify_weights(self) -> None:
        """Check that the networks' files are present, and that every weight file matches its digest."""
        for name in {*self.manifest.list_network_stems(), *self.manifest.digests}:
            self.get_verified_weights(name)

    def get_nested_run(self, record: RunRecord, index: int) -> "Run":
        manifest = record.manifest.model_copy(update={"digests": self.manifest.digests})
        return Run(self.directory, record.config, manifest, f"{self.prefix}member{index}.")

    @property
    def scratch(self) -> Path:
        return self.root / SCRATCH

    def get_history_path(self, stage: str) -> Path:
        return self.directory / "logs" / f"{stage}.json"

    def read_histories(self) -> dict[str, dict[str, Any]]:
        """Return each stage's title and its metrics after each epoch."""
        histories = {}
        for file in sorted((self.directory / "logs").glob("*.json")):
            with suppress(OSError, ValueError):  # users may store other files here
                history = json.loads(file.read_bytes())
                if isinstance(history, dict) and {"title", "epochs"} <= history.keys():
                    histories[file.stem] = history
        return histories


def open_if_present(directory: Path) -> Run | None:
    """Open the run in `directory`, finished or not, if there is one."""
    return Run.open(directory, allow_unfinished=True) if (directory / MANIFEST).exists() else None


def compute_weights_digest(file: Path) -> str:
    """Return the XXH3 digest of `file`. SHA-256 would add seconds to the first prediction."""
    with wrap_read_errors(file), file.open("rb") as content:
        return hashlib.file_digest(content, xxhash.xxh3_128).hexdigest()


def _read_manifest(file: Path) -> Any:
    """Return the parsed manifest in the current format."""
    with wrap_read_errors(file):
        content = json.loads(file.read_bytes())
        version = content.get("format") if isinstance(content, dict) else None
        if not isinstance(version, int):
            raise ValueError("it has no format version")
        if version > FORMAT_VERSION:
            raise InputError(
                f"{file} has run format {version}, and this version of sigmadepth reads up to "
                f"{FORMAT_VERSION}. Upgrade sigmadepth."
            )
        if version == FORMAT_VERSION:
            return content
        return migrate_manifest(content, lambda: _count_held_out_scenes(file.parent))


def _read_split(directory: Path) -> DatasetSplit | None:
    file = directory / SPLIT
    with wrap_read_errors(file):
        return DatasetSplit.model_validate_json(file.read_bytes()) if file.exists() else None


def _count_held_out_scenes(directory: Path) -> int | None:
    with suppress(InputError):  # prediction does not need the split
        if split := _read_split(directory):
            return split.held_out_scene_count
    return None


def _create_unfinished_error(directory: Path) -> InputError:
    hint = f" Its earlier versions are in {directory / PREVIOUS}." * (directory / PREVIOUS).exists()
    return InputError(
        f"{directory} has not finished training or calibrating. Run the same command to resume.{hint}"
    )


def _compute_config_checksum(settings: dict[str, Any]) -> str:
    return hashlib.sha256(repr(settings | {"runtime": None}).encode()).hexdigest()[:8]
