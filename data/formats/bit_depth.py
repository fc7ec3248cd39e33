"""Convert pixel values of any type to 8-bit RGB, or to RGBA if some pixels are transparent."""

import cv2
import numpy as np

from sigmadepth.common.errors import InputError
from sigmadepth.data.formats.arrays import to_channels_last


def convert_to_8_bits(name: object, array: np.ndarray, keep_alpha: bool = False) -> np.ndarray:
    """Return a uint8 copy of `array` [H, W, C]. See `read_image` for `keep_alpha`."""
    channels = to_channels_last(name, array)
    has_alpha = channels.shape[2] == 4
    if has_alpha and channels.dtype == np.uint8:  # several times as fast as NumPy
        pixels = cv2.cvtColor(channels, cv2.COLOR_RGBA2RGB)
    else:
        colours = _scale_values(name, channels[..., :3])
        pixels = np.broadcast_to(colours, (*colours.shape[:2], 3)).astype(np.uint8, order="C")
    if not (has_alpha and keep_alpha):
        return pixels
    alpha = _scale_values(name, channels[..., 3].copy())
    # Relative to the maximum, so that a uniformly translucent image counts as opaque.
    opaque = alpha > alpha.max() // 2
    if not opaque.any():
        raise InputError(f"{name}: every pixel is transparent (alpha is 0); save it as RGB")
    return pixels if opaque.all() else cv2.merge([pixels, opaque * np.uint8(255)])


def _scale_values(name: object, values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    low = float(values.min())
    high = float(values.max())
    if values.dtype.kind == "u" and values.dtype.itemsize == 2:
        # Cameras store 8, 10, 12 or 14 bits unscaled. An 8-bit value that was scaled up is a multiple of 257.
        bit_count = next(count for count in (8, 10, 12, 14, 16) if high < 2**count)
        return values >> (bit_count - 8 if bit_count < 16 and (values % 257).any() else 8)
    # The margin allows for the rounding of a resize or a colour conversion.
    if values.dtype.kind in "bf" and low > -0.001 and high < 1.001:
        return np.rint(values * np.float32(255))
    if low >= 0 and high <= 255 and np.array_equal(values, np.rint(values)):
        return values
    hint = ". If it was normalised by a mean and a standard deviation, omit that step" if low < 0 else ""
    raise InputError(
        f"{name}: values range from {low:g} to {high:g}; expected floats from 0 to 1, integers from 0 to 255, "
        f"or uint16{hint}"
    )
