"""A disk cache of tensors, with one file per image."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sigmadepth.common.files import wrap_write_errors
from sigmadepth.common.precision import uses_int8
from sigmadepth.common.processes import (
    get_accelerator,
    get_loader_worker_count,
    map_images,
    run_on_main_process,
    split_into_batches,
)
from sigmadepth.common.progress import track_progress
from sigmadepth.common.threads import map_in_threads, run_in_background
from sigmadepth.data.samples import Sample
from sigmadepth.store.tensors import compute_digest, has_valid_checksum, load_tensors, save_with_checksum
from sigmadepth.train.job import Job


class TensorCache:
    """A subdirectory of scratch/`kind`, named by a digest of the data and `depends_on`, so it is never stale.

    Files are written without fsync, so a power failure can corrupt them. Files from an earlier process are therefore
    verified against their checksums before the first read.
    """

    def __init__(self, job: Job, kind: str, *depends_on: object) -> None:
        self.runtime = job.config.runtime
        self._verified_directories = job.caches.verified_directories
        images = (job.data_digest, job.config.image_size, job.config.keep_aspect)
        precision = ["int8"] if uses_int8(get_accelerator().device, self.runtime.precision) else []
        self.directory = job.run.scratch / kind / compute_digest(*images, *depends_on, *precision)

    def find_missing_indices(self, indices: Sequence[int]) -> list[int]:
        if self.directory not in self._verified_directories:
            run_on_main_process(self._delete_corrupt_files)
            self._verified_directories.add(self.directory)
        cached_names = {path.name for path in self.directory.glob("*.safetensors")}
        # Barrier: every process must list the directory before any writes, so that they agree on the missing indices.
        get_accelerator().wait_for_everyone()
        return [index for index in indices if f"{index}.safetensors" not in cached_names]

    def fill(
        self, compute: Callable[[Sample], Mapping[str, Any]], dataset: Any, indices: Sequence[int], title: str
    ) -> None:
        """Store `compute(batch)` for each of `indices` that is not cached.

        Args:
            compute: Maps a batch to named tensors with one row per image.
            dataset: Returns the sample for an index.
            indices: The images to cache.
            title: The label of the progress bar.
        """

        def write_batch(computed: tuple[list[int], Mapping[str, Any]]) -> None:
            for row, index in enumerate(computed[0]):
                save_with_checksum(
                    self._get_path(index), {name: rows[row] for name, rows in computed[1].items()}
                )

        def process_batch(batch_indices: list[int], batch: Sample) -> Iterable[None]:
            submit((batch_indices, compute(batch)))
            return ()

        # Rounding can depend on the batch, so a resumed run recomputes a partly cached batch in full.
        missing = set(self.find_missing_indices(indices))
        pending_indices = [
            index for batch in split_into_batches(indices) if missing.intersection(batch) for index in batch
        ]
        writer_count = max(1, get_loader_worker_count(self.runtime) // 2)
        with run_in_background(write_batch, writer_count) as submit:
            map_images(process_batch, dataset, pending_indices, self.runtime, title)
        get_accelerator().wait_for_everyone()

    def __getitem__(self, index: int) -> Sample:
        return load_tensors(self._get_path(index))

    def _get_path(self, index: int) -> Path:
        return self.directory / f"{index}.safetensors"

    def _delete_corrupt_files(self) -> None:
        files = [file for file in self.directory.glob("*") if re.fullmatch(r"\d+\.safetensors", file.name)]
        checksum_results = track_progress(
            map_in_threads(has_valid_checksum, files), "Checking the cache", len(files)
        )
        for file, is_valid in zip(files, checksum_results, strict=True):
            if not is_valid:
                with wrap_write_errors(file):
                    file.unlink()
