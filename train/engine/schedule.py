"""Learning rate schedules, as a fraction of the peak learning rate."""

import math
from collections.abc import Sequence

from sigmadepth.store.config import Optimisation

WARM_UP_FRACTION = 0.05
# A plateau is this many consecutive epochs without improvement.
PLATEAU_PATIENCE = 2
# An improvement lowers the validation loss by this fraction of its total decrease since the first epoch. A fraction of
# the loss itself is meaningless, since a negative log-likelihood has no natural zero.
MIN_RELATIVE_IMPROVEMENT = 0.01
# Each plateau multiplies the learning rate by `PLATEAU_FACTOR`, and the stage ends after `MAX_PLATEAU_COUNT`.
PLATEAU_FACTOR = 0.25
MAX_PLATEAU_COUNT = 3

type History = Sequence[dict[str, float]]


def compute_learning_rate_factor(
    settings: Optimisation, step: int, step_count: int, history: History
) -> float:
    if settings.schedule == "constant":
        return 1.0
    if settings.schedule == "plateau":
        return PLATEAU_FACTOR ** _count_plateaus(history)
    return min(
        (step + 1) / max(1.0, WARM_UP_FRACTION * step_count), (1 + math.cos(math.pi * step / step_count)) / 2
    )


def has_converged(settings: Optimisation, history: History) -> bool:
    """Return whether the stage should stop early. `history` has one row per epoch, from epoch 0."""
    return settings.schedule == "plateau" and _count_plateaus(history) >= MAX_PLATEAU_COUNT


def is_best_epoch(settings: Optimisation, history: History) -> bool:
    """Return whether the last epoch has the lowest validation loss so far, under the plateau schedule."""
    losses = _get_validation_losses(history)
    return settings.schedule == "plateau" and bool(losses) and losses[-1] == min(losses)


def _get_validation_losses(history: History) -> list[float]:
    return [row["validation_loss"] for row in history[1:] if "validation_loss" in row]


def _count_plateaus(history: History) -> int:
    losses = _get_validation_losses(history)
    plateau_count = 0
    bad_epoch_count = 0
    best_loss = losses[0] if losses else 0.0
    for loss in losses[1:]:
        if loss < best_loss - MIN_RELATIVE_IMPROVEMENT * (losses[0] - best_loss):
            best_loss = loss
            bad_epoch_count = 0
        elif (bad_epoch_count := bad_epoch_count + 1) == PLATEAU_PATIENCE:
            plateau_count = plateau_count + 1
            bad_epoch_count = 0
    return plateau_count
