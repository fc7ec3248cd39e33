import logging
import sys
from itertools import count
from types import SimpleNamespace

import pytest
from tqdm import tqdm

from sigmadepth.common import progress


def test_progress_is_logged_without_terminal(caplog, monkeypatch):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=count(step=4).__next__))
    with caplog.at_level(logging.INFO, progress.log.name):
        assert list(progress.track_progress(range(7), "Scoring")) == list(range(7))
    assert caplog.messages == ["Scoring: 3 of 7 after 0:00:12", "Scoring: 6 of 7 after 0:00:24"]


@pytest.fixture
def display(capsys, monkeypatch):
    """A new display, on a simulated terminal."""
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    display = progress._get_display.__wrapped__()
    monkeypatch.setattr(progress, "_get_display", lambda: display)
    return display


def test_nested_tasks_share_one_display(display, capsys):
    with progress.show_progress("[videos]"):
        for _ in progress.track_progress(range(3), "Frames"):
            display.refresh()
        print("result")
    stdout, stderr = capsys.readouterr()
    assert stdout == "result\n" and not display.live.is_started
    assert all(text in stderr for text in ("[videos]", "1 of 3", "2 of 3"))


def test_download_bars_update_one_line_of_display(display, monkeypatch):
    original_stderr = sys.stderr
    printed_lines = []
    with progress.show_progress("Loading"), monkeypatch.context() as patch:
        patch.setattr(display.console, "print", lambda text: printed_lines.append(str(text)))
        for _ in tqdm(range(5), "weights", mininterval=0, position=1):
            pass
        print("a warning", file=sys.stderr, flush=True)
        assert "5/5" in list(display.get_renderables())[-1].plain
    assert list(filter(None, printed_lines)) == ["a warning"]
    assert sys.stderr is original_stderr
