import numpy as np
import pytest
import torch

from sigmadepth.ensemble.calibration import Calibration
from sigmadepth.evaluate.metrics.nested import copy_rows_to_host
from sigmadepth.evaluate.metrics.uncertainty import measure_uncertainty
from sigmadepth.evaluate.verdicts import (
    compute_ensemble_verdict,
    compute_uncertainty_verdicts,
    format_verdicts,
)

SCENES = [f"room{index}" for index in range(12)]
ERRORS = np.linspace(0.1, 0.3, 12)


def format_text(results, scene_count=12):
    formatted = format_verdicts({"verdicts": results, "scenes": scene_count, "points": {}})
    return " ".join(f"{verdict.question} {verdict.answer} {verdict.evidence}" for verdict in formatted)


@pytest.mark.parametrize(
    ("factors", "answer", "expected_text"),
    [
        (
            [0.9],
            "yes",
            "Yes. Its siRMSE is 0.1800, and that of its best member on these images, {}, is 0.2000",
        ),
        ([1.1], "no", "10.0% higher"),
        ([1 + 1e-7], "no", "is 0.0% lower (with 95% confidence, 0.0% to 0.0%)"),
        ([0.7, 1.2], "unclear", "may be chance"),
    ],
    ids=["better than all", "better than base only", "equal to best", "better on half of the scenes"],
)
def test_ensemble_verdict_compares_with_best_member(factors, answer, expected_text):
    results = compute_ensemble_verdict(
        ERRORS * np.resize(factors, 12), {"base": 2 * ERRORS, "{}": ERRORS}, SCENES
    )
    assert (results["ensemble"]["answer"], results["ensemble"]["best_member"]) == (answer, "{}")
    assert expected_text in format_text(results)


@pytest.mark.parametrize("scene_count", [1, 4])
def test_verdict_requires_min_scene_count(scene_count):
    results = compute_ensemble_verdict(
        ERRORS / 2, {"base": ERRORS}, SCENES[:scene_count] * (12 // scene_count)
    )
    assert f"needs 5 scenes, and there are {scene_count}" in format_text(results, scene_count)
    assert results["ensemble"]["answer"] == "unclear"


def compute_synthetic_verdicts(predict_sigma, calibration=None):
    """Sample errors with a known sigma, and evaluate `predict_sigma(sigma, scene)` as the model's sigma."""
    torch.manual_seed(0)
    depth = torch.full((60, 60), 2.0)
    images = []
    for scene in range(12):
        sigma = 0.01 + 0.2 * torch.rand_like(depth)
        target = depth * (sigma * torch.randn_like(depth)).exp()
        maps = (depth[None], (depth * predict_sigma(sigma, scene))[None], target[None])
        images.append(copy_rows_to_host(measure_uncertainty(*maps, calibration or Calibration()))[0])
    return compute_uncertainty_verdicts(images, SCENES)


@pytest.mark.parametrize(
    ("predict_sigma", "expected_answers"),
    [
        (lambda sigma, _: sigma, {"intervals": "yes", "sigma": "yes", "ranking": "yes"}),
        (lambda sigma, _: 0.875 * sigma, {"intervals": "too narrow"}),
        (lambda sigma, _: 3 * sigma, {"intervals": "too wide", "sigma": "no", "ranking": "yes"}),
        (lambda sigma, scene: sigma * (0.4 if scene < 2 else 3), {"intervals": "unclear"}),
        (lambda sigma, _: sigma.flip(0), {"sigma": "no", "ranking": "unclear"}),
        (lambda sigma, _: torch.full_like(sigma, 0.12), {"ranking": "no"}),
    ],
    ids=["calibrated", "85% coverage", "overestimated", "uneven 90% coverage", "shuffled", "constant"],
)
def test_uncertainty_verdicts_match_sigma_quality(predict_sigma, expected_answers):
    results = compute_synthetic_verdicts(predict_sigma)
    assert {name: results[name]["answer"] for name in expected_answers} == expected_answers
    assert format_text(results).count("?") == 3


def test_uncalibrated_run_has_no_interval_verdict():
    results = compute_synthetic_verdicts(lambda sigma, _: sigma, Calibration(scenes=3))
    assert "sigma" not in results and "There is no 90% interval." in format_text(results)


@pytest.mark.parametrize(("seen", "tone"), [(None, "good"), (0, "good"), (12, "open")])
def test_seen_images_downgrade_positive_verdicts(seen, tone):
    results = compute_synthetic_verdicts(lambda sigma, _: sigma)
    for verdict in format_verdicts({"verdicts": results, "scenes": 12, "seen": seen}):
        assert (verdict.tone, "has seen" in verdict.answer) == (tone, bool(seen))


@pytest.mark.parametrize(
    ("shares", "expected_text"),
    [
        ([1.0, 0.0], "No, the run is its base alone."),
        ([0.0, 1.0], "No, the run is its member expert alone."),
        ([0.9, 0.1], "may be chance"),
    ],
)
def test_verdict_names_member_with_all_weight(shares, expected_text):
    errors = {"base": ERRORS, "expert": 2 * ERRORS}
    summary = {
        "verdicts": compute_ensemble_verdict(ERRORS * np.resize([0.99, 1.01], 12), errors, SCENES),
        "members": {name: {"share": share} for name, share in zip(errors, shares, strict=True)},
        "scenes": 12,
    }
    (verdict,) = format_verdicts(summary)
    text = f"{verdict.answer} {verdict.evidence}"
    assert expected_text in text and ("chance" in text) != ("alone" in text)
