"""Defers SIGTERM and SIGINT until a checkpoint is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class TrainingInterrupted(KeyboardInterrupt):
    """Training was interrupted by a signal, and its progress was saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__("Stopped, with the progress saved. Run the same command to resume.")
        self.exit_status = 128 + signal_number


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Append SIGTERM and SIGINT to the yielded list instead of exiting. A second SIGINT interrupts immediately."""
    received: list[int] = []

    def handle_signal(signal_number: int, _frame: object) -> None:
        if signal_number == signal.SIGINT and signal_number in received:
            raise KeyboardInterrupt
        received.append(signal_number)

    # Python lets only the main thread handle signals.
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal) for signal_number in signal_numbers
    }
    try:
        yield received
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
    if received:  # the signal arrived after the last check
        raise TrainingInterrupted(received[0])
