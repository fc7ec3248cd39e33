"""Finds the file of measured points for each input of `predict`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sigmadepth.common.errors import InputError
from sigmadepth.common.paths import casefold_name, walk_files
from sigmadepth.data.depth.units import Encoding
from sigmadepth.data.discovery.frames import match_frames
from sigmadepth.data.discovery.names import DEPTH_SUFFIXES, PHOTO_SUFFIXES, SPREADSHEET_SUFFIXES, get_suffix
from sigmadepth.data.discovery.predictions import NameIndex
from sigmadepth.data.discovery.series import drop_singletons, find_series
from sigmadepth.data.formats.images import classify_image
from sigmadepth.data.formats.video import VIDEO_SUFFIXES
from sigmadepth.data.points.measurements import MeasuredPoints, Size, load_measurements, validate_sensor_noise
from sigmadepth.data.points.tables import TABLE_SUFFIXES
from sigmadepth.infer.files.output_directory import is_output

# Tokens by which a points file's name may differ from its photo's, in addition to tokens such as "depth".
_POINT_NAME_TOKENS = frozenset(
    {"point", "points", "sparse", "lidar", "tof", "sensor", "measured", "measurements"}
)
_POINT_NAME_TOKENS |= {extension[1:] for extension in PHOTO_SUFFIXES}
_POINT_SUFFIXES = TABLE_SUFFIXES | DEPTH_SUFFIXES | SPREADSHEET_SUFFIXES


@dataclass
class PointFiles:
    """The `--points` path of a command, with its parsing options. Call `match_sources` first."""

    path: Path
    encoding: Encoding = field(default_factory=Encoding)
    sensor_noise: float | None = None
    along_ray: bool = False
    _candidates: dict[Path, list[Path]] = field(default_factory=dict, init=False)
    _sources_by_file: dict[Path, list[Path]] = field(default_factory=lambda: defaultdict(list), init=False)

    def __post_init__(self) -> None:
        self.path = self.path.expanduser()
        if not self.path.exists():
            raise InputError(f"{self.path}: no such file or directory of points")
        validate_sensor_noise(self.sensor_noise)

    @property
    def files(self) -> list[Path]:
        return list(self._sources_by_file)

    def match_sources(self, sources: Sequence[Path], inputs: Sequence[str | Path]) -> list[Path]:
        """Match the points files to `sources`, and return the sources that are not themselves points files.

        Args:
            sources: The photo and video paths.
            inputs: The files, directories and globs that `sources` were expanded from.
        """
        if self.path.is_dir():
            self._match_by_name(sources, inputs)
        else:
            self._candidates = {
                path: [self.path] for path in sources if path.resolve() != self.path.resolve()
            }
            if len(self._candidates) != 1:
                raise InputError(
                    f"{self.path}: one file of points is for one photo, but there are {len(self._candidates)}. "
                    "Pass a directory as --points, with one file for each photo, named like the photo"
                )
        for source, files in self._candidates.items():
            for file in files:
                self._sources_by_file[file].append(source)
        # A file that matches several photos is assigned to the photo with the same stem.
        for file, matching_sources in self._sources_by_file.items():
            if len(exact_matches := _filter_by_stem(matching_sources, file)) == 1:
                for other in set(matching_sources) - set(exact_matches):
                    self._candidates[other].remove(file)
                matching_sources[:] = exact_matches
        if not self._sources_by_file:
            raise InputError(
                f"{self.path}: contains no points for any of the photos. Name each file like its photo, "
                "such as hall.csv or hall_depth.png for hall.jpg"
            )
        return list(self._candidates)

    def get_file(self, source: Path) -> Path | None:
        files = self._candidates[source]
        if not files:
            return None
        if len(files) > 1:
            raise InputError(f"its points could be any of {', '.join(map(str, files))}; keep one of them")
        if source.suffix.lower() in VIDEO_SUFFIXES:
            raise InputError(
                f"the points in {files[0]} are for one view, not for a video; save its frames as photos"
            )
        if len(matching_sources := self._sources_by_file[files[0]]) > 1:
            raise InputError(
                f"{files[0]} matches {len(matching_sources)} photos, "
                f"such as {matching_sources[0]} and {matching_sources[1]}; "
                "replicate the photos' directory structure in the points directory"
            )
        return files[0]

    def read_points(self, source: Path, size: Size) -> MeasuredPoints | None:
        """Return the points for `source`, or None if the directory has no file for it or the file is empty."""
        measured = load_measurements(
            size, self.get_file(source), None, self.sensor_noise, self.encoding, source
        )
        if measured is None or measured.count:
            return measured
        if not self.path.is_dir():
            raise InputError(f"{self.path}: contains no points")
        return None

    def _match_by_name(self, sources: Sequence[Path], inputs: Sequence[str | Path]) -> None:
        directory = self.path.resolve()
        contained_paths = {
            resolved_path
            for path in sources
            if (resolved_path := path.parent.resolve() / path.name).is_relative_to(directory)
        }
        # An input directory contains both photos and points. Any other points directory contains no photos.
        input_paths = [Path(item).expanduser() for item in inputs]
        is_shared = any(
            (path if path.is_dir() else path.parent).resolve().is_relative_to(directory)
            for path in input_paths
        )
        non_photo_paths = (
            {path for path in contained_paths if classify_image(path) == "measured"}
            if is_shared
            else contained_paths
        )
        photos = contained_paths - non_photo_paths
        names = [name for name in walk_files(self.path) if get_suffix(name) in _POINT_SUFFIXES]
        names = [name for name in names if directory / name not in photos and not is_output(self.path / name)]
        index = NameIndex(((name, self.path / name) for name in names), _POINT_NAME_TOKENS)
        for source in sources:
            if source.parent.resolve() / source.name not in non_photo_paths:
                files = index.find_files([source.absolute()])
                # A spreadsheet is matched only to report an error, and its CSV export is often in the same directory.
                files = [file for file in files if get_suffix(file.name) not in SPREADSHEET_SUFFIXES] or files
                has_single_suffix = len({get_suffix(file.name) for file in files}) == 1
                self._candidates[source] = (has_single_suffix and _filter_by_stem(files, source)) or files
        if not all(self._candidates.values()):
            self._match_by_frame(names)

    def _match_by_frame(self, names: list[str]) -> None:
        """Match one series of photos to one series of files by frame number or timestamp."""
        sources = {source.absolute().as_posix(): source for source in self._candidates}
        photos = drop_singletons(find_series(Path(), sources))
        files = drop_singletons(find_series(self.path, names))
        # kitchen_1.csv is not for hall_1.jpg, but depth_1.png may be for left_1.png.
        if len(photos) == len(files) == 1 and set(files[0].key) - _POINT_NAME_TOKENS <= set(photos[0].key):
            for photo_index, file_index in match_frames(photos[0].frames, files[0].frames):
                source = sources[photos[0].names[photo_index]]
                self._candidates[source] = self._candidates[source] or [
                    self.path / files[0].names[file_index]
                ]


def _filter_by_stem(paths: Sequence[Path], reference: Path) -> list[Path]:
    return [path for path in paths if casefold_name(path.stem) == casefold_name(reference.stem)]
