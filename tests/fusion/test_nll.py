import math
from functools import partial

import pytest
import torch

from sigmadepth import fusion

from .cases import assert_close, assert_matches_float64, make_inputs


def make_row(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).view(1, 1, -1)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_gnll_matches_torch(run, reduction):
    depth = make_inputs()["depth"]
    variance = make_inputs()["variance"]
    target = make_inputs(seed=1)["depth"]
    expected = torch.nn.functional.gaussian_nll_loss(depth, target, variance, reduction=reduction)
    assert_close(run(fusion.gnll, depth, variance, target, reduction=reduction), expected)


def test_laplace_nll_matches_log_prob_up_to_constant(run):
    depth = make_inputs()["depth"]
    scale = make_inputs()["scale"]
    target = make_inputs(seed=1)["depth"]
    expected = -torch.distributions.Laplace(depth, scale).log_prob(target) - math.log(2)
    assert_close(run(fusion.laplace_nll, depth, scale, target, reduction="none"), expected)


def test_beta_weights_the_gradient_but_is_not_differentiated(run):
    inputs = {"depth": make_row(3), "variance": make_row(4), "target": make_row(2)}
    plain, weighted = (run.run_with_gradients(partial(fusion.gnll, beta=beta), inputs) for beta in (0, 0.5))
    for name in plain:
        assert_close(weighted[name], 2 * plain[name], name)


def test_gradient_below_eps_only_increases_variance(run):
    inputs = {
        "depth": make_row(2, 2, 1, 1),
        "variance": make_row(0, -5, 0, 1e-3),
        "target": make_row(1, 1, 1, 1),
    }
    results = run.run_with_gradients(partial(fusion.gnll, eps=0.25, reduction="sum"), inputs)
    at_eps = 0.5 * (1 / 0.25 - 1 / 0.25**2)
    assert results["variance"].flatten().tolist() == pytest.approx([at_eps, at_eps, 0, 0])
    assert results[0].item() == pytest.approx(2 / 0.25 * 0.5 + 4 * 0.5 * math.log(0.25))


def test_log_variance_matches_exponentiated_input(run):
    inputs = make_inputs()
    options = {"eps": 0.2, "beta": 0.5}
    inputs["variance"] = inputs["log_variance"]

    def compute_with_exp(variance, **arguments):
        return 0.25 * fusion.gnll(variance=variance.exp(), **arguments, **options)

    function = partial(fusion.gnll, log_variance=True, weight=0.25, **options)
    actual, expected = (
        run.run_with_gradients(function, inputs, call=call) for call in (None, compute_with_exp)
    )
    for key in expected:
        assert_close(actual[key], expected[key], key)


def test_large_log_variance_does_not_overflow(run):
    inputs = {"depth": make_row(2, 2), "variance": make_row(200, -200), "target": make_row(1, 1)}
    assert_matches_float64(run, partial(fusion.gnll, log_variance=True, eps=0.01), inputs)


def test_float16_inputs_do_not_overflow_loss(run):
    inputs = {"depth": make_row(300, 1), "variance": make_row(1e-4, 1), "target": make_row(1, 1)}
    loss = run(fusion.gnll, **{name: tensor.half() for name, tensor in inputs.items()})
    assert loss.item() == pytest.approx(299**2 / 1e-4 / 4, rel=1e-3)


def test_loss_scale_prevents_float16_gradient_underflow(run):
    inputs = make_inputs()
    inputs |= {"depth": inputs["depth"].half(), "variance": 1e7 + inputs["variance"]}
    assert not run.run_with_gradients(fusion.gnll, inputs)["depth"].any()
    assert_matches_float64(run, fusion.gnll, inputs, factor=65536.0)


def test_laplace_gradient_is_zero_at_zero_error(run):
    inputs = {"depth": make_row(2), "scale": make_row(1), "target": make_row(2)}
    assert run.run_with_gradients(fusion.laplace_nll, inputs)["depth"].item() == 0
