"""Sampling of the held-out pixels on which fusion rules and calibrations are fitted."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sigmadepth.common.processes import map_images
from sigmadepth.data.samples import Sample
from sigmadepth.ensemble.fitting import sample_pixels
from sigmadepth.train.job import Job


def sample_held_out_pixels(
    job: Job, compute_maps: Callable[[Any], Tensor], dataset: Any, indices: Sequence[int] | None = None
) -> tuple[Tensor, Tensor]:
    """Return the target [N, 1, K] and `compute_maps(batch)` [N, C, 1, K] at the same random pixels on every call."""

    def sample_batch(batch_indices: list[int], batch: Sample) -> list[Tensor]:
        rows = zip(compute_maps(batch), batch["target"], batch_indices, strict=True)
        return [sample_pixels(maps, target, len(job.held_out), index) for maps, target, index in rows]

    selected_indices = job.held_out if indices is None else indices
    pixels = torch.stack(
        map_images(sample_batch, dataset, selected_indices, job.config.runtime, "Sampling held-out pixels")
    )
    return pixels[:, 0], pixels[:, 1:]
