"""Test inputs, the table of operations, and the comparison with the float64 reference."""

import inspect
from dataclasses import dataclass
from functools import partial

import torch

from sigmadepth import fusion

TERM_WEIGHTS = {"alpha": 0.7, "beta": 0.3, "gamma": 0.2}  # large enough for each term to affect the gradient
ALL_OUTPUTS = {"return_weights": True, "return_variance": True}


def with_pixel_weight(function, **options):
    """Return `function` with `options`, as an operation that also takes the `pixel_weight` of `make_inputs`."""
    operation = partial(function, **options)
    operation.takes_pixel_weight = True
    return operation


DIFFERENTIABLE_OPERATIONS = {
    "fuse": partial(fusion.fuse, tau=0.7),
    "fuse-all-scaled": partial(fusion.fuse, **ALL_OUTPUTS),
    "fuse-all-precision": partial(fusion.fuse, tau=1.3, weighting="precision", **ALL_OUTPUTS),
    "fuse-split": partial(fusion.fuse, split_variance=True),
    "fuse-log": partial(fusion.fuse, log_space=True, split_variance=True),
    "meta_loss-scaled": partial(fusion.meta_loss, tau=0.7, **TERM_WEIGHTS),
    "meta_loss-precision": partial(
        fusion.meta_loss, tau=1.3, weighting="precision", weight=0.4, **TERM_WEIGHTS
    ),
    "meta_loss-log-none": with_pixel_weight(
        fusion.meta_loss, log_space=True, weighting="precision", reduction="none", **TERM_WEIGHTS
    ),
    "gnll-weighted": with_pixel_weight(fusion.gnll),
    "gnll": partial(fusion.gnll),
    "gnll-beta-sum": partial(fusion.gnll, beta=0.5, eps=0.1, reduction="sum"),
    "gnll-none": partial(fusion.gnll, reduction="none"),
    "gnll-log": partial(fusion.gnll, log_variance=True, beta=0.5, eps=1.4, weight=0.25),
    "laplace_nll": partial(fusion.laplace_nll, eps=0.1, weight=3),
    "depth_loss": partial(fusion.depth_loss),
    "depth_loss-terms": partial(fusion.depth_loss, beta=0, sirmse_weight=0.7, weight=3, return_terms=True),
    "sirmse": partial(fusion.sirmse),
    "depth_loss-none": with_pixel_weight(fusion.depth_loss, reduction="none"),
    "silog-none": partial(fusion.silog, eps=1.0, reduction="none"),
    "silog-sum": with_pixel_weight(fusion.silog, reduction="sum"),
    "gradient_loss": partial(fusion.gradient_loss),
    "gradient_loss-none": with_pixel_weight(fusion.gradient_loss, scale_count=2, weight=3, reduction="none"),
}
OPERATIONS = DIFFERENTIABLE_OPERATIONS | {
    "oracle_argmin": partial(fusion.oracle_argmin),
    "depth_metrics": partial(fusion.depth_metrics),
    "compare_rules": partial(fusion.compare_rules, tau=0.7),
    "pavpu_counts": partial(fusion.pavpu_counts),
    "uncertainty_metrics": partial(fusion.uncertainty_metrics, levels=(0.5, 0.9), return_log_errors=True),
    "compute_normaliser": with_pixel_weight(fusion.compute_normaliser),
}
# They have no target, so every pixel is valid.
SHARPENING_OPERATIONS = {
    "joint_bilateral_filter": partial(fusion.joint_bilateral_filter, dilations=(2, 1)),
    "steepen_edges": partial(fusion.steepen_edges, radius=2, threshold=2.0),
}
REPRESENTATIVE_OPERATIONS = [
    "fuse-all-scaled",
    "meta_loss-scaled",
    "gnll",
    "depth_loss",
    "sirmse",
    "oracle_argmin",
    "depth_metrics",
    "compare_rules",
    "pavpu_counts",
    "gradient_loss",
    "uncertainty_metrics",
]
RESIZING_OPERATIONS = ["fuse", "meta_loss", "depth_loss", "gradient_loss"]
# These resize with the same code as `depth_loss`.
OTHER_RESIZING_OPERATIONS = [
    "meta_loss-log-none",
    "gnll-weighted",
    "gnll-none",
    "sirmse",
    "oracle_argmin",
    "depth_metrics",
    "compare_rules",
    "pavpu_counts",
    "uncertainty_metrics",
]
FLOATS = [torch.float32, torch.bfloat16, torch.float16]
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def allow_sign_changes(monkeypatch):
    """Among very many differences of `gradient_loss`, rounding changes the sign of a few, and so their gradients."""
    for dtype in FLOATS:
        monkeypatch.setitem(TOLERANCE, dtype, 2e-2)


