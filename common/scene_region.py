"""The region of a photo that shows the scene, which excludes transparent pixels and black bars."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from sigmadepth.common.colours import MISSING_COLOUR

# Each line of pixels that is parallel to a border is sampled at up to twice this many positions.
_SAMPLE_COUNT = 256
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
# Black is 16 in video whose limited range was not expanded.
_MAX_BLACK_LEVEL = 20
# The mean deviation from the black level, out of 255, up to which a line is uniform.
_MAX_DEVIATION = 0.75
# Compression disturbs a bar within one block of its inner edge.
_BLOCK_SIDE = 16
# The rise in luma at the inner edge of two opposite bars of equal thickness, and at that of a single bar.
_MIN_PAIRED_RISE = 2
_MIN_SINGLE_RISE = 4
# Their minimum thickness as a fraction of the side. Thinner lines, such as the border of a scan, are ignored.
_MIN_PAIRED_FRACTION = 0.01
_MIN_SINGLE_FRACTION = 0.03
# A smaller rectangle on black is an object, such as a window at night.
_MIN_SCENE_FRACTION = 0.15
_INPAINTING_SIDE = 64


@dataclass(frozen=True, eq=False)
class SceneRegion:
    """The bounding box of the scene in a photo of `photo_size` (height, width).

    `opaque` is a bool mask of the box, or None if the scene fills the box.
    """

    photo_size: tuple[int, int]
    rows: slice
    columns: slice
    opaque: np.ndarray | None = None

    @property
    def size(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    def scale_box(self, size: tuple[int, ...]) -> tuple[slice, slice]:
        """Return the box's rows and columns in a map of `size` that covers the whole photo."""

        def scale(span: slice, axis: int) -> slice:
            factor = size[axis] / self.photo_size[axis]
            start = min(round(span.start * factor), size[axis] - 1)
            return slice(start, max(round(span.stop * factor), start + 1))

        return scale(self.rows, 0), scale(self.columns, 1)

    def build_mask(self, size: tuple[int, ...]) -> np.ndarray:
        """Return a bool map of `size` over the whole photo, which is True where it shows the scene."""
        mask = np.zeros(size, bool)
        box = mask[self.scale_box(size)]
        if self.opaque is None:
            box[:] = True
        else:
            box[:] = cv2.resize(
                self.opaque.view(np.uint8), box.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT
            )
        return mask

    def extract_scene(self, pixels: np.ndarray) -> np.ndarray:
        """Crop the photo's `pixels` to the box as RGB, and inpaint the transparent pixels inside it."""
        box = pixels[self.rows, self.columns]
        scene = cv2.cvtColor(box, cv2.COLOR_RGBA2RGB) if box.shape[2] == 4 else box.copy()
        if self.opaque is None:
            return scene
        return cv2.copyTo(scene, self.opaque.view(np.uint8), _inpaint(scene, self.opaque))


def find_scene_region(pixels: np.ndarray) -> SceneRegion | None:
    """Return the region that shows the scene, or None if that is the whole photo.

    Args:
        pixels: uint8 RGB or RGBA [H, W, C], as `read_image` returns it with `keep_alpha`.
    """
    height, width = pixels.shape[:2]
    left = 0
    top = 0
    box_width = width
    box_height = height
    opaque = None
    if pixels.shape[2] == 4:
        opaque = pixels[..., 3] > 0
        left, top, box_width, box_height = cv2.boundingRect(opaque.view(np.uint8))
    bars = _find_bars(hide_transparent_pixels(pixels[top : top + box_height, left : left + box_width]))
    rows = slice(top + bars[0], top + box_height - bars[1])
    columns = slice(left + bars[2], left + box_width - bars[3])
    if opaque is not None:
        opaque = None if opaque[rows, columns].all() else opaque[rows, columns].copy()
    region = SceneRegion((height, width), rows, columns, opaque)
    return None if opaque is None and region.size == (height, width) else region


def hide_transparent_pixels(pixels: np.ndarray) -> np.ndarray:
    """Return RGB or RGBA `pixels` as RGB that is grey where alpha is 0."""
    if pixels.shape[2] == 3:
        return pixels
    background = np.full((1, pixels.shape[1], 3), MISSING_COLOUR, np.uint8).repeat(len(pixels), axis=0)
    return cv2.copyTo(cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB), cv2.extractChannel(pixels, 3), background)


def _inpaint(scene: np.ndarray, opaque: np.ndarray) -> np.ndarray:
    """Extrapolate the opaque colours smoothly, since a network would detect an object's edge at a constant fill."""
    weighted = cv2.cvtColor(scene, cv2.COLOR_RGB2RGBA)
    weighted = cv2.bitwise_and(weighted, weighted, mask=opaque.view(np.uint8))
    pyramid = [cv2.resize(weighted, (_INPAINTING_SIDE,) * 2, interpolation=cv2.INTER_AREA) / np.float32(255)]
    while len(pyramid[-1]) > 1:
        pyramid.append(cv2.pyrDown(pyramid[-1]))
    filled = pyramid.pop()
    for level in reversed(pyramid):
        filled = level + (1 - level[..., 3:]) * cv2.pyrUp(filled)
    colours = 255 * filled[..., :3] / filled[..., 3:].clip(min=1e-9)
    return cv2.resize(colours.clip(0, 255).round().astype(np.uint8), scene.shape[1::-1])


