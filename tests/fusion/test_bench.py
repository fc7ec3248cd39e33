import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
# Perturbs one kernel's result by more than TOLERANCE, but less than BASELINE_TOLERANCE.
PERTURBED_KERNEL_SCRIPT = """
import sys
from sigmadepth import fusion
sirmse = fusion.sirmse
fusion.sirmse = lambda *, backend, **inputs: sirmse(**inputs, backend=backend) * (1.001 if backend == "cpu" else 1)
from bench.__main__ import main
sys.exit(main())
"""


def test_benchmark_reports_measurements_and_failures(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # pytest-benchmark turns itself off if it is set
    selection = ["--device", "cpu", "-k", "(oracle or sirmse-) and batch_1 and not compiled"]
    command = [sys.executable, "-c", PERTURBED_KERNEL_SCRIPT, "--out", tmp_path, *selection]
    result = subprocess.run(command, cwd=ROOT, text=True, capture_output=True)
    assert result.returncode == 1
    assert "| oracle_argmin | cpu |" in result.stdout
    assert "| sirmse |" not in result.stdout
    assert (
        (tmp_path / "cpu.md")
        .read_text(encoding="utf-8")
        .endswith("\n\n- test_operation[sirmse-batch_1-cpu]\n")
    )
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".md", ".png"}


def test_baselines_match_the_reference(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from bench.ops import WORKLOADS
    from bench.workload import Scenario, assert_close, convert_to_float64

    torch.manual_seed(0)
    for workload in WORKLOADS:
        unadapted_workload = replace(workload, adapt_scenario=lambda scenario: scenario)
        inputs = convert_to_float64(unadapted_workload.make_inputs(Scenario(1, 2, 66, 84), "cpu"))
        expected = workload.run(workload.fused, workload.reset_inputs(inputs), backend="reference")
        for baseline in (workload.formula, *workload.extra_baselines.values()):
            with torch.compiler.set_stance("force_eager"):
                results = workload.run(baseline, workload.reset_inputs(inputs))
                assert_close(results, expected, max(workload.tolerance, 1e-9))


@pytest.fixture
def check_gpu(tmp_path):
    """Return a function that runs a copy of the script in a project with one failing and one hanging test."""
    (tmp_path / "bench").mkdir()
    for name in ("check_gpu.sh", "failures.py"):
        (tmp_path / "bench" / name).write_bytes((ROOT / "bench" / name).read_bytes())
    (tmp_path / "tests/anything").mkdir(parents=True)
    (tmp_path / "tests/anything/test_it.py").write_text(
        "import time\ndef test_wrong(): assert 1 == 2\ndef test_endless(): time.sleep(600)\n"
    )
    settings = {
        "PYTHON": sys.executable,
        "DEVICE": "cpu",
        "WORKERS": "0",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    return lambda *parts, timeout_seconds=60: subprocess.run(
        ["bash", tmp_path / "bench/check_gpu.sh", *parts],
        env=os.environ | settings | {"LIMIT": str(timeout_seconds)},
        text=True,
        capture_output=True,
    )


def test_gpu_check_lists_test_directories_and_rejects_unknown_parts(check_gpu):
    assert "tests/anything" in check_gpu("--list").stdout.split()
    assert check_gpu("tests/nothing").returncode == 2


def test_gpu_check_reports_failures_after_a_timeout(check_gpu):
    result = check_gpu("tests/anything", timeout_seconds=5)
    assert result.returncode == 1
    assert "FAILED tests/anything/test_it.py::test_wrong\n" in result.stdout
    assert "tests/anything: TIMED OUT" in result.stdout
