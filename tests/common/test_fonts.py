import numpy as np
import pytest

from sigmadepth.common import fonts
from sigmadepth.common.previews import draw_preview

# DejaVu Sans lacks this hiragana, and matplotlib's STIX font has it.
HIRAGANA = "の"


@pytest.fixture
def installed_fonts(monkeypatch):
    font_files = []
    monkeypatch.setattr(fonts, "_list_installed_fonts", lambda: font_files)
    fonts.choose_font.cache_clear()
    yield font_files
    fonts.choose_font.cache_clear()


def test_installed_font_supplies_missing_characters(installed_fonts, tmp_path):
    fallback_font = fonts.get_default_font().with_name("STIXGeneral.ttf")
    (tmp_path / "damaged.ttf").write_text("no font")
    installed_fonts += [tmp_path / "damaged.ttf", fallback_font]
    assert fonts.choose_font(f"{HIRAGANA}.jpg") == (f"{HIRAGANA}.jpg", fallback_font)
    assert fonts.choose_font("café.jpg") == ("café.jpg", fonts.get_default_font())


def test_preview_escapes_characters_that_no_font_has(installed_fonts):
    def draw_caption(caption):
        return draw_preview(np.zeros((30, 40, 3), np.uint8), [], caption).tobytes()

    assert draw_caption("é客厅.jpg") == draw_caption(r"é\u5ba2\u5385.jpg") != draw_caption("é卧室.jpg")
