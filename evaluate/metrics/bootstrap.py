"""Confidence intervals from a paired bootstrap over scenes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

BOOTSTRAP_SAMPLES = 2000


def bootstrap_paired_gain(
    errors: ArrayLike, baseline_errors: ArrayLike, scenes: Sequence[str]
) -> dict[str, Any]:
    """Return the relative reduction of `errors` against `baseline_errors`, and its 95% confidence interval.

    Scenes are resampled instead of images, since errors within a scene are correlated. With a single scene, the
    interval is None.
    """
    _, scene_indices = np.unique(scenes, return_inverse=True)
    sums = np.stack(
        [np.bincount(scene_indices, np.asarray(values, float)) for values in (errors, baseline_errors)]
    )
    resampled = np.einsum("ds,ks->kd", _sample_scene_counts(sums.shape[1]), sums)
    total = sums.sum(1)
    with np.errstate(invalid="ignore", divide="ignore"):
        interval = np.quantile(1 - resampled[0] / resampled[1], [0.025, 0.975]).tolist()
        return {
            "gain": float(1 - total[0] / total[1]),
            "gain_interval": interval if scene_indices.any() else None,
        }


@lru_cache(1)
def _sample_scene_counts(scene_count: int) -> np.ndarray:
    """Return the multiplicity [BOOTSTRAP_SAMPLES, scene_count] of each scene in each bootstrap sample."""
    generator = np.random.default_rng(0)
    samples = (generator.integers(scene_count, size=scene_count) for _ in range(BOOTSTRAP_SAMPLES))
    return np.stack([np.bincount(sample, minlength=scene_count).astype(np.uint8) for sample in samples])
