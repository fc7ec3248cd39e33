"""Progress reports: bars on a terminal, and occasional log lines otherwise."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from operator import length_hint
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sigmadepth.common.progress_display import ProgressDisplay

log = logging.getLogger(__name__)

_MIN_LOG_INTERVAL_SECONDS = 10
# The interval between log lines grows with the elapsed time, so that long tasks keep their logs short.
_LOG_INTERVAL_FRACTION = 0.1


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def track_progress[Item](
    items: Iterable[Item], title: str, total: int | None = None, completed: int = 0
) -> Iterator[Item]:
    """Yield `items`, and count each as one step of `show_progress`. `total` defaults to their length."""
    with show_progress(title, total or length_hint(items) or None, completed) as advance:
        for item in items:
            yield item
            advance()


@contextmanager
def show_progress(title: str, total: int | None = None, completed: int = 0) -> Iterator[Callable[[], None]]:
    """Report a task's progress on stderr in the main process, and yield a function that counts one step.

    Tasks may be nested. On a terminal, a task without steps shows an animation and its elapsed time.

    Args:
        title: The task's label.
        total: The number of steps, if it is known.
        completed: The number of steps that are already complete.
    """
    display = _get_display()
    if not (display.console.is_terminal and is_main_process()):
        yield _create_step_logger(title, total, completed)
        return
    count = _format_count(completed, total) if total else ""
    task = display.add_task(title, total=total, completed=completed, count=count)

    def advance() -> None:
        nonlocal completed
        completed += 1
        display.update(task, completed=completed, count=_format_count(completed, total))

    display.start()
    try:
        yield advance
    finally:
        display.remove_task(task)
        if not display.tasks:
            display.stop()


def _create_step_logger(title: str, total: int | None, completed: int) -> Callable[[], None]:
    start_time = time.monotonic()
    next_log_seconds: float = _MIN_LOG_INTERVAL_SECONDS

    def advance() -> None:
        nonlocal completed, next_log_seconds
        completed += 1
        seconds = time.monotonic() - start_time
        if seconds >= next_log_seconds and is_main_process():
            next_log_seconds = seconds + max(_MIN_LOG_INTERVAL_SECONDS, _LOG_INTERVAL_FRACTION * seconds)
            log.info("%s: %s after %s", title, _format_count(completed, total), timedelta(0, round(seconds)))

    return advance


def _format_count(completed: int, total: int | None) -> str:
    return f"{completed} of {total}" if total else str(completed)


@cache
def _get_display() -> "ProgressDisplay":
    """Return the one display of all tasks, since separate displays would overwrite each other."""
    from sigmadepth.common.progress_display import ProgressDisplay  # `--help` does not need Rich

    return ProgressDisplay()
