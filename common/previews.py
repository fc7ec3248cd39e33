"""Preview images: a prediction with its colour bars, and a contact sheet of pairs."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sigmadepth.common.colours import ColourScale
from sigmadepth.common.fonts import choose_font, get_default_font

_MARGIN = 8
_LINE_HEIGHT = 22
_BAR_HEIGHT = 12
_LEGEND_HEIGHT = _MARGIN + _BAR_HEIGHT + 2 * _LINE_HEIGHT
# The maximum side of a panel. It is smaller with four panels, since compression dominates a preview's cost.
_PREVIEW_SIDE = 560
_FOUR_PANEL_SIDE = 420
MAX_PANEL_SIDE = 2 * _PREVIEW_SIDE
_THUMBNAIL_SIZE = (240, 180)
_SHEET_COLUMNS = 3
_WARNING_COLOUR = "#b3261e"
_USED_COLOUR = "#00e5ff"
_REJECTED_COLOUR = "#ff1744"
# Above the first count, markers are single pixels. Above the second, used points would hide the photo.
_MAX_LARGE_MARKER_COUNT = 600
_MAX_USED_MARKER_COUNT = 30_000


class PointMarkers(NamedTuple):
    """The x and y [N, 2] of measured points, as fractions of the photo's width and height."""

    used: np.ndarray
    rejected: np.ndarray


def draw_preview(
    image: np.ndarray,
    maps: Sequence[tuple[np.ndarray, ColourScale]],
    caption: str,
    warning: str = "",
    markers: PointMarkers | None = None,
) -> Image.Image:
    """Draw a photo and its maps in one or two rows or, for a wide photo, in one column.

    Args:
        image: The photo as uint8 [H, W, 3].
        maps: Each map with its colour scale.
        caption: The text below the photo, which is truncated from the left to fit.
        warning: A line of red text below the caption.
        markers: The measured points to draw on the photo.
    """
    side = _PREVIEW_SIDE if len(maps) < 3 else _FOUR_PANEL_SIDE
    size = _fit_size(image, (2 * side if _is_wide(image) else side, side))
    cell_size = (max(size[0], 320), size[1] + _LEGEND_HEIGHT + _LINE_HEIGHT * (markers is not None))
    panels = [_draw_photo_panel(image, size, cell_size, caption, warning, markers)]
    panels += [_draw_map_panel(values, scale, size, cell_size) for values, scale in maps]
    is_single_row = len(panels) <= 3 or size[0] < size[1]
    return _arrange_grid(panels, 1 if _is_wide(image) else len(panels) if is_single_row else 2)


def draw_sheet_entry(image: np.ndarray, depth: np.ndarray, name: str) -> Image.Image:
    """Draw one pair of a contact sheet, with a per-image colour range and grey for invalid depth."""
    size = _fit_size(image, _THUMBNAIL_SIZE)
    cell_size = (_THUMBNAIL_SIZE[0], size[1] + _LEGEND_HEIGHT)
    measured = np.where(depth > 0, depth, np.nan)
    photo = _draw_photo_panel(image, size, cell_size, name, "")
    return _arrange_grid([photo, _draw_map_panel(measured, ColourScale.for_depth(depth), size, cell_size)], 2)


def draw_contact_sheet(entries: Sequence[Image.Image]) -> Image.Image:
    return _arrange_grid(entries, min(_SHEET_COLUMNS, len(entries)))


def encode_png(pixels: np.ndarray) -> bytes:
    """Encode uint8 RGB [H, W, 3] or uint16 grey [H, W] as PNG. OpenCV is faster than Pillow."""
    pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR) if pixels.ndim == 3 else pixels
    return cv2.imencode(".png", pixels)[1].tobytes()


def _is_wide(image: np.ndarray) -> bool:
    return image.shape[1] > 2 * image.shape[0]


def _fit_size(image: np.ndarray, box: tuple[int, int]) -> tuple[int, int]:
    height, width = image.shape[:2]
    factor = min(box[0] / width, box[1] / height)
    return max(round(width * factor), 1), max(round(height * factor), 1)


