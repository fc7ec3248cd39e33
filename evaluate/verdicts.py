"""Significance tests of the ensemble and its uncertainty, as JSON and as sentences."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sigmadepth.evaluate.metrics.bootstrap import bootstrap_paired_gain
from sigmadepth.evaluate.metrics.sparsification import REMOVED_FRACTIONS
from sigmadepth.evaluate.metrics.uncertainty import UncertaintyScores

# With fewer scenes, the probability that all favour one side by chance exceeds 5%.
MIN_SCENE_COUNT = 5
# The accepted range of a 90% interval's empirical coverage.
MIN_COVERAGE = 0.88
MAX_COVERAGE = 0.94
# Coverage is "unclear" if its lower confidence bound is below this threshold.
MIN_COVERAGE_LOWER_BOUND = 0.85
# A gain below this threshold prints as 0.0%, and never counts as an improvement.
_MIN_GAIN = 0.0005
# A member's mean weight above this threshold prints as 100.0%.
_MIN_SOLE_WEIGHT = 0.9995
# The text and tone for each "answer" value of the JSON.
_ANSWERS = {
    "yes": ("Yes.", "good"),
    "no": ("No.", "bad"),
    "unclear": ("Not clearly.", "open"),
    "too narrow": ("No, they are too narrow.", "bad"),
    "too wide": ("Yes, but they are wider than they need to be.", "open"),
    "uncalibrated": ("There is no 90% interval.", "open"),
}
_YES_IF_SEEN = ("Yes, but the run has seen some or all of these images, so confirm it on new ones.", "open")
# The question and the evidence template for each key of "verdicts" in the JSON.
_QUESTIONS = {
    "ensemble": "Does the ensemble help?",
    "intervals": "Do the intervals hold?",
    "sigma": "Is sigma better than a constant band?",
    "ranking": "Does sigma rank the errors better than chance?",
    "views": "Do other views help?",
}
_GAIN_TEMPLATES = {
    "ensemble": "Its siRMSE is {sirmse:.4f}, and that of its best member on these images, {best_member}, is "
    "{best_member_sirmse:.4f}. {points_notice}The ensemble's is {change}",
    "sigma": "Its 90% interval's score is {change} than that of the best fixed share of depth for these images",
    "ranking": "The relative error of each image's surer half is {change} than that of the whole image",
    "views": "In {walk_count} walks with known poses, the siRMSE of fused views is {sirmse:.4f}, and that of "
    "independent frames is {independent_sirmse:.4f}. The fused views' is {change}",
}


class Verdict(NamedTuple):
    question: str
    evidence: str
    answer: str
    # "good", "bad" or "open".
    tone: str


def compute_ensemble_verdict(
    ensemble_errors: Sequence[float], member_errors: Mapping[str, Sequence[float]], scenes: Sequence[str]
) -> dict[str, Any]:
    """Compare the per-image siRMSE of the ensemble with that of the member with the lowest mean siRMSE."""
    best_member = min(member_errors, key=lambda name: np.mean(member_errors[name]))
    verdict = _compute_gain_verdict(ensemble_errors, member_errors[best_member], scenes) | {
        "best_member": best_member,
        "sirmse": float(np.mean(ensemble_errors)),
        "best_member_sirmse": float(np.mean(member_errors[best_member])),
    }
    return {"ensemble": verdict}


def compute_views_verdict(fused_errors: np.ndarray, independent_errors: np.ndarray) -> dict[str, Any]:
    """Compare the siRMSE of each walk's fused views with that of its independent frames."""
    scenes = list(map(str, range(len(fused_errors))))
    verdict = _compute_gain_verdict(fused_errors, independent_errors, scenes) | {
        "walk_count": len(scenes),
        "sirmse": float(fused_errors.mean()),
        "independent_sirmse": float(independent_errors.mean()),
    }
    return {"views": verdict}


