import math

import pytest
import torch

from sigmadepth import fusion

from .cases import make_inputs

VARIANCES = {
    "wide-exponent-range": lambda v: v**20,
    "equal-except-low-bits": lambda v: 1 + (v * 300).floor() * 2**-23,
    "many-ties": lambda v: (v * 3).floor(),
    "constant": torch.ones_like,
    "mostly-infinite": lambda v: torch.where(v > 0.3, math.inf, v),
}


@pytest.mark.parametrize("name", VARIANCES)
def test_median_is_exact(run, name):
    inputs = make_inputs(image_count=3, height=15, width=20)
    depth = inputs["depth"]
    variance = VARIANCES[name](inputs["variance"])
    target = inputs["target"]
    mask = inputs["mask"]
    counts = run(fusion.pavpu_counts, depth, variance, target, mask=mask)
    for image, valid in enumerate(mask & (target > 0) & target.isfinite()):
        d = depth[image][valid]
        v = variance[image][valid]
        t = target[image][valid]
        cell = 2 * (torch.maximum(d / t, t / d) >= 1.25) + (v >= v.median())
        assert counts[image].tolist() == cell.bincount(minlength=4).tolist()


def test_negative_and_nan_variances_with_few_valid_pixels(run):
    variance = torch.tensor([-1, -0.0, 0.5, math.nan, math.nan, 2]).expand(3, 1, 6)
    mask = torch.arange(6) < torch.tensor([6, 1, 0]).view(3, 1, 1)
    counts = run(fusion.pavpu_counts, torch.ones(3, 1, 6), variance, torch.ones(3, 1, 6), mask=mask)
    assert counts.tolist() == [[2, 4, 0, 0], [0, 1, 0, 0], [0, 0, 0, 0]]


def test_scores_sum_counts_over_images():
    scores = fusion.pavpu_scores(torch.tensor([[5, 2, 1, 0], [1, 1, 1, 9]]))
    assert [float(score) for score in scores] == pytest.approx([6 / 8, 9 / 11, 15 / 20])


def test_pavpu_is_one_for_perfect_ranking():
    depth = torch.tensor([[[1.0, 1, 2, 2, 2]]])
    variance = torch.tensor([[[1.0, 2, 3, 4, 5]]])
    assert [float(score) for score in fusion.pavpu(depth, variance, torch.ones(1, 1, 5))] == [1, 1, 1]
