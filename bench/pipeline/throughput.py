"""Images per second in each stage, from 426×560 files, compared with the paper's recipe and stock PyTorch."""

import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import DPTConfig

from sigmadepth.common.precision import autocast
from sigmadepth.common.settings import Precision
from sigmadepth.common.startup import keep_freed_memory
from sigmadepth.common.threads import map_in_threads
from sigmadepth.data import samples
from sigmadepth.data.pairs import Pair, PairList, load_pairs
from sigmadepth.data.synthetic import write_rooms
from sigmadepth.infer import Predictor
from sigmadepth.models.depth_net import DepthEstimate
from sigmadepth.models.networks.light_decoder import LightDecoder
from sigmadepth.store.config import Config
from sigmadepth.store.config_files import load_config
from sigmadepth.train.engine.losses import compute_supervised_loss
from sigmadepth.train.engine.optimiser import create_optimiser
from sigmadepth.train.engine.step import StepExecutor
from sigmadepth.train.pipeline import train

from ..ops import gradient_loss, loops
from . import baselines
from .common import get_synchronised_time, measure_median_seconds, override_config, print_table

FILE_SIZE = (426, 560)
_WARMUP_STEP_COUNT = 3
# The network settings, input size, map size and batch size. "reduced" and "small-batch" are for a CPU.
SCALES: dict[str, tuple[dict[str, Any], baselines.Size, baselines.Size, int]] = {
    "full": (
        {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096,
         "backbone_out_indices": [5, 11, 17, 23], "neck_hidden_sizes": [256, 512, 1024, 1024]},
        (384, 512), FILE_SIZE, 16,
    ),
    "reduced": (
        {"hidden_size": 256, "num_hidden_layers": 24, "num_attention_heads": 4, "intermediate_size": 1024,
         "backbone_out_indices": [5, 11, 17, 23], "neck_hidden_sizes": [64, 128, 256, 256], "fusion_hidden_size": 64},
        (96, 128), (106, 140), 4,
    ),
}  # fmt: skip
SCALES["small-batch"] = (*SCALES["full"][:3], 2)


