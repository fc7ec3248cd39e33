"""Choose the floating-point precision and the batch size for a device."""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path

import torch

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import write_text
from sigmadepth.common.settings import Precision, ResolvedPrecision

# Autocast adds casts, so a matrix product needs this speedup for a whole network to be faster.
_MIN_BFLOAT16_SPEEDUP = 1.25
# The tokens and the width of a DINOv2-base layer at the size of the preset `fast`.
_PROBE_SHAPE = (432, 768)
_PROBE_REPEATS = 8
_IS_INT8_ENABLED = ContextVar("is_int8_enabled", default=False)


@contextmanager
def autocast(device: torch.device, precision: Precision) -> Iterator[None]:
    """Run this thread's networks in `precision`."""
    token = _IS_INT8_ENABLED.set(uses_int8(device, precision))
    try:
        with torch.autocast(device.type, torch.bfloat16, enabled=uses_bfloat16(device, precision)):
            yield
    finally:
        _IS_INT8_ENABLED.reset(token)


def is_int8_enabled() -> bool:
    return _IS_INT8_ENABLED.get()


def uses_int8(device: torch.device, precision: Precision) -> bool:
    return precision == "int8" and device.type == "cpu"


def uses_bfloat16(device: torch.device, precision: Precision) -> bool:
    is_automatic = precision == "auto" or (precision == "int8" and device.type != "cpu")
    return (choose_precision(device.type) if is_automatic else precision) == "bfloat16"


def get_inference_batch_size(device: torch.device) -> int:
    return 16 if device.type == "cuda" else 4


def has_native_bfloat16(device_type: str) -> bool:
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device_type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@cache
def choose_precision(device_type: str) -> ResolvedPrecision:
    """Resolve the precision "auto". A CPU is benchmarked once, and the result is stored in the user's cache."""
    if not has_native_bfloat16(device_type):
        return "float32"
    if device_type == "cuda":
        return "bfloat16"
    file = _get_speedup_file()
    try:
        speedup = float(file.read_text())
    except (OSError, ValueError):
        speedup = measure_bfloat16_speedup()
        with suppress(InputError):  # with a read-only cache, each process measures again
            write_text(file, f"{speedup:.2f}")
    return "bfloat16" if round(speedup, 2) >= _MIN_BFLOAT16_SPEEDUP else "float32"


def _get_speedup_file() -> Path:
    """Return the cache path. It depends on the processor and torch's version, since machines may share a home."""
    processor = sorted(item for item in torch.cpu.get_capabilities().items() if "num_" not in item[0])
    key = hashlib.sha256(repr((processor, torch.__version__)).encode()).hexdigest()[:16]
    cache_directory = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(cache_directory, "sigmadepth", f"bfloat16-speedup-{key}.txt")


@torch.autocast("cpu", enabled=False)
def measure_bfloat16_speedup() -> float:
    """Return the ratio of a linear layer's minimum time in float32 to that in bfloat16."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(_PROBE_SHAPE, generator=generator, device="cpu")
    weight = torch.randn(_PROBE_SHAPE[1], _PROBE_SHAPE[1], generator=generator, device="cpu")
    operands = {dtype: (inputs.to(dtype), weight.to(dtype)) for dtype in (torch.float32, torch.bfloat16)}
    seconds = dict.fromkeys(operands, float("inf"))
    for _ in range(_PROBE_REPEATS):
        for dtype, pair in operands.items():  # interleaved, so that background load affects both equally
            start = time.perf_counter()
            torch.nn.functional.linear(*pair)
            seconds[dtype] = min(seconds[dtype], time.perf_counter() - start)
    return seconds[torch.float32] / seconds[torch.bfloat16]
