"""The terminal display of `show_progress`."""

import sys
from collections.abc import Iterator
from typing import Any

from rich import progress
from rich.console import Console, RenderableType
from rich.file_proxy import FileProxy
from rich.text import Text

_CURSOR_UP = "\x1b[A"


class _StderrProxy(FileProxy):
    """Prints lines above the display, and retains a tqdm bar, which would print one line for each update."""

    tqdm_bar = ""
    _has_partial_line = False

    def write(self, text: str) -> int:
        if text.startswith("\r"):
            self.tqdm_bar = text.strip()
        elif (
            self._has_partial_line or text.replace(_CURSOR_UP, "").strip()
        ):  # otherwise tqdm moves the cursor
            self._has_partial_line = not text.endswith("\n")
            super().write(text)
        return len(text)


class ProgressDisplay(progress.Progress):
    """Shows a line for each task, and below them a library's tqdm bar, such as that of a download."""

    _stderr: Any = None

    def __init__(self) -> None:
        super().__init__(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TextColumn("{task.fields[count]}"),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=sys.stdout.isatty(),  # otherwise piped output would go to stderr
            redirect_stderr=False,
        )

    def start(self) -> None:
        if self._stderr is None:
            sys.stderr = self._stderr = _StderrProxy(self.console, sys.stderr)
        super().start()

    def stop(self) -> None:
        if self._stderr is not None:
            sys.stderr = self._stderr.rich_proxied_file
            self._stderr = None
        super().stop()

    def remove_task(self, task_id: progress.TaskID) -> None:
        super().remove_task(task_id)
        if self._stderr is not None:
            self._stderr.tqdm_bar = ""

    def get_renderables(self) -> Iterator[RenderableType]:
        yield from super().get_renderables()
        if tqdm_bar := getattr(self._stderr, "tqdm_bar", ""):
            yield Text.from_ansi(tqdm_bar, no_wrap=True)
