import math

import pytest
import torch

from sigmadepth import fusion

from .cases import assert_close, make_inputs


def test_metrics_match_closed_form(run):
    depth = torch.tensor([[[2, 2.5, 3.5, 0.5, 7]]])
    target = torch.tensor([[[2.0, 2, 2, 2, 0]]])
    g = torch.tensor([1, 1.25, 1.75, 0.25]).log()
    expected = {
        "sirmse": g.std(correction=0),
        "rmse": math.sqrt(4.75 / 4),
        "mae": 3.5 / 4,
        "rel": 3.5 / 8,
        "sq_rel": 4.75 / 8,
        "rmse_log": g.square().mean().sqrt(),
        "log10": g.abs().mean() / math.log(10),
        "delta1": 1 / 4,  # a ratio of exactly 1.25 is not accurate
        "delta2": 2 / 4,
        "delta3": 3 / 4,
    }
    actual = dict(zip(fusion.METRIC_NAMES, run(fusion.depth_metrics, depth, target)[0].tolist(), strict=True))
    assert actual == pytest.approx({name: float(value) for name, value in expected.items()}, rel=1e-5)


def test_fully_invalid_image_gives_nan_row(run):
    inputs = make_inputs()
    inputs["mask"][1] = False
    metrics = run(fusion.depth_metrics, inputs["depth"], inputs["target"], mask=inputs["mask"])
    assert metrics[0].isfinite().all()
    assert metrics[1].isnan().all()


def test_rules_match_formulas(run):
    inputs = make_inputs()
    z = inputs["logits"]
    d = inputs["depths"]
    v = inputs["variances"]
    target = inputs["depth"]
    predictions = {
        "meta": (torch.softmax(z / 2 - v.log(), 1) * d).sum(1),
        "base": d[:, 0],
        "mean": d.mean(1),
        "softmax_precision": (torch.softmax(1 / v, 1) * d).sum(1),
        "inverse_variance": (d / v).sum(1) / (1 / v).sum(1),
        "category_oracle": torch.stack([d[0, 2], d[1, 1]]),
        "pixel_oracle": d.gather(1, (d - target[:, None]).abs().argmin(1, keepdim=True)),
    }
    category = torch.tensor([2, 1], dtype=torch.int32)
    table = run(fusion.compare_rules, z, d, v, target, tau=2, weighting="precision", category=category)
    for name, metrics in zip(fusion.RULE_NAMES, table.unbind(1), strict=True):
        assert_close(metrics, fusion.depth_metrics(predictions[name].double(), target), name)


def test_category_defaults_to_base_and_gives_nan_out_of_range(run):
    tensors = [make_inputs(image_count=1)[name] for name in ("logits", "depths", "variances", "target")]
    base, oracle = map(fusion.RULE_NAMES.index, ("base", "category_oracle"))
    table = run(fusion.compare_rules, *tensors)[0]
    assert torch.equal(table[oracle], table[base])
    assert run(fusion.compare_rules, *tensors, category=torch.tensor([3]))[0, oracle, 0].isnan()