def pad_and_crop(tensor):
    """Return `tensor` as a crop of a NaN-padded tensor, so that an out-of-bounds read changes the result."""
    fill = torch.nan if tensor.is_floating_point() else True
    return torch.nn.functional.pad(tensor, (1, 2, 1, 1), value=fill)[..., 1:-1, 1:-2]


LAYOUTS = {
    "dense": lambda t: t,
    "channels-last": lambda t: (
        t.contiguous(memory_format=torch.channels_last) if t.dim() == 4 else t[:, None]
    ),
    "transposed": lambda t: t.mT.contiguous().mT,
    "images-last": lambda t: t.movedim(0, -1).contiguous().movedim(-1, 0),
    "every-other": lambda t: t.repeat_interleave(2, dim=-1)[..., ::2],
    "expanded": lambda t: t[:1].expand_as(t),
    "misaligned": lambda t: torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape),
    "cropped": pad_and_crop,
}


def make_inputs(image_count=2, member_count=3, height=7, width=9, seed=0):
    """Return every tensor argument of the operations, by name. A quarter of the pixels is invalid."""
    generator = torch.Generator().manual_seed(seed)

    def sample_uniform(low, high, *shape):
        return low + (high - low) * torch.rand(image_count, *shape, height, width, generator=generator)

    ground_truth = sample_uniform(0.5, 8)
    invalidity_draw = sample_uniform(0, 1)
    target = ground_truth.clone()
    for index, value in enumerate([0, -1, torch.nan, torch.inf]):
        target[(invalidity_draw * 32).long() == index] = value
    return {
        "logits": sample_uniform(-2, 2, member_count),
        "depths": ground_truth[:, None] * sample_uniform(0.7, 1.4, member_count),
        "variances": sample_uniform(0.05, 1, member_count),
        "depth": ground_truth * sample_uniform(0.5, 2.2),
        "variance": sample_uniform(0.01, 1),
        "scale": sample_uniform(0.01, 1),
        "target": target,
        "mask": invalidity_draw < 0.875,
        "category": torch.randint(member_count, (image_count,), generator=generator),
        "log_depth": (ground_truth * sample_uniform(0.5, 2.2)).log(),
        "log_variance": sample_uniform(-4, 1),
        "pixel_weight": sample_uniform(-0.2, 2).clamp_min(0),
        "image": sample_uniform(0, 1, 3),
    }


def make_resized_inputs(size, sizes, image_count=2, member_count=3, seed=0):
    """Return a target and a mask of `size`. The three stacks have `sizes`, and pairs of maps have the first two."""
    full_size, *resized = (
        make_inputs(image_count, member_count, *input_size, seed=seed + i)
        for i, input_size in enumerate([size, *sizes])
    )
    sources = {
        "logits": 0,
        "depths": 1,
        "variances": 2,
        "log_depth": 0,
        "log_variance": 1,
        "depth": 0,
        "variance": 1,
        "image": 1,
    }
    return {name: full_size[name] for name in ("target", "mask", "pixel_weight", "category")} | {
        name: resized[index][name] for name, index in sources.items()
    }


def get_resizing_operation(name, size):
    operations = (
        OPERATIONS
        | SHARPENING_OPERATIONS
        | {
            "fuse": partial(fusion.fuse, size=size, return_weights=True, split_variance=True),
            "meta_loss": partial(fusion.meta_loss, enlarge=True, tau=0.7, weight=0.5, **TERM_WEIGHTS),
            "meta_loss-log-none": with_pixel_weight(OPERATIONS["meta_loss-log-none"], enlarge=True),
            "steepen_edges": partial(SHARPENING_OPERATIONS["steepen_edges"], size=size),
        }
    )
    return operations[name]


def measure_allocated_bytes(call):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        call()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())


