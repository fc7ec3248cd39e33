import pytest

from sigmadepth.store.config import Config, Optimisation
from sigmadepth.train.engine.schedule import compute_learning_rate_factor, has_converged

PLATEAU = Optimisation(schedule="plateau")


def create_history(*losses):
    return [{"validation_loss": loss} for loss in (1e9, *losses)]


@pytest.mark.parametrize("shift", [0, -20, 1000])
def test_plateau_schedule_decays_and_stops_after_third_plateau(shift):
    losses = [shift + loss for loss in (10, 6, 7, 5, 5, 4.99, 4, 4.1, 3.99, 4, 4)]
    histories = [create_history(*losses[:epochs]) for epochs in range(12)]
    factors = [compute_learning_rate_factor(PLATEAU, 0, 1, history) for history in histories]
    assert factors == [1] * 6 + [1 / 4] * 3 + [1 / 16] * 2 + [1 / 64]
    assert [has_converged(PLATEAU, history) for history in histories] == [False] * 11 + [True]


def test_default_schedule_never_stops_early():
    assert not has_converged(Optimisation(), create_history(*[1] * 20))


@pytest.mark.parametrize(
    "stage", [{"meta": {"training": {"schedule": "plateau"}}}, {"video": {"schedule": "plateau"}}]
)
def test_plateau_schedule_requires_validation_loss(stage):
    with pytest.raises(ValueError, match="needs a validation loss"):
        Config(**stage)
