import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sigmadepth.common.threads import MAX_PENDING_BYTES, consume_in_threads, map_in_threads, prefetch_items

# Only a failing test reaches this timeout.
TIMEOUT_SECONDS = 30


def test_slow_consumer_blocks_the_producer_only_at_a_full_window():
    released = threading.Event()

    def produce_items():
        yield from range(4)
        released.set()

    assert (
        list(consume_in_threads(lambda _: released.wait(TIMEOUT_SECONDS), produce_items(), window=4))
        == [True] * 4
    )


@pytest.mark.parametrize(("stage", "max_pending"), [(map_in_threads, 2), (consume_in_threads, 1)])
def test_memory_limit_bounds_pending_items(stage, max_pending):
    started_items = []
    for completed_count, _ in enumerate(
        stage(started_items.append, range(9), 8, lambda _: MAX_PENDING_BYTES)
    ):
        assert len(started_items) <= completed_count + max_pending


@pytest.mark.parametrize("stage", [map_in_threads, consume_in_threads])
@pytest.mark.parametrize("workers", [0, 2])
def test_error_propagates_and_stops_all_threads(stage, workers):
    initial_threads = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        list(stage(lambda number: 1 / (number - 5), prefetch_items(range(99), 3), 4, workers=workers))
    assert set(threading.enumerate()) <= initial_threads


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="the limit is OpenMP's")
def test_workers_use_one_torch_thread():
    initial_thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert set(map_in_threads(lambda _: torch.get_num_threads(), range(8), 4)) == {1}
        with ThreadPoolExecutor(1) as executor:
            assert torch.get_num_threads() == executor.submit(torch.get_num_threads).result() == 2
    finally:
        torch.set_num_threads(initial_thread_count)
