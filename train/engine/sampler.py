"""Samples each step's images from the seed and step index only, so that a resumed run is deterministic."""

import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from sigmadepth.store.config import Optimisation
from sigmadepth.train.engine.task import SampleKey


class StepSampler:
    """Draws the images of each training step, with a seed for the augmentation of each."""

    def __init__(self, indices: Sequence[int], settings: Optimisation, seed: int) -> None:
        self.indices = np.asarray(indices)
        self.seed = seed
        self.images_per_step = settings.batch_size
        self.steps_per_epoch = max(1, len(indices) // settings.batch_size)
        self.steps = min(settings.epochs * self.steps_per_epoch, settings.max_steps or sys.maxsize)

    def draw_keys(self, step: int) -> list[SampleKey]:
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        permutation, seeds = _shuffle_epoch(self.seed, epoch, max(len(self.indices), self.images_per_step))
        offsets = range(step_in_epoch * self.images_per_step, (step_in_epoch + 1) * self.images_per_step)
        return [
            SampleKey(int(self.indices[permutation[offset] % len(self.indices)]), int(seeds[offset]))
            for offset in offsets
        ]

    def iterate_micro_batches(self, start: int, count: int) -> Iterator[list[SampleKey]]:
        """Yield the sample keys of each step from `start`, split into `count` micro-batches of equal size."""
        size = self.images_per_step // count
        for step in range(start, self.steps):
            keys = self.draw_keys(step)
            yield from (keys[offset : offset + size] for offset in range(0, len(keys), size))


@lru_cache(maxsize=2)
def _shuffle_epoch(seed: int, epoch: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng([seed, epoch])
    return rng.permutation(length), rng.integers(1 << 62, size=length)
