"""Capture GPU work as a CUDA graph, which launches all its kernels in one call."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch


class CudaGraphRecorder:
    """Wraps the CUDA calls of graph capture, so that tests can replace them on a CPU."""

    def __init__(self) -> None:
        # Uncollected objects may hold an autograd graph, which binds the weights' gradients to its stream.
        gc.collect()
        # The graphs can share a memory pool, since nothing in it is read after the next replay.
        self.stream = torch.cuda.Stream()
        self.pool = torch.cuda.graph_pool_handle()

    def warm_up[T](self, function: Callable[[], T]) -> tuple[T, bool]:
        """Run `function` on the capture stream. Return its result, and whether it synchronised with the host."""
        previous_mode = torch.cuda.get_sync_debug_mode()
        with self._use_capture_stream(), warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = function()
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
        return result, any("called a synchronizing" in str(warning.message) for warning in caught_warnings)

    def record[T](self, function: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Capture `function` without running it. Return the replay function and the static output that it writes."""
        graph = torch.cuda.CUDAGraph()
        # "thread_local" lets other threads pin memory and synchronise on earlier batches during the capture.
        capture = torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local")
        try:
            with self._use_capture_stream(), capture:  # a failed capture does not restore the stream
                result = function()
        except RuntimeError:
            self._reset_capture_state()
            raise
        return graph.replay, result

    def _reset_capture_state(self) -> None:
        """Take the allocator and the random generator out of capture mode, where a failed capture leaves them."""
        with suppress(RuntimeError):  # raised if torch has already ended the allocation
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self.pool)
        self.pool = torch.cuda.graph_pool_handle()
        # Only a capture that succeeds resets the generator.
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=self.stream, capture_error_mode="thread_local"):
            torch.zeros(1, device="cuda")

    @contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        previous_stream = torch.cuda.current_stream()
        self.stream.wait_stream(previous_stream)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            previous_stream.wait_stream(self.stream)
