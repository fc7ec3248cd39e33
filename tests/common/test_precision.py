import pytest
import torch

from sigmadepth.common import precision


@pytest.fixture
def resolve_in_new_process(monkeypatch, tmp_path):
    """Return a function that resolves "auto" as a new process would. `speedup=None` means no bfloat16 support."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def resolve_precision(speedup, name="a"):
        capabilities = {"avx512_bf16": speedup is not None, "cpu_name": name}
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
        monkeypatch.setattr(precision, "measure_bfloat16_speedup", lambda: speedup)
        precision.choose_precision.cache_clear()
        return precision.choose_precision("cpu")

    yield resolve_precision
    precision.choose_precision.cache_clear()


@pytest.mark.parametrize(
    ("speedup", "expected"), [(None, "float32"), (73 / 133, "float32"), (1.05, "float32"), (2.8, "bfloat16")]
)
def test_auto_selects_the_faster_precision(speedup, expected, resolve_in_new_process):
    assert resolve_in_new_process(speedup) == expected
    assert precision.uses_bfloat16(torch.device("cpu"), "auto") == (expected == "bfloat16")


def test_each_processor_is_measured_once(resolve_in_new_process):
    assert [resolve_in_new_process(2.8), resolve_in_new_process(0.5), resolve_in_new_process(0.5, "b")] == [
        "bfloat16"
    ] * 2 + ["float32"]


def test_unwritable_cache_is_ignored(resolve_in_new_process, tmp_path):
    (tmp_path / "sigmadepth").touch()
    assert resolve_in_new_process(2.8) == "bfloat16"


def test_speedup_measurement_compares_both_dtypes_and_preserves_rng_state(monkeypatch):
    clock = [0.0]

    def advance_clock(inputs, _weight):
        assert not torch.is_autocast_enabled("cpu")
        clock[0] += 3 if inputs.dtype == torch.float32 else 2

    monkeypatch.setattr(torch.nn.functional, "linear", advance_clock)
    monkeypatch.setattr(precision.time, "perf_counter", lambda: clock[0])
    state = torch.get_rng_state()
    with torch.autocast("cpu"):
        assert precision.measure_bfloat16_speedup() == 1.5
    assert torch.get_rng_state().equal(state)
