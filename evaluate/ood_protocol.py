"""Image selection and cropping for out-of-distribution benchmarks."""

from pathlib import Path

import numpy as np
from PIL import Image
from pydantic import PositiveInt

from sigmadepth.common.errors import InputError
from sigmadepth.common.paths import get_natural_sort_key
from sigmadepth.common.settings import Settings
from sigmadepth.data.formats.images import find_images
from sigmadepth.store.config_files import read_yaml, validate_model

PROTOCOL_DIRECTORY = Path(__file__).parent / "protocols"


class Framing(Settings):
    """Resize to `resize`, then centre-crop to `crop`. By default, centre-crop to the model's aspect ratio."""

    resize: tuple[PositiveInt, PositiveInt] | None = None
    crop: tuple[PositiveInt, PositiveInt] | None = None

    def __call__(self, image: np.ndarray, model_size: tuple[int, int]) -> np.ndarray:
        if self.resize:
            image = np.asarray(Image.fromarray(image).resize(self.resize[::-1], Image.Resampling.BILINEAR))
        height, width = image.shape[:2]
        scale = min(height / model_size[0], width / model_size[1])
        crop_height, crop_width = (
            self.crop or self.resize or (max(1, round(scale * side)) for side in model_size)
        )
        top = max(0, (height - crop_height) // 2)
        left = max(0, (width - crop_width) // 2)
        return image[top : top + crop_height, left : left + crop_width]


class OodProtocol(Settings):
    familiar: Framing = Framing()
    unfamiliar: Framing = Framing()
    # Glob patterns, relative to the directory. `first` limits the file count per pattern, and `spread` subsamples
    # that many files uniformly from the result.
    patterns: tuple[str, ...] = ()
    first: PositiveInt | None = None
    spread: PositiveInt | None = None

    def select_files(self, directory: Path) -> list[Path]:
        matches = [sorted(directory.glob(pattern), key=_get_sort_key) for pattern in self.patterns] or [
            find_images([directory])
        ]
        for pattern, paths in zip(self.patterns, matches, strict=False):
            if not paths:
                raise InputError(f"{directory}: nothing matches {pattern} from the protocol's patterns")
        selected = [path for paths in matches for path in paths[: self.first]]
        count = min(self.spread or len(selected), len(selected))
        return [selected[index * len(selected) // count] for index in range(count)]


def _get_sort_key(path: Path) -> tuple[list[str], str]:
    """Sort directories numerically (2 before 10) and files lexicographically, as the authors' code does."""
    return list(map(get_natural_sort_key, path.parent.parts)), path.name


def load_protocol(name: str | None) -> OodProtocol:
    """Load a built-in protocol by `name`, or the YAML file at that path. None returns the default protocol."""
    if name is None:
        return OodProtocol()
    builtin_paths = {path.stem: path for path in sorted(PROTOCOL_DIRECTORY.glob("*.yaml"))}
    protocol_path = builtin_paths.get(name, Path(name))
    if not protocol_path.is_file():
        raise InputError(
            f"Unknown protocol '{name}': expected a YAML file or one of {', '.join(builtin_paths)}."
        )
    return validate_model(OodProtocol, read_yaml(protocol_path), protocol_path)
