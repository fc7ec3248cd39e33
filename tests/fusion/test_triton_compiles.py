"""The interpreter accepts programs that Triton's compiler does not, so compile them as well."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "specialisation", ["90 6 float32 426 560", "80 2 bfloat16 1 1"], ids=["sm_90-plain", "sm_80-every-option"]
)
def test_every_kernel_compiles_without_spilling(specialisation):
    launcher = pytest.importorskip("sigmadepth.fusion.backends.triton.launcher")
    command = [sys.executable, Path(__file__).with_name("compile_triton.py"), *specialisation.split()]
    lines = subprocess.check_output(
        command, text=True, env=os.environ | {"TRITON_INTERPRET": "0"}
    ).splitlines()
    kernels = [line.split() for line in lines]
    assert {name for name, _, _ in kernels} >= {
        *launcher.KERNELS,
        "add_bands",
        "backpropagate_level",
        "blend_views",
        "compute_edge_logits",
        "count_keys",
        "filter_log_depth",
        "narrow_search",
        "reduce_batch",
        "update_bricks",
    }
    assert [name for name, _, stack in kernels if stack != "0"] == []