class _Edge(NamedTuple):
    """The inner edge of a possible bar. `rise` is the step in luma across it, at each sampled position."""

    thickness: int
    rise: np.ndarray


def _find_bars(pixels: np.ndarray) -> list[int]:
    """Return the thickness of the black bars at the top, bottom, left and right.

    A bar is uniformly black, and ends in a sharp edge that is exactly parallel to the border. A dark part of
    a scene has texture, or ends gradually or along a slanted or curved line.
    """
    transposed = pixels.swapaxes(0, 1)
    views = [pixels, pixels[::-1], transposed, transposed[::-1]]  # each starts at one border
    margins = [_measure_black_margin(view) for view in views]
    if all(margin is None for margin in margins):
        return [0] * 4
    bars = []
    for axis_borders, cross_borders in ((slice(0, 2), slice(2, 4)), (slice(2, 4), slice(0, 2))):
        # With bars on all four sides, an edge spans only the scene.
        start, end = (margin or 0 for margin in margins[cross_borders])
        opposite_views = [view[:, start : view.shape[1] - end] for view in views[axis_borders]]
        bars += _find_opposite_bars(opposite_views, margins[axis_borders])
    height, width = pixels.shape[:2]
    scene_area = (height - bars[0] - bars[1]) * (width - bars[2] - bars[3])
    return bars if scene_area >= _MIN_SCENE_FRACTION * height * width else [0] * 4


def _find_opposite_bars(views: list[np.ndarray], margins: list[int | None]) -> list[int]:
    edges = list(map(_find_edge, views, margins))

    def select_bars(min_fraction: float, min_rise: float, quantile: float) -> list[int]:
        return [
            edge.thickness
            if edge
            and edge.thickness >= min_fraction * len(views[0])
            and np.quantile(edge.rise, quantile) >= min_rise
            else 0
            for edge in edges
        ]

    bars = select_bars(_MIN_PAIRED_FRACTION, _MIN_PAIRED_RISE, 0.5)
    if all(bars) and abs(bars[0] - bars[1]) <= 2:
        return bars
    bars = select_bars(_MIN_SINGLE_FRACTION, _MIN_SINGLE_RISE, 0.3)
    thickness = max(bars)
    if thickness and not all(bars):
        # The opposite bar has no detectable edge if it contains subtitles or adjoins a black part of the scene.
        detected_luma, opposite_luma = (
            _sample_luma(views[bars.index(value)][:thickness]) for value in (thickness, 0)
        )
        if np.mean(np.abs(opposite_luma - np.median(detected_luma[0])) <= _MAX_DEVIATION) >= 0.7:
            return [thickness, thickness]
    return bars


def _sample_luma(lines: np.ndarray) -> np.ndarray:
    return lines[:, :: max(1, lines.shape[1] // _SAMPLE_COUNT)] @ _LUMA_WEIGHTS


def _measure_black_margin(view: np.ndarray) -> int | None:
    """Count the leading lines that are uniformly black. Return None if there can be no bar at this border."""
    black_level = np.median(_sample_luma(view[:1]))
    if black_level > _MAX_BLACK_LEVEL:
        return None
    for start in range(0, len(view) // 2, 4 * _BLOCK_SIDE):
        luma = _sample_luma(view[: len(view) // 2][start : start + 4 * _BLOCK_SIDE])
        is_uniform = np.abs(luma - black_level).mean(1) <= _MAX_DEVIATION
        if not is_uniform.all():
            return start + int(is_uniform.argmin())
    return None


def _find_edge(view: np.ndarray, margin: int | None) -> _Edge | None:
    """Find the first sharp rise in luma within a block of the end of the uniform `margin`."""
    if margin is None or len(view) < 8:
        return None
    start = max(margin - 2, 0)
    luma = _sample_luma(view[start : margin + _BLOCK_SIDE + 4])
    black_level = np.median(_sample_luma(view[:1]))
    luma_differences = np.diff(luma.mean(1))[:-3]
    index = 1 + int(np.argmax(luma_differences >= luma_differences.max() / 2))
    # Resizing spreads an edge over the lines on both sides of it.
    outside = luma[max(index - 2, 0)]
    inside = luma[index + 1]
    rise = inside - outside
    is_sharp = rise >= 0.6 * (luma[index + 3] - black_level)
    # Ringing is small beside the edge that causes it, unlike the texture of a dark scene.
    deviation = np.abs(luma[: max(index - 1, 1)] - black_level).mean(1).max()
    if start + index < 2 or 2 * (start + index) >= len(view) or rise.mean() < max(black_level, 5 * deviation):
        return None
    return _Edge(start + index, rise * is_sharp)
