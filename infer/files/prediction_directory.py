"""Finds the prediction for each image in a directory that `predict` or another tool wrote."""

import re
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import compute_file_digest, wrap_read_errors
from sigmadepth.common.paths import walk_files
from sigmadepth.data.discovery.listing import raise_problems
from sigmadepth.data.discovery.names import get_unitless_kind
from sigmadepth.data.discovery.predictions import PredictionIndex
from sigmadepth.data.formats.depth import read_stored_depth
from sigmadepth.data.formats.images import read_image
from sigmadepth.data.pairs import PairList
from sigmadepth.data.validation.duplicates import compute_signature, find_copies
from sigmadepth.ensemble.members import Photo, Prediction
from sigmadepth.ensemble.sources import convert_to_prediction
from sigmadepth.infer.files.output_directory import INFO_SUFFIX, read_info
from sigmadepth.infer.files.outputs import get_depth_and_sigma_suffixes
from sigmadepth.infer.inputs import crop_prediction


class PredictionDirectory:
    """A directory of predictions. Calling it with a photo returns the prediction matched by record or by name."""

    def __init__(self, directory: Path, *, metric: bool = False) -> None:
        """Index `directory`. With `metric`, a file that is named as relative or inverse depth raises `InputError`."""
        self.metric = metric
        if not directory.is_dir():
            raise InputError(f"{directory}: no such directory")
        names = list(walk_files(directory))
        self.directory = directory
        self._records = _RecordIndex(directory, names)
        self._names = PredictionIndex(directory, names)
        self._file_by_image: dict[tuple[Path, int | None], Path] = {}
        self._image_by_file: dict[Path, tuple[Path, int | None]] = {}

    def find_file(self, rgb: Path, depth: Path | None = None, frame: int | None = None) -> Path:
        """Return the prediction file for the image `rgb`. It may also be named after the ground truth `depth`."""
        image = (rgb.resolve(), frame)
        if image not in self._file_by_image:
            candidates = self._records.find_predictions(image[0])
            if candidates is None:
                candidates = self._names.find_files([rgb, depth] if depth else [rgb])
                candidates = [file for file in candidates if self._records.is_compatible(file, rgb, frame)]
            if len(candidates) != 1:
                cause = (
                    f"could be any of {', '.join(map(str, candidates))}"
                    if candidates
                    else f"is not in {self.directory}"
                )
                raise InputError(f"the prediction for {rgb} {cause}")
            if (other_image := self._image_by_file.setdefault(candidates[0], image)) != image:
                raise InputError(
                    f"{candidates[0]} matches 2 images, {other_image[0]} and {rgb}; "
                    "replicate the images' directory structure"
                )
            self._file_by_image[image] = candidates[0]
        return self._file_by_image[image]

    def find_all_files(self, pairs: PairList) -> list[Path]:
        """Return the prediction file of each pair, or raise one `InputError` for all pairs without a usable one."""
        files = []
        errors = []
        for pair in pairs:
            try:
                files.append(self.find_file(pair.rgb, pair.depth, pair.frame))
            except InputError as error:
                errors.append(str(error))
        errors += [
            f"{file}: was corrected with measured points, which may be its ground truth. Predict without them, or "
            "use `evaluate RUN --points N`. If they are from another sensor, pass a copy without the "
            f"_{INFO_SUFFIX} files"
            for file in files
            if file in self._records.corrected_files
        ]
        raise_problems(errors, "and more")
        return files

    @property
    def has_relative_depth(self) -> bool:
        """Whether all files matched so far have the suffix that `predict` uses for relative depth."""
        return all(
            file.name.endswith(f"_{get_depth_and_sigma_suffixes(True)[0]}") for file in self._image_by_file
        )

    def __call__(self, photo: Photo) -> Prediction:
        if photo.path is None:
            raise InputError(
                f"The predictions in {self.directory} are found by name, so each photo must be a file "
                "and not an array or a frame of a video"
            )
        file = self.find_file(photo.path)
        # A prediction inherits its photo's name, which may contain such a token by coincidence.
        if (
            self.metric
            and (depth_kind := get_unitless_kind(Path(file.name)))
            and depth_kind != get_unitless_kind(Path(photo.path.name))
        ):
            raise InputError(
                f"{file}: is named as {depth_kind} depth, but this member was calibrated with metric depth"
            )
        files = [file, *filter(Path.exists, [get_sigma_path(file)])]
        maps = tuple(read_stored_depth(path)[0] for path in files)
        prediction = convert_to_prediction(maps if maps[1:] else maps[0], str(file))
        return crop_prediction(prediction, photo.region)


def get_sigma_path(prediction: Path) -> Path:
    """Return the path of the sigma file for `prediction`. The file may not exist."""
    stems = (prediction.stem, re.sub(r"_(depth|pred|prediction)$", "", prediction.stem))
    files = [prediction.with_name(f"{stem}_sigma.npy") for stem in stems]
    return files[0] if files[0].exists() else files[1]


class _RecordIndex:
    """An index of the `_info.json` records of `predict`, which identify the source photo of each result."""

    def __init__(self, directory: Path, names: list[str]) -> None:
        self._by_source: dict[Path, dict[Path, str]] = defaultdict(dict)
        self._by_digest: dict[str, list[Path]] = defaultdict(list)
        self._photo_by_file: dict[Path, tuple[str, Any]] = {}
        self.corrected_files: set[Path] = set()
        self._digest = cache(compute_file_digest)  # many pairs may come from one large file
        for name in names:
            info = read_info(directory / name) if name.endswith(f"_{INFO_SUFFIX}") else None
            if info is None:
                continue
            suffix = get_depth_and_sigma_suffixes(info.get("unit") == "relative")[0]
            file = directory / (name.removesuffix(INFO_SUFFIX) + suffix)
            if info.get("points"):
                self.corrected_files.add(file)
            if digest := info.get("source_sha256"):
                self._by_source[(file.parent / info["source"]).resolve()][file] = digest
                self._by_digest[digest].append(file)
                self._photo_by_file[file] = (digest, info.get("source_signature"))

    def is_compatible(self, file: Path, photo: Path, frame: int | None) -> bool:
        """Return whether `file` is unrecorded, or is recorded for this photo or a resized copy of it."""
        if file not in self._photo_by_file or frame is not None:
            return True
        digest, recorded = self._photo_by_file[file]
        if digest == self._digest(photo):
            return True
        return bool(recorded) and find_copies(
            [compute_signature(read_image(photo))], [bytes.fromhex(recorded)]
        ) == [0]

    def find_predictions(self, photo: Path) -> list[Path] | None:
        """Return the results recorded for the content of `photo`, or None if the records are inconclusive."""
        with wrap_read_errors(photo):
            digest = self._digest(photo) if self._by_digest else None
        same_path = self._by_source.get(photo, {})
        same_content = self._by_digest.get(digest or "", [])
        if files := [file for file, recorded in same_path.items() if recorded == digest]:
            return files
        if len(same_content) == 1:
            return same_content
        return [] if same_path else None
