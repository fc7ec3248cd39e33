"""The 90% interval's scores, with a constant relative width as the baseline."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sigmadepth import fusion

SCORED_LEVEL = 0.9
# The interval score is the width plus this factor times the target's distance from the interval.
_MISS_PENALTY = 2 / (1 - SCORED_LEVEL)
# The candidate half-widths of the constant baseline, in log depth.
_CONSTANT_HALF_WIDTHS = np.array(fusion.LOG_ERROR_THRESHOLDS)


class IntervalScores(NamedTuple):
    """Means over `error_count` errors. The `constant_` fields have one value per candidate half-width."""

    error_count: Any
    coverage: Any
    width: Any
    score: Any
    constant_coverages: Any
    constant_scores: Any

    @classmethod
    def from_image(cls, image: Any, levels: Sequence[float]) -> "IntervalScores":
        """Select `SCORED_LEVEL` from one image's row of a `fusion.UncertaintyResult` at `levels`."""
        index = levels.index(SCORED_LEVEL)
        return cls(
            image.pixel_count,
            image.coverage[index],
            image.interval_width[index],
            image.interval_score[index],
            image.log_error_cdf,
            2 * _CONSTANT_HALF_WIDTHS + _MISS_PENALTY * image.log_error_excess,
        )


def score_constant_interval(images: Sequence[IntervalScores]) -> dict[str, float]:
    """Return the constant width with 90% coverage on the pooled errors, and the best score of any constant width."""
    counts = [image.error_count for image in images]
    coverages = np.average([image.constant_coverages for image in images], 0, counts)
    scores = np.average([image.constant_scores for image in images], 0, counts)
    return {
        "width90_constant": 2 * float(np.interp(SCORED_LEVEL, coverages, _CONSTANT_HALF_WIDTHS)),
        "interval_score_constant": float(scores.min()),
    }
