"""Encoder features of a batch: computed from its images or, for a frozen encoder, read from a disk cache."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from sigmadepth.common.precision import autocast, uses_bfloat16
from sigmadepth.common.processes import get_accelerator
from sigmadepth.data.samples import Sample
from sigmadepth.models.transforms import InputTransform
from sigmadepth.train.caches.cache import TensorCache
from sigmadepth.train.engine.inputs import FitSpec, Variant
from sigmadepth.train.engine.sampler import StepSampler
from sigmadepth.train.job import Job

_FLOAT16_MAX = torch.finfo(torch.float16).max


def get_feature_cache(
    job: Job, owner_index: int, encoder: nn.Module, transform: InputTransform, *depends_on: object
) -> TensorCache:
    """Return the feature cache of `encoder`, which belongs to the member at `owner_index`."""
    encoder_digest = job.caches.get_encoder_digest(owner_index, encoder)
    return TensorCache(job, "features", encoder_digest, transform, *depends_on)


def get_cached_features(batch: Sample, prefix: str = "features", *, half: bool = False) -> list[Tensor]:
    """Return the batch's cached feature maps, or an empty list. With `half`, they stay in float16."""
    level_count = sum(name.startswith(f"{prefix}/") for name in batch)
    levels = [batch[f"{prefix}/{level}"].permute(0, 3, 1, 2) for level in range(level_count)]
    return levels if half else [level.float() for level in levels]


def encode_batch(
    batch: Sample, encoder: nn.Module, transform: InputTransform, *, half: bool = False
) -> list[Tensor]:
    """Return the batch's cached features, or compute them if it has none."""
    return get_cached_features(batch, half=half) or encoder(transform(batch["image"] / 255))


@contextmanager
def prepare_frozen_encoder(
    job: Job, stage: FitSpec, owner_index: int, encoder: nn.Module, transform: InputTransform
) -> Iterator[None]:
    """Prepare a frozen encoder, and attach feature caches to `stage.inputs` if that saves encoder passes.

    Within the block, the weights that autocast would cast on every call are stored in bfloat16.
    """
    zoomed = stage.inputs.zoomed
    transforms = {variant: transform._replace(mirror=variant.mirrored) for variant in stage.inputs.variants}
    caches = {
        variant: get_feature_cache(
            job, owner_index, encoder, view, *([zoomed.digest] if variant.zoomed else [])
        )
        for variant, view in transforms.items()
    }
    is_bfloat16 = uses_bfloat16(get_accelerator().device, job.config.runtime.precision)
    layers = [layer for layer in encoder.modules() if is_bfloat16 and isinstance(layer, nn.Linear)]
    original_weights = {weight: weight.data for layer in layers for weight in layer.parameters()}
    try:
        for weight, values in original_weights.items():
            weight.data = values.bfloat16()
        if _reserve_space(job, stage, caches, encoder, transform):
            for variant, cache in caches.items():
                compute = partial(_compute_cache_entries, encoder, transforms[variant])
                samples = zoomed if variant.zoomed else job.samples
                cache.fill(compute, samples, stage.list_indices(variant), "Encoding images")
            stage.inputs.caches = dict(caches)
        yield
    finally:
        for weight, values in original_weights.items():
            weight.data = values


def _compute_cache_entries(encoder: nn.Module, transform: InputTransform, batch: Sample) -> Sample:
    # The decoders read channels-last tensors.
    levels = [level.permute(0, 2, 3, 1) for level in encode_batch(batch, encoder, transform)]
    # Clamp in float32: bfloat16 would round `_FLOAT16_MAX` up to a value that overflows float16.
    return {
        str(index): level.float().clamp(-_FLOAT16_MAX, _FLOAT16_MAX).half()
        for index, level in enumerate(levels)
    }


def _reserve_space(
    job: Job,
    stage: FitSpec,
    caches: dict[Variant, TensorCache],
    encoder: nn.Module,
    transform: InputTransform,
) -> bool:
    """Reserve disk space if filling the caches takes fewer encoder passes than training without them."""
    runtime = job.config.runtime
    device = get_accelerator().device
    if not runtime.feature_cache_gb:
        return False
    sampler = StepSampler(stage.indices, stage.settings, 0)
    validation_count = 1 + math.ceil(sampler.steps / sampler.steps_per_epoch)
    uncached_pass_count = sampler.steps * sampler.images_per_step + validation_count * len(
        stage.validation_indices
    )
    missing_count = sum(
        len(cache.find_missing_indices(stage.list_indices(variant))) for variant, cache in caches.items()
    )
    if missing_count >= uncached_pass_count:
        return False
    if not missing_count:
        return True
    with torch.no_grad(), autocast(device, runtime.precision):
        image_bytes = 2 * sum(
            level.numel() for level in encoder(torch.zeros(1, 3, *transform.size, device=device))
        )
    total_bytes = image_bytes * sum(len(stage.list_indices(variant)) for variant in caches)
    missing_bytes = image_bytes * missing_count
    if total_bytes > runtime.feature_cache_gb * 1e9 or missing_bytes > job.caches.available_bytes:
        return False
    job.caches.available_bytes -= missing_bytes
    return True
