"""Find depth that is scaled, shifted or flipped against its image, by correlating their edges."""

from collections.abc import Iterable

import cv2
import numpy as np

_WIDTH = 128
_HEIGHT = 96
# Smaller and sparser maps are skipped.
_MIN_SIDE = 40
_MIN_VALID_FRACTION = 0.3
# The horizontal and vertical factors that are tried: the identity, other fields of view, and flips.
_FLIPS = {(-1, 1): "is mirrored", (1, -1): "is flipped vertically", (-1, -1): "is rotated by 180°"}
_FACTORS = [*((1.04**step,) * 2 for step in sorted(range(-18, 19), key=abs)), *_FLIPS]
_MAX_SHIFT_X = 32
_MAX_SHIFT_Y = 24
# A transform must exceed the identity's score by this many standard deviations of all transforms' scores, and by this
# factor. No single frame of NYU Depth V2's training set gains more than 7.
_MIN_GAIN = 8
_MIN_GAIN_OF_ONE_FRAME = 11
_MIN_RATIO = 1.4


def correlate_edges(image: np.ndarray, depth: np.ndarray) -> float | None:
    """Return the correlation of the edges of uint8 `image` and `depth`, or None if they carry no evidence."""
    edges = _compute_edges(image, depth)
    return None if edges is None else float((edges[0] * edges[1]).sum())


def find_misregistration(frames: Iterable[tuple[np.ndarray, np.ndarray]]) -> str | None:
    """Describe the transform that clearly fits these images and depth maps better than none, if there is one."""
    size = (_HEIGHT + _MAX_SHIFT_Y, _WIDTH + _MAX_SHIFT_X)
    spectra = []
    for image_edges, depth_edges in filter(None, (_compute_edges(*frame) for frame in frames)):
        scaled = np.stack([_scale_edges(depth_edges, *factors) for factors in _FACTORS])
        spectra.append((np.fft.rfft2(image_edges, size) * np.fft.rfft2(scaled, size).conj()).sum(1))
    if not spectra:
        return None
    scores = np.roll(np.fft.irfft2(sum(spectra), size), (_MAX_SHIFT_Y, _MAX_SHIFT_X), (1, 2))
    scores = scores[:, : 2 * _MAX_SHIFT_Y + 1, : 2 * _MAX_SHIFT_X + 1]
    # An error of one step in scale or shift is tolerated.
    identity = scores[:3, _MAX_SHIFT_Y - 1 : _MAX_SHIFT_Y + 2, _MAX_SHIFT_X - 1 : _MAX_SHIFT_X + 2].max()
    min_gain = _MIN_GAIN if len(spectra) > 1 else _MIN_GAIN_OF_ONE_FRAME
    if scores.max() <= max(identity + min_gain * scores.std(), _MIN_RATIO * identity):
        return None
    index, row, column = np.unravel_index(scores.argmax(), scores.shape)
    scale = _FLIPS.get(_FACTORS[index], f"covers a view {_FACTORS[index][0]:.2f} times as wide")  # type: ignore[arg-type]
    right = (_MAX_SHIFT_X - column) / _WIDTH
    down = (_MAX_SHIFT_Y - row) / _HEIGHT
    return f"it {scale}, and is shifted by {right:+.0%} of the width and {down:+.0%} of the height"


def _compute_edges(image: np.ndarray, depth: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    if min(*image.shape[:2], *depth.shape) < _MIN_SIDE:
        return None
    depth = cv2.resize(depth, (2 * _WIDTH, 2 * _HEIGHT), interpolation=cv2.INTER_NEAREST_EXACT)
    if (depth > 0).mean() < _MIN_VALID_FRACTION:
        return None
    # A sensor's shadow lies on the background, so a hole takes the farthest value near it.
    depth = np.where(depth > 0, depth, cv2.dilate(depth, np.ones((7, 7), np.uint8)))
    log_depth = np.log(np.where(depth > 0, depth, np.nan))
    image = cv2.resize(cv2.resize(image, (2 * _WIDTH, 2 * _HEIGHT)), (_WIDTH, _HEIGHT))
    image_edges = _filter_edges(np.sqrt(image, dtype=np.float32), 1.0)
    depth_edges = _filter_edges(cv2.resize(log_depth, (_WIDTH, _HEIGHT)), 0.1)
    return (image_edges, depth_edges) if image_edges.any() and depth_edges.any() else None


def _filter_edges(values: np.ndarray, saturation: float) -> np.ndarray:
    """Return vertical and horizontal edge strength [2, h, w], minus its local mean, which slopes and texture raise."""
    channels = []
    for order in ((1, 0), (0, 1)):
        gradient: np.ndarray = cv2.Sobel(values, cv2.CV_32F, *order, scale=0.25)
        steps = np.fmax(np.abs(gradient), 0)
        steps = cv2.cvtColor(steps, cv2.COLOR_RGB2GRAY) if steps.ndim == 3 else steps
        strength = steps / (steps + saturation)
        channels.append(strength - cv2.blur(strength, (7, 7)))
    return _normalize_edges(channels)


def _scale_edges(edges: np.ndarray, x_factor: float, y_factor: float) -> np.ndarray:
    matrix = np.diag([x_factor, y_factor])
    matrix = np.c_[matrix, (np.eye(2) - matrix) @ [(_WIDTH - 1) / 2, (_HEIGHT - 1) / 2]]
    return _normalize_edges([cv2.warpAffine(channel, matrix, (_WIDTH, _HEIGHT)) for channel in edges])


def _normalize_edges(channels: list[np.ndarray]) -> np.ndarray:
    edges = np.stack(channels)
    return edges / max(cv2.norm(edges), 1e-3)
