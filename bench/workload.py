"""A workload: a fused operation, its baseline formula, and their shared inputs."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

type Inputs = dict[str, Tensor]

FULL_HD = (1080, 1920)


@dataclass(frozen=True)
class Scenario:
    batch_size: int
    member_count: int = 6
    height: int = 426
    width: int = 560
    dtype: torch.dtype = torch.float32
    channels_last: bool = False
    mask_fraction: float | None = None  # the fraction of pixels that the mask selects
    thread_count: int | None = None
    has_baselines: bool = False
    is_loop: bool = False  # whether it measures `LOOP_WORKLOADS`, or the bare operations

    def make_input(self, name: str, true_depth: Tensor) -> Tensor:
        """Return the input called `name`, with values like a trained ensemble's for `true_depth`."""
        is_stack = name in ("logits", "depths", "variances")
        true_depth = true_depth[:, None].expand(-1, self.member_count, -1, -1) if is_stack else true_depth
        noise = torch.rand(true_depth.shape, device=true_depth.device)
        if name == "image":
            return torch.rand(len(noise), 3, *noise.shape[1:], device=noise.device)
        if name == "mask":
            return noise < (self.mask_fraction or 1)
        if name in ("log_depth", "log_variance"):
            return self.make_input(name.removeprefix("log_"), true_depth).log()
        if name == "target":
            values = true_depth * (noise > 0.05)
        elif name == "logits":
            values = 4 * noise - 2
        elif name in ("depth", "depths"):
            values = true_depth * (0.7 + 0.6 * noise)
        else:
            values = 0.02 + noise * noise
        channels_last = self.channels_last and name == "logits"
        return values.to(
            self.dtype, memory_format=torch.channels_last if channels_last else torch.preserve_format
        )


@dataclass(frozen=True)
class Workload:
    name: str
    fused: Callable[..., Tensor]
    formula: Callable[..., Tensor]  # the minimal plain PyTorch with the same result
    gradients: tuple[str, ...] = ()
    has_variants: bool = False  # whether it is also measured on irregular shapes and layouts
    extra_baselines: Mapping[str, Callable[..., Tensor]] = field(default_factory=dict)  # may replace "eager"
    coarse_sizes: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # lower-resolution inputs
    adapt_scenario: Callable[[Scenario], Scenario] = lambda scenario: scenario
    create_inputs: Callable[[Scenario], Inputs] | None = None  # on the CPU, instead of `Scenario.make_input`
    accumulator: str | None = None  # the input that is updated in place, from zeros
    compiles_fused: bool = False  # whether the fused call is also wrapped in `torch.compile`
    is_single_graph: bool = True  # whether the formula compiles without a graph break
    tolerance: float = 0.0  # replaces a smaller one, where rounding or binning changes a discrete choice

    @property
    def input_names(self) -> list[str]:
        return list(inspect.signature(self.formula).parameters)

    def make_inputs(self, scenario: Scenario, device: str) -> Inputs:
        scenario = self.adapt_scenario(scenario)
        if self.create_inputs:
            return {name: tensor.to(device) for name, tensor in self.create_inputs(scenario).items()}
        true_depth = 0.5 + 7 * torch.rand(scenario.batch_size, scenario.height, scenario.width, device=device)
        coarse_depths = {
            name: interpolate(true_depth[:, None], size)[:, 0] for name, size in self.coarse_sizes.items()
        }
        names = [*self.input_names, *(["mask"] if scenario.mask_fraction else [])]
        return {
            name: scenario.make_input(name, coarse_depths.get(name, true_depth)).requires_grad_(
                name in self.gradients
            )
            for name in names
        }

    def reset_inputs(self, inputs: Inputs) -> Inputs:
        """Return `inputs`, with a new accumulator if the operation has one."""
        return (
            inputs | {self.accumulator: torch.zeros_like(inputs[self.accumulator])}
            if self.accumulator
            else inputs
        )

    def run(self, function: Callable[..., Tensor], inputs: Inputs, **options: Any) -> tuple[Tensor, ...]:
        """Return the results of `function`, followed by the gradients."""
        result = function(**inputs, **options)
        if not self.gradients:
            return result if isinstance(result, tuple) else (result,)
        upstream = None if result.dim() == 0 else inputs["depths"][:, 0]
        return result, *torch.autograd.grad(result, [inputs[name] for name in self.gradients], upstream)


def convert_to_float64(inputs: Inputs) -> Inputs:
    return {
        name: tensor.detach().double().requires_grad_(tensor.requires_grad)
        if tensor.is_floating_point()
        else tensor
        for name, tensor in inputs.items()
    }


def assert_close(results: tuple[Tensor, ...], expected: tuple[Tensor, ...], tolerance: float) -> None:
    """Assert that each result's error, relative to the expected norm, is at most `tolerance`."""
    for index, (result, reference) in enumerate(zip(results, expected, strict=True)):
        assert result.shape == reference.shape, (
            f"result {index} has shape {result.shape}, not {reference.shape}"
        )
        max_error = max(tolerance, 1e-2) if result.dtype == torch.bfloat16 else tolerance
        error = float(
            (result.detach().double() - reference.detach()).norm() / reference.detach().double().norm()
        )
        assert error <= max_error, (
            f"result {index} has relative error {error:.2g}, expected at most {max_error:g}"
        )


def upsample_bilinear(stack: Tensor, size: tuple[int, ...]) -> Tensor:
    return interpolate(stack, size, mode="bilinear", align_corners=False)


def is_valid(target: Tensor) -> Tensor:
    return (target > 0) & (target < torch.inf)


def compute_masked_mean(values: Tensor, valid: Tensor, dim: tuple[int, ...] | None = None) -> Tensor:
    return torch.where(valid, values, 0).sum(dim) / valid.sum(dim)