def _create_canvas(size: tuple[int, int]) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    canvas = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(canvas)
    draw.font = _load_font(get_default_font())
    return canvas, draw


@cache
def _load_font(path: Path) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, 14)


def _draw_photo_panel(
    image: np.ndarray,
    size: tuple[int, int],
    cell_size: tuple[int, int],
    caption: str,
    warning: str,
    markers: PointMarkers | None = None,
) -> Image.Image:
    panel, draw = _create_canvas(cell_size)
    panel.paste(Image.fromarray(cv2.resize(image, size, interpolation=cv2.INTER_AREA)))
    caption, font_path = choose_font(
        "".join(character if character.isprintable() else "?" for character in caption[-200:])
    )
    font = _load_font(font_path)
    while font.getlength(caption) > cell_size[0]:
        caption = "…" + caption[2:]
    draw.text((0, size[1] + _MARGIN), caption, fill="black", font=font)
    text_y = size[1] + _MARGIN + _LINE_HEIGHT
    if markers is not None:
        _draw_markers(draw, PointMarkers(*(xy * size - 0.5 for xy in markers)))
        draw.text(
            (0, text_y),
            f"Points: {len(markers.used):,} used, {len(markers.rejected):,} rejected (red)",
            "black",
        )
        text_y += _LINE_HEIGHT
    draw.text((0, text_y), warning, fill=_WARNING_COLOUR)
    return panel


def _draw_markers(draw: ImageDraw.ImageDraw, markers: PointMarkers) -> None:
    """Draw used points as dots, and rejected points as crosses."""
    if len(markers.used) <= _MAX_LARGE_MARKER_COUNT:
        for x, y in markers.used.tolist():
            draw.circle((x, y), 3, _USED_COLOUR, "black")
    elif len(markers.used) <= _MAX_USED_MARKER_COUNT:
        draw.point(markers.used.round().ravel().tolist(), _USED_COLOUR)
    if len(markers.rejected) > _MAX_LARGE_MARKER_COUNT:
        draw.point(markers.rejected.round().ravel().tolist(), _REJECTED_COLOUR)
        return
    for colour, width in [("white", 4), (_REJECTED_COLOUR, 2)]:
        for x, y in markers.rejected.tolist():
            draw.line([(x - 5, y - 5), (x + 5, y + 5)], colour, width)
            draw.line([(x - 5, y + 5), (x + 5, y - 5)], colour, width)


def _draw_map_panel(
    values: np.ndarray, scale: ColourScale, size: tuple[int, int], cell_size: tuple[int, int]
) -> Image.Image:
    panel, draw = _create_canvas(cell_size)
    panel.paste(
        Image.fromarray(scale.apply_colormap(cv2.resize(values, size, interpolation=cv2.INTER_NEAREST_EXACT)))
    )
    width = cell_size[0]
    top = size[1] + _MARGIN
    panel.paste(
        Image.fromarray(scale.apply_colormap(np.tile(scale.sample_values(width), (_BAR_HEIGHT, 1)))), (0, top)
    )
    for tick in scale.compute_ticks(width // 70 + 1):
        x = float(scale.normalise_values(np.array(tick))) * (width - 1)
        text = f"{tick:.6g}"
        half_width = draw.textlength(text) / 2
        draw.line([(x, top + _BAR_HEIGHT), (x, top + _BAR_HEIGHT + 3)], fill="black")
        draw.text(
            (min(max(x, half_width), width - half_width), top + _BAR_HEIGHT + 4),
            text,
            fill="black",
            anchor="ma",
        )
    draw.text((width / 2, top + _BAR_HEIGHT + _LINE_HEIGHT), scale.label, fill="black", anchor="ma")
    return panel


def _arrange_grid(panels: Sequence[Image.Image], column_count: int) -> Image.Image:
    width, height = (max(panel.size[axis] for panel in panels) + _MARGIN for axis in (0, 1))
    row_count = -(-len(panels) // column_count)
    grid = Image.new("RGB", (column_count * width + _MARGIN, row_count * height + _MARGIN), "white")
    for index, panel in enumerate(panels):
        grid.paste(panel, (_MARGIN + index % column_count * width, _MARGIN + index // column_count * height))
    return grid
