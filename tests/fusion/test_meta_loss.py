import math
from functools import partial

import pytest
import torch

from sigmadepth import fusion

from .cases import (
    ALL_OUTPUTS,
    OPERATIONS,
    TERM_WEIGHTS,
    assert_close,
    assert_matches_float64,
    make_inputs,
    measure_allocated_bytes,
)


def test_loss_equals_sum_of_three_terms(run):
    inputs = make_inputs()
    logits = inputs["logits"]
    depths = inputs["depths"]
    variances = inputs["variances"]
    target = depths.mean(1) * 1.1
    weights = torch.softmax(logits.double() / variances / 2, dim=1)
    expected = (
        TERM_WEIGHTS["alpha"] * torch.nn.functional.mse_loss((weights * depths).sum(1), target.double())
        + TERM_WEIGHTS["beta"]
        * torch.nn.functional.nll_loss(weights.log(), (depths - target[:, None]).abs().argmin(1))
        + TERM_WEIGHTS["gamma"] * torch.special.entr(weights).sum(1).mean()
    )
    assert_close(run(fusion.meta_loss, logits, depths, variances, target, tau=2, **TERM_WEIGHTS), expected)


@pytest.mark.parametrize("weighting", ["scaled", "precision"])
@pytest.mark.parametrize(
    "function", [fusion.meta_loss, partial(fusion.fuse, **ALL_OUTPUTS)], ids=["loss", "fuse"]
)
def test_saturated_softmax_stays_finite(run, function, weighting):
    inputs = make_inputs()
    inputs["logits"] = 1e3 * torch.tensor([1, -1, 0.3]).view(3, 1, 1) * inputs["logits"][:, :1].sign()
    inputs["variances"] = 1e-8 * (1 + inputs["variances"])
    results = assert_matches_float64(run, partial(function, tau=0.7, weighting=weighting), inputs)
    assert all(result.isfinite().all() for result in results.values())


def test_underflowed_variance_gives_finite_results(run):
    inputs = make_inputs()
    inputs["variances"] = (1e-8 * inputs["variances"]).half()
    results = run.run_with_gradients(OPERATIONS["meta_loss-scaled"], inputs)
    assert all(result.isfinite().all() for result in results.values())


@pytest.mark.parametrize("name", ["logits", "depths", "variances"])
def test_nan_at_valid_pixel_propagates(run, name):
    inputs = make_inputs() | {"target": torch.ones(2, 7, 9), "mask": None}
    inputs[name][1, 1, 3, 4] = math.nan
    for operation in ("meta_loss-scaled", "meta_loss-precision"):
        assert run.run_with_gradients(OPERATIONS[operation], inputs)[0].isnan()


def test_meta_loss_allocates_only_the_gradient():
    inputs = make_inputs(2, 6, 120, 160)
    logits = inputs["logits"].contiguous(memory_format=torch.channels_last).requires_grad_()
    allocated = measure_allocated_bytes(
        lambda: fusion.meta_loss(logits, inputs["depths"], inputs["variances"], inputs["target"]).backward()
    )
    assert logits.nbytes <= allocated <= 1.01 * logits.nbytes
