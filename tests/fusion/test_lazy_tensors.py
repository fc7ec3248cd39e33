"""Tensors whose memory does not hold their values: lazily negated, zero, batched and sparse ones."""

import pytest
import torch
from torch.autograd import forward_ad

from sigmadepth import fusion

from .cases import (
    DIFFERENTIABLE_OPERATIONS,
    OPERATIONS,
    REPRESENTATIVE_OPERATIONS,
    BackendRunner,
    as_tuple,
    assert_close,
    get_resizing_operation,
    make_inputs,
    make_resized_inputs,
    make_upstream_gradient,
)

GRADIENT_CASES = [name for name in REPRESENTATIVE_OPERATIONS if name in DIFFERENTIABLE_OPERATIONS] + [
    "gnll-none",
    "silog-none",
    "resized",
]


def make_negative_view(tensor):
    """Return the same values with the negative bit set, as the imaginary part of a conjugate."""
    tensor = tensor.detach()
    result = torch.complex(tensor, -tensor).conj().imag
    assert result.is_neg()
    return result


def make_zero_tensor(tensor):
    """Return a ZeroTensor, as autograd creates in the backward pass of `torch.sgn`."""
    return torch._efficientzerotensor(tensor.shape, device=tensor.device)


def run_forward(runner, name):
    if name == "resized":
        function = get_resizing_operation("meta_loss", (2, 4))
        inputs = make_resized_inputs((2, 4), [(2, 2)] * 3, 1, 2)
    else:
        function = DIFFERENTIABLE_OPERATIONS[name]
        inputs = make_inputs(2, 2, 3, 4)
    arguments, leaves = runner.create_leaves(function, inputs)
    return as_tuple(function(**arguments)), list(leaves.values())


def assert_same_gradients(runner, name, differentiate):
    actual, expected = (
        differentiate(*run_forward(r, name)) for r in (runner, BackendRunner("reference", "cpu"))
    )
    for gradient, expected_gradient in zip(actual, expected, strict=True):
        assert_close(gradient.cpu(), expected_gradient)


@pytest.mark.parametrize("name", REPRESENTATIVE_OPERATIONS)
def test_lazily_negated_inputs(run, name):
    def call(**arguments):
        floats = {k: t for k, t in arguments.items() if torch.is_tensor(t) and t.is_floating_point()}
        return OPERATIONS[name](**arguments | {key: torch._neg_view(-t) for key, t in floats.items()})

    lazy, plain = (
        run.run_with_gradients(OPERATIONS[name], make_inputs(), call=wrapper) for wrapper in (call, None)
    )
    for key in plain:
        assert_close(lazy[key], plain[key], key)


def test_zero_tensor_input(run_fused):
    inputs = {name: run_fused.to_device(tensor) for name, tensor in make_inputs().items()}
    depths = inputs["depths"]
    variances = inputs["variances"]
    depth = fusion.fuse(make_zero_tensor(depths), depths, variances, backend=run_fused.backend)
    assert_close(depth, depths.mean(1))


@pytest.mark.parametrize("convert", [make_negative_view, make_zero_tensor, torch.Tensor.to_sparse])
@pytest.mark.parametrize("name", GRADIENT_CASES)
def test_lazy_and_sparse_upstream_gradients(run_fused, name, convert):
    outputs, leaves = run_forward(run_fused, name)
    upstream = [convert(make_upstream_gradient(output, -1.0)) for output in outputs]
    actual = torch.autograd.grad(outputs, leaves, upstream, retain_graph=True)
    plain = [
        torch.zeros_like(output).add_(gradient) for output, gradient in zip(outputs, upstream, strict=True)
    ]
    for pair in zip(actual, torch.autograd.grad(outputs, leaves, plain), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("vectorised_by", ["is_grads_batched", "vmap"])
@pytest.mark.parametrize("name", GRADIENT_CASES)
def test_batched_upstream_gradients(run_fused, name, vectorised_by):
    def differentiate(outputs, leaves):
        batch = torch.stack([make_upstream_gradient(outputs[-1], factor) for factor in (1.0, -2.0, 0.5)])
        if vectorised_by == "vmap":
            return torch.vmap(lambda upstream: torch.autograd.grad(outputs[-1], leaves, upstream))(batch)
        return torch.autograd.grad(outputs[-1], leaves, batch, is_grads_batched=True)

    assert_same_gradients(run_fused, name, differentiate)


def test_vectorised_jacobian_matches_loop(run_fused):
    inputs = {name: run_fused.to_device(tensor) for name, tensor in make_inputs(1, 2, 2, 2).items()}

    def compute_jacobian(vectorize):
        return torch.autograd.functional.jacobian(
            lambda logits: fusion.fuse(
                logits, inputs["depths"], inputs["variances"], backend=run_fused.backend
            ),
            inputs["logits"],
            vectorize=vectorize,
        )

    assert_close(compute_jacobian(True), compute_jacobian(False))


def test_forward_mode_gradients_fall_back_to_reference():
    inputs = make_inputs()
    direction = inputs["scale"]
    gradient = BackendRunner("cpu", "cpu").run_with_gradients(fusion.sirmse, inputs)["depth"]
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(inputs["depth"], direction)
        slope = forward_ad.unpack_dual(fusion.sirmse(dual, inputs["target"], mask=inputs["mask"])).tangent
    assert_close(slope, (gradient * direction).sum())
