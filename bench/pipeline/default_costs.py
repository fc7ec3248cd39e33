"""Two costs of the default preset that a CPU can time: python -m bench.pipeline default-costs."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch

from sigmadepth.common.precision import autocast
from sigmadepth.data.pairs import load_pairs
from sigmadepth.models.networks.light_decoder import LightDecoder
from sigmadepth.store.config_files import load_config
from sigmadepth.train.caches.cache import TensorCache
from sigmadepth.train.engine.losses import compute_supervised_loss
from sigmadepth.train.engine.optimiser import create_optimiser
from sigmadepth.train.pipeline import train

from .common import print_table

MATMUL_OPERATORS = ("mm", "addmm", "mkldnn_convolution", "convolution_backward")


def measure_startup(data: Path) -> Iterator[tuple[str, float]]:
    """Yield the CPU time until the first feature would be cached, for a new run and for a resumed one."""
    with (
        tempfile.TemporaryDirectory() as directory,
        patch.object(TensorCache, "fill", side_effect=InterruptedError),
    ):
        for title in ("Start of a new run", "Start of a resumed run"):
            start = time.process_time()
            with suppress(InterruptedError):
                train(load_pairs(data), directory, load_config("default"))
            yield title, time.process_time() - start


def measure_decoder_step() -> Iterator[tuple[str, float]]:
    """Yield the CPU time of a step on DINOv2-large's cached features, and its portion in matrix products."""
    config = load_config("default")
    assert config.base and config.base.network and config.base.training
    spec = config.base.network
    settings = config.base.training
    grid = [side // 14 for side in spec.size]
    channels = 1024
    batch_size = settings.batch_size
    features = [
        torch.randn(batch_size, *shape, channels).half().permute(0, 3, 1, 2)
        for shape in [(4, 1), *[grid] * 4]
    ]
    target = 1 + torch.rand(batch_size, *config.size)
    decoder = LightDecoder([channels] * 4, spec.width, "log", spec.dropout)
    decoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = create_optimiser([{"params": list(decoder.parameters())}], settings, "auto")

    def time_step() -> float:
        start = time.process_time()
        with autocast(target.device, "auto"):
            loss = compute_supervised_loss(decoder.compute_estimate(decoder(features)), target, settings)
        torch.autograd.backward(list(loss))  # type: ignore[arg-type]
        optimiser.step()
        optimiser.zero_grad()
        return time.process_time() - start

    seconds = median(time_step() for _ in range(15))
    yield "A step of the light decoder", seconds
    with torch.profiler.profile() as profile:
        for _ in range(5):
            time_step()
    times = {event.key.removeprefix("aten::"): event.self_cpu_time_total for event in profile.key_averages()}
    yield (
        "of which products and convolutions",
        seconds * sum(times.get(name, 0) for name in MATMUL_OPERATORS) / sum(times.values()),
    )


def default_costs(data: Path | None = None) -> None:
    """Time the light decoder's step and, with --data and the pretrained weights, the start of `train`."""
    print_table(
        ["Work", "Seconds of CPU time"], [*measure_decoder_step(), *(measure_startup(data) if data else ())]
    )
