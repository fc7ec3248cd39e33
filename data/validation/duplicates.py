"""Find copies of an image, and images of nearly the same view, by comparing thumbnails."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np
from PIL import Image

_LUMA_SIDE = 8
_CHROMA_SIDE = 4
_LUMA_BYTES = _LUMA_SIDE**2
_TOTAL_BYTES = _LUMA_BYTES + 2 * _CHROMA_SIDE**2
# A copy's cells differ by at most this many grey levels (root mean square), and by at most this fraction of
# the contrast, so that two nearly blank images do not match.
_COPY_LEVELS = 1.5
_COPY_RATIO = 0.15
# Neighbouring frames of a hand-held video lie within this distance, and different NYU rooms beyond 0.8.
_NEAR_DISTANCE = 0.6
# Consecutive frames of a sparsely sampled video lie within this one, and 0.3% of unrelated rooms do.
_VIDEO_DISTANCE = 1.15
# How often two neighbours in a series are more similar than two distant images: 0.5 if it is shuffled, and
# 0.67 for NYU's rooms in order. Below the minimum length, the difference is not significant.
_MIN_ORDER_SCORE = 0.57
_MIN_LENGTH = 200
_MIN_CONTRAST = 4.0
_NEIGHBOUR_COUNT = 2
_BLOCK_ELEMENTS = 2**25


def compute_signature(image: np.ndarray) -> bytes:
    """Return 96 bytes that describe an upright uint8 image [H, W, 3].

    They are an 8×8 thumbnail of the luma, then 4×4 thumbnails of Cb and Cr. Run directories store them,
    so this layout must never change.
    """
    # Area interpolation weights partial pixels, so the result is independent of the image's size.
    thumbnail = cv2.resize(image, (_LUMA_SIDE, _LUMA_SIDE), interpolation=cv2.INTER_AREA)
    luma, *chroma = Image.fromarray(thumbnail).convert("YCbCr").split()
    return luma.tobytes() + b"".join(band.reduce(_LUMA_SIDE // _CHROMA_SIDE).tobytes() for band in chroma)


def find_copies(
    signatures: Sequence[bytes], known: Sequence[bytes], earlier_only: bool = False
) -> list[int | None]:
    """Return for each signature the index in `known` of the same image, or None.

    An image still matches when it is resized or re-encoded, but not when it is cropped or mirrored.
    With `earlier_only`, only lower indices match, which finds the duplicates within one list.
    """
    cells = _decode_cells(signatures)
    thresholds = _TOTAL_BYTES * np.minimum(_COPY_LEVELS, _COPY_RATIO * cells[:, :_LUMA_BYTES].std(1)) ** 2
    copies = []
    for index, distances in enumerate(_iter_distances(cells, _decode_cells(known))):
        distances = distances[:index] if earlier_only else distances
        copies.append(int(distances.argmin()) if (distances <= thresholds[index]).any() else None)
    return copies


def find_known_views(signatures: Sequence[bytes], known: Sequence[bytes]) -> list[bool]:
    """Return for each signature whether `known` has a copy of it, or a neighbouring frame of its video."""
    is_known = np.array([copy is not None for copy in find_copies(signatures, known)], bool)
    usable, views = _describe_views(signatures)
    for index, distances in zip(usable, _iter_distances(views, _describe_views(known)[1]), strict=True):
        is_known[index] |= (distances <= _NEAR_DISTANCE**2).any()
    return is_known.tolist()


def find_near_duplicates(signatures: Sequence[bytes]) -> np.ndarray:
    """Return the indices [K, 2] of pairs of images that show nearly the same view, the lower first.

    Each image is paired only with its nearest few, and with the first and the last of its view, so the result grows
    with the number of images and not with its square. Nearly blank images are never paired.
    """
    usable, views = _describe_views(signatures)
    links: set[tuple[int, int]] = set()
    for index, distances in enumerate(_iter_distances(views, views)):
        near: np.ndarray = np.flatnonzero(distances <= _NEAR_DISTANCE**2)
        others = {*near[np.argsort(distances[near])[: _NEIGHBOUR_COUNT + 1]], near[0], near[-1]} - {index}
        links |= {(min(index, other), max(index, other)) for other in others}
    return usable[np.array(sorted(links), np.int64).reshape(-1, 2)]


def compare_neighbours(signatures: Sequence[bytes]) -> tuple[np.ndarray, bool]:
    """Return the indices [K, 2] of a series' neighbours from one video, and whether the series is shuffled."""
    usable, views = _describe_views(signatures)
    near, far = (np.linalg.norm(views - np.roll(views, -step, 0), axis=1) for step in (1, len(views) // 2))
    links = np.c_[usable[:-1], usable[1:]][near[:-1] <= _VIDEO_DISTANCE]
    is_long = len(views) >= _MIN_LENGTH
    return links, is_long and bool(np.searchsorted(np.sort(near), far).mean() / len(near) < _MIN_ORDER_SCORE)


def _decode_cells(signatures: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(signatures), np.uint8).reshape(-1, _TOTAL_BYTES) - np.float32(128)


def _describe_views(signatures: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the images that are not blank, and a vector for each.

    A vector holds pattern, colour, brightness and contrast, and those of similar views lie close together.
    """
    cells = _decode_cells(signatures)
    usable = np.flatnonzero(cells[:, :_LUMA_BYTES].std(1) >= _MIN_CONTRAST)
    luma = cells[usable, :_LUMA_BYTES]
    chroma = cells[usable, _LUMA_BYTES:]
    # Broad gradients get less weight than detail, since unrelated rooms share them.
    weights = np.sqrt(np.hypot(*np.indices((_LUMA_SIDE, _LUMA_SIDE), np.float32)))
    from scipy.fft import dctn  # slow to import, and prediction does not need it

    spectrum = dctn(luma.reshape(-1, _LUMA_SIDE, _LUMA_SIDE), axes=(1, 2), norm="ortho")
    pattern = (spectrum * weights / weights.mean()).reshape(luma.shape)
    contrast = np.linalg.norm(pattern, axis=1, keepdims=True)
    brightness = luma.mean(1, keepdims=True)
    return usable, np.hstack([pattern / contrast, 0.012 * chroma, brightness / 128, 0.7 * np.log(contrast)])


def _iter_distances(queries: np.ndarray, points: np.ndarray) -> Iterator[np.ndarray]:
    """Yield each query's squared distances to all points, a block of queries at a time to bound memory."""
    # With two more columns, one matrix product gives |q|² − 2 q·p + |p|².
    queries = np.c_[-2 * queries, np.square(queries).sum(1), np.ones_like(queries[:, 0])]
    points = np.c_[points, np.ones_like(points[:, 0]), np.square(points).sum(1)]
    step = _BLOCK_ELEMENTS // max(len(points), 1) + 1
    for start in range(0, len(queries), step):
        yield from queries[start : start + step] @ points.T
