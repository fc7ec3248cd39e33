"""Reads the samples of a torch `Dataset` or `DataLoader` as pairs.

Each sample is read once and appended to a temporary file, which the pairs map into memory. Memory is thus bounded,
and a random transform cannot change a frame between two passes.
"""

import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from numbers import Integral
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import wrap_write_errors
from sigmadepth.common.progress import track_progress
from sigmadepth.data.cameras.intrinsics import ExifLens, Intrinsics
from sigmadepth.data.formats.arrays import convert_to_array, to_channels_last
from sigmadepth.data.formats.images import read_image
from sigmadepth.data.pairs import PairList, wrap_arrays

log = logging.getLogger(__name__)

# The keys of a dict sample, in lower case. Other keys are ignored.
_KEYS_BY_FIELD = {
    "image": ("image", "img", "rgb", "color", "colour", "input", "pixel_values"),
    "depth": ("depth", "depth_map", "depth_gt", "gt_depth", "gt", "target"),
    "mask": ("mask", "valid", "valid_mask", "depth_mask"),
    "scene": ("scene", "scene_id", "scene_name"),
    "fov": ("fov",),
    "intrinsics": ("intrinsics", "k", "camera_matrix"),
}
_ALIGNMENT_BYTES = 8

type Scenes = Sequence[Any] | np.ndarray | str | int | None


class _Frame(NamedTuple):
    image: Any
    depth: Any
    scene: str | None
    fov: float | None


def wrap_dataset(
    dataset: Any,
    temporary_directory: Path,
    *,
    scenes: Scenes = None,
    fov: float | Sequence[float | None] | None = None,
    intrinsics: Any = None,
    depth_scale: float | None = None,
) -> PairList:
    """Return the samples of a `Dataset`, a `DataLoader` or another iterable as pairs, in the data set's order.

    Args:
        dataset: Its samples are tuples that start with an image and its depth, or dicts.
        temporary_directory: An existing directory, which holds an unnamed file while the pairs are in use.
        scenes: A label for each sample, or the key or tuple index of a sample's label.
        fov, intrinsics, depth_scale: As in `wrap_arrays`. A camera overrides those of the samples.
    """
    scene_key = scenes if isinstance(scenes, str | int) else None
    has_camera = fov is not None or intrinsics is not None
    frames = []
    samples, sample_count = _open_samples(dataset)
    with wrap_write_errors(temporary_directory):
        file = tempfile.TemporaryFile(dir=temporary_directory)  # noqa: SIM115 (a data set's errors are not write errors)
    with file:
        for index, sample in enumerate(track_progress(samples, "Reading the data set", sample_count)):
            try:
                frame = _parse_sample(sample, scene_key, reads_camera=not has_camera)
            except InputError as error:
                raise InputError(f"Sample {index} of data: {error}") from error
            with wrap_write_errors(temporary_directory):
                frames.append(
                    frame._replace(
                        image=_append_array(file, frame.image), depth=_append_array(file, frame.depth)
                    )
                )
        if not frames:
            raise InputError("data has no samples")
        content = np.memmap(file, mode="c")
    labels: Any = [frame.scene for frame in frames]
    if scenes is not None and scene_key is None:
        labels = scenes
    elif None in labels:
        if any(labels):
            raise InputError(f"Sample {labels.index(None)} of data: has no scene, though other samples do")
        labels = None
    elif scene_key is None and not isinstance(sample, Mapping) and len(set(labels)) == len(labels):
        log.warning(
            "Each sample has another label, which may be a file name or an index, so it is ignored. "
            "If it is the scene, pass its tuple index, as in scenes=2."
        )
        labels = None
    return wrap_arrays(
        [frame.image(content) for frame in frames],
        [frame.depth(content) for frame in frames],
        labels,
        fov=fov if has_camera else [frame.fov for frame in frames],
        intrinsics=intrinsics,
        depth_scale=depth_scale,
    )


def _append_array(file: IO[bytes], array: Any) -> Callable[[np.ndarray], Any]:
    """Append `array` to `file`, and return a function that finds it in the file's content. A path is not copied."""
    if not isinstance(array, np.ndarray):
        return lambda _: array
    location = (array.shape, array.dtype, file.tell())
    file.write(array.tobytes() + bytes(-array.nbytes % _ALIGNMENT_BYTES))
    file.flush()
    return lambda content: np.ndarray(*location[:2], content, location[2])


def _open_samples(dataset: Any) -> tuple[Iterable[Any], int | None]:
    """Return the unbatched samples, and their count if it is known."""
    if not isinstance(dataset, DataLoader):
        if (
            isinstance(dataset, Sized)
            and hasattr(dataset, "__getitem__")
            and not isinstance(dataset, IterableDataset)
        ):
            return (dataset[index] for index in range(len(dataset))), len(dataset)
        return dataset, None
    loader = dataset
    is_batched = loader.batch_sampler is not None
    sample_count = None
    if not isinstance(loader.dataset, IterableDataset):
        # Undo `shuffle` and `drop_last`, since scenes and precomputed predictions refer to the data set's order.
        has_own_batches = is_batched and loader.batch_size is None
        index_batches: Any = loader.batch_sampler if has_own_batches else [loader.sampler]
        indices = sorted({int(index) for batch in index_batches for index in batch})
        sample_count = len(indices)
        loader = DataLoader(
            loader.dataset,
            batch_size=1 if is_batched else None,
            sampler=indices,
            num_workers=loader.num_workers,
            collate_fn=loader.collate_fn,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
        )
    samples = (sample for batch in loader for sample in _split_batch(batch)) if is_batched else loader
    return samples, sample_count


