"""Rotate and mirror pixels by the codes of the EXIF orientation tag, of which 1 means upright."""

import numpy as np

# The axes to flip for each code. Codes from 5 on transpose the image first.
FLIP_AXES = {2: (1,), 3: (0, 1), 4: (0,), 5: (), 6: (1,), 7: (0, 1), 8: (0,)}


def apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation not in FLIP_AXES:
        return pixels
    return np.flip(pixels.swapaxes(0, 1) if orientation >= 5 else pixels, FLIP_AXES[orientation]).copy()
