"""Chooses a font that has the characters of users' names. matplotlib is slow to import, so it loads on use."""

import threading
from functools import cache, lru_cache
from pathlib import Path

# matplotlib's FreeType library is not thread-safe.
_FREETYPE_LOCK = threading.Lock()


@cache
def get_default_font() -> Path:
    """Return the file of DejaVu Sans, since Pillow's default font lacks accented letters."""
    import matplotlib

    return Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")


@lru_cache(1024)
def choose_font(text: str) -> tuple[str, Path]:
    """Return `text` and a font file that has all its characters.

    If no installed font has them, each character that the default font lacks is replaced by its Python escape.
    """
    default_font = get_default_font()
    characters = set(text) - {"\n"}
    if text.isascii() or not (missing_characters := _find_missing_characters(default_font, characters)):
        return text, default_font
    for font in _list_installed_fonts():
        if not _find_missing_characters(font, characters):
            return text, font
    escapes = {ord(character): ascii(character)[1:-1] for character in missing_characters}
    return text.translate(escapes), default_font


@cache
def _list_installed_fonts() -> list[Path]:
    """Return the system's font files, with regular sans-serif fonts first."""
    from matplotlib.font_manager import findSystemFonts

    # A last-resort font has a box for every character.
    fonts = [Path(name) for name in findSystemFonts() if "lastresort" not in name.lower()]
    return sorted(fonts, key=lambda font: ("Regular" not in font.name, "Sans" not in font.name, font))


def _find_missing_characters(font: Path, characters: set[str]) -> set[str]:
    from matplotlib.ft2font import FT2Font

    with _FREETYPE_LOCK:
        try:
            face = FT2Font(str(font))
        except (OSError, RuntimeError):  # an unreadable file, or a bitmap font that cannot be scaled
            return characters
        return {character for character in characters if not face.get_char_index(ord(character))}