def compute_uncertainty_verdicts(
    images: Sequence[UncertaintyScores], scenes: Sequence[str]
) -> dict[str, Any]:
    sparsified_errors, full_errors = np.array(
        [image.curves[0, 0, [len(REMOVED_FRACTIONS) // 2, 0]] for image in images]
    ).T
    ranking = {"ranking": _compute_gain_verdict(sparsified_errors, full_errors, scenes)}
    counts, coverages, _, scores, _, constant_scores = map(
        np.array, zip(*(image.interval for image in images), strict=True)
    )
    if np.isnan(coverages).any():
        return {"intervals": {"answer": "uncalibrated"}} | ranking
    coverage, interval = bootstrap_paired_gain(counts * (1 - coverages), counts, scenes).values()
    answer = "too narrow" if coverage < MIN_COVERAGE else "too wide" if coverage > MAX_COVERAGE else "yes"
    if answer != "too narrow" and (
        len(set(scenes)) < MIN_SCENE_COUNT or interval[0] < MIN_COVERAGE_LOWER_BOUND
    ):
        answer = "unclear"
    best_constant_scores = constant_scores[:, (counts @ constant_scores).argmin()]
    return {
        "intervals": {"answer": answer, "coverage90": coverage, "coverage90_interval": interval},
        "sigma": _compute_gain_verdict(counts * scores, counts * best_constant_scores, scenes),
        **ranking,
    }


def _compute_gain_verdict(errors: Any, baseline_errors: Any, scenes: Sequence[str]) -> dict[str, Any]:
    gain = bootstrap_paired_gain(errors, baseline_errors, scenes)
    low, high = gain["gain_interval"] if len(set(scenes)) >= MIN_SCENE_COUNT else (-math.inf, math.inf)
    return {"answer": "yes" if low > _MIN_GAIN else "no" if high < _MIN_GAIN else "unclear"} | gain


def find_sole_member(summary: dict[str, Any]) -> str | None:
    """Return the name of the member that has all the weight, if `summary` has several members."""
    members = summary.get("members", {})
    names = [name for name, member in members.items() if (member["share"] or 0) > _MIN_SOLE_WEIGHT]
    return names[0] if len(names) == 1 and len(members) > 1 else None


def format_verdicts(summary: dict[str, Any]) -> list[Verdict]:
    """Format the verdicts of `summary` as sentences."""
    formatted = []
    for key, result in summary.get("verdicts", {}).items():
        if key == "ensemble" and (sole_member := find_sole_member(summary)):
            formatted.append(_format_sole_member_verdict(sole_member, result, summary["members"]))
            continue
        if key == "intervals":
            evidence = _format_coverage_evidence(result)
            if summary.get("points"):
                evidence += " This and what follows are with the most measured points."
        else:
            evidence = _format_gain_evidence(_GAIN_TEMPLATES[key], result, summary)
        # Scores on seen images are optimistic, so they can support a negative verdict but not a positive one.
        is_unconfirmed = result["answer"] == "yes" and summary.get("seen")
        answer, tone = _YES_IF_SEEN if is_unconfirmed else _ANSWERS[result["answer"]]
        formatted.append(Verdict(_QUESTIONS[key], evidence, answer, tone))
    return formatted


def _format_sole_member_verdict(name: str, result: dict[str, Any], members: dict[str, Any]) -> Verdict:
    """State that nothing is fused. Any gain is then from sharpening or measured points, and is not tested."""
    subject = "its base" if name == next(iter(members)) else f"its member {name}"
    evidence = f"No other member has any weight. The run's siRMSE is {result['sirmse']:.4f}."
    if result["best_member"] != name:
        evidence += " Its best member on these images, {best_member}, has {best_member_sirmse:.4f}.".format(
            **result
        )
    return Verdict(_QUESTIONS["ensemble"], evidence, f"No, the run is {subject} alone.", "open")


def _format_gain_evidence(template: str, result: dict[str, Any], summary: dict[str, Any]) -> str:
    gain = result["gain"] or 0.0
    sign, direction = (-1, "higher") if gain < -_MIN_GAIN else (1, "lower")
    points_notice = "Only the ensemble was given measured points. " if summary.get("points") else ""
    evidence = template.format(change=f"{abs(gain):.1%} {direction}", points_notice=points_notice, **result)
    if summary["scenes"] < MIN_SCENE_COUNT:
        return f"{evidence}. A verdict needs {MIN_SCENE_COUNT} scenes, and there are {summary['scenes']}."
    evidence += _format_confidence_interval(result["gain_interval"], sign)
    return evidence + " The difference may be chance." * (result["answer"] == "unclear")


def _format_coverage_evidence(result: dict[str, Any]) -> str:
    if result["answer"] == "uncalibrated":
        return "Sigma was calibrated on too few scenes."
    interval = result["coverage90_interval"]
    evidence = f"The 90% interval holds {result['coverage90']:.1%} of the pixels{_format_confidence_interval(interval)}"
    if result["answer"] == "unclear":
        evidence += " It takes more scenes to tell."
    elif result["answer"] != "yes" and (interval is None or interval[0] <= 0.9 <= interval[1]):
        evidence += " With this few scenes, the gap to 90% may be chance."
    return evidence


def _format_confidence_interval(interval: list[Any] | None, sign: int = 1) -> str:
    if interval is None or None in interval:
        return "."
    low, high = sorted(sign * bound for bound in interval)
    return f" (with 95% confidence, {low:z.1%} to {high:z.1%})."
