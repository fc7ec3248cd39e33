"""Thread pools, for example to read the next inputs and save earlier results while a model runs.

    inputs = map_in_threads(decode, paths)
    outcomes = consume_in_threads(save, run_model(inputs))

Both functions yield results and raise errors in input order. Closing either generator cancels the pending tasks,
and waits for the running tasks.
"""

import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from itertools import repeat, takewhile

from threadpoolctl import ThreadpoolController

CORE_COUNT = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
DEFAULT_WORKER_COUNT = min(CORE_COUNT, 16)
# The total memory limit of the pending items, which bounds the number of large photos in flight.
MAX_PENDING_BYTES = 512 << 20


def map_in_threads[Item, Outcome](
    function: Callable[[Item], Outcome],
    items: Iterable[Item],
    window: int = 2 * DEFAULT_WORKER_COUNT,
    estimate_bytes: Callable[[Item], int] = lambda _: 0,
    workers: int = DEFAULT_WORKER_COUNT,
) -> Generator[Outcome, None, None]:
    """Yield `function(item)` for each item, while threads compute later items in advance.

    Args:
        function: Runs in a worker thread.
        items: Is iterated in the calling thread.
        window: The maximum number of items that are computed in advance.
        estimate_bytes: Returns an item's memory use. Above `MAX_PENDING_BYTES`, only one item is computed in
            advance.
        workers: The number of threads. With 0, `function` runs in the calling thread.
    """
    with _TaskQueue(function, workers) as queue:
        for item in queue.register_generator(items):
            queue.submit(item, estimate_bytes(item))
            while len(queue) > window or (len(queue) > 1 and queue.pending_bytes > MAX_PENDING_BYTES):
                yield queue.pop_result()
        yield from queue.drain_results()


def consume_in_threads[Item, Outcome](
    function: Callable[[Item], Outcome],
    items: Iterable[Item],
    window: int = 2 * DEFAULT_WORKER_COUNT,
    estimate_bytes: Callable[[Item], int] = lambda _: 0,
    workers: int = DEFAULT_WORKER_COUNT,
) -> Generator[Outcome, None, None]:
    """Yield `function(item)` for each item when it completes, and block only if `window` items are pending.

    The arguments are those of `map_in_threads`.
    """
    with _TaskQueue(function, workers) as queue:
        for item in queue.register_generator(items):
            yield from queue.submit_bounded(item, window, estimate_bytes(item))
        yield from queue.drain_results()


@contextmanager
def run_in_background[Item](
    function: Callable[[Item], object], workers: int
) -> Iterator[Callable[[Item], object]]:
    """Like `consume_in_threads`, but yield a function that submits one item.

    All items are complete when the block exits, even by an exception. An exception in `function` is raised by a
    later submission, or on exit.
    """
    with _TaskQueue(function, workers) as queue:
        try:
            yield lambda item: list(queue.submit_bounded(item, 2 * workers, 0))
        finally:
            list(queue.drain_results())


def prefetch_items[Item](items: Iterable[Item], window: int) -> Iterable[Item]:
    """Yield `items`, which must not contain None, while a thread fetches up to `window` later items."""
    iterator = iter(items)
    fetched_items = map_in_threads(lambda _: next(iterator, None), repeat(None), window, workers=1)
    with closing(fetched_items):
        yield from takewhile(lambda item: item is not None, fetched_items)


def choose_worker_count(item_count: int) -> int:
    """Return the worker count for `item_count` items. A single item runs inline, with all of torch's threads."""
    return min(item_count, DEFAULT_WORKER_COUNT) if item_count > 1 else 0


class _TaskQueue[Item, Outcome](ExitStack):
    """A FIFO queue of pending tasks. Without workers, each task runs synchronously in `submit`."""

    def __init__(self, function: Callable[[Item], Outcome], workers: int) -> None:
        super().__init__()
        self._pending: deque[tuple[Future[Outcome], int]] = deque()
        self.pending_bytes = 0
        self._function = function
        self._pool = None
        if workers:
            # Checking data needs no torch, and must not wait for its import.
            self._pool = ThreadPoolExecutor(
                workers, initializer=_create_torch_initialiser() if "torch" in sys.modules else None
            )
            self.callback(self._pool.shutdown, cancel_futures=True)

    def __len__(self) -> int:
        return len(self._pending)

    def register_generator(self, items: Iterable[Item]) -> Iterable[Item]:
        """Close `items` with the queue, since it may be a generator that owns another thread pool."""
        return self.enter_context(closing(items)) if isinstance(items, Generator) else items

    def submit(self, item: Item, byte_count: int) -> None:
        if self._pool is None:
            future: Future[Outcome] = Future()
            future.set_result(self._function(item))
        else:
            future = self._pool.submit(self._function, item)
        self._pending.append((future, byte_count))
        self.pending_bytes += byte_count

    def submit_bounded(self, item: Item, window: int, byte_count: int) -> Iterator[Outcome]:
        """Yield completed results, wait until `item` fits in `window` and the memory limit, and submit it."""
        while self and (
            self._pending[0][0].done()
            or len(self) >= window
            or self.pending_bytes + byte_count > MAX_PENDING_BYTES
        ):
            yield self.pop_result()
        self.submit(item, byte_count)

    def pop_result(self) -> Outcome:
        future, byte_count = self._pending.popleft()
        self.pending_bytes -= byte_count
        return future.result()

    def drain_results(self) -> Iterator[Outcome]:
        while self:
            yield self.pop_result()


def _create_torch_initialiser() -> Callable[[], None]:
    """Return a thread initialiser that limits OpenMP to one thread and selects the caller's CUDA stream."""
    import torch

    openmp = _get_openmp_controller()
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def initialise_thread() -> None:
        # A second team of OpenMP threads would compete with the model's. `torch.set_num_threads` would
        # also change the number for every thread that the program starts later.
        torch.get_num_threads()  # torch initialises the thread count on the first query
        openmp.limit(limits=1)
        if stream is not None:
            torch.cuda.set_device(stream.device)
            torch.cuda.set_stream(stream)

    return initialise_thread


@cache
def _get_openmp_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")
