"""Detect integer depth maps that were corrupted on export, but whose values are still plausible."""

import numpy as np

_UINT16_MAX = 65535
_SAMPLE_ROW_COUNT = 32
_MIN_LEVELS = 16


def find_damage(stored: np.ndarray, scale: float) -> str | None:
    """Return an error message if `stored`, of 16 bits or more at `scale` units per metre, is corrupted."""
    maximum = int(stored.max())
    # At a scale of 256 or more, 255 is under a metre, which is rarely the maximum of a real frame.
    if maximum == 255 and (scale >= 256 or _is_quantized_to_8_bits(stored[stored > 0])):
        return "its values end at exactly 255, so it was clipped or scaled to 8 bits before it was saved"
    if stored.dtype.itemsize == 2 and _is_byte_swapped(stored):
        return "it is noise as stored and smooth with its two bytes swapped, so it has the wrong byte order"
    if maximum in (_UINT16_MAX - 1, _UINT16_MAX) and _is_stretched(stored[stored > 0], maximum):
        return "its values fill the range from 0 to 65535, so it was stretched for display and has no unit"
    return None


def _is_quantized_to_8_bits(values: np.ndarray) -> bool:
    """Detect clipping or scaling to 8 bits. A real surface at 255 has noise, so about as many pixels are 254."""
    max_count = np.count_nonzero(values == 255)
    is_clipped = max_count >= 0.05 * values.size and max_count >= 5 * np.count_nonzero(values == 254)
    return bool(is_clipped or values.min() <= 5)


def _is_byte_swapped(stored: np.ndarray) -> bool:
    rows = stored[:: len(stored) // _SAMPLE_ROW_COUNT + 1].astype(np.uint16)
    values = rows[(rows > 0) & (rows < _UINT16_MAX)]
    # Whole metres at 256 units per metre have an empty low byte, and would be smoother when swapped.
    has_low_byte = (values & 255).any()
    steps, steps_if_swapped = (abs(np.diff(v.astype(np.int32))).sum() for v in (values, values.byteswap()))
    return bool(has_low_byte and steps > 4 * steps_if_swapped and len(np.unique(values)) >= _MIN_LEVELS)


def _is_stretched(values: np.ndarray, maximum: int) -> bool:
    """Detect min-max scaling. The maximum alone is no evidence, since sensors write 65535 for invalid pixels."""
    unsaturated = values[values < maximum]
    if not unsaturated.size or np.median(unsaturated) < 0.1 * maximum:
        return False
    levels = np.unique(unsaturated).astype(np.int64)
    if len(levels) < _MIN_LEVELS or levels[-1] < 0.8 * maximum:
        return False
    # Stretching spaces integer levels uniformly. A stereo camera's steps grow with distance instead.
    gaps = np.diff(levels)
    max_count = values.size - unsaturated.size
    is_even = gaps[levels[1:] > maximum / 2].min() <= 4 * gaps.min()
    # Saturation maps many pixels to the maximum, and stretching only the farthest few.
    has_gaps = gaps.min() >= 2 and (is_even or max_count < 0.005 * values.size)
    return bool(has_gaps or levels[0] < 100 or max_count <= 2)
