"""Check and time every kernel against eager and compiled PyTorch, then print and plot the results."""

import argparse
import atexit
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from . import failures
from .report import KernelReport


class OutcomeCollector:
    """A pytest plugin that collects the names of the failed cases, and prints each case's time as it ends."""

    def __init__(self) -> None:
        self.failed: list[str] = []

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self.terminal = session.config.get_terminal_writer()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        name = report.nodeid.rpartition("::")[2]
        if report.failed:
            self.failed.append(name)
        elif report.when == "teardown" and (times := dict(report.user_properties)):
            line = ", ".join(f"{clock} {seconds * 1e6:.1f} µs" for clock, seconds in times.items())
            self.terminal.line(f"{name.removeprefix('test_operation')}: {line}")
            self.terminal.flush()


def compile_cases(arguments: list[str], job_count: int) -> None:
    """Call each selected case once in `job_count` processes, which fills the compilers' caches on disk."""
    cache_directory = Path(tempfile.mkdtemp(prefix="sigmadepth-bench-"))
    atexit.register(shutil.rmtree, cache_directory, ignore_errors=True)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_directory)
    environment = {"BENCH_COMPILE_ONLY": "1", "OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=no", f"-n={job_count}", *arguments]
    subprocess.run(command, env=os.environ | environment)
    # Block sizes that were tuned on a shared device would slow the compiled baselines.
    for tuning_result in cache_directory.rglob("*.best_config"):
        tuning_result.unlink()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("runs/bench"), help="directory for the JSON, tables and chart"
    )
    parser.add_argument("-k", metavar="EXPRESSION", help="pytest's filter, such as 'sirmse and main'")
    parser.add_argument(
        "--compile-jobs", type=int, metavar="N", help="first compile the cases in N processes at once"
    )
    parser.add_argument(
        "--cpu-time",
        action="store_true",
        help="measure the process's CPU time, for one thread on a busy machine",
    )
    options = parser.parse_args()

    os.environ["BENCH_DEVICE"] = options.device
    options.out.mkdir(parents=True, exist_ok=True)
    results_path = options.out / f"{options.device}.json"
    results_path.write_text("")  # otherwise a run without measurements would report stale results
    selection = ["-k", f"test_lower_bound or ({options.k})"] if options.k else []
    suite = Path(__file__).with_name("test_kernels.py")
    collector = OutcomeCollector()
    arguments = [str(suite), "-q", "--tb=short", "--benchmark-quiet", f"--benchmark-json={results_path}"]
    if options.cpu_time:
        arguments.append("--benchmark-timer=time.process_time")
    if options.compile_jobs:
        compile_cases([str(suite), *selection], options.compile_jobs)
    status = pytest.main([*arguments, *selection], plugins=[failures, collector])

    if results_json := results_path.read_text():
        report = KernelReport(json.loads(results_json), options.device, collector.failed)
        tables = report.format_markdown()
        results_path.with_suffix(".md").write_text(tables, encoding="utf-8")
        print(f"\n{tables}", flush=True)
        report.plot(results_path.with_suffix(".png"))
        print(f"Written to {options.out}")
    return status


if __name__ == "__main__":
    sys.exit(main())
