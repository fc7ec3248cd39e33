"""`ood fit` uses the run's split, and sets a threshold only if enough scenes are held out."""

import numpy as np
import pytest

from sigmadepth.common.errors import InputError
from sigmadepth.infer import Predictor
from sigmadepth.store.run import Run
from sigmadepth.train.detector_fitting import fit_detectors
from sigmadepth.train.engine import schedule
from sigmadepth.train.job import open_job
from sigmadepth.train.pipeline import train
from sigmadepth.train.stages.detectors import DetectorTask


@pytest.fixture
def fit(run_copy, pairs, tmp_path):
    def fit_with_settings(settings, *names):
        (tmp_path / "ood.yaml").write_text(f"ood: {{{settings}}}")
        fit_detectors(run_copy, pairs, names, tmp_path / "ood.yaml")
        return Run.open(run_copy).manifest

    return fit_with_settings


def test_threshold_uses_held_out_images_of_reordered_list(run_copy, pairs, rooms_copy, rewrite_list):
    def reverse_and_strip_rows(rows):
        return [{"rgb": row["rgb"], "depth": row["depth"], "depth_scale": "1000"} for row in rows[::-1]]

    run = fit_detectors(run_copy, rewrite_list(rooms_copy, reverse_and_strip_rows), ["knn"])
    run.manifest.default_detector = "knn"
    run.save_manifest()
    job = open_job(run, pairs)
    assert {job.pairs.scenes[i] for i in job.held_out}.isdisjoint(
        job.pairs.scenes[i] for i in job.train_indices
    )
    results = Predictor.from_pretrained(run_copy)([job.pairs[index].rgb for index in job.held_out])
    # With 9 scenes, 90% is the quantile 0.9 + 0.4 / 9, which lies midway between the highest two of 18 scores.
    highest = np.sort([result.ood_score for result in results])[-2:]
    assert len(results) == 18 and run.manifest.detectors["knn"].threshold == pytest.approx(
        highest.mean(), rel=0.02
    )


def test_fit_rejects_list_without_run_images(run_copy, pairs, snapshot_directory):
    before = snapshot_directory(run_copy)
    with pytest.raises(InputError, match="lacks 20 of the 60 images"):
        fit_detectors(run_copy, pairs[:40], ["knn"])
    assert snapshot_directory(run_copy) == before


def test_config_changes_threshold_and_default(fit, run_copy, snapshot_directory):
    before = Run.open(run_copy).manifest.detectors["mahalanobis"]
    after = fit("accept: 0.5").detectors["mahalanobis"]
    assert after.settings.accept == 0.5 and after.threshold < before.threshold
    assert fit("default: mirror").default_detector == "mirror"
    assert fit("default: mahalanobis, accept: 0.9").detectors["mahalanobis"].threshold == pytest.approx(
        before.threshold, rel=0.02
    )
    files = snapshot_directory(run_copy)
    with pytest.raises(InputError, match=r"needs 19 held-out scenes, and this run has 9\. .* at most 0\.9,"):
        fit("accept: 0.95")
    assert snapshot_directory(run_copy) == files


def test_detector_is_retrained_only_if_training_settings_change(fit, recorded_steps):
    first = fit("training: {max_steps: 1}", "reconstruction", "reconstruction_raw").detectors
    fit("accept: 0.5", "reconstruction")
    assert len(recorded_steps) == 1
    second = fit("training: {max_steps: 2, learning_rate: 0.01}", "reconstruction").detectors
    assert (
        len(recorded_steps) == 3
        and second["reconstruction_raw"].threshold != first["reconstruction_raw"].threshold
    )
    assert [second[name].settings.accept for name in ("reconstruction", "reconstruction_raw")] == [0.5, 0.9]


@pytest.mark.parametrize("name", ["reconstruction", "bayescap"])
def test_detector_training_stops_on_convergence(fit, run_copy, monkeypatch, name):
    monkeypatch.setattr(schedule, "PLATEAU_PATIENCE", 1)
    monkeypatch.setattr(schedule, "MIN_RELATIVE_IMPROVEMENT", 1e9)
    training = "{epochs: 50, batch_size: 20, learning_rate: 0.01, schedule: plateau}"
    fit(f"training: {training}, bayescap: {{width: 2, blocks: 1}}", name)
    losses = [row["validation_loss"] for row in Run.open(run_copy).read_histories()[f"ood_{name}"]["epochs"]]
    assert len(losses) == 6 and losses[-1] < losses[0]


def test_plateau_schedule_restores_best_epoch(fit, run_copy, monkeypatch):
    def train_weights(epochs):
        losses = iter([9, 5, 3, 4, 4])
        monkeypatch.setattr(DetectorTask, "validate", lambda _: {"validation_loss": next(losses)})
        fit(f"training: {{epochs: {epochs}, batch_size: 20, schedule: plateau}}", "reconstruction")
        return Run.open(run_copy).get_weights_path("ood_reconstruction").read_bytes()

    assert train_weights(4) == train_weights(2) != train_weights(1)
    assert not (run_copy / "scratch").exists()


def test_train_skips_detector_with_too_few_scenes(pairs, quick_config, base_only_settings, tmp_path, caplog):
    config = quick_config(
        **base_only_settings | {"ood": {"accept": 0.95}}, base={"training": {"max_steps": 1}}
    )
    run = train(pairs[:20], tmp_path / "run", config)
    assert run.manifest.finished and "needs 19 held-out scenes, and it has 2" in caplog.text
    assert "Set ood.accept to at most 0.66" in caplog.messages[-1]
    assert Predictor.from_pretrained(run.directory)(pairs[0].rgb).unfamiliar is None


def test_fit_rejects_unfinished_run(run_copy, pairs):
    run = Run.open(run_copy)
    run.manifest.finished = False
    run.manifest.distilled = None
    run.save_manifest()
    with pytest.raises(InputError, match="has not finished training"):
        fit_detectors(run_copy, pairs, ["knn"])