def select_arguments(function, inputs):
    parameters = inspect.signature(function).parameters
    excluded = {"log_variance"} if "variance" in parameters else set()  # it is a flag of `gnll`
    excluded |= set() if hasattr(function, "takes_pixel_weight") else {"pixel_weight"}
    return {name: value for name, value in inputs.items() if name in parameters.keys() - excluded}


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple) else (result,)


def is_prediction(name, value):
    return (
        name not in ("target", "pixel_weight", "normaliser")
        and value is not None
        and value.is_floating_point()
    )


def make_upstream_gradient(output, factor):
    """Return `factor` for a scalar `output`, and otherwise a gradient that varies with the element index."""
    if output.dim() == 0:
        return torch.full_like(output, factor)
    return (torch.arange(output.numel(), device=output.device) % 7 - 2).reshape(output.shape).to(
        output
    ) * factor


@dataclass
class BackendRunner:
    """Call operations on one back end, with CPU tensors in and out."""

    backend: str
    device: str

    @property
    def is_interpreted(self):
        """Whether kernels run in Triton's interpreter, which is slow and needs smaller inputs."""
        return (self.backend, self.device) == ("triton", "cpu")

    def to_device(self, value):
        if not isinstance(value, torch.Tensor) or self.device == "cpu":
            return value
        # `to` would make strided tensors dense.
        storage = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).to(self.device)
        return storage.as_strided(value.shape, value.stride(), value.storage_offset())

    def __call__(self, function, *tensors, **options):
        device_options = {name: self.to_device(value) for name, value in options.items()}
        result = function(*map(self.to_device, tensors), **device_options, backend=self.backend)
        return tuple(part.cpu() for part in result) if isinstance(result, tuple) else result.cpu()

    def create_leaves(self, function, inputs, gradient_inputs=None):
        """Return the arguments of `function` on the device, and the subset that requires a gradient."""
        arguments = {
            name: self.to_device(value) for name, value in select_arguments(function, inputs).items()
        }
        leaves = {
            name: value.detach().requires_grad_()
            for name, value in arguments.items()
            if is_prediction(name, value) and (gradient_inputs is None or name in gradient_inputs)
        }
        return arguments | leaves | {"backend": self.backend}, leaves

    def run_with_gradients(self, function, inputs, factor=1.0, gradient_inputs=None, call=None):
        """Return the outputs keyed by index, and the gradients keyed by input name."""
        arguments, leaves = self.create_leaves(function, inputs, gradient_inputs)
        outputs = as_tuple((call or function)(**arguments))
        results = dict(enumerate(outputs))
        if differentiable_outputs := [output for output in outputs if output.requires_grad]:
            upstream = [make_upstream_gradient(output, factor) for output in differentiable_outputs]
            results |= zip(
                leaves,
                torch.autograd.grad(differentiable_outputs, list(leaves.values()), upstream),
                strict=True,
            )
        return {name: result.detach().cpu() for name, result in results.items()}


def assert_close(actual, expected, name=""):
    """Assert equality within the dtype's tolerance, relative to the norm. Integers and NaNs must match exactly."""
    assert actual.shape == expected.shape, name
    if not actual.is_floating_point():
        assert actual.dtype == expected.dtype and torch.equal(actual, expected), name
        return
    assert torch.equal(actual.isnan(), expected.isnan()), name
    # A gradient can exceed float16's range, and is then expected to be infinite.
    limit = torch.finfo(actual.dtype).max
    actual = actual.clamp(-limit, limit)
    expected = expected.double().clamp(-limit, limit)
    error = (actual.double() - expected).nan_to_num().norm()
    expected_norm = expected.nan_to_num().norm()
    assert error <= TOLERANCE[actual.dtype] * expected_norm + 1e-12, (
        f"{name}: error {error:.3g}, norm {expected_norm:.3g}"
    )


def assert_matches_float64(run, function, inputs, call=None, **options):
    float64_inputs = {
        name: v.double() if v is not None and v.is_floating_point() else v for name, v in inputs.items()
    }
    expected = BackendRunner("reference", "cpu").run_with_gradients(function, float64_inputs, **options)
    actual = run.run_with_gradients(function, inputs, call=call, **options)
    assert actual.keys() == expected.keys()
    for name, result in actual.items():
        if result.is_floating_point():
            assert result.dtype == (inputs[name].dtype if name in inputs else torch.float32), name
        assert_close(result, expected[name], name)
    return actual