def _split_batch(batch: Any) -> Iterator[Any]:
    if isinstance(batch, list) and isinstance(batch[0], tuple | Mapping):  # `collate_fn` returned the samples
        yield from batch
    elif isinstance(batch, Mapping):
        row_count = len(_select_fields(batch)["image"])
        columns = {key: _select_rows(value, row_count) for key, value in batch.items()}
        yield from ({key: rows[index] for key, rows in columns.items()} for index in range(row_count))
    elif isinstance(batch, tuple | list):
        yield from zip(*(_select_rows(value, len(batch[0])) for value in batch), strict=True)
    else:
        yield batch


def _select_rows(value: Any, row_count: int) -> list[Any]:
    """Return a collated field for each sample. `default_collate` turns a sequence into a list of batched values."""
    if (
        isinstance(value, list)
        and value
        and all(getattr(part, "shape", None) == (row_count,) for part in value)
    ):
        return [[part[index].item() for part in value] for index in range(row_count)]
    is_batched = not isinstance(value, Mapping) and np.iterable(value)
    rows = list(value) if is_batched else []
    return rows if len(rows) == row_count else [value] * row_count


def _select_fields(sample: Mapping[Any, Any]) -> dict[str, Any]:
    fields = {}
    for field, known_keys in _KEYS_BY_FIELD.items():
        keys = [key for key in sample if str(key).lower() in known_keys]
        if len(keys) > 1:
            raise InputError(f"the {field} is ambiguous, since there are the keys {keys}; keep one")
        if keys:
            fields[field] = sample[keys[0]]
        elif field in ("image", "depth"):
            raise InputError(
                f"expected the {field} under one of the keys {list(known_keys)}, but got {list(sample)}"
            )
    return fields


def _classify_fields(sample: Sequence[Any], scene_index: Any) -> dict[str, Any]:
    """Name the fields of a tuple by their type and shape."""
    fields = {"image": sample[0], "depth": sample[1]}
    for index, value in list(enumerate(sample))[2:]:
        array = convert_to_array(value)
        if array.shape == (3, 3):
            field = "intrinsics"
        elif array.ndim >= 2 and _is_binary(array):
            field = "mask"
        elif array.ndim == 0 and isinstance(array.item(), str | Integral | os.PathLike):
            if scene_index not in (None, index, index - len(sample)):
                continue
            field = "scene"
        else:
            field = None
        if field is None or field in fields:
            raise InputError(
                f"item {index} of its tuple is ambiguous. Return (image, depth), optionally followed by a scene, "
                "a validity mask and a camera matrix, or return a dict"
            )
        fields[field] = value
    return fields


def _parse_sample(sample: Any, scene_key: Any, reads_camera: bool) -> _Frame:
    if isinstance(sample, Mapping):
        fields = _select_fields(sample)
    elif isinstance(sample, tuple | list) and len(sample) >= 2:
        fields = _classify_fields(sample, scene_key)
    else:
        raise InputError(f"expected a tuple (image, depth) or a dict, but got a {type(sample).__name__}")
    if scene_key is not None:
        try:
            fields["scene"] = sample[scene_key]
        except (LookupError, TypeError) as error:
            raise InputError(f"scenes is {scene_key!r}, but the sample has no such key or index") from error
    source = fields["image"]
    pixels = read_image(source, keep_alpha=True)
    depth = to_channels_last("its depth", convert_to_array(fields["depth"]))
    if fields.get("mask") is not None:
        mask = to_channels_last("its mask", convert_to_array(fields["mask"]))
        if mask.shape[:2] != depth.shape[:2] or not _is_binary(mask):
            raise InputError("its mask must have the depth's size, and be true or 1 where the depth is valid")
        depth = np.where(mask[..., :1] > 0, depth, 0)
    scene = None if fields.get("scene") is None else str(convert_to_array(fields["scene"]).tolist())
    fov = _read_fov(fields, pixels.shape[:2]) if reads_camera else None
    return _Frame(source if isinstance(source, str | os.PathLike) else pixels, depth, scene, fov)


def _read_fov(fields: dict[str, Any], size: tuple[int, int]) -> float | None:
    if fields.get("fov") is not None:
        return float(fields["fov"])
    camera = ExifLens.find(fields["image"]) if isinstance(fields["image"], Image.Image) else None
    if fields.get("intrinsics") is not None:
        camera = Intrinsics.parse(convert_to_array(fields["intrinsics"]))
    return camera.get_intrinsics(*size).fov if camera else None


def _is_binary(array: np.ndarray) -> bool:
    return bool(np.isin(array, (0, 1)).all() or np.isin(array, (0, 255)).all())
