"""Computes one feature vector for each image, with the base's encoder."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from sigmadepth.common.processes import get_accelerator, map_images
from sigmadepth.data.samples import Sample
from sigmadepth.models.depth_net import DepthNet
from sigmadepth.store.networks import load_network
from sigmadepth.train.caches.features import encode_batch, get_feature_cache
from sigmadepth.train.engine.inputs import ORIGINAL, AugmentedDataset
from sigmadepth.train.job import Job


def subsample_indices(indices: Sequence[int], max_count: int) -> Sequence[int]:
    """Return at most `max_count` evenly spaced elements of `indices`."""
    return indices[:: -(-len(indices) // max_count)]


def compute_base_embeddings(
    job: Job,
    indices: Sequence[int],
    reduce: Callable[[Tensor], Iterable[Any]] = lambda batch: batch,
    network: DepthNet | None = None,
) -> list[Any]:
    """Return the base's embedding of each image in `indices`.

    Args:
        job: The run and its data.
        indices: The images to embed.
        reduce: Maps each batch of embeddings to the per-image values that are returned.
        network: The base network, if it is already loaded.
    """
    record = job.run.manifest.get_network_record(0)
    network = (network or load_network(job.run, record)).to(get_accelerator().device)
    inputs = AugmentedDataset(job.samples)
    cache = get_feature_cache(job, record.encoder, network.encoder, record.transform)
    if not cache.find_missing_indices(indices):
        inputs.caches[ORIGINAL] = cache

    def embed_batch(_indices: list[int], batch: Sample) -> Iterable[Any]:
        return reduce(network.embed(encode_batch(batch, network.encoder, record.transform)).cpu())

    return map_images(embed_batch, inputs, indices, job.config.runtime, "Embedding images")
