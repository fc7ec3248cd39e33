# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl
from torch import Tensor

from .metrics import DELTA, is_within_ratio, load_prediction
from .pixels import INFINITY, load_target, locate_block, store

LEVEL_COUNT = 4
DIGIT_COUNT = tl.constexpr(256)
KEYS_PER_BLOCK = 4096


@triton.jit
def pavpu_keys(
    targets,
    mask,
    depths,
    variances,
    out_keys,
    geometry,
    LOG_SPACE: tl.constexpr,
    MEMBER_COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    location = locate_block(geometry, BLOCK)
    depth, variance = load_prediction(depths, variances, location, LOG_SPACE)
    target, valid = load_target(targets, mask, location)
    ordered = tl.where(variance < INFINITY, tl.where(variance > 0, variance, 0.0), INFINITY)
    key = (ordered.to(tl.int32, bitcast=True) << 1) | is_within_ratio(depth, target, DELTA).to(tl.int32)
    store(out_keys, location, tl.where(valid, key, -1).to(tl.float32, bitcast=True))


@triton.jit
def count_keys(keys, histograms, prefixes, pixel_count, LEVEL: tl.constexpr, BLOCK: tl.constexpr):
    image, index, in_bounds = locate_block((pixel_count,), BLOCK)
    key = tl.load(keys + image * pixel_count + index, mask=in_bounds, other=-1)
    is_candidate = key != -1
    if LEVEL > 0:
        is_candidate &= ((key ^ tl.load(prefixes + image)) >> (32 - 8 * LEVEL)) == 0
    bins = 2 * (((key & -2) >> (24 - 8 * LEVEL)) & 255) + (key & 1)
    counts = tl.histogram(bins, 2 * DIGIT_COUNT, mask=is_candidate).to(tl.int64)
    histogram = histograms + image * (2 * DIGIT_COUNT) + tl.arange(0, 2 * DIGIT_COUNT)
    tl.atomic_add(histogram, counts, mask=counts > 0, sem="relaxed")


@triton.jit
def narrow_search(histograms, prefixes, counts, new_prefixes, new_counts, LEVEL: tl.constexpr):
    image = tl.program_id(0).to(tl.int64)
    bins = histograms + image * (2 * DIGIT_COUNT) + 2 * tl.arange(0, DIGIT_COUNT)
    inaccurate = tl.load(bins)
    accurate = tl.load(bins + 1)
    cell = tl.arange(0, 4)
    is_accurate = cell < 2
    is_certain = cell % 2 == 0
    if LEVEL == 0:
        cells = tl.where(is_certain, 0, tl.where(is_accurate, tl.sum(accurate), tl.sum(inaccurate)))
    else:
        cells = tl.load(counts + 4 * image + cell)

    is_below = 2 * tl.cumsum(accurate + inaccurate) < tl.sum(tl.where(is_certain, -cells, cells))
    moved_counts = tl.where(
        is_accurate, tl.sum(tl.where(is_below, accurate, 0)), tl.sum(tl.where(is_below, inaccurate, 0))
    )
    tl.store(new_counts + 4 * image + cell, cells + tl.where(is_certain, moved_counts, -moved_counts))
    digit = tl.sum(is_below.to(tl.int32))
    tl.store(new_prefixes + image, tl.load(prefixes + image) | (digit << (24 - 8 * LEVEL)))


def pavpu_select(keys: Tensor, out_counts: Tensor) -> None:
    """Count by radix selection. Each level has separate buffers, so that no kernel reads and writes the same one."""
    image_count, pixel_count = keys.flatten(1).shape
    histograms = out_counts.new_zeros((LEVEL_COUNT, image_count, 2 * DIGIT_COUNT.value)).unbind()
    prefixes = keys.new_zeros((LEVEL_COUNT + 1, image_count), dtype=torch.int32).unbind()
    counts = (*out_counts.new_empty((LEVEL_COUNT, image_count, 4)).unbind(), out_counts)
    keys = keys.view(torch.int32)
    program_count = image_count * triton.cdiv(pixel_count, KEYS_PER_BLOCK)
    for level in range(LEVEL_COUNT):
        count_keys[(program_count,)](
            keys, histograms[level], prefixes[level], pixel_count, level, KEYS_PER_BLOCK
        )
        narrow_search[(image_count,)](
            histograms[level], prefixes[level], counts[level], prefixes[level + 1], counts[level + 1], level
        )
