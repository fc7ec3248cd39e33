import math
from functools import partial

import pytest
import torch

from sigmadepth import fusion

from .cases import assert_close, assert_matches_float64, make_inputs


def test_terms_match_gnll_of_log_depth_and_sirmse(run):
    def compute_from_gnll_and_sirmse(log_depth, log_variance, target, mask, backend):
        shift = 10  # `gnll` takes only targets above 0
        nll = fusion.gnll(log_depth + shift, log_variance.exp(), target.log() + shift, beta=0.3, mask=mask)
        return 0.25 * nll, 0.25 * 1.5 * fusion.sirmse(log_depth.exp(), target, mask=mask)

    function = partial(fusion.depth_loss, beta=0.3, sirmse_weight=1.5, weight=0.25, return_terms=True)
    actual, expected = (
        run.run_with_gradients(function, make_inputs(), call=f) for f in (None, compute_from_gnll_and_sirmse)
    )
    for key in expected:
        assert_close(actual[key], expected[key], key)


def test_default_loss_matches_closed_form(run):
    # The errors are ±1 and the variance is 4.
    log_depth = torch.tensor([[1.0, -1.0]])
    log_variance = torch.full((1, 1), math.log(4))
    loss = run(fusion.depth_loss, log_depth, log_variance, torch.ones(1, 2))
    assert loss.item() == pytest.approx(0.5 * (1 / 4 + math.log(4)) * 2 + 2 * 1)


@pytest.mark.parametrize("factors", [(3.0, -2.0), (None, 1.0), (1.0, None)])
def test_each_term_can_be_scaled_or_dropped(run_fused, factors):
    def call(**arguments):
        terms = fusion.depth_loss(**arguments, return_terms=True)
        return sum(term.mul_(factor) for term, factor in zip(terms, factors, strict=True) if factor)

    actual, expected = (
        runner.run_with_gradients(fusion.depth_loss, make_inputs(), gradient_inputs=["log_depth"], call=call)
        for runner in (run_fused, type(run_fused)("reference", "cpu"))
    )
    for key in expected:
        assert_close(actual[key], expected[key], key)


def test_fully_invalid_image_and_large_offset(run):
    inputs = make_inputs(image_count=3)
    inputs["target"][1] = 0
    inputs["log_depth"] += 20
    assert_matches_float64(run, partial(fusion.depth_loss, return_terms=True), inputs)


@pytest.mark.parametrize("name", ["log_depth", "log_variance"])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_non_finite_prediction_propagates(run, name, value):
    inputs = {
        "log_depth": torch.ones(1, 2, 2),
        "log_variance": torch.ones(1, 2, 2),
        "target": torch.ones(1, 2, 2),
    }
    inputs[name][0, 0, 0] = value
    assert not run(fusion.depth_loss, **inputs).isfinite()


@pytest.mark.parametrize("log_variance", [-200.0, 200.0, 1e4])
def test_log_variance_overflow_gives_infinity(run, log_variance):
    ones = torch.ones(1, 2, 2)
    assert run(fusion.depth_loss, ones, log_variance * ones, ones) == math.inf
