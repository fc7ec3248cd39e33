import math
from functools import partial

import pytest
import torch

from sigmadepth import fusion

from .cases import ALL_OUTPUTS, TERM_WEIGHTS, assert_close, assert_matches_float64, make_inputs


def make_pixel(*members):
    return torch.tensor(members, dtype=torch.float32).view(1, -1, 1, 1)


def test_scaled_weights_match_closed_form(run):
    # The scores z / (σ² τ) are 0 and ln 3.
    results = run(
        fusion.fuse, make_pixel(0, math.log(3)), make_pixel(1, 5), make_pixel(1, 2), tau=0.5, **ALL_OUTPUTS
    )
    depth, weights, variance = (result.flatten().tolist() for result in results)
    assert weights == pytest.approx([0.25, 0.75])
    assert depth == pytest.approx([4])
    assert variance == pytest.approx([0.25 * (1 + 9) + 0.75 * (2 + 1)])


def test_split_variance_matches_closed_form(run):
    results = run(
        fusion.fuse,
        make_pixel(0, math.log(3)),
        make_pixel(1, 5),
        make_pixel(1, 2),
        tau=0.5,
        split_variance=True,
    )
    assert [result.item() for result in results] == pytest.approx([4, 0.25 + 0.75 * 2, 0.25 * 9 + 0.75])


def test_precision_weighting_of_zero_logits_is_inverse_variance_weighting(run):
    depths = make_inputs()["depths"]
    variances = make_inputs()["variances"]
    depth = run(fusion.fuse, torch.zeros_like(depths), depths, variances, weighting="precision")
    assert_close(depth, (depths / variances).sum(1) / (1 / variances).sum(1))


@pytest.mark.parametrize("weighting", ["scaled", "precision"])
def test_negative_infinite_logit_excludes_member(run, weighting):
    assert (
        run(
            fusion.fuse, make_pixel(-math.inf, 1), make_pixel(2, 3), make_pixel(1, 1), weighting=weighting
        ).item()
        == 3
    )


def test_unused_output_needs_no_upstream_gradient(run):
    gradients = []
    for runner in (run, type(run)("reference", "cpu")):
        arguments, leaves = runner.create_leaves(fusion.fuse, make_inputs())
        _, variance = fusion.fuse(**arguments, return_variance=True)
        gradients.append(torch.cat(torch.autograd.grad(variance.sum(), list(leaves.values()))).cpu())
    assert_close(*gradients)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_precision_value_is_read_exactly(run_fused, dtype):
    step = 67 if run_fused.is_interpreted else 1
    values = torch.arange(-(2**15), 2**15, step).to(torch.int16).view(dtype).view(1, 1, 1, -1)
    depth = run_fused(fusion.fuse, torch.zeros_like(values), values, torch.ones_like(values))
    torch.testing.assert_close(depth, values[0].float(), rtol=0, atol=2**-126, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_gradient_rounding_matches_torch(run_fused, dtype):
    if run_fused.is_interpreted and dtype == torch.bfloat16:
        pytest.skip("Triton's interpreter truncates")
    ties = 1 + torch.arange(64) / 2**11
    upstream = torch.cat(
        [ties * 2.0**power for power in range(-27, 18, 2)] + [-ties, torch.tensor([65520, math.nan])]
    )
    ones = run_fused.to_device(torch.ones(1, 1, 1, len(upstream)))
    depths = ones.to(dtype).requires_grad_()
    fusion.fuse(ones, depths, ones, backend=run_fused.backend).backward(
        run_fused.to_device(upstream.view(1, 1, -1))
    )
    torch.testing.assert_close(
        depths.grad.flatten().cpu(), upstream.to(dtype), rtol=0, atol=0, equal_nan=True
    )


def test_intervals_from_log_space_have_their_nominal_coverage(run):
    generator = torch.Generator().manual_seed(0)
    target = 1 + 7 * torch.rand(1, 40, 50, generator=generator)
    log_variance = -6 + 3 * torch.rand(1, 1, 40, 50, generator=generator)
    log_depth = target.log() + (log_variance / 2).exp() * torch.randn(log_variance.shape, generator=generator)
    depth, variance = run(
        fusion.fuse, 0 * log_depth, log_depth, log_variance, log_space=True, return_variance=True
    )
    assert_close(depth, log_depth[:, 0].exp())
    assert fusion.uncertainty_metrics(depth, variance, target).coverage.item() == pytest.approx(0.9, abs=0.02)


def test_log_space_blends_gaussians_in_log_depth(run):
    stacks = (make_pixel(0, 0), make_pixel(0, 4), make_pixel(0, math.log(3)))
    results = run(fusion.fuse, *stacks, weighting="precision", log_space=True, split_variance=True)
    expected = [math.e, math.e**2 * (0.75 * 1 + 0.25 * 3), math.e**2 * (0.75 * 1 + 0.25 * 9)]
    assert [result.item() for result in results] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("variance", [1e-7, 1e-8])
@pytest.mark.parametrize(
    "function",
    [
        partial(fusion.fuse, return_variance=True),
        partial(fusion.fuse, **ALL_OUTPUTS),
        partial(fusion.meta_loss, **TERM_WEIGHTS),
    ],
    ids=["variance", "weights", "meta_loss"],
)
def test_gradient_is_accurate_when_one_variance_is_tiny(run, function, variance):
    inputs = make_inputs()
    inputs["variances"][:, 0] = variance
    if function.func is fusion.meta_loss:
        inputs["target"] = 1.001 * inputs["depths"][:, 0]
    assert_matches_float64(
        run, partial(function, weighting="precision"), inputs, gradient_inputs=["variances"]
    )
