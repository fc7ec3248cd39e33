"""Tone-map high dynamic range (HDR) pixels to 8-bit BT.709.

FFmpeg's own conversion takes seconds to build its lookup table, and either clips highlights or darkens midtones.
"""

from functools import cache

import cv2
import numpy as np

# Transfer and primaries are identified by their codes in ITU-T H.273.
HDR_TRANSFERS = {16: "PQ", 18: "HLG"}
_TO_BT709 = {
    9: [[1.6605, -0.5876, -0.0729], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1188]],  # BT.2020
    12: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0982]],  # Display P3
}
_WHITE_NITS = 203
_KNEE = 0.8  # signals below this fraction of white are not compressed
# Linear light is held in units that make its square root a 16-bit index. This is PQ's peak of 10,000 nits.
_PEAK = 65535.0**2


def tone_map(signal: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Return uint8 RGB for a full-range uint16 RGB `signal` [H, W, 3] with these H.273 colour codes."""
    decoding_tables, encoding_table = _build_tables()
    light: np.ndarray = cv2.LUT(signal, decoding_tables[HDR_TRANSFERS[transfer]])
    if HDR_TRANSFERS[transfer] == "HLG":  # a display's system gamma of 1.2 acts on luminance
        gain = cv2.pow(cv2.transform(light, np.array([[0.2627, 0.678, 0.0593]]) / (_PEAK / 10)), 0.2)
        light *= cv2.cvtColor(gain, cv2.COLOR_GRAY2RGB)
    if primaries in _TO_BT709:
        cv2.transform(light, np.array(_TO_BT709[primaries]), light).clip(0, _PEAK, out=light)
    return cv2.LUT(np.sqrt(light, out=light).astype(np.uint16), encoding_table)


@cache
def _build_tables() -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the tables from signal to light (ITU-R BT.2100, HLG at 1,000 nits), and from its root to 8 bits."""
    ramp = np.linspace(0, 1, 2**16)
    root = ramp ** (1 / 78.84375)
    pq = ((root - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    hlg = np.where(ramp < 0.5, ramp**2 / 3, (np.exp((ramp - 0.55991073) / 0.17883277) + 0.28466892) / 12) / 10
    encoded = (10_000 / _WHITE_NITS * ramp**2) ** (1 / 2.4)
    excess = (encoded - _KNEE).clip(min=0)
    compressed = np.rint(255 * (encoded - excess**2 / (excess + 1 - _KNEE))).astype(np.uint8)
    return {"PQ": (_PEAK * pq).astype(np.float32), "HLG": (_PEAK * hlg).astype(np.float32)}, compressed
