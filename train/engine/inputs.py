"""The data of a training stage: augmented samples, read from disk or from GPU memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sigmadepth.common.processes import get_accelerator, load_batches, split_into_batches
from sigmadepth.common.settings import Runtime
from sigmadepth.data.samples import Sample
from sigmadepth.store.config import Optimisation
from sigmadepth.train.engine.task import SampleKey


class Variant(NamedTuple):
    """One of the fixed versions of an image, for each of which a frozen encoder's features are cached."""

    mirrored: bool = False
    zoomed: bool = False


ORIGINAL = Variant()


class AugmentedDataset:
    """A dataset that maps an integer index to an unaugmented sample, and a `SampleKey` to an augmented one.

    `zoomed` has a crop of each of `samples`. If `caches` is set, each sample also has its frozen encoder's features.
    """

    def __init__(
        self, samples: Any, *, mirror: bool = False, colour_jitter: bool = False, zoomed: Any = None
    ) -> None:
        self.samples = samples
        self.zoomed = zoomed
        self.variants = [ORIGINAL, Variant(mirrored=True)] if mirror else [ORIGINAL]
        if zoomed is not None:
            self.variants.append(Variant(mirror, zoomed=True))
        self.colour_jitter = colour_jitter
        self.caches: dict[Variant, Any] = {}
        self.on_device = False

    def __getitem__(self, key: int | SampleKey) -> Sample:
        index = key.index if isinstance(key, SampleKey) else key
        variant = self.variants[key.seed % len(self.variants)] if isinstance(key, SampleKey) else ORIGINAL
        sample = (self.zoomed if variant.zoomed else self.samples)[index]
        sample = {name: maps.flip(-1) if variant.mirrored else maps for name, maps in sample.items()}
        if self.colour_jitter and isinstance(key, SampleKey):
            sample["image"] = _apply_colour_jitter(sample["image"], np.random.default_rng(key.seed))
        return sample | prefix_keys(self.caches[variant][index]) if self.caches else sample


def prefix_keys(features: Sample, prefix: str = "features") -> Sample:
    return {f"{prefix}/{level}": tensor for level, tensor in features.items()}


def _apply_colour_jitter(image: Tensor, rng: np.random.Generator) -> Tensor:
    """Return the image [..., 3, H, W] with a random brightness and white balance."""
    # Python scalars, since copying a tensor of gains to a GPU would synchronise the host.
    gains = (rng.uniform(0.75, 1.25) * rng.uniform(0.92, 1.08, 3)).tolist()
    channels = [channel * gain for channel, gain in zip(image.unbind(-3), gains, strict=True)]
    return torch.stack(channels, -3).clamp(max=255).to(torch.uint8)


@dataclass(frozen=True)
class FitSpec:
    """The data and settings of one `fit_task` call. `name` is used in file names, and `title` in messages."""

    name: str
    title: str
    inputs: AugmentedDataset
    # The training images.
    indices: Sequence[int]
    # Returns the file name of an index, for error messages.
    describe_sample: Callable[[int], str]
    settings: Optimisation
    # A digest of the stage's settings. A checkpoint with a different key is not resumed.
    key: str
    # The validation images, which are read from `inputs` during or after the stage.
    validation_indices: Sequence[int] = ()

    def list_indices(self, variant: Variant = ORIGINAL) -> list[int]:
        """Return the indices of the images that are read in `variant`. Validation reads only original images."""
        return [*self.indices, *(self.validation_indices if variant == ORIGINAL else ())]


def get_available_device_bytes() -> int:
    """Return the GPU memory available for a stage's inputs. It is 0 on a CPU, where the page cache suffices."""
    device = get_accelerator().device
    return torch.cuda.mem_get_info(torch.cuda.current_device())[0] // 2 if device.type == "cuda" else 0


def preload_to_device(stage: FitSpec, runtime: Runtime) -> None:
    """Move the stage's samples and cached features to the device if they fit. Augmentation then runs there."""
    inputs = stage.inputs
    available_bytes = get_available_device_bytes()
    if inputs.on_device or not available_bytes:
        return
    sources = [(inputs.samples, stage.list_indices())]
    sources += [(cache, stage.list_indices(variant)) for variant, cache in inputs.caches.items()]
    sources += [] if inputs.zoomed is None else [(inputs.zoomed, list(stage.indices))]
    if available_bytes >= sum(
        len(indices) * maps.nbytes for source, indices in sources for maps in source[indices[0]].values()
    ):
        inputs.samples, *caches = (_load_samples(source, indices, runtime) for source, indices in sources)
        inputs.zoomed = inputs.zoomed and caches.pop()
        inputs.caches = dict(zip(inputs.caches, caches, strict=True))
        inputs.on_device = True


def _load_samples(source: Any, indices: Sequence[int], runtime: Runtime) -> dict[int, Sample]:
    samples = (
        {name: rows[row] for name, rows in batch.items()}
        for parts in load_batches(source, split_into_batches(indices), runtime)
        for length, batch in parts
        for row in range(length)
    )
    return dict(zip(indices, samples, strict=True))
