"""The interface of a stage, which is one resumable step of building a run."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from sigmadepth.store.manifest import Manifest
from sigmadepth.store.run import Run
from sigmadepth.train.preflight import Preflight

_NO_MATCH = "(?!)"


@dataclass
class Stage(ABC):
    """A step that adds one record to the manifest, and writes the files that belong to it."""

    # Regular expressions for its files. `{id}` distinguishes stages of one type, and `any_id` matches every id.
    weight_stems: ClassVar[str]
    log_names: ClassVar[str] = _NO_MATCH
    other_files: ClassVar[str] = _NO_MATCH
    any_id: ClassVar[str] = r"\d+"
    # The attribute of the manifest that holds its record.
    record_field: ClassVar[str]
    # Whether an earlier version's result with the same key may be copied.
    is_reusable: ClassVar[bool] = True

    # Names the stage in messages and in `Manifest.seconds`.
    title: str

    @abstractmethod
    def compute_key(self) -> str:
        """Return a digest of the settings that the result depends on. The stage runs again when this changes."""

    def validate_inputs(self, preflight: Preflight) -> None:  # noqa: B027
        """Raise any `InputError` that running would, and reserve disk space, before the first stage runs."""

    @abstractmethod
    def run_stage(self, job: Any) -> None:
        """Write the stage's files, and add its record to `job.run.manifest`."""

    @property
    def is_required(self) -> bool:
        """Whether the stage runs if no earlier version of the run has its result."""
        return True

    def is_finished(self, manifest: Manifest) -> bool:
        return bool(getattr(manifest, self.record_field))

    def restore_record(self, old: Run, new: Run) -> None:
        """Add the record that the earlier version `old` has for this stage to the manifest of `new`."""
        setattr(new.manifest, self.record_field, getattr(old.manifest, self.record_field))

    def get_id(self, manifest: Manifest) -> str:
        return self.any_id

    def list_files(self, run: Run) -> list[Path]:
        """Return the files that the finished stage has written, relative to the run's directory."""
        return self.match_files(run.directory, self.get_id(run.manifest))

    def rename_file(self, name: Path, old: Manifest, new: Manifest) -> Path:
        """Return the name in the version `new` of a file that the version `old` has."""
        return name

    @classmethod
    def match_files(cls, directory: Path, stage_id: str | None = None) -> list[Path]:
        """Return the files in `directory` that stages of this type write, excluding user files."""
        pattern = (
            rf"weights/({cls.weight_stems})\.safetensors|{cls.other_files}|logs/({cls.log_names})\.json"
            rf"|logs/tensorboard/({cls.log_names})/events\.out\.tfevents\..*"
        ).replace("{id}", stage_id or cls.any_id)
        files = (
            file
            for glob_pattern in ("*", "weights/*", "logs/*", "logs/*/*/*")
            for file in directory.glob(glob_pattern)
        )
        names = (file.relative_to(directory) for file in files if file.is_file())
        return [name for name in names if re.fullmatch(pattern, name.as_posix())]
