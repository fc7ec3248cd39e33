"""Detects overlap between a test set and the data that a run was fitted to."""

from collections.abc import Sequence
from contextlib import suppress

from sigmadepth.common.errors import InputError
from sigmadepth.data.pairs import PairList, load_pairs
from sigmadepth.data.splits import DatasetSplit, Partition
from sigmadepth.data.validation.duplicates import find_known_views
from sigmadepth.data.validation.survey import ScanCache, scan_dataset
from sigmadepth.store.run import SURVEY, Run


def load_known_split(run: Run, pairs: PairList) -> DatasetSplit | None:
    """Return the run's split, or None. If the run stores none, it may be recoverable from its training `pairs`."""
    split = run.read_split()
    data = run.manifest.data
    if split is None and len(pairs) == data.fitted + data.held_out:
        with suppress(InputError):
            return run.load_split(pairs, scan_dataset(pairs))
    return split


def find_seen_partitions(split: DatasetSplit, signatures: Sequence[bytes]) -> list[Partition | None]:
    """Return the partition of `split` that contains each image or a near-duplicate of it, or None."""
    trained, held_out = (
        find_known_views(signatures, split.get_signatures(partition)) for partition in ("train", "held_out")
    )
    return [
        "train" if in_training else "held_out" if in_held_out else None
        for in_training, in_held_out in zip(trained, held_out, strict=True)
    ]


def load_held_out_pairs(run: Run) -> PairList:
    """Load the run's held-out pairs from the dataset location that its split records."""
    split = run.read_split()
    if split is None or split.location is None or not split.entries:
        raise InputError(f"{run.directory} does not record its dataset location. Pass data (--data).")
    try:
        pairs = load_pairs(**split.location)
    except InputError as error:
        raise InputError(
            f"Cannot load the recorded dataset of {run.directory}. Pass data (--data). {error}"
        ) from error
    pair_indices = split.find_entries(
        scan_dataset(pairs, ScanCache(run.directory / SURVEY)), images_only=True
    )
    held_out = [pair_indices[index] for index in split.get_indices("held_out")]
    if None in held_out:
        raise InputError(
            f"{pairs.source} lacks {held_out.count(None)} of the held-out images. Pass data (--data)."
        )
    return pairs.subset(sorted(index for index in held_out if index is not None))
