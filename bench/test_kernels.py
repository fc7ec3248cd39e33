"""The pytest-benchmark suite: `pytest bench -k sirmse`. Each result is checked before it is timed."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch
from torch import Tensor

from . import scenarios
from .measure import measure_device_seconds, measure_peak_bytes
from .ops import WORKLOADS
from .workload import Inputs, Workload, assert_close, convert_to_float64

DEVICE = os.environ.get("BENCH_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu")
COMPILE_ONLY = "BENCH_COMPILE_ONLY" in os.environ
ROTATED_BYTES = 256 * 2**20  # several times the largest cache, so that every call has a cold cache
CALLS_PER_ROUND = 10 if DEVICE == "cuda" else 1  # as in training, calls are not synchronised
TOLERANCE = 1e-4
# A GPU compiler can fuse the product in a softmax's `score − top` in the backward pass but not in the forward pass.
# The weights then do not sum to 1, which gives a gradient error of 1e-4 for `fuse` and 1.5e-4 for `meta_loss`.
# Float32 `F.interpolate` also rounds its coordinates. tests/fusion/test_bench.py checks the baselines' formulas to
# 1e-9 in float64.
BASELINE_TOLERANCE = 2e-3
CASES = list(scenarios.generate_cases(DEVICE))

pytestmark = pytest.mark.benchmark(max_time=0.4, min_rounds=5, warmup=True, warmup_iterations=20)


@functools.lru_cache(maxsize=1)
def prepare_inputs(workload_name: str, scenario_name: str) -> tuple[list[Inputs], tuple[Tensor, ...]]:
    """Return copies of the inputs to cycle through, and the reference results in float64."""
    workload = next(workload for workload in WORKLOADS if workload.name == workload_name)
    torch.manual_seed(0)
    inputs = workload.make_inputs(scenarios.create_scenarios(DEVICE)[scenario_name], DEVICE)
    copies = [
        {
            name: tensor.detach().clone().requires_grad_(tensor.requires_grad)
            for name, tensor in inputs.items()
        }
        for _ in range(math.ceil(ROTATED_BYTES / sum(tensor.nbytes for tensor in inputs.values())) - 1)
    ]
    expected = workload.run(workload.fused, convert_to_float64(inputs), backend="reference")
    return [inputs, *copies], tuple(result.detach() for result in expected)


def run_benchmark(benchmark: Any, call: Callable[[], object], **metadata: object) -> None:
    def run_round() -> None:
        for _ in range(CALLS_PER_ROUND):
            call()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    run_round()
    benchmark(run_round)
    if benchmark.stats:  # None under --benchmark-disable
        wall_seconds = benchmark.stats["median"] / CALLS_PER_ROUND
        seconds = measure_device_seconds(call) if DEVICE == "cuda" else wall_seconds
        benchmark.extra_info.update(
            metadata, wall=wall_seconds, seconds=seconds, peak_bytes=measure_peak_bytes(call, DEVICE)
        )


@pytest.fixture(autouse=True)
def record_times(request: pytest.FixtureRequest, benchmark: Any) -> Iterator[None]:
    yield
    if times := benchmark.extra_info:
        clocks = {"wall": "wall"} | ({"device": "seconds"} if DEVICE == "cuda" else {})
        request.node.user_properties += [(clock, times[key]) for clock, key in clocks.items()]


@pytest.fixture
def restore_threads() -> Iterator[None]:
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


def test_lower_bound_copy(benchmark: Any) -> None:
    source, destination = torch.ones(2, 2 * ROTATED_BYTES // 4, device=DEVICE)
    run_benchmark(benchmark, lambda: destination.copy_(source), workload="copy", bytes=2 * source.nbytes)


class NoOpFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return upstream


def test_lower_bound_autograd(benchmark: Any) -> None:
    leaf = torch.ones((), device=DEVICE, requires_grad=True)
    run_benchmark(benchmark, lambda: torch.autograd.grad(NoOpFunction.apply(leaf), leaf), workload="no work")


@pytest.mark.usefixtures("restore_threads")
@pytest.mark.parametrize(
    ("workload", "scenario", "implementation"),
    CASES,
    ids=[f"{workload.name}-{scenario}-{name}".replace(" ", "_") for workload, scenario, name in CASES],
)
def test_operation(benchmark: Any, workload: Workload, scenario: str, implementation: str) -> None:
    if COMPILE_ONLY:  # without the float64 reference, which would not fit on one device many times over
        example = workload.make_inputs(scenarios.create_scenarios(DEVICE)[scenario], DEVICE)
        workload.run(scenarios.create_implementation(workload, implementation), example)
        del example
        torch.cuda.empty_cache()
        pytest.skip("compiled only")
    input_copies, expected = prepare_inputs(workload.name, scenario)
    if thread_count := scenarios.create_scenarios(DEVICE)[scenario].thread_count:
        torch.set_num_threads(thread_count)
    function = scenarios.create_implementation(workload, implementation)
    inputs = itertools.cycle(input_copies)
    results = workload.run(function, workload.reset_inputs(next(inputs)))
    is_fused = implementation in scenarios.BACKENDS[DEVICE]
    assert_close(results, expected, max(workload.tolerance, TOLERANCE if is_fused else BASELINE_TOLERANCE))
    moved_bytes = sum(tensor.nbytes for tensor in (*input_copies[0].values(), *results))
    del results

    benchmark.group = f"{workload.name}, {scenario}"
    run_benchmark(
        benchmark,
        lambda: workload.run(function, next(inputs)),
        workload=workload.name,
        scenario=scenario,
        implementation=implementation,
        bytes=moved_bytes,
    )
