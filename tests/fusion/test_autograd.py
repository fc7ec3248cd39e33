"""The hand-derived gradients, and the autograd modes that request them."""

import pytest
import torch

from sigmadepth.fusion.backends import launch
from sigmadepth.fusion.ops import pixel_loss

from .cases import (
    DIFFERENTIABLE_OPERATIONS,
    BackendRunner,
    as_tuple,
    assert_close,
    assert_matches_float64,
    make_inputs,
)

LOSSES = ["meta_loss-scaled", "gnll", "sirmse", "gradient_loss", "depth_loss"]
GRADCHECK_OPERATIONS = [
    "fuse-all-scaled",
    "fuse-all-precision",
    "fuse-split",
    "fuse-log",
    "meta_loss-precision",
    "depth_loss-terms",
    *LOSSES[:-1],
]


def bind_constant_arguments(runner, name, inputs):
    arguments, leaves = runner.create_leaves(DIFFERENTIABLE_OPERATIONS[name], inputs)
    return lambda *t: DIFFERENTIABLE_OPERATIONS[name](**arguments | dict(zip(leaves, t, strict=True))), [
        *leaves.values()
    ]


@pytest.mark.parametrize("name", GRADCHECK_OPERATIONS)
def test_reference_passes_gradcheck_and_gradgradcheck(name):
    inputs = {key: t.double() if t.is_floating_point() else t for key, t in make_inputs(2, 3, 2, 3).items()}
    function, leaves = bind_constant_arguments(BackendRunner("auto", "cpu"), name, inputs)
    assert torch.autograd.gradcheck(function, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


@pytest.mark.filterwarnings("ignore:Input #")
@pytest.mark.parametrize("name", GRADCHECK_OPERATIONS)
def test_kernels_pass_float32_gradcheck(run_fused, name):
    inputs = make_inputs(1, 2, 1, 3, seed=3)
    inputs |= {"variance": inputs["variance"] + 0.5, "variances": inputs["variances"] + 0.5}
    function, leaves = bind_constant_arguments(run_fused, name, inputs)
    assert torch.autograd.gradcheck(function, leaves, eps=1e-2, atol=1e-3, rtol=1e-2, fast_mode=True)


@pytest.mark.parametrize("name", LOSSES)
def test_repeated_backward_with_any_factor(run_fused, name):
    function, leaves = bind_constant_arguments(run_fused, name, make_inputs())
    loss = function(*leaves)
    factors = [1, 1, -2.5, 0]
    for factor in factors:
        (factor * loss).backward(retain_graph=True)
    unit_gradients = torch.autograd.grad(function(*leaves), leaves)
    for leaf, gradient in zip(leaves, unit_gradients, strict=True):
        assert_close(leaf.grad, sum(factors) * gradient)


@pytest.mark.parametrize("name", LOSSES)
def test_backward_with_non_unit_upstream_gradient(run_fused, name):
    assert_matches_float64(run_fused, DIFFERENTIABLE_OPERATIONS[name], make_inputs(), factor=-3.0)


@pytest.mark.parametrize("name", ["meta_loss-scaled", "gnll"])
def test_speculation_does_not_change_results(run_fused, name):
    results = [
        run_fused.run_with_gradients(DIFFERENTIABLE_OPERATIONS[name], make_inputs(), f)
        for f in (7.0, 0.3, 0.3, torch.nan, 0.3)
    ]
    torch.testing.assert_close([results[2], results[4]], [results[1]] * 2, rtol=0, atol=0)


def test_pending_losses_have_independent_speculation(run_fused):
    function, leaves = bind_constant_arguments(run_fused, "gnll", make_inputs())
    unit_gradients = torch.autograd.grad(function(*leaves), leaves)
    for loss in [function(*leaves) / 4 for _ in range(2)]:
        torch.testing.assert_close(
            torch.autograd.grad(loss, leaves), [gradient / 4 for gradient in unit_gradients]
        )


def test_correct_speculation_skips_backward_launch(monkeypatch):
    function, leaves = bind_constant_arguments(BackendRunner("cpu", "cpu"), "gnll", make_inputs())
    (function(*leaves) / 4).backward()
    loss = function(*leaves) / 4
    monkeypatch.setattr(pixel_loss, "launch", lambda *_: pytest.fail("backward ran the kernel"))
    loss.backward()


@pytest.mark.parametrize("kernel", ["nll", "meta_loss"])
@pytest.mark.parametrize("speculated_upstream", [0.25, 1.0])
def test_kernel_exits_early_on_correct_speculation(run_fused, kernel, speculated_upstream):
    ones = torch.ones(1, 1, 2, 2, device=run_fused.device)
    gradient = torch.full_like(ones, torch.nan)
    predictions = [ones, ones, ones if kernel == "meta_loss" else None, None]
    scalars = [ones.new_tensor(0.25), None, ones.new_tensor(speculated_upstream), None]
    launch(
        run_fused.backend, kernel, ones, None, [*predictions, *scalars], [gradient, *[None] * 5], [1.0] * 6
    )
    assert gradient.isnan().all() == (speculated_upstream == 0.25)


@pytest.mark.parametrize(
    ("name", "gradient_input"),
    [(name, stack) for name in ("fuse", "meta_loss-scaled") for stack in ("logits", "depths", "variances")]
    + [("gnll", "depth"), ("gnll", "variance")],
)
def test_gradient_of_single_input(run_fused, name, gradient_input):
    assert_matches_float64(
        run_fused, DIFFERENTIABLE_OPERATIONS[name], make_inputs(), gradient_inputs=[gradient_input]
    )


@pytest.mark.parametrize("name", ["fuse-all-scaled", "gnll-none", "silog-none"])
def test_zero_stride_upstream_gradient(run_fused, name):
    def sum_outputs(**arguments):
        return sum(output.sum() for output in as_tuple(DIFFERENTIABLE_OPERATIONS[name](**arguments)))

    actual, expected = (
        runner.run_with_gradients(DIFFERENTIABLE_OPERATIONS[name], make_inputs(), call=sum_outputs)
        for runner in (run_fused, BackendRunner("reference", "cpu"))
    )
    for key in expected:
        assert_close(actual[key], expected[key], key)


@pytest.mark.parametrize("name", ["fuse", *LOSSES])
def test_double_backward_raises(name):
    function, leaves = bind_constant_arguments(BackendRunner("cpu", "cpu"), name, make_inputs())
    with pytest.raises(RuntimeError, match="backend='reference'"):
        torch.autograd.grad(function(*leaves).sum(), leaves, create_graph=True)


@pytest.mark.parametrize("name", ["fuse", *LOSSES])
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_value_is_unchanged_without_autograd(run_fused, name, context):
    function, leaves = bind_constant_arguments(run_fused, name, make_inputs())
    with context():
        value = function(*leaves)
    assert not value.requires_grad
    assert_close(value, function(*leaves).detach())


@pytest.mark.parametrize("name", ["fuse", *LOSSES])
def test_autocast_does_not_change_results(run, name):
    with torch.autocast(run.device, torch.bfloat16):
        assert_matches_float64(run, DIFFERENTIABLE_OPERATIONS[name], make_inputs())
