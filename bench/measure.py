"""Device time and peak memory of a call. pytest-benchmark measures wall time."""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile


def measure_device_seconds(call: Callable[[], object], repeat_count: int = 20) -> float:
    """Return the mean GPU time of the kernels that `call` launches."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(repeat_count):
            call()
        torch.cuda.synchronize()
    return sum(event.self_device_time_total for event in profiler.key_averages()) / repeat_count / 1e6


def measure_peak_bytes(call: Callable[[], object], device: str) -> int:
    """Return the peak memory that `call` allocates in torch's allocator, including its results."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - initial_bytes
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"), default=0)