def write_noisy_rooms(directory: Path, size: baselines.Size, scene_count: int, views: int = 1) -> Path:
    """Write JPEGs and depth with sensor-like noise, which cost as much to decode as real files do. Return the list."""

    def add_sensor_noise(indexed_pair: tuple[int, Pair]) -> None:
        rng = np.random.default_rng(indexed_pair[0])
        pair = indexed_pair[1]
        for path, noise_std, output_path in (
            (pair.rgb, 6, pair.rgb.with_suffix(".jpg")),
            (pair.depth, 8, pair.depth),
        ):
            pixels = np.array(Image.open(path).resize(size[::-1], Image.Resampling.NEAREST))
            noisy = (pixels + rng.normal(0, noise_std, pixels.shape)).clip(1, np.iinfo(pixels.dtype).max)
            Image.fromarray(noisy.astype(pixels.dtype)).save(output_path, quality=92)

    list_path = write_rooms(directory, scenes=scene_count, views=views, size=(size[0] // 2, size[1] // 2))
    list(map_in_threads(add_sensor_noise, enumerate(load_pairs(list_path))))
    list_path.write_text(re.sub(r"(rgb_\d+)\.png", r"\1.jpg", list_path.read_text()))
    return list_path


class ThroughputBenchmark:
    def __init__(
        self, directory: Path, scale: str, step_count: int, precision: Precision, clock: Callable[[], float]
    ) -> None:
        self.precision = precision
        self.clock = clock
        settings, self.input_size, self.size, self.batch_size = SCALES[scale]
        self.directory = directory
        self.step_count = step_count
        self.warmup_step_count = max(3, step_count // 4)
        self.network = DPTConfig(**settings)
        self.network.save_pretrained(directory / "network")
        (directory / "network/preprocessor_config.json").write_text("{}")
        list_path = write_noisy_rooms(directory / "rooms", self.size, scene_count=10)
        header, *rows = list_path.read_text().splitlines()
        # Repeat the rows so that no epoch ends, and no validation runs, during the timed steps of any stage.
        list_path.write_text(
            "\n".join([header, *rows * self.batch_size * (self.warmup_step_count + step_count)])
        )
        self.pairs = load_pairs(list_path)
        self.recipes = [
            baselines.BaselineRecipe(False, 1),
            baselines.BaselineRecipe(True, self.batch_size, precision),
        ]

    def create_step_timer(self, batch_size: int) -> tuple[Callable[..., None], list[float]]:
        """Return a function to call with an optimiser after each of its steps, and the list of their rates."""
        counts: dict[object, int] = defaultdict(int)
        starts = {}
        rates = []

        def record_step(optimiser: Any, *_: Any) -> None:
            key = optimiser.__dict__.setdefault("benchmark_key", object())
            counts[key] += 1
            if counts[key] == self.warmup_step_count:
                starts[key] = self.clock()
            elif counts[key] == self.warmup_step_count + self.step_count:
                rates.append(batch_size * self.step_count / (self.clock() - starts[key]))

        return record_step, rates

    def create_config(self, **overrides: Any) -> Config:
        short_training = {
            "epochs": 1000,
            "max_steps": self.warmup_step_count + self.step_count,
            "batch_size": self.batch_size,
        }
        network = {"backbone": str(self.directory / "network"), "pretrained": False, "size": self.input_size}
        config = override_config(
            load_config("large"),
            size=self.size,
            base={"network": network, "training": short_training},
            experts={"training": short_training},
            rooms={"min_images": 1},
            split={"held_out": 0.1},
            meta={"training": short_training | {"data": "fitted"}},
            distillation=short_training | {"max_steps": 1},
            ood={"default": None},
            # The encoder runs in every step, as it must for a data set too large to cache.
            runtime={"feature_cache_gb": 0, "precision": self.precision},
        )
        return override_config(config, **overrides)

    def run_sigmadepth(self, name: str, config: Config, pairs: PairList | None = None) -> list[float]:
        """Train with sigmadepth, and return the images per second of each stage after its warm-up steps."""
        record_step, rates = self.create_step_timer(self.batch_size)
        step = StepExecutor.step

        # A replayed step does not call the optimiser's hooks.
        def run_timed_step(stepper: StepExecutor, *arguments: Any) -> torch.Tensor:
            loss = step(stepper, *arguments)
            record_step(stepper)
            return loss

        with patch.object(StepExecutor, "step", run_timed_step):
            train(pairs or self.pairs, self.directory / name, config)
        return rates

    def run_baseline(
        self, recipe: baselines.BaselineRecipe, model: Any, loss: Any, dataset: baselines.BaselineDataset
    ) -> float:
        record_step, rates = self.create_step_timer(recipe.batch_size)
        with register_optimizer_step_post_hook(record_step):
            recipe.train(model, loss, dataset, self.warmup_step_count + self.step_count)
        return rates[0]

    def run_baselines(
        self, create_model: Callable[[], Any], loss: Any, dataset: baselines.BaselineDataset
    ) -> Iterator[float]:
        return (self.run_baseline(recipe, create_model(), loss, dataset) for recipe in self.recipes)

    def compare_base_training(self, compiled: bool) -> Iterator[tuple[str, float]]:
        """Yield sigmadepth's and stock PyTorch's base training rate, three times on a CPU, whose speed drifts."""
        pairs = self.pairs[: 2 * self.batch_size * (self.warmup_step_count + self.step_count)]
        mode = "compiled" if compiled else "eager"
        config = self.create_config(experts=None, distillation=None, runtime={"compile": compiled})
        recipe = self.recipes[1]._replace(compiled=compiled)
        dataset = baselines.BaselineDataset(pairs, self.input_size)
        for round_index in range(1 if baselines.ON_GPU else 3):
            yield f"Ours, {mode}", self.run_sigmadepth(f"base{round_index}", config, pairs)[0]
            model = baselines.BaselineDpt(self.network, self.size)
            yield f"Stock, {mode}", self.run_baseline(recipe, model, baselines.depth_loss, dataset)

    def compare_training(self) -> Iterator[tuple[Any, ...]]:
        base, *experts, meta = self.run_sigmadepth("run", self.create_config())
        assert len(experts) == baselines.MEMBER_COUNT - 1
        dataset = baselines.BaselineDataset(self.pairs, self.input_size)
        baseline_rates = list(
            self.run_baselines(
                lambda: baselines.BaselineDpt(self.network, self.size), baselines.depth_loss, dataset
            )
        )
        yield "Base training", *baseline_rates, base
        yield "Expert training", *baseline_rates, float(np.median(experts))
        np.save(
            self.directory / "cached.npy",
            1 + np.random.default_rng(0).random((2, baselines.MEMBER_COUNT, *self.size), "f4"),
        )
        dataset = baselines.BaselineDataset(self.pairs, self.size, self.directory / "cached.npy")
        baseline_unet_rates = list(
            self.run_baselines(baselines.BaselineMetaModel, baselines.meta_loss, dataset)
        )
        single_step = {"training": {"max_steps": 1}}
        paper = {
            "network": load_config("paper").meta.network.model_dump(),
            "training": {"sirmse_weight": 0, "beta": 0.01, "gamma": 1e-4},
        }
        config = self.create_config(base=single_step, experts=single_step, meta=paper, distillation=None)
        yield (
            "Meta-model training, the paper's U-Net",
            *baseline_unet_rates,
            self.run_sigmadepth("unet", config)[-1],
        )
        yield "Meta-model training, the light U-Net", *baseline_unet_rates, meta

    def compare_inference(self) -> Iterator[tuple[Any, ...]]:
        for title, member_count, batch_size in [
            ("Ensemble", 6, self.batch_size),
            ("Ensemble, one image", 6, 1),
            ("Distilled model", 1, self.batch_size),
        ]:
            rates = []
            for recipe in (self.recipes[0], self.recipes[1]._replace(batch_size=batch_size)):
                predict = baselines.create_ensemble(recipe, self.network, self.size, member_count)
                batches = recipe.iterate_batches(baselines.BaselineDataset(self.pairs, self.input_size))
                rates.append(
                    recipe.batch_size / self.measure_seconds(lambda p=predict, b=batches: p(next(b)[0]))
                )
            predictor = Predictor.from_pretrained(self.directory / "run", distilled=member_count == 1)
            predictor = predictor.compile() if baselines.ON_GPU else predictor
            paths = [pair.rgb for pair in self.pairs[: batch_size if batch_size == 1 else 4 * batch_size]]
            seconds = self.measure_seconds(lambda p=predictor, f=paths: [(r.depth, r.sigma) for r in p(f)])
            yield title, *rates, len(paths) / seconds

    def measure_seconds(self, function: Callable[..., object]) -> float:
        return measure_median_seconds(function, self.step_count, 3 if baselines.ON_GPU else 1)

    def measure_min_memory(self) -> float:
        """Return the peak GPU memory in GB of base training with micro-batches of 2 and gradient checkpointing."""
        torch.cuda.reset_peak_memory_stats()
        runtime = {"accumulate": self.batch_size // 2, "gradient_checkpointing": True, "compile": False}
        config = self.create_config(experts=None, distillation=None, runtime=runtime)
        self.run_sigmadepth(
            "low_memory",
            config,
            self.pairs[: 2 * self.batch_size * (self.warmup_step_count + self.step_count)],
        )
        return torch.cuda.max_memory_reserved() / 1e9


def compare_light_decoder_steps(
    step_count: int, precision: Precision, clock: Callable[[], float]
) -> Iterator[tuple[str, float]]:
    """Yield the milliseconds of an eager training step of `fast` on cached features, with fused and plain losses."""
    config = load_config("fast")
    assert config.base and config.base.network and config.base.training
    spec = config.base.network
    settings = config.base.training
    device = torch.device("cuda" if baselines.ON_GPU else "cpu")
    channel_count = 768
    features = [
        torch.randn(settings.batch_size, *shape, channel_count, device=device).half().permute(0, 3, 1, 2)
        for shape in [(4, 1), *[[side // 14 for side in spec.size]] * 4]
    ]
    target = 1 + torch.rand(settings.batch_size, *config.size, device=device)
    decoder = LightDecoder([channel_count] * 4, spec.width, "log", spec.dropout)
    decoder.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = create_optimiser([{"params": list(decoder.parameters())}], settings, precision)
    plain_depth_loss = loops.wrap_depth_loss(loops.full_size_depth_loss)

    def compute_plain_loss(estimate: DepthEstimate) -> torch.Tensor:
        log_depth = estimate.depth.log()
        loss = plain_depth_loss(log_depth, estimate.variance.log() - 2 * log_depth, target)
        return loss + settings.gradient_weight * gradient_loss.gradient_loss(log_depth, target)

    def run_step(compute_loss: Callable[[DepthEstimate], Any]) -> None:
        with autocast(device, precision):
            loss = compute_loss(decoder.compute_estimate(decoder(features)))
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    losses = {
        "Fused": lambda estimate: sum(compute_supervised_loss(estimate, target, settings)),
        "Plain": compute_plain_loss,
        "Plain, compiled": torch.compile(compute_plain_loss, dynamic=False),
    }
    # The variants alternate, since a machine's speed drifts by more than they differ.
    times = defaultdict(list)
    for _ in range(_WARMUP_STEP_COUNT + step_count):
        for title, compute_loss in losses.items():
            start = clock()
            run_step(compute_loss)
            times[title].append(clock() - start)
    for title, seconds in times.items():
        yield title, 1e3 * float(np.median(seconds[_WARMUP_STEP_COUNT:]))


def throughput(
    job: Literal["all", "base", "base-compiled", "memory", "light-step"] = "all",
    scale: str = "full" if baselines.ON_GPU else "reduced",
    steps: int = 20 if baselines.ON_GPU else 4,
    precision: Precision = "auto",
    cpu_time: bool = False,
) -> None:
    """Time training and inference with random weights. --scale is full or small-batch (DPT-Large), or reduced.

    --job light-step compares fused and plain losses in the light decoder's step.
    --job memory needs a GPU. --cpu-time counts the process's CPU time in training, for a busy machine.
    """
    keep_freed_memory()  # as the command does; the baselines benefit too
    clock = time.process_time if cpu_time else get_synchronised_time
    if job == "light-step":
        print_table(["Losses", "ms a step"], compare_light_decoder_steps(steps, precision, clock))
        return
    samples.MAX_CACHE_BYTES = 0  # every sample is read from its files
    with tempfile.TemporaryDirectory() as directory:
        benchmark = ThroughputBenchmark(Path(directory), scale, steps, precision, clock)
        if job == "memory":
            print(f"Minimum memory for base training: {benchmark.measure_min_memory():.1f} GB")
        elif job != "all":
            print_table(
                ["Base training", "Images a second"], benchmark.compare_base_training(job == "base-compiled")
            )
        else:
            rows = (
                row for part in (benchmark.compare_training, benchmark.compare_inference) for row in part()
            )
            print_table(
                ["Job, in images a second", "Paper", "Stock", "Ours", "Ours / paper", "Ours / stock"],
                ((*row, row[3] / row[1], row[3] / row[2]) for row in rows),
            )
