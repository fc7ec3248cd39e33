# mypy: allow-untyped-defs, disable-error-code="assignment"
"""Primitives shared by all kernels. A program handles one block of one image's pixels, in float32.

A tensor is passed as a view, (pointer, image stride, member stride, pixel stride), or as None if it is absent.
The view of a resized tensor also has its height and width: see resize.py.
A stack is loaded as a tuple of blocks, so that each thread has all of a pixel's members in its registers.
"""

import triton
import triton.language as tl

from . import resize

INFINITY = tl.constexpr(float("inf"))


@triton.jit
def count_pixels(geometry):
    return geometry[0] if len(geometry) == 1 else geometry[0] * geometry[1]


@triton.jit
def locate_block(geometry, BLOCK: tl.constexpr):
    """Return this program's image index, pixel indices and bounds mask. Offsets are 64-bit.

    `geometry` is (pixel count,), or (height, width), which appends the rows, the columns and itself to the results.
    """
    pixel_count = count_pixels(geometry)
    chunk_count = (pixel_count - 1) // BLOCK + 1
    image = (tl.program_id(0) // chunk_count).to(tl.int64)
    index = (tl.program_id(0) % chunk_count).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    location = (image, index, index < pixel_count)
    if len(geometry) == 2:
        # Out-of-bounds coordinates are clamped, so that loading resized inputs needs no mask.
        clamped = tl.minimum(index, pixel_count - 1).to(tl.int32)
        location += (clamped // geometry[1], clamped % geometry[1], geometry[0], geometry[1])
    return location


@triton.jit
def locate_row(geometry, row, BLOCK: tl.constexpr):
    """`locate_block` for a kernel that can iterate over the rows of a band, as resized gradients require."""
    return (
        locate_block(geometry, BLOCK) if len(geometry) == 1 else resize.locate_band_row(geometry, row, BLOCK)
    )


@triton.jit
def get_image_pointer(view, image):
    return view[0] + image * view[1]


@triton.jit
def load_scalar_or_one(view, image):
    value = tl.full((), 1.0, tl.float32)
    if view is not None:
        value = tl.load(get_image_pointer(view, image))
    return value


@triton.jit
def store_image_value(view, image, value):
    if view is not None:
        tl.store(get_image_pointer(view, image), value.to(tl.float32))


@triton.jit
def get_member_pointer(view, location, member):
    return get_image_pointer(view, location[0]) + tl.full((), member, tl.int64) * view[2]


@triton.jit
def get_pixel_pointers(view, location, member):
    return get_member_pointer(view, location, member) + location[1] * view[3]


@triton.jit
def load(view, location, member: tl.constexpr = 0):
    if len(view) == 4:
        values = tl.load(get_pixel_pointers(view, location, member), mask=location[2], other=0).to(tl.float32)
    else:
        values = resize.load_bilinear(get_member_pointer(view, location, member), view, location)
    return values


@triton.jit
def load_stack(view, location, MEMBER_COUNT: tl.constexpr):
    blocks = ()
    for k in tl.static_range(MEMBER_COUNT):
        blocks += (load(view, location, k),)
    return blocks


@triton.jit
def store(view, location, value, member: tl.constexpr = 0):
    """Store `value`, unless `view` is None. The compiler then eliminates its computation as dead code."""
    if view is not None:
        tl.store(
            get_pixel_pointers(view, location, member), value.to(view[0].dtype.element_ty), mask=location[2]
        )


@triton.jit
def create_zero_blocks(COUNT: tl.constexpr, BLOCK: tl.constexpr):
    blocks = ()
    for _ in tl.static_range(COUNT):
        blocks += (tl.zeros((BLOCK,), tl.float32),)
    return blocks


@triton.jit
def store_gradient(view, location, blocks, row_sums):
    """Store one block per member. A resized gradient accumulates across rows in `row_sums`, two blocks per member."""
    if view is not None:
        if len(view) == 4:
            for k in tl.static_range(len(blocks)):
                store(view, location, blocks[k], k)
        else:
            new_row_sums = ()
            for k in tl.static_range(len(blocks)):
                new_row_sums += resize.accumulate_gradient(
                    get_member_pointer(view, location, k),
                    view,
                    location,
                    blocks[k],
                    row_sums[2 * k],
                    row_sums[2 * k + 1],
                )
            row_sums = new_row_sums
    return row_sums


@triton.jit
def load_weighted_target(targets, mask, location):
    """Return the target, its validity mask, and the weights, which are 0 at invalid and out-of-bounds pixels."""
    target = load(targets, location)
    weight = 1.0
    valid = (target > 0) & (target < INFINITY)
    if mask is not None:
        weight = load(mask, location)
        valid = valid & (weight > 0)
        if not mask[0].dtype.element_ty.is_floating():
            weight = 1.0
    return target, valid, tl.where(valid, weight, 0.0)


@triton.jit
def load_target(targets, mask, location):
    target, valid, _ = load_weighted_target(targets, mask, location)
    return target, valid


@triton.jit
def to_divisor(weight):
    return tl.where(weight == 0, 1.0, weight)


@triton.jit
def sign(value):
    return tl.where(value > 0, 1.0, 0.0) - tl.where(value < 0, 1.0, 0.0)


@triton.jit
def clamp_min(value, floor):
    return tl.where(value < floor, floor, value)


@triton.jit
def store_totals(partials, row, blocks):
    """Write each block's sum into a row of `partials`."""
    if partials is not None:
        for j in tl.static_range(len(blocks)):
            tl.store(partials + row.to(tl.int64) * len(blocks) + j, tl.sum(blocks[j]).to(tl.float64))


@triton.jit
def store_sums(
    partials, location, geometry, valid, terms, rule: tl.constexpr = 0, RULE_COUNT: tl.constexpr = 1
):
    """Write each term's sum over the valid pixels into [images, rules, chunks, terms]."""
    chunk_count = (count_pixels(geometry) - 1) // valid.shape[0] + 1
    row = (location[0] * RULE_COUNT + rule) * chunk_count + tl.program_id(0) % chunk_count
    store_totals(partials, row, [tl.where(valid, term, 0.0) for term in terms])


@triton.jit
def reduce_rows(partials, count, TOTAL_COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """Return the column sums of this program's [count, TOTALS] part of `partials`, as a tuple."""
    columns = tl.arange(0, triton.next_power_of_2(TOTAL_COUNT))
    rows = tl.arange(0, BLOCK)[:, None]
    base_pointer = partials + tl.program_id(0).to(tl.int64) * count * TOTAL_COUNT
    sums = tl.zeros((BLOCK, columns.shape[0]), tl.float64)
    start = 0
    while start < count:
        in_bounds = (start + rows < count) & (columns[None, :] < TOTAL_COUNT)
        sums += tl.load(
            base_pointer + (start + rows).to(tl.int64) * TOTAL_COUNT + columns[None, :],
            mask=in_bounds,
            other=0,
        )
        start += BLOCK
    totals = tl.sum(sums, 0)
    result = ()
    for j in tl.static_range(TOTAL_COUNT):
        result += (tl.sum(tl.where(columns == j, totals, 0.0)),)
    return result


@triton.jit
def reduce_batch(pairs, count, normaliser, mean, divisors, second_term, TERM_COUNT: tl.constexpr):
    totals = reduce_rows(pairs, count, 2 * TERM_COUNT, 4096 // TERM_COUNT)
    result = tl.zeros((), tl.float64)
    for term in tl.static_range(TERM_COUNT):
        weight = totals[2 * term + 1]
        if normaliser is not None:
            weight = tl.load(get_image_pointer(normaliser, term)).to(tl.float64)
        weight = to_divisor(weight)
        if divisors is not None:
            tl.store(get_image_pointer(divisors, term), weight.to(tl.float32))
        if term == 1 and second_term is not None:
            tl.store(second_term[0], (totals[2 * term] / weight).to(tl.float32))
        else:
            result += totals[2 * term] / weight
    if mean is not None:
        tl.store(mean[0], result.to(tl.float32))


@triton.jit
def valid_count(targets, mask, partials, geometry, MEMBER_COUNT: tl.constexpr, BLOCK: tl.constexpr):
    location = locate_block(geometry, BLOCK)
    _, valid, weight = load_weighted_target(targets, mask, location)
    store_sums(partials, location, geometry, valid, (weight,))


@triton.jit
def finalize_valid_count(partials, chunk_count, pairs, out_per_image):
    image = tl.program_id(0).to(tl.int64)
    weight = reduce_rows(partials, chunk_count, 1, 256)[0]
    tl.store(pairs + 2 * image, 0.0)
    tl.store(pairs + 2 * image + 1, weight)
    store_image_value(out_per_image, image, weight)
