"""Find the file of predicted depth or of measured points that is named like an image."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from sigmadepth.data.discovery.frames import strip_padding
from sigmadepth.data.discovery.layouts import AUXILIARY_STREAMS
from sigmadepth.data.discovery.names import DEPTH_SUFFIXES, get_pair_key, get_suffix, rank_name, split_words

_PREDICTION_WORDS = frozenset({"pred", "prediction", "predicted", "relative", "disp", "disparity", "npy"})


class NameIndex:
    """Look up files by the words and numbers of their paths, without `ignored` words and those such as "rgb"."""

    def __init__(self, files: Iterable[tuple[str, Path]], ignored: frozenset[str]) -> None:
        self._ignored = ignored
        self._files: dict[tuple[str, ...], dict[Path, None]] = defaultdict(dict)
        for name, file in files:
            self._files[self._build_key(name)][file] = None

    def find_files(self, paths: Sequence[Path]) -> list[Path]:
        """Return the files that share the longest suffix with the first of `paths` that any file matches."""
        excluded = {path.resolve() for path in paths}
        for path in paths:
            key = self._build_key(path.as_posix())
            for start in range(len(key) - len(self._build_key(path.name)) + 1):
                if files := [f for f in self._files.get(key[start:], ()) if f.resolve() not in excluded]:
                    # 1.npy and 01.npy have one key, and each is for the image with its own digits.
                    digits = re.findall(r"\d+", path.stem)
                    return [file for file in files if re.findall(r"\d+", file.stem) == digits] or files
        return []

    def _build_key(self, name: str) -> tuple[str, ...]:
        return tuple(word for word in get_pair_key(strip_padding(name)) if word not in self._ignored)


class PredictionIndex:
    """The depth files among `names`, which are relative to `directory`."""

    def __init__(self, directory: Path, names: list[str]) -> None:
        names = [name for name in names if get_suffix(name) in DEPTH_SUFFIXES]
        self._exact = NameIndex(((name, directory / name) for name in names), _PREDICTION_WORDS)
        names = [name for name in names if not AUXILIARY_STREAMS.fullmatch("".join(split_words(name)[-1:]))]
        shortened = []
        for extension in {get_suffix(name) for name in names}:
            # A tool may give all its files a name suffix, as MiDaS does with -dpt_beit_large_512.
            files = [name for name in names if get_suffix(name) == extension]
            for cut in re.finditer(r"[-_. ](?=[^\W\d_][^/]*\.\w+$)", files[0]):
                if all(name.endswith(ending := files[0][cut.start() :]) for name in files):
                    shortened += [(name.removesuffix(ending) + extension, directory / name) for name in files]
        self._shortened = NameIndex(shortened, _PREDICTION_WORDS)

    def find_files(self, paths: list[Path]) -> list[Path]:
        """Return the files that share the longest suffix with one of `paths`. Arrays take precedence."""
        files = self._exact.find_files(paths) or self._shortened.find_files(paths)
        best_rank = max((rank_name(file.name)[1] for file in files), default=None)
        return [file for file in files if rank_name(file.name)[1] == best_rank]
