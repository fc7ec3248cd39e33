"""Convert the suite's JSON into Markdown tables and a chart."""

import importlib.metadata
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from .scenarios import BACKENDS, MAIN_SCENARIO, create_scenarios


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def format_number(value: float | None, unit: str = "") -> str:
    """Format `value` with three significant digits."""
    return "" if value is None else f"{float(f'{value:.3g}'):g}{unit}"


class KernelReport:
    def __init__(self, results: dict[str, Any], device: str, failed: Sequence[str] = ()) -> None:
        self.device = device
        self.machine = results["machine_info"]
        self.failed = failed
        entries = [benchmark["extra_info"] for benchmark in results["benchmarks"]]
        self.copy_bandwidth = next(
            (entry["bytes"] / entry["seconds"] for entry in entries if entry.get("workload") == "copy"),
            math.nan,
        )
        self.empty_call_seconds = next(
            (entry["wall"] for entry in entries if entry.get("workload") == "no work"), math.nan
        )
        self.measurements = {
            (entry["scenario"], entry["workload"], entry["implementation"]): entry
            for entry in entries
            if "scenario" in entry
        }

    def list_fused_cases(self, scenario: str) -> list[tuple[str, str]]:
        """Return the workloads and back ends that were measured in `scenario`."""
        return [
            key[1:] for key in self.measurements if key[0] == scenario and key[2] in BACKENDS[self.device]
        ]

    def get_metric(
        self, metric: str, scenario: str, workload: str, implementation: str, unit: float = 1
    ) -> float | None:
        measurement = self.measurements.get((scenario, workload, implementation))
        return measurement[metric] / unit if measurement else None

    def compute_bandwidth(self, scenario: str, workload: str, implementation: str) -> float | None:
        measurement = self.measurements.get((scenario, workload, implementation))
        return measurement["bytes"] / measurement["seconds"] if measurement else None

    def compute_speedup(
        self, clock: str, scenario: str, workload: str, backend: str, baseline: str
    ) -> float | None:
        return self.get_metric(
            clock, scenario, workload, baseline, unit=self.measurements[scenario, workload, backend][clock]
        )

    def describe_environment(self) -> str:
        if self.device == "cuda":
            hardware = f"{torch.cuda.get_device_name()}, Triton {importlib.metadata.version('triton')}"
        else:
            processor = self.machine["cpu"].get("brand_raw", self.machine["machine"])
            hardware = (
                f"{processor}, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
            )
        versions = f"torch {torch.__version__}, Python {self.machine['python_version']}"
        return f"{hardware}, {versions}."

    def describe_lower_bounds(self) -> str:
        return (
            f"`Tensor.copy_` moves {format_number(self.copy_bandwidth / 1e9)} GB/s. "
            "Forward and backward through an autograd function that does nothing "
            f"take {format_number(self.empty_call_seconds * 1e6)} µs."
        )

    def format_operation_table(self, scenario: str, clock: str) -> str:
        header = [
            "Operation",
            "Back end",
            "ms",
            "GB/s",
            "Of copy",
            "vs eager",
            "vs compiled",
            "MB",
            "MB compiled",
        ]
        rows = []
        speedups = {backend: list[float]() for backend in BACKENDS[self.device]}
        for workload, backend in self.list_fused_cases(scenario):
            measurement = self.measurements[scenario, workload, backend]
            bandwidth = measurement["bytes"] / measurement[clock]
            eager, compiled = (
                self.compute_speedup(clock, scenario, workload, backend, baseline)
                for baseline in ("eager", "compiled")
            )
            speedups[backend] += [compiled] if compiled else []
            speed = [
                format_number(measurement[clock] * 1e3),
                format_number(bandwidth / 1e9),
                f"{bandwidth / self.copy_bandwidth:.0%}",
            ]
            memory = [
                format_number(self.get_metric("peak_bytes", scenario, workload, name, 1e6))
                for name in (backend, "compiled")
            ]
            rows.append(
                [workload, backend, *speed, format_number(eager, "x"), format_number(compiled, "x"), *memory]
            )
        notes = [
            f"Geometric mean of {backend} against compiled: {format_number(statistics.geometric_mean(values), 'x')}."
            for backend, values in speedups.items()
            if values
        ]
        functional_cases = [
            key[1:] for key in self.measurements if key[0] == scenario and key[2].startswith("F.")
        ]
        for (workload, backend), (other_workload, baseline) in itertools.product(
            self.list_fused_cases(scenario), functional_cases
        ):
            if workload == other_workload:
                speedup = format_number(
                    self.compute_speedup(clock, scenario, workload, backend, baseline), "x"
                )
                notes.append(f"{workload} on {backend} against `{baseline}`: {speedup}.")
        return f"{format_table(header, rows)}\n\n{' '.join(notes)}"

    def format_loop_table(self, scenario: str, clock: str) -> str:
        baselines = ["eager", "compiled", "mixed"]
        header = [
            "Case",
            "Back end",
            "ms",
            *(f"ms {name}" for name in baselines),
            "Speed-up",
            "MB",
            "MB baseline",
        ]
        rows = []
        for workload, backend in self.list_fused_cases(scenario):
            fused = self.measurements[scenario, workload, backend]
            baseline_measurements = [self.measurements.get((scenario, workload, name)) for name in baselines]
            row = [
                workload,
                backend,
                *(
                    format_number(entry[clock] * 1e3) if entry else ""
                    for entry in [fused, *baseline_measurements]
                ),
            ]
            fastest = min(
                filter(None, baseline_measurements), key=lambda measurement: measurement[clock], default=None
            )
            speedup = format_number(fastest[clock] / fused[clock], "x") if fastest else ""
            rows.append(
                [
                    *row,
                    speedup,
                    *(
                        format_number(entry["peak_bytes"] / 1e6) if entry else ""
                        for entry in (fused, fastest)
                    ),
                ]
            )
        return format_table(header, rows)

    def format_variant_table(self) -> str:
        names = [
            name for name, scenario in create_scenarios(self.device).items() if not scenario.has_baselines
        ]
        rows = []
        for key in self.list_fused_cases(MAIN_SCENARIO):
            bandwidths = [self.compute_bandwidth(name, *key) for name in names]
            main_bandwidth = self.compute_bandwidth(MAIN_SCENARIO, *key)
            if main_bandwidth and any(bandwidths):
                rows.append(
                    [
                        *key,
                        *(
                            f"{bandwidth / main_bandwidth:.0%}" if bandwidth else ""
                            for bandwidth in bandwidths
                        ),
                    ]
                )
        return format_table(["Operation", "Back end", *names], rows) if rows else ""

    def format_markdown(self) -> str:
        sections = [f"{self.describe_environment()} {self.describe_lower_bounds()}"]
        clocks = (
            {"seconds": "device time", "wall": "wall time"}
            if self.device == "cuda"
            else {"wall": "wall time"}
        )
        for name, scenario in create_scenarios(self.device).items():
            if scenario.has_baselines and self.list_fused_cases(name):
                shape = f"{scenario.batch_size}×{scenario.member_count}×{scenario.height}×{scenario.width}"
                title = (
                    f"In a loop, batch {scenario.batch_size}" if scenario.is_loop else f"Called bare, {shape}"
                )
                format_comparison = (
                    self.format_loop_table if scenario.is_loop else self.format_operation_table
                )
                for clock, label in clocks.items():
                    sections += [f"### {title}, {label}", format_comparison(name, clock)]
        if variants := self.format_variant_table():
            sections += ["### Other inputs: GB/s as a fraction of that on the plain input", variants]
        if self.failed:
            sections += ["### Failed, and so not measured", "\n".join(f"- {name}" for name in self.failed)]
        return "\n\n".join(sections) + "\n"

    def plot(self, path: Path) -> None:
        if not self.measurements:
            return
        scenario = next(iter(self.measurements))[0]  # "loop", unless -k excluded it
        workloads = list(dict.fromkeys(workload for workload, _ in self.list_fused_cases(scenario)))
        names = [*BACKENDS[self.device], "compiled", "eager"]
        names += ["mixed"] if create_scenarios(self.device)[scenario].is_loop else []
        panels: dict[str, Callable[..., float | None]] = {
            "Time (ms)": partial(self.get_metric, "seconds", unit=1e-3),
            "Bandwidth (GB/s); dashed: copy": lambda *key: (self.compute_bandwidth(*key) or 0) / 1e9,
            "Peak memory (MB)": partial(self.get_metric, "peak_bytes", unit=1e6),
        }
        chart = Figure(figsize=(12, 1.5 + 0.4 * len(workloads)), layout="constrained")
        time_axis, bandwidth_axis, _ = axes = chart.subplots(1, len(panels), sharey=True)
        for axis, (title, get_value) in zip(axes, panels.items(), strict=True):
            height = 0.8 / len(names)
            for index, name in enumerate(names):
                offsets = [row - 0.4 + (index + 0.5) * height for row in range(len(workloads))]
                axis.barh(
                    offsets,
                    [get_value(scenario, workload, name) or 0 for workload in workloads],
                    height,
                    label=name,
                )
            axis.set_xlabel(title)
        time_axis.set(
            xscale="log",
            yticks=range(len(workloads)),
            yticklabels=workloads,
            ylim=(len(workloads) - 0.5, -0.5),
        )
        bandwidth_axis.axvline(self.copy_bandwidth / 1e9, color="black", linestyle="--")
        axes[-1].legend()
        chart.suptitle(f"{self.describe_environment()} Input: {scenario}.", fontsize=10)
        chart.savefig(path, dpi=90)
