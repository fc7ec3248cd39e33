"""The shapes that are measured, and the implementations that are measured on each."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from sigmadepth import fusion

from .ops import LOOP_WORKLOADS, WORKLOADS
from .workload import Scenario, Workload

MAIN_SCENARIO = "main"
BACKENDS = {"cpu": ["cpu"], "cuda": ["cuda", "triton"]}


def create_scenarios(device: str) -> dict[str, Scenario]:
    main = Scenario(batch_size=64 if device == "cuda" else 8)
    return {
        "loop": replace(main, has_baselines=True, is_loop=True),
        "batch 1 loop": Scenario(batch_size=1, has_baselines=True, is_loop=True),
        MAIN_SCENARIO: replace(main, has_baselines=True),
        **{f"batch {n}": Scenario(batch_size=n, has_baselines=True) for n in (8, 1) if n != main.batch_size},
        "481x643": replace(main, height=481, width=643),
        "4K": replace(main, batch_size=max(1, main.batch_size // 32), height=2160, width=3840),
        **{f"{n} members": replace(main, member_count=n) for n in (2, 7, 16)},
        "channels-last": replace(main, channels_last=True),
        "5% mask": replace(main, mask_fraction=0.05),
        "bfloat16": replace(main, dtype=torch.bfloat16),
        **({"1 thread": replace(main, thread_count=1)} if device == "cpu" else {}),
    }


def is_applicable(workload: Workload, scenario: Scenario) -> bool:
    inputs = workload.input_names
    if scenario.is_loop or workload in LOOP_WORKLOADS:
        return (
            scenario.is_loop
            and workload in LOOP_WORKLOADS
            and (scenario.batch_size > 1 or bool(workload.gradients))
        )
    return scenario.has_baselines or (
        workload.has_variants
        and (scenario.member_count == Scenario.member_count or "depths" in inputs)
        and (not scenario.channels_last or "logits" in inputs)
        and (scenario.mask_fraction is None or "target" in inputs)
    )


def generate_cases(device: str) -> Iterator[tuple[Workload, str, str]]:
    """Yield each combination of workload, scenario and implementation that can run on `device`."""
    status = fusion.backend_status()
    backends = [name for name in BACKENDS[device] if status[name] is None]
    for workload in WORKLOADS:
        for name, scenario in create_scenarios(device).items():
            baselines = (
                dict.fromkeys(["eager", "compiled", *workload.extra_baselines])
                if scenario.has_baselines
                else []
            )
            if is_applicable(workload, scenario):
                yield from ((workload, name, implementation) for implementation in [*backends, *baselines])


def create_implementation(workload: Workload, name: str) -> Callable[..., Tensor]:
    torch.compiler.reset()
    if name == "compiled":
        return torch.compile(workload.formula, fullgraph=workload.is_single_graph, dynamic=False)
    if baseline := {"eager": workload.formula, **workload.extra_baselines}.get(name):
        return baseline
    fused = (
        torch.compile(workload.fused, fullgraph=True, dynamic=False)
        if workload.compiles_fused
        else workload.fused
    )
    return partial(fused, backend=name)
