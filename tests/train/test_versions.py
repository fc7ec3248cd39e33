"""A run owns its files, is replaced only by a complete one, and is opened only when complete."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from sigmadepth.common.errors import InputError
from sigmadepth.data.pairs import load_pairs
from sigmadepth.data.synthetic import write_rooms
from sigmadepth.infer import Predictor
from sigmadepth.store.run import Run
from sigmadepth.train import job
from sigmadepth.train.calibration import calibrate
from sigmadepth.train.detector_fitting import fit_detectors
from sigmadepth.train.pipeline import train
from sigmadepth.train.stages import detectors

pytestmark = pytest.mark.usefixtures("on_cpu")

IMAGE = np.random.default_rng(0).integers(0, 255, (24, 32, 3), np.uint8)


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    return load_pairs(write_rooms(tmp_path_factory.mktemp("frames"), scenes=20, size=(24, 32), seed=7))


def predict_image(directory):
    result = Predictor.from_pretrained(directory, "cpu")(IMAGE)
    return result.depth.tobytes(), result.sigma.tobytes(), result.ood_score


def count_links(directory):
    return {file.stat().st_nlink for file in directory.rglob("*") if file.is_file()}


def raise_interrupt(*_):
    raise KeyboardInterrupt


def call_before_each_file_operation(monkeypatch, callback):
    """A process can be killed between any two renames or deletions."""
    for name in ("replace", "rename", "unlink"):

        def call_operation(path, *arguments, operation=getattr(Path, name), **options):  # noqa: B008
            callback()
            return operation(path, *arguments, **options)

        monkeypatch.setattr(Path, name, call_operation)


def test_calibrated_run_is_independent_of_member_files(run_copy, frames, tmp_path):
    fused = calibrate([run_copy], frames, tmp_path / "fused").directory
    expected = predict_image(fused)
    for file in run_copy.glob("weights/*"):
        file.write_bytes(b"overwritten in place, as by cp")
    assert predict_image(fused) == expected and count_links(fused) == {1}

    file = fused / "weights/member0.decoder0.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"\0\0\x80?")
    with pytest.raises(InputError, match=r"member0\.decoder0\.safetensors: damaged, or replaced"):
        predict_image(fused)


@pytest.mark.parametrize("stem", ["encoder0", "decoder0", "meta", "ood_mahalanobis"])
def test_modified_weight_file_is_rejected(stem, run_copy):
    file = run_copy / f"weights/{stem}.safetensors"
    content = bytearray(file.read_bytes())
    content[-2] ^= 1
    file.write_bytes(content)
    with pytest.raises(InputError, match=rf"{stem}\.safetensors: damaged, or replaced"):
        predict_image(run_copy)


def test_interrupted_calibration_preserves_previous_run(trained_run, frames, tmp_path, monkeypatch):
    def calibrate_until_detector(pairs):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(detectors, "_add_cross_fitted_detector", raise_interrupt)
            calibrate([trained_run], pairs, tmp_path / "fused")

    calibrate_until_detector(frames)
    with pytest.raises(InputError, match="has not finished"):
        predict_image(tmp_path / "fused")
    expected = predict_image(calibrate([trained_run], frames, tmp_path / "fused").directory)
    assert expected[2] is not None

    calibrate_until_detector(frames[::2])
    assert predict_image(tmp_path / "fused") == expected
    assert predict_image(calibrate([trained_run], frames[::2], tmp_path / "fused").directory) != expected
    assert [predict_image(directory) for directory in (tmp_path / "fused/previous").iterdir()] == [expected]
    assert count_links(tmp_path / "fused") == {1}


def test_run_stays_valid_throughout_resumable_change(run_copy, pairs, tmp_path, monkeypatch):
    old = Run.open(run_copy)
    config = old.config.model_copy(update={"distillation": None})
    versions = []
    snapshots = []

    def check_run():
        run = Run.open(run_copy)
        run.verify_weights()
        assert (run.config.distillation is None) == (run.manifest.distilled is None)
        versions.append(run.manifest.distilled is None)
        if len(versions) % 60 == 0 or versions[-2:] == [False, True]:
            snapshots.append(shutil.copytree(run_copy, tmp_path / f"killed{len(versions)}"))

    with monkeypatch.context() as patch:
        call_before_each_file_operation(patch, check_run)
        expected = train(pairs, run_copy, config).manifest
    assert versions == sorted(versions) and len(set(versions)) == 2 and len(snapshots) > 2
    for directory in (run_copy, *snapshots):
        assert train(pairs, directory, config).manifest == expected
        assert [
            Run.open(version_directory).manifest for version_directory in (directory / "previous").iterdir()
        ] == [old.manifest]
        Run.open(directory / "previous/1").verify_weights()
        assert [path.name for path in directory.glob(".*")] in ([], [".lock"])
    assert count_links(run_copy) == {1}


def test_detector_refit_is_atomic(run_copy, pairs, tmp_path, monkeypatch):
    file = tmp_path / "c.yaml"
    thresholds = set()
    file.write_text("ood: {default: reconstruction, training: {max_steps: 1}}")
    fit_detectors(run_copy, pairs, config=file)

    def check_run():
        run = Run.open(run_copy)
        run.verify_weights()
        assert run.manifest.default_detector == "reconstruction"
        thresholds.add(run.manifest.detectors["reconstruction"].threshold)

    file.write_text("ood: {default: reconstruction, training: {max_steps: 2}}")
    call_before_each_file_operation(monkeypatch, check_run)
    fit_detectors(run_copy, pairs, config=file)
    assert len(thresholds) == 2 and count_links(run_copy) == {1} and not (run_copy / "previous").exists()


@pytest.mark.parametrize(("has_bfloat16", "expected"), [(True, "bfloat16"), (False, "float32")])
def test_resume_keeps_precision_if_supported(has_bfloat16, expected, run_copy, monkeypatch):
    automatic = Run.open(run_copy).config.runtime.model_copy(update={"precision": "auto"})
    monkeypatch.setattr(job, "choose_precision", lambda _: "bfloat16")
    started = Run.open(run_copy)
    job.apply_runtime(started, automatic)
    started.save_manifest()
    monkeypatch.setattr(job, "choose_precision", lambda _: "float32")
    monkeypatch.setattr(job, "has_native_bfloat16", lambda _: has_bfloat16)
    resumed = Run.open(run_copy)
    job.apply_runtime(resumed, automatic)
    assert resumed.config.runtime.precision == expected


def test_missing_named_member_is_not_sent_to_hub(frames, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", raise_interrupt)
    (tmp_path / "here").mkdir()
    for member in ("custom=foo/bar", "custom=predictions/frames", "predictions/frames", "here/bar"):
        with pytest.raises(InputError, match="there is no"):
            calibrate([member], frames, "fused")
