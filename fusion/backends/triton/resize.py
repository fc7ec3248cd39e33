# mypy: allow-untyped-defs
"""Resized reads and gradient accumulation, with the geometry and the bands of csrc/resize.h.

A program iterates over the rows of a block of columns in one band. `geometry` is the output's height, its width and
the rows per band.
"""

import triton
import triton.language as tl


@triton.jit
def mask_if(condition, mask):
    """Return `condition & mask` for a scalar `condition`, which Triton's interpreter would broadcast as an integer."""
    return tl.where(condition, mask, False)


@triton.jit
def locate_band_row(geometry, row, BLOCK: tl.constexpr):
    """Return the results of `locate_block` in pixels.py, followed by the row, the columns and the geometry."""
    height, width, band_rows = geometry
    block_count = (width - 1) // BLOCK + 1
    chunk_count = ((height - 1) // band_rows + 1) * block_count
    image = (tl.program_id(0) // chunk_count).to(tl.int64)
    chunk = tl.program_id(0) % chunk_count
    y = chunk // block_count * band_rows + row
    x = chunk % block_count * BLOCK + tl.arange(0, BLOCK)
    in_bounds = mask_if(y < height, x < width)
    # Out-of-bounds coordinates are clamped, so that loading resized inputs needs no mask.
    y = tl.minimum(y, height - 1)
    x = tl.minimum(x, width - 1)
    return image, (y * width + x).to(tl.int64), in_bounds, y, x, height, width, band_rows


@triton.jit
def compute_coordinate(i, input_size, output_size):
    return tl.minimum(
        tl.maximum((2 * i + 1) * input_size - output_size, 0), (input_size - 1) * 2 * output_size
    )


@triton.jit
def find_neighbours(i, input_size, output_size):
    """Return the two input indices that output pixel `i` reads, and the weight of the second."""
    coordinate = compute_coordinate(i, input_size, output_size)
    floor_index = coordinate // (2 * output_size)
    return (
        floor_index,
        tl.minimum(floor_index + 1, input_size - 1),
        (coordinate - floor_index * 2 * output_size) * (0.5 / output_size),
    )


@triton.jit
def load_bilinear(base_pointer, view, location):
    top, bottom, y_fraction = find_neighbours(location[3], view[4], location[5])
    left, right, x_fraction = find_neighbours(location[4], view[5], location[6])
    upper = interpolate_row(
        base_pointer + (top * view[5]).to(tl.int64) * view[3], view[3], left, right, x_fraction
    )
    lower = interpolate_row(
        base_pointer + (bottom * view[5]).to(tl.int64) * view[3], view[3], left, right, x_fraction
    )
    return tl.fma(lower, y_fraction, upper * (1 - y_fraction))


@triton.jit
def interpolate_row(row, stride, left, right, x_fraction):
    left_value = tl.load(row + left.to(tl.int64) * stride).to(tl.float32)
    right_value = tl.load(row + right.to(tl.int64) * stride).to(tl.float32)
    return tl.fma(right_value, x_fraction, left_value * (1 - x_fraction))


@triton.jit
def accumulate_gradient(base_pointer, view, location, gradient, upper, lower):
    """Accumulate `gradient` into `upper` and `lower`, store the completed rows, and return the new pair."""
    _, _, in_bounds, y, x, height, width, band_rows = location
    row, _, y_fraction = find_neighbours(y, view[4], height)
    upper = tl.fma(gradient, 1 - y_fraction, upper)
    lower = tl.fma(gradient, y_fraction, lower)
    ends_band = ((y + 1) % band_rows == 0) | (y + 1 == height)
    step = tl.where(ends_band, 2, find_neighbours(y + 1, view[4], height)[0] - row)
    sums = base_pointer + (row + 2 * (y // band_rows)).to(tl.int64) * width + x
    tl.store(sums, upper, mask=mask_if(step >= 1, in_bounds))
    tl.store(sums + width, lower, mask=mask_if(step >= 2, in_bounds))
    return tl.where(step == 0, upper, tl.where(step == 1, lower, 0.0)), tl.where(step == 0, lower, 0.0)


@triton.jit
def find_first_output(source, input_size, output_size):
    """Return the first output pixel whose coordinate is at or after input pixel `source`."""
    index = ((2 * source + 1) * output_size + input_size - 1) // (2 * input_size)
    return tl.where(source <= 0, 0, tl.where(source >= input_size, output_size, index))


@triton.jit
def add_bands(sums, gradient, geometry, MEMBER_COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """Sum the bands and columns in the support of each pixel of one member's gradient."""
    height, width, band_rows = geometry
    rows = gradient[4]
    columns = gradient[5]
    chunk_count = (rows * columns - 1) // BLOCK + 1
    plane = (tl.program_id(0) // chunk_count).to(tl.int64)
    index = tl.program_id(0) % chunk_count * BLOCK + tl.arange(0, BLOCK)
    row = index // columns
    column = index % columns
    top = find_first_output(row - 1, rows, height)
    bottom = find_first_output(row + 1, rows, height)
    left = find_first_output(column - 1, columns, width)
    right = find_first_output(column + 1, columns, width)
    first_band = top // band_rows
    band_count = tl.where((row < rows) & (top < bottom), (bottom - 1) // band_rows + 1 - first_band, 0)
    max_band_count = tl.max(band_count)
    max_tap_count = tl.max(right - left)
    base_pointer = (
        sums + (plane * (rows + 2 * ((height - 1) // band_rows + 1)) + row + 2 * first_band) * width + left
    )

    total = tl.zeros((BLOCK,), tl.float32)
    band = 0
    while band < max_band_count:
        tap = 0
        while tap < max_tap_count:
            is_read = (band < band_count) & (left + tap < right)
            distance = tl.abs(compute_coordinate(left + tap, columns, width) - column * 2 * width) * (
                0.5 / width
            )
            total += (1 - distance) * tl.load(base_pointer + 2 * band * width + tap, mask=is_read, other=0)
            tap += 1
        band += 1
    address = gradient[0] + plane // MEMBER_COUNT * gradient[1] + plane % MEMBER_COUNT * gradient[2]
    tl.store(
        address + index.to(tl.int64) * gradient[3], total.to(gradient[0].dtype.element_ty), mask=row < rows
    )
